"""Models that need a GPU's kernels. Their caches are real, and so is all else but the model's forward pass.

Each prompt goes through a pair of servers with kvhaul and a pair with NixlConnector.
"""

import itertools
import json
import unittest

import torch

from tests import published
from tests.programs import tiny_models
from tests.real_vllm.fleet import Case, folder, prompt
from tests.real_vllm.servers import SERIES

NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
BEFORE = {"KVHAUL_TEST_BEFORE": "import tests.real_vllm.weightless_worker as w; w.keep_block_size()"}
_numbers = itertools.count(5600)


def held(prefill, decode, tokens):
    """Returns how many tokens the decoder has loaded, and its pages by their layers, places and sizes."""
    params = json.loads(prefill.read(prefill.send_prefill(tokens, logprobs=None)))["kv_transfer_params"]
    decode.read(decode.send(tokens, params, logprobs=None))
    note = decode.steps.with_suffix(".cache")
    try:
        return torch.load(note)
    finally:
        note.unlink()


@unittest.skipIf(SERIES < (0, 36), "the stand-in for a GPU's worker is written for vLLM 0.36")
class Published(Case):
    maxDiff = 3000

    def server(self, model, backend, arguments, ours, **options):
        number = next(_numbers)
        server = self.own(
            f"published-{number}",
            *(["tcp"] if ours else []),
            model=model(tiny_models(folder())),
            dtype="bfloat16",
            settings={"cache_form": "", "pool_tokens": 1536},
            env={**BEFORE, "KVHAUL_TEST_BACKEND": backend, "VLLM_NIXL_SIDE_CHANNEL_PORT": str(number)},
            arguments=(
                *("--worker-cls", "tests.real_vllm.weightless_worker.Worker", "--load-format", "dummy"),
                *("--skip-tokenizer-init", "--max-num-batched-tokens", 512, *arguments),
                *(() if ours else ("--kv-transfer-config", json.dumps(NIXL))),
            ),
            **options,
        )
        server.warm = True
        return server

    def assert_moves_as_nixl(self, model, backend, *arguments, by_tokens=(), **options):
        """Of the layers whose names end as in `by_tokens`, kvhaul moves no more of a page than was loaded."""
        servers = [
            self.server(model, backend, arguments, ours, **options) for ours in (True, True, False, False)
        ]
        for server in servers:
            server.ready()
        for tokens in map(prompt, (3, 257, 301, 1303)):
            ours, theirs = held(*servers[:2], tokens), held(*servers[2:], tokens)
            self.assertEqual((ours[0], theirs[0]), (len(tokens) - 1,) * 2)
            needed = [key for key in theirs[1] if key[1] * key[2] < ours[0]]
            for name, place, size in needed:
                tokens_in_page = ours[0] - place * size if name.endswith(by_tokens) else None
                a, b = (pages[name, place, size][:, :, :tokens_in_page] for _, pages in (ours, theirs))
                self.assertTrue(
                    b.all() and torch.equal(a, b), f"page {place} of {name}, of {len(tokens)} tokens"
                )
            self.assertEqual({key[0] for key in needed}, {key[0] for key in ours[1]})

    def test_deepseek_v4(self):
        self.assert_moves_as_nixl(
            published.deepseek_v4, "FLASHMLA_SPARSE", "--kv-cache-dtype", "fp8", block_size=256, blocks=700
        )

    def test_glm_5(self):
        self.assert_moves_as_nixl(
            published.glm_5, "FLASHMLA_SPARSE", "--kv-cache-dtype", "fp8_ds_mla", block_size=64, blocks=32
        )

    def test_minimax_m3(self):
        self.assert_moves_as_nixl(
            published.minimax_m3, "FLASH_ATTN", by_tokens=("self_attn.attn",), block_size=128, blocks=16
        )
