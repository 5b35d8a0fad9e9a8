.DEFAULT_GOAL := build
.PHONY: help build demo test test-go test-sim soak generate wheel dist test-dist clean

GO ?= go
# As the programs are built. What else can be built so shares their build cache.
PURE_GO = CGO_ENABLED=0 $(GO)
TOOLS := $(CURDIR)/.tools
# The race detector needs a C compiler.
RACE ?= $(shell command -v "$$($(GO) env CC)" >/dev/null 2>&1 && [ "$$($(GO) env CGO_ENABLED)" = 1 ] && echo -race)

include $(wildcard mk/*.mk)

help: ## list the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | sort | expand -t 18

build: ## put the programs in bin/
	$(PURE_GO) build -o bin/ ./cmd/...

demo: build ## move a model's KV cache between two processes with a plugin killed and another switched on the way
	@bin/kvhaul demo

test: ## run the tests
	@$(MAKE) --no-print-directory -j2 test-go test-conformance test-sim test-python

# The packages that take longest go first, and one more runs than there are cores, since they mostly wait.
LONGEST := ./test/sidecar ./internal/tools/chaos ./test/e2e
test-go:
	$(GO) test $(RACE) -count=1 -p $$(($$(nproc) + 1)) $(LONGEST) $$($(GO) list ./... | grep -vE '/(internal/sim|conformance)$$')

# Each run of the simulation is on one goroutine, so the race detector would only make it ten times as slow.
test-sim:
	$(PURE_GO) test -count=1 ./host/internal/sim

soak: ## run the simulation on a million seeds
	$(GO) test ./host/internal/sim -run TestSimulation -timeout 0 -v -seeds 1000000

generate: $(TOOLS)/buf ## regenerate the Go code of proto/
	cd proto && $(TOOLS)/buf lint && PATH="$(TOOLS):$$PATH" $(TOOLS)/buf generate

wheel: ## put the Python wheel for this machine, with the programs in it, in dist/
	GO=$(GO) PYTHON=$(PYTHON) scripts/dist.sh wheel

dist: build ## put release archives, the Python wheels and checksums in dist/
	GOARCH=arm64 $(PURE_GO) vet ./plugins/shm ./sdk/stream # the portable twins of the assembly
	GO=$(GO) PYTHON=$(PYTHON) scripts/dist.sh

test-dist: dist ## install the archive, the wheel and the package from git, each with no Go at hand, and use them
	PYTHON=$(PYTHON) scripts/test-dist.sh

clean: ## remove what the other targets built
	rm -rf bin dist $(TOOLS)

# The generators are pinned in a module of their own, which keeps their dependencies out of ours.
$(TOOLS)/buf: tools/buf/go.mod
	GOBIN=$(TOOLS) $(GO) -C tools/buf install tool
