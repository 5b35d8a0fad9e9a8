.PHONY: bench-sidecar fuzz-sidecar

FUZZTIME ?= 1m

bench-sidecar: ## measure a sidecar's memory under 10,000 live requests, and its CPU when idle
	$(GO) test ./test/sidecar -run '^$$' -bench . -benchtime 1x

fuzz-sidecar: ## fuzz the parsers of configs and API bodies, each for FUZZTIME
	$(GO) test ./host -run '^$$' -fuzz '^FuzzLoadConfig$$' -fuzztime $(FUZZTIME)
	$(GO) test ./internal/tools/models -run '^$$' -fuzz '^FuzzFromHuggingFace$$' -fuzztime $(FUZZTIME)
	$(GO) test ./internal/sidecar -run '^$$' -fuzz '^FuzzDecode$$' -fuzztime $(FUZZTIME)
	$(GO) test ./internal/sidecar -run '^$$' -fuzz '^FuzzCalls$$' -fuzztime $(FUZZTIME)
