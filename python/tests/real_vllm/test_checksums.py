"""vLLM's own checksums, which it computes from its cache on both sides, over kvhaul's loads."""

import unittest

from tests.programs import Failed
from tests.real_vllm.fleet import Case, prompt
from tests.real_vllm.servers import SERIES

# vLLM allows them only on a GPU, but its kernel runs in Triton's interpreter.
ON_A_CPU = """
from vllm.distributed.kv_transfer.kv_checksum import checksum
checksum.kv_checksum_platform_supported = lambda: True
"""


@unittest.skipIf(SERIES < (0, 36), "vLLM has them since 0.36")
class Checksums(Case):
    def check(self, model, groups, **decoding):
        """Under the policy `fail`, a load that vLLM finds wrong or cannot verify fails its request."""
        options = {"model": model, "blocks": 1024, "checksums": True, "env": {"KVHAUL_TEST_BEFORE": ON_A_CPU}}
        options["settings"] = {"timeouts": {"start": "60s", "stall": "5s"}}
        self.alone = self.own(f"unchecked-{model}", model=model, blocks=1024)
        prefill = self.own(f"checked-{model}-prefill", "tcp", **options)
        decode = self.own(f"checked-{model}-decode", "tcp", **options, **decoding)
        for length in (3, 16, 17, 70):
            with self.subTest(length=length):
                self.assert_hands_over(prefill, decode, length)
        for group in groups:
            tokens = prompt(7)  # All of it is in the last block.
            with self.subTest(group), self.logged(decode, "KV checksum mismatch"), decode.leaving_out(group):
                self.assertRaises(Failed, decode.complete, tokens, prefill.prefill(tokens))
        self.assertNotRegex(decode.log.read_text(), "not verified|not covered")
        return prefill, decode

    def test_full_attention_between_unequal_ranks(self):
        prefill, decode = self.check("model", ["kv"], tp=2)
        tokens = prompt()
        params = prefill.prefill(tokens)
        for salt, run in (("read", 1), ("spent", len(tokens))):  # An offer that is gone is no mismatch.
            self.assert_right(decode.complete(tokens, params, cache_salt=salt), tokens, run)

    def test_a_window(self):
        self.check("gemma3", ["window40"])

    def test_states(self):
        self.check("granite4", ["mamba.b", "mamba.state"])
