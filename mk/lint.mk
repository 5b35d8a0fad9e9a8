.PHONY: lint lint-go lint-python linters

GOLANGCI_VERSION := 2.12.2
RUFF_VERSION := 0.16.9
MYPY_VERSION := 2.3.0
LINTERS := $(TOOLS)/golangci$(GOLANGCI_VERSION)-ruff$(RUFF_VERSION)-mypy$(MYPY_VERSION)

lint: lint-go lint-python ## run the linters, from .tools/ or PATH

lint-go lint-python: export PATH := $(LINTERS)/bin:$(PATH)
lint-go: export CGO_ENABLED := 0
# Cached findings name the checkout that they were made in, and are wrong for any other.
lint-go: export GOLANGCI_LINT_CACHE := $(TOOLS)/golangci-cache
need = @command -v $(1) >/dev/null || { echo "$(1) is missing: run 'make linters'" >&2; exit 1; }

lint-go:
	$(call need,golangci-lint)
	$(GO) vet ./...
	$(GO) -C examples/transport vet ./...
	$(GO) -C tools/kubernetes vet ./...
	golangci-lint run ./...
	cd tools/kubernetes && golangci-lint run ./...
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
