.PHONY: test-python test-vllm test-vllm-short install-vllm bench-staging demo-vllm

PYTHON ?= python3
VLLM_ENVS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kvhaul
VLLM_NEWEST := 0.35.0
VLLM ?= $(VLLM_NEWEST) 0.32.0 0.10.2

test-python: build ## test the Python package against real sidecars
	@if $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null; then \
		cd python && $(PYTHON) -m tests; \
	else \
		echo "SKIP the Python tests: they need $(PYTHON), 3.9 or later"; \
	fi

test-vllm: build ## install three versions of vLLM once (18 GB) and test the connector between real servers
	set -e; for version in $(VLLM); do \
		PYTHON=$(PYTHON) python/tests/real_vllm/install.sh $$version $(VLLM_ENVS)/vllm-$$version; \
		python/tests/real_vllm/run.sh $$version $(VLLM_ENVS)/vllm-$$version $(TESTS); \
	done

test-vllm-short: ## the part of test-vllm that CI runs: staging, the scheduler and one real handover, on the newest vLLM
	$(MAKE) test-vllm VLLM=$(VLLM_NEWEST) TESTS='-k test_staging -k test_scheduler -k BehindTheRouter.test_over_shm'

install-vllm: ## install the newest vLLM, vllm-router and NIXL, once (7 GB)
	@PYTHON=$(PYTHON) examples/vllm/install.sh $(VLLM_ENVS)/vllm-$(VLLM_NEWEST)

bench-staging: install-vllm ## time the connector's copies to and from its pool against memcpy
	cd python && $(VLLM_ENVS)/vllm-$(VLLM_NEWEST)/bin/python -m tests.bench_staging

demo-vllm: build install-vllm ## serve a model from vLLM prefill and decode servers, and kill one on the way
	@examples/vllm/demo.sh $(VLLM_ENVS)/vllm-$(VLLM_NEWEST)
