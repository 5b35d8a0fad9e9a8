"""The torch copies, for every cache shape, on each device that is present."""

import functools
import importlib.util
import itertools
import math
import unittest
from types import SimpleNamespace as Fields
from unittest import mock

from kvhaul._engine.lanes import Lane, Shard, Span
from kvhaul._engine.pool import Pool

HAS_TORCH = importlib.util.find_spec("torch") is not None
if HAS_TORCH:
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    from kvhaul._engine import staging
    from kvhaul.vllm import _groups, _layout

LAYERS, BLOCKS, TOKENS, HEADS, SIZE = 3, 6, 4, 2, 8


def restrided(tensor, order):
    """The same values, with the axes laid out in memory in another order."""
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def packed(kv):
    return kv.permute(0, 2, 4, 3, 1, 5).flatten(4, 5)


def split(kv):
    return kv.unflatten(3, (2, -1)).flatten(2, 3)


FOLDED = "heads folded into the values"
# Each turns [layer, K or V, block, token, head, value] into one tensor of all layers' caches.
SHAPES = {
    **{
        f"packed, {name}": lambda kv, name=name: restrided(packed(kv), list(map("LBHNC".index, name)))
        for name in ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")
    },
    FOLDED: lambda kv: kv.transpose(1, 2).flatten(4, 5),
    "packed, in smaller kernel blocks": lambda kv: packed(split(kv)).contiguous(),
}
MLA_SHAPES = {
    "latent": lambda kv: kv[:, 0].transpose(2, 3),
    "latent in smaller kernel blocks": lambda kv: split(kv)[:, 0].transpose(2, 3),
}


def read(caches, backend="FLASH_ATTN", mla=False, form="", block_size=TOKENS, variant="", **layer):
    geometry, lane = (
        _layout.Geometry(1 if mla else HEADS, HEADS, SIZE, 1 if mla else 2),
        Lane.full(block_size),
    )
    pieces = []
    for n, cache in enumerate(caches):
        described = _layout.Layer(cache, geometry, backend, **layer)
        kind, view = _layout.read(described, lane, form, "fp8")
        pieces.append(_groups.Piece(_groups.Member(f"layers.{n}", kind, f"{backend}/{variant}"), view, 0))
    layout = _groups.assemble(pieces, [[piece.member for piece in pieces]], 0, Pool([lane], 1, 1), Shard())
    return Fields(group=layout.groups[0], staging=layout.groups[0].staging, format=layout.config[0]["format"])


def noise(size, dtype):
    """Any bits, NaNs among them."""
    return torch.randint(0, 256, (*size[:-1], size[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


def same(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def empty_arena(layers=LAYERS):
    return memoryview(bytearray(8 * layers * 2 * TOKENS * HEADS * SIZE * 4))


def pool(arena, layout, size, dtype):
    """Views the arena, by the order in the sidecar's config, as [layer, K or V, slot, token, head, value]."""
    axes = ["layer", "kv", "block", "token", "head"]
    sizes = {**dict(zip(axes, size)), "block": 8}
    shape = [*(sizes[axis] for axis in layout.staging.order), SIZE]
    slots = torch.frombuffer(arena, dtype=dtype, count=math.prod(shape)).view(shape)
    return slots.permute(*map(layout.staging.order.index, axes), 5)


def writes(action):
    """Returns the results of the operators that `action` ran, other than views."""
    results = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if not operator.is_view:
                results.append(result)
            return result

    with Recorder():
        action()
    return results


@unittest.skipUnless(HAS_TORCH, "torch is not installed; `make test-vllm` runs these")
class Copies(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)

    def test_by_ranges_of_blocks(self):
        with mock.patch.object(staging, "_LONG_RUN", 1):
            for name in {**SHAPES, **MLA_SHAPES}:
                with self.subTest(name):
                    self.check(name, torch.bfloat16, "cpu")

    def test_with_heads_last(self):
        with mock.patch.object(_groups, "Staging", functools.partial(staging.Staging, heads_last=True)):
            for name, on_host in itertools.product(SHAPES, (True, False)):
                with self.subTest(name), mock.patch.object(staging, "_on_host", lambda _, is_=on_host: is_):
                    self.check(name, torch.bfloat16, "cpu")

    def check(self, name, dtype, device):
        mla, shape = name in MLA_SHAPES, {**SHAPES, **MLA_SHAPES}[name]
        size = (LAYERS, 1 if mla else 2, BLOCKS, TOKENS, 1 if mla else HEADS, SIZE)
        source, target = noise(size, dtype), noise(size, dtype)
        arena, slots, options = empty_arena(), [2, 3, 7, 0], {"mla": mla, "heads_folded": name == FOLDED}

        layout = read(shape(source.to(device)), **options)
        layout.staging.store(arena, [[5, 0, 1, 3]], slots)
        self.assertTrue(same(pool(arena, layout, size, dtype)[:, :, slots], source[:, :, [5, 0, 1, 3]]))

        caches = shape(target.clone().to(device))
        read(caches, **options).staging.load(arena, slots, [[4, 2, 0, 1]], 2, 3 * TOKENS + 1)
        target[:, :, [4, 2, 0, 1]] = source[:, :, [5, 0, 1, 3]]
        target[:, :, 4, :2] = target[:, :, 1, 1:] = 0
        self.assertTrue(same(caches.cpu(), shape(target)))

    def test_every_shape_has_its_bytes_where_the_sidecar_expects_them_and_gets_them_back(self):
        # With a batch size, a cache goes through a buffer as on a device, even if it is in host memory.
        ways = [
            ("cpu", None),
            *itertools.product(["cpu", "cuda"][: 1 + torch.cuda.is_available()], (1, 2500, 1 << 20)),
        ]
        for name, dtype, (device, batch) in itertools.product(
            {**SHAPES, **MLA_SHAPES}, (torch.float32, torch.bfloat16, torch.uint8), ways
        ):
            with (
                self.subTest(name, dtype=dtype, device=device, batch=batch),
                mock.patch.multiple(staging, _BATCH_BYTES=batch, _on_host=lambda _, b=batch: not b),
            ):
                self.check(name, dtype, device)

    def test_host_memory_is_copied_straight_between_the_cache_and_the_pool(self):
        caches, arena = torch.zeros(LAYERS, BLOCKS, HEADS, TOKENS, 2 * SIZE), empty_arena()
        copies = read(caches).staging
        in_pool = torch.frombuffer(arena, dtype=torch.uint8)
        for action, destination in (
            (lambda: copies.store(arena, [[4, 2]], [0, 1]), in_pool),
            (lambda: copies.load(arena, [0, 1], [[4, 2]]), caches),
        ):
            storages = [result.untyped_storage().data_ptr() for result in writes(action)]
            self.assertEqual(storages, [destination.data_ptr()], "one call for all layers")

    def test_layers_may_lie_anywhere(self):
        size, blocks, slots = (5, 2, BLOCKS, TOKENS, HEADS, SIZE), [5, 0, 1, 3, 2], [2, 3, 7, 0, 1]
        for order, apart in itertools.product(([0, 1, 2], [4, 2, 0], [0, 1, 3]), (False, True)):
            source, target, arena = noise(size, torch.float32), torch.zeros(size), empty_arena()
            caches, loaded = packed(source).contiguous(), packed(target).contiguous()
            layout = read([caches[n].clone() if apart else caches[n] for n in order])
            layout.staging.store(arena, [blocks], slots)
            read([loaded[n] for n in order]).staging.load(arena, slots, [blocks])
            staged = pool(arena, layout, (3, *size[1:]), torch.float32)
            self.assertTrue(same(staged[:, :, slots], source[order][:, :, blocks]))
            self.assertTrue(same(loaded[order][:, blocks], caches[order][:, blocks]))

    def test_a_load_allocates_nothing_on_the_device(self):
        class Allocations(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                result = operator(*args, **(kwargs or {}))
                if not any(r.alias_info for r in operator._schema.returns) and result.is_meta:
                    made.append(operator)
                return result

        made = []
        copies = read([torch.zeros(BLOCKS, HEADS, TOKENS, 2 * SIZE, device="meta")]).staging
        with Allocations():
            copies.load(empty_arena(), [0, 1], [[4, 2]])
        self.assertEqual(made, [])

    def test_a_rearranged_block_moves_whole_and_each_head_by_itself(self):
        # How each backend's kernels see the memory of [block, ...], with the head's axis.
        for backend, shape, kernel_view, head_axis in (
            ("CPU_ATTN", (HEADS, TOKENS, 2 * SIZE), (HEADS, -1), 1),
            ("ROCM_ATTN", (2, TOKENS, HEADS * SIZE), (2, HEADS, -1), 2),
        ):
            with self.subTest(backend):
                source, target = (noise((BLOCKS, *shape), torch.float32) for _ in range(2))
                arena, options = empty_arena(1), {"backend": backend, "heads_folded": backend == "ROCM_ATTN"}
                read([source], **options).staging.store(arena, [[5, 1]], [0, 1])
                by_head = source.view(BLOCKS, *kernel_view).movedim(head_axis, 1).flatten(2)
                in_pool = torch.frombuffer(arena, dtype=torch.float32).view(8, HEADS, -1)
                self.assertTrue(same(in_pool[:2], by_head[[5, 1]]))

                group, span = read([target], **options).group, Span(1, TOKENS + 1, [0, 1])
                self.assertEqual(group.part(span), {"blocks": [0, 1], "tokens": 2 * TOKENS, "skip_tokens": 0})
                group.load(arena, span, [[2, 3]])
                self.assertTrue(same(target[[2, 3]], source[[5, 1]]))

    def test_all_that_decides_an_arrangement_must_be_agreed_on(self):
        caches = [torch.zeros(BLOCKS, HEADS, TOKENS, 2 * SIZE)]
        self.assertEqual(read(caches).format, "")
        self.assertEqual(read(caches, "NEW", form="plain").format, "")
        self.assertEqual(
            read(caches, "CPU_ATTN", variant="amx").format, "arrangement=CPU_ATTN/amx block_size=4"
        )
        self.assertEqual(
            read(caches, "NEW", form="opaque", variant="1", block_size=8).format,
            "arrangement=NEW/1 block_size=8 kernel_block_size=4",
        )

    def test_layers_go_by_number(self):
        caches = [torch.full((BLOCKS, HEADS, TOKENS, 2 * SIZE), float(n)) for n in range(12)]
        layout, arena = read(caches), empty_arena(12)
        layout.staging.store(arena, [[0]], [0])
        slots = pool(arena, layout, (12, 2, BLOCKS, TOKENS, HEADS), torch.float32)
        self.assertEqual(slots[:, 0, 0, 0, 0, 0].tolist(), [*range(12)])

    def test_what_cannot_be_read_with_certainty_is_not_read(self):
        good = torch.zeros(BLOCKS, HEADS, TOKENS, 2 * SIZE)
        for words, caches, options in [
            ("backend NEW", [good], {"backend": "NEW"}),
            ("plain.* with CPU_ATTN", [good], {"backend": "CPU_ATTN", "form": "plain"}),
            (r"shape \(6, 2, 4, 20\)", [good, torch.zeros(BLOCKS, HEADS, TOKENS, 20)], {}),
            (r"shape \(2, 2, 4, 2, 8\)", [torch.zeros(2, 2, TOKENS, HEADS, SIZE)], {}),
            (
                "shape .* of ROCM_ATTN",
                [torch.zeros(2, BLOCKS, TOKENS, HEADS, SIZE)],
                {"backend": "ROCM_ATTN"},
            ),
            ("differ in type, device or shape", [good, good[1:]], {}),
        ]:
            with self.subTest(words), self.assertRaisesRegex(ValueError, words):
                read(caches, **options)
        self.assertRaisesRegex(ValueError, "type nvfp4", _layout.dtype_name, torch.uint8, "nvfp4")
        self.assertEqual(_layout.dtype_name(torch.uint8, "fp8"), "fp8_e4m3")
