.DEFAULT_GOAL := build
.PHONY: help build demo test test-go soak generate api dist clean

GO ?= go
TOOLS := $(CURDIR)/.tools
# The race detector needs a C compiler.
RACE ?= $(shell command -v "$$($(GO) env CC)" >/dev/null 2>&1 && [ "$$($(GO) env CGO_ENABLED)" = 1 ] && echo -race)

include $(wildcard mk/*.mk)

help: ## list the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | sort | expand -t 18

build: ## put the programs in bin/
	CGO_ENABLED=0 $(GO) build -o bin/ ./cmd/...

demo: build ## move a model's KV cache between two processes and kill a plugin on the way
	@bin/kvhaul demo

test: test-go test-python ## run the tests

test-go:
	$(GO) test $(RACE) -count=1 ./...

soak: ## run the simulation on a million seeds
	$(GO) test ./host/internal/sim -run TestSimulation -timeout 0 -v -seeds 1000000

generate: $(TOOLS)/buf ## regenerate the Go code of proto/
	cd proto && $(TOOLS)/buf lint && PATH="$(TOOLS):$$PATH" $(TOOLS)/buf generate

api: ## add what is newly exported to the lists in api/
	$(GO) test ./test/guard -run TestReleasedAPIIsKept -count=1 -record

dist: build ## put release archives, the Python wheel and checksums in dist/
	GO=$(GO) PYTHON=$(PYTHON) scripts/dist.sh

clean: ## remove what the other targets built
	rm -rf bin dist $(TOOLS)

# The generators are pinned in a module of their own, which keeps their dependencies out of ours.
$(TOOLS)/buf: tools/buf/go.mod
	GOBIN=$(TOOLS) $(GO) -C tools/buf install tool
