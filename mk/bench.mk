.PHONY: bench

# TRACE names a trace in Mooncake's format. BENCH_OUT=docs/performance replaces the manual's figures.
BENCH_OUT ?= bin/performance

bench: build ## measure every case against its bar (minutes, on an idle machine; TRACE=FILE adds a trace)
	$(GO) run ./internal/bench/suite -kvhaul bin/kvhaul -trace "$(TRACE)" -out $(BENCH_OUT)
	$(GO) test -run '^$$' -bench . -benchmem -p 1 ./plugins/shm ./plugins/tcp ./host/...
