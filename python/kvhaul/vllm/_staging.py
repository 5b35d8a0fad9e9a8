"""Copies blocks between the engine's cache, on any device, and the pool in the sidecar's arena."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from .._types import Arena
from ._layout import Geometry, canonical
from ._limits import Unsupported

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# The device memory that is kept for copies. A store also borrows one layer's share of it.
_BATCH_BYTES = 64 << 20


class Staging:
    """Gathers a batch of blocks on the device, and moves it with one copy for each run of slots.

    Copies are ordered with the engine's own work on the current stream, and the arena's part in
    them is over when a method returns.
    """

    def __init__(
        self, config: VllmConfig, block_size: int, caches: Mapping[str, tuple[str, torch.Tensor]]
    ) -> None:
        """`caches` has each layer's backend and tensor, by the layer's name."""
        model = config.model_config
        heads = model.get_num_kv_heads(config.parallel_config)
        geometry = Geometry(block_size, heads, model.get_head_size(), bool(model.use_mla))
        # Sorted, because the two servers must agree on the order of the layers.
        self._layers = [canonical(caches[name][1], caches[name][0], geometry) for name in sorted(caches)]
        kinds = {(cache.dtype, cache.device) for _, cache in caches.values()}
        if len(kinds) != 1:
            raise Unsupported(f"layers whose caches differ in type or device: {kinds}")
        self._dtype, self._device = self._layers[0].dtype, self._layers[0].device
        self._block_size = block_size
        self._slot = (heads, len(caches), 1 if geometry.mla else 2, block_size, geometry.head_size)
        fitting = _BATCH_BYTES // (math.prod(self._slot) * self._dtype.itemsize)
        self._batch = max(1, min(fitting, len(self._layers[0])))
        # Allocated once, because a vLLM that has been promised a load cannot be told that it failed.
        self._buffer = torch.empty((self._batch, *self._slot), dtype=self._dtype, device=self._device)
        self._index = torch.empty(self._batch, dtype=torch.int64, device=self._device)

        self.cache_config: dict[str, Any] = {
            "dtype": _dtype_name(kinds.pop()[0], config.cache_config.cache_dtype),
            "layers": len(caches),
            "kv_heads": 1 if geometry.mla else model.get_total_num_kv_heads(),
            "head_size": geometry.head_size,
            "block_size": block_size,
            "mla": geometry.mla,
            # A block is one run of bytes, and so is each head's part of it. Transfers then have
            # long segments even between servers of different tensor-parallel sizes.
            "order": ["block", "head", "layer", "kv", "token"],
        }

    def store(self, arena: Arena, blocks: list[int], slots: list[int]) -> None:
        pool = self._pool(arena)
        for index, batch, runs in self._batches(blocks, slots):
            for number, layer in enumerate(self._layers):
                batch[:, :, number] = layer[index].flatten(3, 4)
            for in_batch, in_pool in runs:
                pool[in_pool].copy_(batch[in_batch])

    def load(self, arena: Arena, slots: list[int], blocks: list[int], tokens: int) -> None:
        pool = self._pool(arena)
        if filled := tokens % self._block_size:
            pool[slots[-1], :, :, :, filled:] = 0  # The rest is some earlier request's.
        for index, batch, runs in self._batches(blocks, slots):
            for in_batch, in_pool in runs:
                batch[in_batch].copy_(pool[in_pool])
            for number, layer in enumerate(self._layers):
                layer[index] = batch[:, :, number].unflatten(3, layer.shape[3:5])

    def _pool(self, arena: Arena) -> torch.Tensor:
        values, size = torch.frombuffer(arena.buffer, dtype=self._dtype), math.prod(self._slot)
        return values[: len(values) // size * size].view(-1, *self._slot)

    def _batches(
        self, blocks: list[int], slots: list[int]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, Iterator[tuple[slice, slice]]]]:
        """Yields each batch's block numbers and buffer on the device, and its runs of slots."""
        if len(blocks) != len(slots):
            raise ValueError(f"{len(blocks)} blocks do not match {len(slots)} slots")
        for start in range(0, len(blocks), self._batch):
            numbers = torch.tensor(blocks[start : start + self._batch], device="cpu")
            size = len(numbers)
            yield self._index[:size].copy_(numbers), self._buffer[:size], _runs(slots[start : start + size])


def _runs(slots: list[int]) -> Iterator[tuple[slice, slice]]:
    """Yields the positions and the values of each run of consecutive slots."""
    start = 0
    for end in range(1, len(slots) + 1):
        if end == len(slots) or slots[end] != slots[end - 1] + 1:
            yield slice(start, end), slice(slots[start], slots[end - 1] + 1)
            start = end


def _dtype_name(dtype: torch.dtype, cache_dtype: str) -> str:
    """vLLM keeps an fp8 cache in tensors of bytes, so the name of its type is in the config."""
    if dtype in (torch.float32, torch.float16, torch.bfloat16):
        return str(dtype).removeprefix("torch.")
    if cache_dtype in ("fp8", "fp8_e4m3", "fp8_e5m2"):
        if torch.version.hip:
            raise Unsupported("an fp8 cache on ROCm, whose encoding differs from one card to another")
        return "fp8_e4m3" if cache_dtype == "fp8" else cache_dtype
    raise Unsupported(f"the cache type {cache_dtype} ({dtype})")
