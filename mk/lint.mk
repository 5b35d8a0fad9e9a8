.PHONY: lint lint-go lint-python linters

GOLANGCI_VERSION := 2.12.2
RUFF_VERSION := 0.16.9
MYPY_VERSION := 2.3.0
LINTERS := $(TOOLS)/golangci$(GOLANGCI_VERSION)-ruff$(RUFF_VERSION)-mypy$(MYPY_VERSION)

lint: lint-go lint-python ## run the linters, from .tools/ or PATH

lint-go lint-python: export PATH := $(LINTERS)/bin:$(PATH)
need = @command -v $(1) >/dev/null || { echo "$(1) is missing: run 'make linters'" >&2; exit 1; }

lint-go:
	$(call need,golangci-lint)
	$(GO) vet ./...
	GOARCH=arm64 $(GO) vet ./plugins/shm ./plugins/tcp # the portable twins of the assembly
	$(GO) -C examples/transport vet ./...
	golangci-lint run ./...
	cd examples/transport && golangci-lint run ./...

lint-python:
	$(call need,ruff)
	$(call need,mypy)
	cd python && ruff check --config pyproject.toml .. && ruff format --config pyproject.toml --check ..
	cd python && mypy kvhaul ../examples/vllm

linters: $(LINTERS)/bin/mypy ## install the pinned golangci-lint, ruff and mypy into .tools/ with micromamba

$(LINTERS)/bin/mypy:
	micromamba create --yes --quiet --prefix $(LINTERS) --override-channels --channel conda-forge \
		golangci-lint=$(GOLANGCI_VERSION) python=3.11 ruff=$(RUFF_VERSION) mypy=$(MYPY_VERSION)
