.PHONY: chaos chaos-shm chaos-tcp chaos-operations bench-recovery

FAULTS ?= 2000

chaos: chaos-shm chaos-tcp ## inject 2,000 faults (or FAULTS=N) on each of shm and tcp; -j2 runs both at once

chaos-shm chaos-tcp: chaos-%: build
	bin/kvhaul chaos --transport $* --faults $(FAULTS) $(if $(SEED),--seed $(SEED))

OPERATIONS := reload-consumer,reload-producer,refused-reload,restart-consumer-plugin,restart-producer-plugin,switch-transport,rotate-secret

chaos-operations: build ## make 1,000 reloads, restarts and rotations under load, on TRANSPORT (default tcp)
	bin/kvhaul chaos --transport $(or $(TRANSPORT),tcp) --faults 1000 --only $(OPERATIONS) $(if $(SEED),--seed $(SEED))

bench-recovery: ## time a plugin's death to its failed events and to the next good pull
	$(GO) test ./test/e2e -run '^$$' -bench Recovery -benchtime 7x
