"""Models that need a GPU's kernels. Their caches are real, and so is all else but the model (weightless.py).

Each prompt goes through a pair with kvhaul and one with Mooncake. Their decoders must then hold the same
bytes.
"""

import itertools
import json
import unittest

from tests import published
from tests.programs import tiny_models
from tests.real_sglang.fleet import Case
from tests.real_sglang.servers import HAS_MOONCAKE, Pair, folder, prompt

WEIGHTLESS = {"KVHAUL_TEST_BEFORE": "import tests.real_sglang.weightless as w; w.supply()"}
ARGUMENTS = (
    "--load-format",
    "dummy",
    "--dtype",
    "bfloat16",
    "--max-total-tokens",
    4096,
    "--skip-tokenizer-init",
)
DRAFT = ("--speculative-algorithm", "EAGLE", "--speculative-num-steps", 1)
DRAFT += ("--speculative-eagle-topk", 1, "--speculative-num-draft-tokens", 2)
CONTEXT = ("--tp", 2, "--attn-cp-size", 2, "--enable-prefill-cp", "--cp-strategy", "interleave")
V4 = ({"kv", "swa", "c128_state"}, "--swa-full-tokens-ratio", 1, "--max-running-requests", 2)
_serials = itertools.count()


def held(decode):
    notes = sorted(decode.steps.parent.glob(f"{decode.steps.stem}.cache.*"))
    caches = [json.loads(note.read_text()) for note in notes]
    for note in notes:
        note.unlink()
    return caches


@unittest.skipUnless(HAS_MOONCAKE, "Mooncake needs libibverbs")
class Published(Case):
    maxDiff = 0

    def pairs(self, model, *both, prefill=(), decode=()):
        name, roles = (
            model(tiny_models(folder())),
            {"prefill": ("--chunked-prefill-size", 1024, *prefill), "decode": decode},
        )
        options = {"model": name, "env": WEIGHTLESS}
        servers = [
            self.own(f"published-{next(_serials)}", role, *ARGUMENTS, *both, *own, backend=backend, **options)
            for backend in ("kvhaul", "mooncake_tcp")
            for role, own in roles.items()
        ]
        return Pair(*servers[:2]), Pair(*servers[2:])

    def assert_moves_as_mooncake(self, model, kinds, *both, **layouts):
        """`kinds` are all that the cache has."""
        pairs = self.pairs(model, *both, **layouts)
        for tokens in map(prompt, (3, 256, 301, 1303)):
            ours, theirs = ((pair.generate(tokens, new=2), held(pair.decode)) for pair in pairs)
            self.assertEqual(ours[0], theirs[0])
            for a, b in zip(ours[1], theirs[1], strict=True):
                self.assertEqual(
                    {name: (a[name], b[name]) for name in b if a[name] != b[name]}, {}, len(tokens)
                )
        for rank in ours[1]:
            self.assertEqual({name.split()[0] for name, (count, _) in rank.items() if count}, kinds)
        self.assertTrue(ours[1])

    def test_glm_5(self):
        self.assert_moves_as_mooncake(published.glm_5, {"kv", "dsa"}, "--kv-cache-dtype", "bfloat16")

    def test_glm_5_with_shared_indexers_and_a_draft(self):
        self.assert_moves_as_mooncake(published.glm_5_shared, {"kv", "dsa"}, *DRAFT, prefill=("--tp", 2))

    def test_glm_5_in_stages_with_a_draft_in_the_decoder_alone(self):
        self.assert_moves_as_mooncake(
            published.glm_5_shared, {"kv", "dsa"}, prefill=("--pp-size", 2), decode=DRAFT
        )

    def test_glm_5_with_context_parallelism(self):
        self.assert_moves_as_mooncake(published.glm_5_shared, {"kv", "dsa"}, prefill=CONTEXT)

    def test_glm_5_next(self):
        states = (
            "--max-running-requests",
            1,
            "--max-mamba-cache-size",
            2,
            "--disable-radix-cache",
            "--disable-multimodal",
        )
        self.assert_moves_as_mooncake(published.glm_5_next, {"kv", "dsa", "dsa_tail", "mamba"}, *states)

    def test_deepseek_v4(self):
        self.assert_moves_as_mooncake(published.deepseek_v4, *V4, decode=("--tp", 2))

    def test_deepseek_v4_with_a_draft(self):
        self.assert_moves_as_mooncake(published.deepseek_v4, *V4, *DRAFT)

    def test_deepseek_v4_with_a_draft_in_the_decoder_alone_fails_with_both(self):
        # A draft makes its rings of states longer.
        ours, theirs = self.pairs(published.deepseek_v4, *V4[1:], decode=DRAFT)
        self.assert_fails(
            ours.decode, ours.send(prompt())[1], "incompatible: .*swa is 32768 here and 16384 there"
        )
        with self.assertRaises(ConnectionError):
            theirs.generate(prompt())

    def test_deepseek_v4_in_stages(self):
        self.assert_moves_as_mooncake(published.deepseek_v4, *V4, prefill=("--pp-size", 2))

    def test_minimax_m3(self):
        self.assert_moves_as_mooncake(published.minimax_m3, {"kv", "minimax_index_k", "minimax_dense_kv"})
