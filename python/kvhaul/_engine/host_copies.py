"""Copies between the pool and a cache in host memory, and moves each byte once."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from .pool import runs

# For runs of at least this many consecutive blocks, a copy by range is 1.5 times as fast as one by index.
_LONG_RUN = 32
# torch copies by index one element at a time, so the bytes are viewed as the widest elements that fit.
_ELEMENTS = (torch.complex128, torch.int64, torch.int32, torch.int16, torch.uint8)


class _Stack(NamedTuple):
    """Layers that one call can copy."""

    view: torch.Tensor
    """[block, head, layer, K or V, part, token, value]"""
    row: int
    layers: slice


class HostCopies:
    def __init__(
        self, layers: Sequence[torch.Tensor | None], rows: Sequence[int], axes: Sequence[int]
    ) -> None:
        """`rows` says which row of block numbers each layer uses. `axes` turns slots into
        [slot, head, layer, K or V, token, byte].
        """
        present = {place: layer for place, layer in enumerate(layers) if layer is not None}
        element = next(
            each for each in _ELEMENTS if all(_can_view(layer, each) for layer in present.values())
        )
        self._stacks = list(_stacks({place: layer.view(element) for place, layer in present.items()}, rows))
        self._element, self._axes = torch.empty(0, dtype=element, device="cpu").numpy().dtype, axes

    def copy(self, staged: Sequence[tuple[slice, Any]], numbers: Any, storing: bool) -> None:
        """`staged` has runs of slots, each with its columns of `numbers`."""
        for positions, slots in staged:
            slots = slots.view(self._element).transpose(self._axes)
            slots = slots.reshape(
                *slots.shape[:4], *self._stacks[0].view.shape[4:]
            )  # This only splits an axis.
            ranges = [_long_runs(table[positions]) for table in numbers]
            for stack in self._stacks:
                for places, blocks in ranges[stack.row]:
                    pair = slots[places, :, stack.layers], stack.view.numpy()[blocks]
                    numpy.copyto(*(pair if storing else pair[::-1]))
                if not ranges[stack.row]:
                    index = torch.from_numpy(numbers[stack.row, positions])
                    _move(stack, index, torch.from_numpy(slots[:, :, stack.layers]), storing)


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


def _can_view(layer: torch.Tensor, element: torch.dtype) -> bool:
    lengths = (layer.shape[-1], layer.storage_offset(), *layer.stride()[:-1])
    whole = all(length * layer.element_size() % element.itemsize == 0 for length in lengths)
    return whole and (layer.stride(-1) == 1 or layer.element_size() == element.itemsize)


def _long_runs(blocks: Any) -> list[tuple[slice, slice]]:
    """Returns the runs of consecutive blocks, or none if they are short on average."""
    breaks = numpy.count_nonzero(numpy.diff(blocks) != 1)
    return list(runs(blocks.tolist())) if (breaks + 1) * _LONG_RUN <= len(blocks) else []
