.PHONY: test-python test-vllm

PYTHON ?= python3
VLLM_ENV ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kvhaul/vllm-0.10.2

test-python: build ## test the Python package against real sidecars
	@if $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null; then \
		cd python && $(PYTHON) -m tests; \
	else \
		echo "SKIP the Python tests: they need $(PYTHON), 3.9 or later"; \
	fi

test-vllm: build ## install vLLM once (4 GB, with micromamba) and test the connector between real servers
	python/tests/real_vllm/install.sh $(VLLM_ENV)
	cd python && $(VLLM_ENV)/bin/python -m tests
	python/tests/real_vllm/run.sh $(VLLM_ENV) $(TESTS)
