"""Copies blocks between the engine's cache, on any device, and the pool in the sidecar's arena."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch

from .._types import Arena

# The memory that is kept for copies on a device other than the host.
_BATCH_BYTES = 64 << 20

# torch copies by index one element at a time, so the bytes are viewed as the widest elements that fit.
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.uint8)
_HOST_ELEMENTS = (torch.complex128, *_INTEGERS)


class Staging:
    """Moves each byte once if the cache is in host memory, and through a buffer on the device if not.

    Copies are ordered with the engine's own work on the current stream, and the arena's part in
    them is over when a method returns.
    """

    def __init__(self, layers: Sequence[torch.Tensor], opaque: bool) -> None:
        """Each of `layers` is a view [block, head, K or V, part of a block, token, value] with any strides.

        In an `opaque` cache the values within a head's block are rearranged, so it moves whole.
        """
        self._device = layers[0].device
        on_host = _on_host(self._device)
        self._element = next(
            element
            for element in (_HOST_ELEMENTS if on_host else _INTEGERS)
            if all(_can_view(layer, element) for layer in layers)
        )
        self._layers = [layer.view(self._element) for layer in layers]
        self._opaque = opaque
        blocks, heads, kv, parts, tokens, values = self._layers[0].shape
        self._block_size: int = parts * tokens

        # A slot is one run of bytes, and so is each head's part of it, which gives transfers long
        # segments even between unequal tensor-parallel sizes. Within that it follows the cache.
        self._interleaved: bool = layers[0].stride(2) < layers[0].stride(4)
        inner = (
            {"token": self._block_size, "kv": kv}
            if self._interleaved
            else {"kv": kv, "token": self._block_size}
        )
        self.order = ["block", "head", "layer", *inner]
        self._slot = (heads, len(layers), *inner.values(), values)

        self._buffer: torch.Tensor | None = None
        if not on_host:
            # Allocated once, because a vLLM that has been promised a load cannot be told that it failed.
            fitting = _BATCH_BYTES // (math.prod(self._slot) * self._element.itemsize)
            self._batch: int = max(1, min(fitting, blocks))
            self._buffer = torch.empty((self._batch, *self._slot), dtype=self._element, device=self._device)
            self._index = torch.empty(self._batch, dtype=torch.int64, device=self._device)

    def covering(self, tokens: int) -> int:
        """Returns how many tokens' places must move for the first `tokens` to arrive."""
        return tokens + (-tokens % self._block_size if self._opaque else 0)

    def store(self, arena: Arena, blocks: list[int], slots: list[int]) -> None:
        for index, batch, runs in self._batches(self._pool(arena), blocks, slots):
            for layer, staged in zip(self._layers, self._by_layer(batch)):
                torch.index_select(layer, 0, index, out=staged)
            for on_device, in_pool in runs:
                in_pool.copy_(on_device)

    def load(self, arena: Arena, slots: list[int], blocks: list[int], tokens: int) -> None:
        pool = self._pool(arena)
        if filled := self.covering(tokens) % self._block_size:
            self._kv_first(pool)[slots[-1], :, :, :, filled:] = 0  # The rest is some earlier request's.
        for index, batch, runs in self._batches(pool, blocks, slots):
            for on_device, in_pool in runs:
                on_device.copy_(in_pool)
            for layer, staged in zip(self._layers, self._by_layer(batch)):
                layer.index_put_((index,), staged)

    def _pool(self, arena: Arena) -> torch.Tensor:
        size = math.prod(self._slot)
        count = len(arena.buffer) // (size * self._element.itemsize) * size
        return torch.frombuffer(arena.buffer, dtype=self._element, count=count).view(-1, *self._slot)

    def _kv_first(self, slots: torch.Tensor) -> torch.Tensor:
        """Views slots as [slot, head, layer, K or V, token, value]."""
        return slots.transpose(3, 4) if self._interleaved else slots

    def _by_layer(self, slots: torch.Tensor) -> Sequence[torch.Tensor]:
        """Views slots as one tensor for each layer, with that layer's axes."""
        views: Sequence[torch.Tensor] = (
            self._kv_first(slots).unflatten(4, self._layers[0].shape[3:5]).unbind(2)
        )
        return views

    def _batches(
        self, pool: torch.Tensor, blocks: list[int], slots: list[int]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, list[tuple[torch.Tensor, torch.Tensor]]]]:
        """Yields some block numbers, and their slots as the cache's device reaches them.

        Where those are a buffer, each of its runs comes too, paired with its place in the pool.
        """
        if len(blocks) != len(slots):
            raise ValueError(f"{len(blocks)} blocks do not match {len(slots)} slots")
        numbers = torch.tensor(blocks, device="cpu")
        if self._buffer is None:
            for positions, run in _runs(slots):
                yield numbers[positions], pool[run], []
            return
        for start in range(0, len(blocks), self._batch):
            some = slots[start : start + self._batch]
            index = self._index[: len(some)].copy_(numbers[start : start + self._batch])
            batch = self._buffer[: len(some)]
            yield index, batch, [(batch[positions], pool[run]) for positions, run in _runs(some)]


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
