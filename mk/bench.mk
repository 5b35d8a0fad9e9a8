.PHONY: bench fuzz-transports

# TRACE names a trace in Mooncake's format. BENCH_OUT=docs/performance replaces the manual's figures.
# MOONCAKE=1 also installs Mooncake's transfer engine, with micromamba, and measures it.
BENCH_OUT ?= bin/performance
FUZZTIME ?= 1m

bench: build ## measure every case against its bar (ten minutes, on an idle machine; TRACE=FILE adds a trace)
	$(GO) run ./internal/tools/bench/suite -kvhaul bin/kvhaul -trace "$(TRACE)" $(if $(MOONCAKE),-mooncake $(VLLM_ENVS)/mooncake) -out $(BENCH_OUT)
	$(GO) test -p 1 -run '^$$' -bench . -benchmem ./plugins/shm ./sdk/stream ./host/internal/layout ./host/internal/ledger

fuzz-transports: ## fuzz the wire formats of peers, plans and the three plugins, and the trace reader, each for FUZZTIME
	$(GO) test ./host/internal/ledger -run '^$$' -fuzz '^FuzzPeerMessages$$' -fuzztime $(FUZZTIME)
	$(GO) test ./internal/plugin/plan -run '^$$' -fuzz '^FuzzFromProto$$' -fuzztime $(FUZZTIME)
	$(GO) test ./plugins/shm -run '^$$' -fuzz '^FuzzAddress$$' -fuzztime $(FUZZTIME)
	$(GO) test ./plugins/shm -run '^$$' -fuzz '^FuzzGrant$$' -fuzztime $(FUZZTIME)
	$(GO) test ./sdk/stream -run '^$$' -fuzz '^FuzzAddress$$' -fuzztime $(FUZZTIME)
	$(GO) test ./sdk/stream -run '^$$' -fuzz '^FuzzRequest$$' -fuzztime $(FUZZTIME)
	$(GO) test ./sdk/stream -run '^$$' -fuzz '^FuzzAnswer$$' -fuzztime $(FUZZTIME)
	$(GO) test ./sdk/stream -run '^$$' -fuzz '^FuzzRecords$$' -fuzztime $(FUZZTIME)
	$(GO) test ./plugins/nixl -run '^$$' -fuzz '^FuzzAddress$$' -fuzztime $(FUZZTIME)
	$(GO) test ./plugins/nixl -run '^$$' -fuzz '^FuzzRoutes$$' -fuzztime $(FUZZTIME)
	$(GO) test ./internal/tools/bench -run '^$$' -fuzz '^FuzzTrace$$' -fuzztime $(FUZZTIME)
