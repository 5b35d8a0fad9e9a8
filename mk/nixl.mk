.PHONY: test-nixl test-nixl-wheel test-rdma bench-nixl

# Over TCP, UCX 1.22 aborts a source whose reader dies, so that one check cannot pass there.
test-nixl: ## test the nixl plugin on the real NIXL, and fail if that is not installed
	$(GO) test $(RACE) -count=1 ./plugins/nixl -need-nixl -skip 'TestRealConformance/tcp/reader-killed'

test-nixl-wheel: install-vllm ## the part of test-nixl that CI runs: all but conformance over TCP, on NIXL's wheel
	VIRTUAL_ENV=$(VLLM_ENVS)/vllm-$(VLLM_NEWEST) $(PURE_GO) test -count=1 ./plugins/nixl -need-nixl -run TestReal -skip TestRealConformance/tcp

test-rdma: ## test the nixl plugin over Soft-RoCE in QEMU (needs NIXL; see CONTRIBUTING.md)
	CGO_ENABLED=0 $(GO) build -o $(TOOLS)/rdma/ ./cmd/kvhaul ./cmd/kvhaul-plugin-nixl
	CGO_ENABLED=0 $(GO) test -c -o $(TOOLS)/rdma/nixl.test ./plugins/nixl
	plugins/nixl/testdata/rdma/boot.sh $(TOOLS)/rdma $(TOOLS)/rdma/nixl.test \
		-test.v -test.run '^TestRDMA' -rdma-guest -need-nixl -bin $(TOOLS)/rdma

bench-nixl: ## compare a pull through the nixl plugin with NIXL used directly
	$(GO) test ./plugins/nixl -need-nixl -run '^$$' -bench PullAgainstDirect -benchtime 9x
