.PHONY: test-conformance test-quic

# The plugin under test is a program of its own, which the race detector would not see into.
# examples/transport is a module of its own, as a vendor's is. Its first example is the tcp plugin's code
# under another name, so it gets only a few checks, as does QUIC, which is slow.
test-conformance: ## test the conformance suite, and run it on shm, tcp and the examples
	$(PURE_GO) test -count=1 ./sdk/conformance ./internal/conformance
	$(PURE_GO) -C examples/transport test -count=1 ./queue
	$(PURE_GO) -C examples/transport test -count=1 . ./quic \
		-run 'Conformance/^(start|options|read|advertise-host|fragments|cuts-twice|cancel-twice|held-dials|wrong-key)$$'

test-quic: ## run all of the conformance suite on the QUIC example (five minutes)
	$(PURE_GO) -C examples/transport test -count=1 -timeout 30m ./quic
