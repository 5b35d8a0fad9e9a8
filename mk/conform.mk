# examples/transport is a module of its own, as a vendor's is, so ./... does not reach it.
.PHONY: test-example

# The plugin under test is a program of its own, which the race detector would not see into.
test-example: ## run the conformance suite on examples/transport
	$(PURE_GO) -C examples/transport test -count=1 ./...
