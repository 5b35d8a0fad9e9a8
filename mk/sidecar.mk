.PHONY: bench-sidecar fuzz-sidecar test-openapi

SCHEMATHESIS_VERSION := 4.32.5
SCHEMATHESIS := $(TOOLS)/schemathesis$(SCHEMATHESIS_VERSION)
FUZZTIME ?= 1m

bench-sidecar: ## measure a sidecar's memory under 10,000 live requests, its CPU when idle, and a pull's round trips
	$(GO) test ./test/sidecar -run '^$$' -bench . -benchtime 1x

fuzz-sidecar: ## fuzz the parsers of configs and API bodies, each for FUZZTIME
	$(GO) test ./host -run '^$$' -fuzz '^FuzzLoadConfig$$' -fuzztime $(FUZZTIME)
	$(GO) test ./internal/tools/models -run '^$$' -fuzz '^FuzzFromHuggingFace$$' -fuzztime $(FUZZTIME)
	$(GO) test ./internal/sidecar -run '^$$' -fuzz '^FuzzDecode$$' -fuzztime $(FUZZTIME)
	$(GO) test ./internal/sidecar -run '^$$' -fuzz '^FuzzSplitting' -fuzztime $(FUZZTIME)
	$(GO) test ./internal/sidecar -run '^$$' -fuzz '^FuzzCalls$$' -fuzztime $(FUZZTIME)

test-openapi: build $(SCHEMATHESIS)/bin/schemathesis ## have schemathesis check a real sidecar against docs/openapi.yaml
	cd python && PATH="$(SCHEMATHESIS)/bin:$$PATH" tests/isolated.sh python -m tests.openapi

$(SCHEMATHESIS)/bin/schemathesis:
	$(PYTHON) -m venv $(SCHEMATHESIS)
	$(SCHEMATHESIS)/bin/pip install --quiet schemathesis==$(SCHEMATHESIS_VERSION)
