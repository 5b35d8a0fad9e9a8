"""Copies blocks between the engine's cache, on any device, and the pool in the sidecar's arena."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from .lanes import Shard, Tables

# The memory that is kept for copies on a device other than the host, by all groups together.
_BATCH_BYTES = 64 << 20
# For runs of at least this many consecutive blocks, a copy by range is 1.5 times as fast as one by index.
_LONG_RUN = 32

# torch copies by index one element at a time, so the bytes are viewed as the widest elements that fit.
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.uint8)
_HOST_ELEMENTS = (torch.complex128, *_INTEGERS)


class _Stack(NamedTuple):
    """Layers that one call can copy."""

    view: torch.Tensor
    """[block, head, layer, K or V, part, token, value]"""
    row: int
    layers: slice


_ALL_TOKENS = Shard()


class Staging:
    """Moves each byte once if the cache is in host memory, and through a buffer on the device if not.

    On a device the methods only queue their work, on the current stream. That must always be the same.

    Each call of torch's gives up the interpreter, and it can take milliseconds to get that back beside
    a busy engine. So views of host memory are made with numpy, which keeps it.
    """

    def __init__(
        self,
        layers: Sequence[torch.Tensor | None],
        tables: Sequence[int],
        groups: int = 1,
        heads_last: bool = False,
        shard: Shard = _ALL_TOKENS,
    ) -> None:
        """Each of `layers` is a view [block, head, K or V, part of a block, token, value] with any strides.

        None stands for a layer that has a place in the slots, and no memory in this engine.
        `tables` says which of the engine's block tables each uses. They are one of `groups` groups.
        `heads_last` keeps a token's heads together, for blocks so small that a head's part is slow to copy.
        With a `shard`, a slot has the tokens of all ranks' blocks, and can only be loaded.
        """
        self._tables, self._shard = sorted(set(tables)), shard
        present = {place: layer for place, layer in enumerate(layers) if layer is not None}
        sample = next(iter(present.values()))
        self.device = sample.device
        on_host = _on_host(self.device)
        self._element = next(
            element
            for element in (_HOST_ELEMENTS if on_host else _INTEGERS)
            if all(_can_view(layer, element) for layer in present.values())
        )
        rows = list(map(self._tables.index, tables))
        self._stacks = list(
            _stacks({place: layer.view(self._element) for place, layer in present.items()}, rows)
        )
        blocks, heads, _, kv, parts, tokens, values = self._stacks[0].view.shape
        self._block_size: int = parts * tokens * shard.ranks

        # A slot is one run of bytes, and so is each head's part of it, which gives transfers long
        # segments even between unequal tensor-parallel sizes. Within that it follows the cache.
        sizes = {"head": heads, "layer": len(layers), "kv": kv, "token": self._block_size}
        inner = ["token", "kv"] if sample.stride(2) < sample.stride(4) else ["kv", "token"]
        axes = ["layer", *inner, "head"] if heads_last else ["head", "layer", *inner]
        self.order = ["block", *axes]
        self._slot = (*(sizes[axis] for axis in axes), values)
        self._axes = (0, *map(self.order.index, sizes), 5)
        self._numpy_element = torch.empty(0, dtype=self._element, device="cpu").numpy().dtype
        self._slot_bytes = math.prod(self._slot) * self._element.itemsize

        self._buffer: torch.Tensor | None = None
        if not on_host:
            # Allocated now, because running out of memory later would fail a load, which vLLM cannot recover
            # from.
            fitting = _BATCH_BYTES // (groups * self._slot_bytes)
            self._batch: int = max(1, min(fitting, blocks))
            self._buffer = torch.empty((self._batch, *self._slot), dtype=self._element, device=self.device)
            self._index = torch.empty((len(self._tables), self._batch), dtype=torch.int64, device=self.device)

    def store(self, memory: memoryview, blocks: Tables, slots: list[int]) -> None:
        """`memory` is the group's part of the arena."""
        self._copy(self._pool(memory), blocks, slots, storing=True)

    def load(
        self, memory: memoryview, slots: list[int], blocks: Tables, skip: int = 0, tokens: int = 0
    ) -> None:
        """Copies slots to blocks.

        The tokens before `skip` in the first slot and after `tokens` in the last were not pulled, and hold an
        earlier request's KV. They are zeroed first.
        """
        pool = self._pool(memory)
        if unfilled := skip % self._block_size:
            self._kv_first(pool)[slots[0], :, :, :, :unfilled] = 0
        if filled := tokens % self._block_size:
            self._kv_first(pool)[slots[-1], :, :, :, filled:] = 0
        self._copy(pool, blocks, slots, storing=False)

    def clear(self, memory: memoryview, slots: list[int]) -> None:
        self._pool(memory)[slots] = 0

    def _copy(self, pool: Any, blocks: Tables, slots: list[int], storing: bool) -> None:
        for table in self._tables:
            if len(blocks[table]) != len(slots):
                raise ValueError(f"{len(blocks[table])} blocks do not match {len(slots)} slots")
        numbers = numpy.array([blocks[table] for table in self._tables], numpy.int64)
        way = self._directly if self._buffer is None else self._through_buffer
        # An engine may have made its cache in this mode, and only this mode may then write to it.
        with torch.inference_mode():
            way(pool, numbers, slots, storing)

    def _directly(self, pool: Any, numbers: Any, slots: list[int], storing: bool) -> None:
        for positions, run in _runs(slots):
            staged = self._as_in_cache(pool[run])
            ranges = [_long_runs(table[positions]) for table in numbers]
            for stack in self._stacks:
                for places, blocks in ranges[stack.row]:
                    pair = staged[places, :, stack.layers], stack.view.numpy()[blocks]
                    numpy.copyto(*(pair if storing else pair[::-1]))
                if not ranges[stack.row]:
                    index = torch.from_numpy(numbers[stack.row, positions])
                    _move(stack, index, torch.from_numpy(staged[:, :, stack.layers]), storing)

    def _through_buffer(self, pool: Any, numbers: Any, slots: list[int], storing: bool) -> None:
        assert self._buffer is not None
        for start in range(0, len(slots), self._batch):
            some = slots[start : start + self._batch]
            index = [
                row[: len(some)].copy_(torch.from_numpy(table[start : start + self._batch]))
                for row, table in zip(self._index, numbers)
            ]
            batch = self._buffer[: len(some)]
            runs = [(batch[positions], torch.from_numpy(pool[run])) for positions, run in _runs(some)]
            for on_device, in_pool in () if storing else runs:
                on_device.copy_(in_pool, non_blocking=True)
            staged = self._as_in_cache(batch)
            for stack in self._stacks:
                _move(stack, index[stack.row], staged[:, :, stack.layers], storing)
            for on_device, in_pool in runs if storing else ():
                in_pool.copy_(on_device, non_blocking=True)

    def _pool(self, memory: memoryview) -> Any:
        count = len(memory) // self._slot_bytes * math.prod(self._slot)
        return numpy.frombuffer(memory, self._numpy_element, count).reshape(-1, *self._slot)

    def _kv_first(self, slots: Any) -> Any:
        """Views slots, of numpy's or torch's, as [slot, head, layer, K or V, token, value]."""
        return slots.permute(self._axes) if isinstance(slots, torch.Tensor) else slots.transpose(self._axes)

    def _as_in_cache(self, slots: Any) -> Any:
        """Views slots with the axes of a stack. To split an axis never copies."""
        slots = self._kv_first(slots)
        if (shard := self._shard).ranks > 1:  # This may copy, which does no harm to a load.
            slots = slots.reshape(*slots.shape[:4], -1, shard.ranks, shard.run, slots.shape[-1])[
                ..., shard.rank, :, :
            ]
        return slots.reshape(*slots.shape[:4], *self._stacks[0].view.shape[4:])


def _move(stack: _Stack, index: torch.Tensor, staged: torch.Tensor, storing: bool) -> None:
    if storing:
        torch.index_select(stack.view, 0, index, out=staged)
    else:
        stack.view.index_put_((index,), staged)


def _stacks(layers: Mapping[int, torch.Tensor], rows: Sequence[int]) -> Iterator[_Stack]:
    """Joins neighbours that have the same block table and lie at even steps in one allocation."""
    gaps = {place: place - count for count, place in enumerate(layers)}
    for (_, row, _, _), alike in itertools.groupby(
        layers, lambda n: (layers[n].untyped_storage().data_ptr(), rows[n], layers[n].stride(), gaps[n])
    ):
        places = list(alike)
        first, members = places[0], [layers[place] for place in places]
        steps = {b.storage_offset() - a.storage_offset() for a, b in zip(members, members[1:])}
        if len(steps) == 1 and (step := min(steps)) > 0:
            shape, strides = members[0].shape, members[0].stride()
            size = (*shape[:2], len(members), *shape[2:])
            views = [members[0].as_strided(size, (*strides[:2], step, *strides[2:]))]
        else:
            views = [layer[:, :, None] for layer in members]
        for view in views:
            yield _Stack(view, row, slice(first, first + view.shape[2]))
            first += view.shape[2]


def _on_host(device: torch.device) -> bool:
    return bool(device.type == "cpu")


def _can_view(layer: torch.Tensor, element: torch.dtype) -> bool:
    lengths = (layer.shape[-1], layer.storage_offset(), *layer.stride()[:-1])
    whole = all(length * layer.element_size() % element.itemsize == 0 for length in lengths)
    return whole and (layer.stride(-1) == 1 or layer.element_size() == element.itemsize)


def _runs(slots: list[int]) -> Iterator[tuple[slice, slice]]:
    """Yields the positions and the values of each run of consecutive slots."""
    start = 0
    for end in range(1, len(slots) + 1):
        if end == len(slots) or slots[end] != slots[end - 1] + 1:
            yield slice(start, end), slice(slots[start], slots[end - 1] + 1)
            start = end


def _long_runs(blocks: Any) -> list[tuple[slice, slice]]:
    """Returns the runs of consecutive blocks, or none if they are short on average."""
    breaks = numpy.count_nonzero(numpy.diff(blocks) != 1)
    return list(_runs(blocks.tolist())) if (breaks + 1) * _LONG_RUN <= len(blocks) else []
