"""Copies blocks between the engine's cache, on any device, and the pool in the sidecar's arena."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from .device_copies import DeviceCopies, Scratch
from .host_copies import HostCopies
from .lanes import Shard, Span, Tables
from .pool import runs

_ALL_TOKENS = Shard()


class Staging:
    """Lays out one group's slots, and has them copied.

    On a device the methods only queue their work, on the current stream. That must always be the same.

    Each call of torch's gives up the interpreter, and it can take milliseconds to get that back beside
    a busy engine. So views of host memory are made with numpy, which keeps it.
    """

    def __init__(
        self,
        layers: Sequence[torch.Tensor | None],
        tables: Sequence[int],
        scratch: Scratch,
        heads_last: bool = False,
        shard: Shard = _ALL_TOKENS,
    ) -> None:
        """Each of `layers` is a view [block, head, K or V, part of a block, token, value] with any strides.

        None stands for a layer that has a place in the slots, and no memory in this engine.
        `tables` says which of the engine's block tables each uses.
        `heads_last` keeps a token's heads together, for blocks so small that a head's part is slow to copy.
        With a `shard`, a slot has the tokens of all ranks' blocks, and can only be loaded.
        """
        self._tables, self._shard = sorted(set(tables)), shard
        sample = next(layer for layer in layers if layer is not None)
        _, heads, kv, parts, tokens, values = sample.shape
        self._block_size: int = parts * tokens * shard.ranks

        # A slot is one run of bytes, and so is each head's part of it, which gives transfers long
        # segments even between unequal tensor-parallel sizes. Within that it follows the cache.
        sizes = {"head": heads, "layer": len(layers), "kv": kv, "token": self._block_size}
        inner = ["token", "kv"] if sample.stride(2) < sample.stride(4) else ["kv", "token"]
        axes = ["layer", *inner, "head"] if heads_last else ["head", "layer", *inner]
        self.order = ["block", *axes]
        self._slot = (*(sizes[axis] for axis in axes), values * sample.element_size())
        self._axes = (0, *map(self.order.index, sizes), 5)
        self.slot_bytes: int = math.prod(self._slot)

        rows = list(map(self._tables.index, tables))
        self._copies: HostCopies | DeviceCopies
        if sample.device.type == "cpu":
            self._copies = HostCopies(layers, rows, self._axes)
        else:
            self._copies = DeviceCopies(layers, rows, self._axes, scratch)

    def store(self, memory: memoryview, blocks: Tables, slots: list[int]) -> None:
        """`memory` is the group's part of the arena."""
        self._copy(self._pool(memory), blocks, slots, storing=True)

    def load(self, memory: memoryview, slots: list[int], blocks: Tables) -> None:
        self._copy(self._pool(memory), blocks, slots, storing=False)

    def fill(self, memory: memoryview, span: Span, earlier: Any = None) -> Any:
        """Overwrites the tokens in a span's slots that were not pulled, and hold an earlier request's KV.

        Those before the span become `earlier`, or zeros, and those after it zeros. If there are any after it,
        this returns the last slot's other tokens, as `earlier` for the span that follows.
        """
        pool = self._pool(memory).transpose(self._axes)  # [slot, head, layer, K or V, token, byte]
        if unfilled := span.skip % self._block_size:
            pool[span.slots[0], :, :, :, :unfilled] = 0 if earlier is None else earlier
        if not (filled := span.tokens % self._block_size):
            return None
        pool[span.slots[-1], :, :, :, filled:] = 0
        return pool[span.slots[-1], :, :, :, :filled]

    def clear(self, memory: memoryview, slots: list[int]) -> None:
        self._pool(memory)[slots] = 0

    def _copy(self, pool: Any, blocks: Tables, slots: list[int], storing: bool) -> None:
        for table in self._tables:
            if len(blocks[table]) != len(slots):
                raise ValueError(f"{len(blocks[table])} blocks do not match {len(slots)} slots")
        numbers = numpy.array([blocks[table] for table in self._tables], numpy.int64)
        staged = [(positions, self._own_tokens(pool[run])) for positions, run in runs(slots)]
        # An engine may have made its cache in this mode, and only this mode may then write to it.
        with torch.inference_mode():
            self._copies.copy(staged, numbers, storing)

    def _own_tokens(self, slots: Any) -> Any:
        """With a shard, moves this rank's tokens to the start of the slots, and returns those."""
        if (shard := self._shard).ranks == 1:
            return slots
        axis, shape = self.order.index("token"), slots.shape
        dealt = slots.reshape(*shape[:axis], -1, shard.ranks, shard.run, *shape[axis + 1 :])
        own = dealt.take(shard.rank, axis + 1)
        packed = slots.reshape(-1)[: own.size].reshape(*shape[:axis], -1, *shape[axis + 1 :])
        packed[...] = own.reshape(packed.shape)
        return packed

    def _pool(self, memory: memoryview) -> Any:
        count = len(memory) // self.slot_bytes * self.slot_bytes
        return numpy.frombuffer(memory, numpy.uint8, count).reshape(-1, *self._slot)
