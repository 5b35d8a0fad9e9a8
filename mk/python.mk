.PHONY: test-python test-vllm test-vllm-short soak-vllm test-gpu install-vllm bench-vllm bench-client bench-staging demo-vllm
.PHONY: test-sglang soak-sglang bench-sglang install-sglang test-newest fuzz-engines

PYTHON ?= python3
VLLM_ENVS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kvhaul
VLLM_NEWEST := 0.36.0
VLLM ?= $(VLLM_NEWEST) 0.32.0
SGLANG ?= 1.0.1
SGLANG_ENV = $(VLLM_ENVS)/sglang-$(SGLANG)

test-python: build ## test the Python package against real sidecars
	@if $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null; then \
		cd python && $(PYTHON) -m tests; \
	else \
		echo "SKIP the Python tests: they need $(PYTHON), 3.9 or later"; \
	fi

test-vllm: build ## install two versions of vLLM once (14 GB) and test the connector between real servers
	set -e; for version in $(VLLM); do \
		PYTHON=$(PYTHON) python/tests/real_vllm/install.sh $$version $(VLLM_ENVS)/vllm-$$version; \
		python/tests/real_vllm/run.sh $$version $(VLLM_ENVS)/vllm-$$version $(TESTS); \
	done

fuzz-engines: ## fuzz what the connectors read from clients, peers and their settings, 25 times as long as the tests do
	KVHAUL_FUZZ=25 $(MAKE) test-python test-vllm VLLM=$(VLLM_NEWEST) TESTS='-k Forging'

test-vllm-short: ## the part of test-vllm that CI runs: staging, the scheduler and one real handover, on the newest vLLM
	$(MAKE) test-vllm VLLM=$(VLLM_NEWEST) TESTS='-k test_staging -k test_copier -k tests.test_transfers -k test_simulated -k test_scheduler -k BehindTheRouter.test_over_shm'

soak-vllm: build install-vllm ## send real servers mixed traffic with aborts, kills and new weights, for half an hour (or MINUTES=N)
	python/tests/real_vllm/run.sh $(VLLM_NEWEST) $(VLLM_ENVS)/vllm-$(VLLM_NEWEST) --soak $(or $(MINUTES),30)

test-gpu: build ## run the simulated device's tests on a real one, and time the copies; PYTHON needs torch and numpy
	cd python && export KVHAUL_TEST_GPU=1 && $(PYTHON) -m tests tests.test_staging tests.test_copier tests.test_transfers \
		&& $(PYTHON) -m tests.bench_device

install-vllm: ## install the newest vLLM, vllm-router and NIXL, once (7 GB)
	@PYTHON=$(PYTHON) examples/vllm/install.sh $(VLLM_ENVS)/vllm-$(VLLM_NEWEST)

bench-vllm: build install-vllm ## time a handover between real servers, beside NixlConnector (BENCH='--rounds 3' is quicker)
	python/tests/real_vllm/run.sh $(VLLM_NEWEST) $(VLLM_ENVS)/vllm-$(VLLM_NEWEST) --bench $(BENCH)

bench-client: build ## time the Python client's calls, and what is left of a pull when an open offer is completed
	cd python && $(PYTHON) -m tests.bench_client

bench-staging: install-vllm ## time the connector's copies to and from its pool against memcpy
	cd python && $(VLLM_ENVS)/vllm-$(VLLM_NEWEST)/bin/python -m tests.bench_staging

demo-vllm: build install-vllm ## serve a model from vLLM prefill and decode servers, and kill one on the way
	@examples/vllm/demo.sh $(VLLM_ENVS)/vllm-$(VLLM_NEWEST)

install-sglang: ## install SGLang, its router and Mooncake, once (7 GB)
	@PYTHON=$(PYTHON) python/tests/real_sglang/install.sh $(SGLANG) $(SGLANG_ENV)

test-sglang: build install-sglang ## test the SGLang backend between real servers (TESTS='-k NAME' picks some)
	python/tests/real_sglang/run.sh $(SGLANG_ENV) $(TESTS)

soak-sglang: build install-sglang ## the same as soak-vllm, on SGLang
	python/tests/real_sglang/run.sh $(SGLANG_ENV) --soak $(or $(MINUTES),30)

bench-sglang: build install-sglang ## time handovers and failures between real servers, beside mooncake_tcp
	python/tests/real_sglang/run.sh $(SGLANG_ENV) --bench $(BENCH)

newest = $(or $(shell $(PYTHON) -m pip index versions $(1) 2>/dev/null | sed -n '1s/.*(\(.*\))/\1/p'),$(error pip finds no release of $(1)))

test-newest: ## install whichever releases of vLLM and SGLang are newest, and try the connectors on them
	$(MAKE) test-vllm VLLM=$(call newest,vllm) TESTS='-k test_release -k BehindTheRouter'
	$(MAKE) test-sglang SGLANG=$(call newest,sglang) TESTS='-k test_release -k BehindTheRouter'
