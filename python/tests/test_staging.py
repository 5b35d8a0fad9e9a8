"""The torch copies, for every cache shape, in host memory and on a device."""

import functools
import itertools
import math
import unittest
from types import SimpleNamespace as Fields
from unittest import mock

from kvhaul._engine.groups import Turns
from kvhaul._engine.lanes import Lane, Shard, Span
from tests.device import HAS_TORCH, device, needs_torch

if HAS_TORCH:
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    from kvhaul._engine import device_copies, host_copies, staging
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
    layout = _groups.assemble(pieces, [[piece.member for piece in pieces]], 0, Turns(), Shard())
    return Fields(group=layout.groups[0], staging=layout.groups[0].staging, format=layout.shapes[0]["format"])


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


def placed(tensor, where, apart=False):
    """Copies a tensor with its strides. With `apart`, each layer gets an allocation of its own."""
    if apart:
        return [layer.clone().to(where) for layer in tensor]
    return torch.empty_like(tensor, device=where).copy_(tensor)


def finish(where):
    if where != "cpu":
        torch.accelerator.current_stream(where).synchronize()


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


@needs_torch
class Copies(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)

    def test_by_ranges_of_blocks(self):
        with mock.patch.object(host_copies, "_LONG_RUN", 1):
            for name in {**SHAPES, **MLA_SHAPES}:
                with self.subTest(name):
                    self.check(name, torch.bfloat16, "cpu")

    def test_with_heads_last(self):
        with mock.patch.object(_groups, "Staging", functools.partial(staging.Staging, heads_last=True)):
            for name, where in itertools.product(SHAPES, ("cpu", device())):
                with self.subTest(name, device=where):
                    self.check(name, torch.bfloat16, where)

    def check(self, name, dtype, where, apart=False):
        mla, shape = name in MLA_SHAPES, {**SHAPES, **MLA_SHAPES}[name]
        size = (LAYERS, 1 if mla else 2, BLOCKS, TOKENS, 1 if mla else HEADS, SIZE)
        source, target = noise(size, dtype), noise(size, dtype)
        arena, slots, options = empty_arena(), [2, 3, 7, 0], {"mla": mla, "heads_folded": name == FOLDED}

        layout = read(placed(shape(source), where, apart), **options)
        layout.staging.store(arena, [[5, 0, 1, 3]], slots)
        finish(where)
        self.assertTrue(same(pool(arena, layout, size, dtype)[:, :, slots], source[:, :, [5, 0, 1, 3]]))

        caches = placed(shape(target), where, apart)
        read(caches, **options).group.load(arena, Span(2, 3 * TOKENS + 1, slots), [[4, 2, 0, 1]], {}, False)
        target[:, :, [4, 2, 0, 1]] = source[:, :, [5, 0, 1, 3]]
        target[:, :, 4, :2] = target[:, :, 1, 1:] = 0
        self.assertTrue(same(torch.stack([layer.cpu() for layer in caches]), shape(target)))

    def test_every_shape_has_its_bytes_where_the_sidecar_expects_them_and_gets_them_back(self):
        ways = [("cpu", 1, False), *itertools.product([device()], (1, 2500, 1 << 20), (False, True))]
        for name, dtype, (where, batch, apart) in itertools.product(
            {**SHAPES, **MLA_SHAPES}, (torch.float32, torch.bfloat16, torch.uint8), ways
        ):
            with (
                self.subTest(name, dtype=dtype, device=where, batch=batch, apart=apart),
                mock.patch.object(device_copies, "_DATA_BYTES", batch),
            ):
                self.check(name, dtype, where, apart)

    def test_a_device_copies_as_the_host_does_with_odd_sizes_absent_layers_and_shards(self):
        def transposed(layer):  # As a convolution's state may be.
            return restrided(layer, [0, 1, 2, 3, 5, 4])

        cases = itertools.product((3, 16), (lambda layer: layer, transposed), (Shard(), Shard(1, 2, 2)))
        for values, arrange, shard in cases:
            layers, results = (
                [arrange(noise((BLOCKS, 2, 1, 1, TOKENS, values), torch.int16)) for _ in range(3)],
                [],
            )
            before = bytes(noise((8 * 4 * 2 * TOKENS * values * 2 * 2,), torch.uint8).numpy())
            for where in ("cpu", device()):
                caches, arena = [placed(layer, where) for layer in layers], memoryview(bytearray(before))
                copies = staging.Staging(
                    [caches[0], None, *caches[1:]], [0, 0, 1, 0], device_copies.Scratch(), shard=shard
                )
                copies.load(arena, [4, 1, 2], [[3, 0, 5], [1, 2, 4]])
                results.append([cache.cpu() for cache in caches])
            with self.subTest(values=values, shard=shard):
                self.assertFalse(same(results[0][0], layers[0]))
                self.assertTrue(all(map(same, *results)))

    def test_a_block_that_the_cache_does_not_have_is_refused(self):
        copies = read(placed(torch.zeros(1, BLOCKS, HEADS, TOKENS, 2 * SIZE), device())).staging
        for block in (-1, BLOCKS):
            self.assertRaises(IndexError, copies.load, empty_arena(), [0], [[block]])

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
                if not any(r.alias_info for r in operator._schema.returns) and not result.is_cpu:
                    made.append(operator)
                return result

        made = []
        copies = read([torch.zeros(BLOCKS, HEADS, TOKENS, 2 * SIZE, device=device())]).staging
        with Allocations():
            copies.load(empty_arena(), [0, 1], [[4, 2]])
        finish(device())  # The cache must outlive the kernel that writes to it.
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
                self.assertEqual(
                    group.entry(span),
                    {"blocks": [0, 1], "first_block": 0, "tokens": 2 * TOKENS, "skip_tokens": 0},
                )
                group.load(arena, span, [[2, 3]], {}, False)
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
