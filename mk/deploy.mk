.PHONY: test-deployment

PROMETHEUS_VERSION := 2.34.0
PROMETHEUS := $(TOOLS)/prometheus$(PROMETHEUS_VERSION)

test-deployment: $(PROMETHEUS)/bin/promtool ## check the alerts and the dashboard with promtool, and the manifests with Kubernetes' own code
	PATH="$(PROMETHEUS)/bin:$$PATH" $(PURE_GO) test -count=1 ./examples -run Promtool
	$(PURE_GO) -C tools/kubernetes test -count=1 .

$(PROMETHEUS)/bin/promtool:
	micromamba create --yes --quiet --prefix $(PROMETHEUS) --override-channels --channel conda-forge prometheus=$(PROMETHEUS_VERSION)
