"""Copies between the pool and a cache on a device, in two kernels for up to 64 MiB.

Engines give each layer an allocation of its own, and a kernel for each would be hundreds for a prompt. So all
the memory from the lowest layer to the highest is viewed as one table of short lines. One kernel works out
which lines a batch of slots has, and another gathers or scatters those. It touches no other line, so it does
not matter what lies between the layers, or whether that is mapped.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy
import torch

_DATA_BYTES = 64 << 20
_INDEX_BYTES = 8 << 20
_ELEMENTS = (torch.int64, torch.int32, torch.int16, torch.uint8)


class Scratch:
    """The device memory through which all of a worker's groups are copied, one after another.

    It is allocated at start, because running out of memory later would fail a load.
    """

    def __init__(self) -> None:
        self._buffers: dict[str, torch.Tensor] = {}

    def reserve(self, name: str, size: int, device: torch.device) -> None:
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers.pop(name, None)
            self._buffers[name] = torch.empty(size, dtype=torch.uint8, device=device)

    def view(self, name: str, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return self._buffers[name][: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


class DeviceCopies:
    def __init__(
        self,
        layers: Sequence[torch.Tensor | None],
        rows: Sequence[int],
        axes: Sequence[int],
        scratch: Scratch,
    ) -> None:
        """The arguments are as for HostCopies."""
        present = [layer for layer in layers if layer is not None]
        device, line = present[0].device, _line_bytes(present)
        lowest = min(layer.data_ptr() for layer in present)
        self._kept = list(present)
        # A layer that has no memory is read from a line of zeros, and written to the line after that.
        self._is_absent, spare = numpy.array([layer is None for layer in layers]), lowest
        if self._is_absent.any():
            self._kept.append(torch.zeros(3 * line, dtype=torch.uint8, device=device))
            spare = self._kept[-1].data_ptr() + (lowest - self._kept[-1].data_ptr()) % line
        start, end = min(lowest, spare), max(map(_end, self._kept))

        self._rows, self._scratch = list(rows), scratch
        self._firsts = numpy.array([(spare if a is None else a.data_ptr()) - start for a in layers]) // line
        self._steps = numpy.array([0 if a is None else _strides(a)[0] for a in layers]) // line
        self._blocks = len(present[0])
        self._element = next(each for each in _ELEMENTS if math.gcd(start, line) % each.itemsize == 0)
        count, self._width = (end - start) // line, line // self._element.itemsize
        memory = torch._C._construct_storage_from_data_pointer(start, device, count * line)
        self._lines = torch.empty(0, dtype=self._element, device=device).set_(memory, 0, (count, self._width))

        # For each line of a slot, how far it is from the start of its layer's block.
        like = _offsets(present[0], line)
        offsets = numpy.stack([0 * like if a is None else _offsets(a, line) for a in layers], axis=1)
        offsets = numpy.ascontiguousarray(offsets[None].transpose(numpy.argsort(axes)))
        self._offsets = torch.from_numpy(offsets).to(device)
        self._starts_shape = [len(layers) if axis == axes[2] else 1 for axis in range(1, offsets.ndim)]

        slot_bytes = offsets.size * line
        self._batch = max(1, min(_DATA_BYTES // slot_bytes, _INDEX_BYTES // offsets.nbytes, self._blocks))
        for name, size in (("data", slot_bytes), ("index", offsets.nbytes), ("starts", 8 * len(layers))):
            scratch.reserve(name, self._batch * size, device)

    def copy(self, staged: Sequence[tuple[slice, Any]], numbers: Any, storing: bool) -> None:
        if numbers.min() < 0 or numbers.max() >= self._blocks:  # No kernel could tell.
            raise IndexError(f"a block is not one of the cache's {self._blocks}")
        starts = numbers[self._rows].T * self._steps + self._firsts + (self._is_absent & (not storing))
        for first in range(0, len(starts), self._batch):
            end = min(first + self._batch, len(starts))
            index = self._index(starts[first:end])
            data = self._scratch.view("data", self._element, len(index), self._width)
            slots, pairs = data.view(torch.uint8).view(end - first, -1), []
            for positions, run in staged:
                if (low := max(first, positions.start)) < (high := min(end, positions.stop)):
                    in_pool = run[low - positions.start : high - positions.start].reshape(high - low, -1)
                    pairs.append((slots[low - first : high - first], torch.from_numpy(in_pool)))
            if storing:
                torch.index_select(self._lines, 0, index, out=data)
            for on_device, in_pool in pairs:
                target, source = (in_pool, on_device) if storing else (on_device, in_pool)
                target.copy_(source, non_blocking=True)
            if not storing:
                self._lines.index_put_((index,), data)

    def _index(self, starts: Any) -> torch.Tensor:
        """`starts` has the first line of each block in each layer. Returns all their lines, in order."""
        # A copy from pageable memory would block. torch reuses this memory only once the copy is over.
        pinned = torch.empty(starts.shape, dtype=torch.int64, device="cpu", pin_memory=True)
        pinned.numpy()[...] = starts
        uploaded = self._scratch.view("starts", torch.int64, *starts.shape).copy_(pinned, non_blocking=True)
        index = self._scratch.view("index", torch.int64, len(starts), *self._offsets.shape[1:])
        return torch.add(uploaded.view(len(starts), *self._starts_shape), self._offsets, out=index).view(-1)


def _strides(layer: torch.Tensor) -> list[int]:
    """Returns them in bytes, and 0 for an axis on which no step is ever taken."""
    return [step * layer.element_size() * (size > 1) for size, step in zip(layer.shape, layer.stride())]


def _end(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, _strides(tensor)))
    return int(tensor.data_ptr() + last + tensor.element_size())


def _line_bytes(layers: Sequence[torch.Tensor]) -> int:
    """Returns the longest line that never crosses the end of a vector, and at which every vector begins."""
    lengths = []
    for layer in layers:
        *steps, step = _strides(layer)
        vector = layer.element_size() * (layer.shape[-1] if step <= layer.element_size() else 1)
        lengths += [vector, *steps, layer.data_ptr() - layers[0].data_ptr()]
    return math.gcd(*lengths)


def _offsets(layer: torch.Tensor, line: int) -> Any:
    """Returns the lines of one block, counted from its first, as [head, K or V, token, line]."""
    *steps, step = _strides(layer)[1:]
    size = layer.element_size()
    byte = numpy.arange(0, layer.shape[-1] * size, line)
    offsets = byte // size * step + byte % size
    for count, step in reversed(list(zip(layer.shape[1:], steps))):
        offsets = numpy.add.outer(numpy.arange(count) * step, offsets)
    return (offsets // line).reshape(*layer.shape[1:3], -1, len(byte))
