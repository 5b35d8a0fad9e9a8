"""The torch copies, for every cache shape, on each device that is present."""

import itertools
import math
import unittest
from unittest import mock

from kvhaul import Arena
from tests.standin_engine import HAS_TORCH, vllm_config

if HAS_TORCH:
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    from kvhaul.vllm import _staging

LAYERS, BLOCKS, TOKENS, HEADS, SIZE = 3, 6, 4, 2, 8


def restrided(tensor, order):
    """The same values, with the axes laid out in memory in another order."""
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def packed(kv):
    return kv.permute(0, 2, 4, 3, 1, 5).flatten(4, 5)


def split(kv):
    return kv.unflatten(3, (2, -1)).flatten(2, 3)


# Each turns [layer, K or V, block, token, head, value] into one tensor of all layers' caches.
SHAPES = {
    "K and V first": lambda kv: kv,
    "K and V first, heads before tokens": lambda kv: restrided(kv, [0, 1, 2, 4, 3, 5]),
    "blocks first": lambda kv: kv.transpose(1, 2).contiguous(),
    "packed": lambda kv: packed(kv).contiguous(),
    "packed, tokens before heads": lambda kv: restrided(packed(kv), [0, 1, 3, 2, 4]),
    "packed, layers inside blocks": lambda kv: restrided(packed(kv), [1, 0, 2, 3, 4]),
    "packed, in smaller kernel blocks": lambda kv: packed(split(kv)).contiguous(),
}
MLA_SHAPES = {
    "latent": lambda kv: kv[:, 0, :, :, 0],
    "latent with a head axis": lambda kv: kv[:, 0].transpose(2, 3),
    "latent in smaller kernel blocks": lambda kv: split(kv)[:, 0, :, :, 0],
}


def staging(caches, backend="FLASH_ATTN", mla=False, cache_dtype="auto"):
    config = vllm_config()
    config.cache_config.cache_dtype = cache_dtype
    config.model_config.use_mla = mla
    config.model_config.get_head_size = lambda: SIZE
    config.model_config.get_num_kv_heads = lambda _: 1 if mla else HEADS
    return _staging.Staging(config, TOKENS, {f"layers.{n}": (backend, c) for n, c in enumerate(caches)})


@unittest.skipUnless(HAS_TORCH, "torch is not installed; `make test-vllm` runs these")
class Copies(unittest.TestCase):
    def check(self, shape, mla, dtype, device):
        size = (LAYERS, 1 if mla else 2, BLOCKS, TOKENS, 1 if mla else HEADS, SIZE)
        source, target = (torch.randint(1, 200, size).to(dtype) for _ in range(2))
        slot = (size[4], LAYERS, size[1], TOKENS, SIZE)
        arena = Arena(memoryview(bytearray(8 * math.prod(slot) * dtype.itemsize)), "")
        options = {"mla": mla, "cache_dtype": "fp8" if dtype == torch.uint8 else "auto"}
        slots = [2, 3, 7, 0]

        staging(shape(source.to(device)), **options).store(arena, [5, 0, 1, 3], slots)
        pool = torch.frombuffer(arena.buffer, dtype=dtype).view(8, *slot)
        self.assertTrue(torch.equal(pool[slots], source[:, :, [5, 0, 1, 3]].permute(2, 4, 0, 1, 3, 5)))

        caches = shape(target.clone().to(device))
        staging(caches, **options).load(arena, slots, [4, 2, 0, 1], 3 * TOKENS + 1)
        target[:, :, [4, 2, 0, 1]] = source[:, :, [5, 0, 1, 3]]
        target[:, :, 1, 1:] = 0
        self.assertTrue(torch.equal(caches.cpu(), shape(target)))

    def test_every_shape_has_the_same_bytes_in_the_pool_and_gets_them_back(self):
        devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
        for (name, shape), dtype, device, batch in itertools.product(
            {**SHAPES, **MLA_SHAPES}.items(),
            (torch.float32, torch.bfloat16, torch.uint8),
            devices,
            (1, 2500, 1 << 20),
        ):
            with (
                self.subTest(name, dtype=dtype, device=device),
                mock.patch.object(_staging, "_BATCH_BYTES", batch),
            ):
                self.check(shape, name in MLA_SHAPES, dtype, device)

    def test_a_load_allocates_nothing_on_the_device(self):
        class Allocations(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                result = operator(*args, **(kwargs or {}))
                if result.is_meta and not any(r.alias_info for r in operator._schema.returns):
                    made.append(operator)
                return result

        made = []
        copies = staging([torch.zeros(BLOCKS, HEADS, TOKENS, 2 * SIZE, device="meta")])
        arena = Arena(memoryview(bytearray(2 * HEADS * TOKENS * 2 * SIZE * 4)), "")
        with Allocations():
            copies.load(arena, [0, 1], [4, 2], 2 * TOKENS)
        self.assertEqual(made, [])

    def test_what_cannot_be_read_with_certainty_is_refused_by_name(self):
        good = torch.zeros(BLOCKS, HEADS, TOKENS, 2 * SIZE)
        for words, caches, options in [
            ("backend CPU_ATTN", [good], {"backend": "CPU_ATTN"}),
            (r"shape \(6, 2, 4, 20\)", [good, torch.zeros(BLOCKS, HEADS, TOKENS, 20)], {}),
            (r"shape \(2, 2, 4, 2, 8\)", [torch.zeros(2, 2, TOKENS, HEADS, SIZE)], {}),
            ("differ in type", [good, good.half()], {}),
            ("type list", [[good]], {}),
            ("type nvfp4", [good.byte()], {"cache_dtype": "nvfp4"}),
        ]:
            with self.subTest(words), self.assertRaisesRegex(ValueError, words):
                staging(caches, **options)
