.PHONY: test-python lint-python tools-python test-vllm

PYTHON ?= python3
RUFF_VERSION := 0.16.9
MYPY_VERSION := 2.3.0
PYTHON_TOOLS := $(TOOLS)/python-ruff$(RUFF_VERSION)-mypy$(MYPY_VERSION)
VLLM_ENV ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kvhaul/vllm-0.10.2

test-python: build ## test the Python package against real sidecars
	@if $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null; then \
		cd python && $(PYTHON) -m tests; \
	else \
		echo "SKIP the Python tests: they need $(PYTHON), 3.9 or later"; \
	fi

lint-python: export PATH := $(PYTHON_TOOLS)/bin:$(TOOLS):$(PATH)
lint-python: ## run ruff and mypy, from .tools/ or PATH
	@command -v ruff >/dev/null && command -v mypy >/dev/null || \
		{ echo "ruff or mypy is missing: run 'make tools-python'" >&2; exit 1; }
	cd python && ruff check --config pyproject.toml .. && ruff format --config pyproject.toml --check ..
	cd python && mypy kvhaul ../examples/vllm

tools-python: $(PYTHON_TOOLS)/bin/mypy ## install the pinned ruff and mypy into .tools/ with micromamba

$(PYTHON_TOOLS)/bin/mypy:
	micromamba create --yes --quiet --prefix $(PYTHON_TOOLS) --override-channels --channel conda-forge \
		python=3.11 ruff=$(RUFF_VERSION) mypy=$(MYPY_VERSION)

test-vllm: build ## install vLLM once (4 GB, with micromamba) and test the connector between real servers
	python/tests/real_vllm/install.sh $(VLLM_ENV)
	cd python && $(VLLM_ENV)/bin/python -m tests
	python/tests/real_vllm/run.sh $(VLLM_ENV) $(TESTS)
