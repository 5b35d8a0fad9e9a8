"""Describes SGLang's pools as the sidecar's groups."""

from __future__ import annotations

import ctypes
import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from sglang.srt.disaggregation.base.conn import StateType
from sglang.srt.environ import envs

from .._engine.groups import Group
from .._engine.lanes import Lane, Spans
from .._engine.pool import Pool
from .._engine.staging import Staging
from . import _internals
from ._limits import Unsupported

_STATE = Lane.state(sys.maxsize)
# After the first token comes a byte of our own, padded so that the row can still be copied in wide elements.
_TRAILER_BYTES = 16


class Cache:
    """A request's block tables are its pages, then those of each of SGLang's states, then its first token.

    All is described in bytes, with the true type in the format.
    """

    def __init__(self, args: Any, model: Any, tp_size: int, opaque: bool) -> None:
        """An `opaque` cache moves in whole pages, each from a rank to the same rank."""
        self.kv = Lane.full(args.page_size)
        self.groups: list[Group] = []
        self._shapes: list[dict[str, Any]] = []
        self._tp_size, self._opaque = tp_size, opaque

        full = _internals.full_pages(args)
        self.device, self.tokens = full.device, full.tokens
        self._add_pages("", full, args.kv_data_ptrs, self.kv, 0, model.get_num_kv_heads)
        for table, (kind, pointers) in enumerate(zip(args.state_types, args.state_data_ptrs), 1):
            if kind == StateType.SWA:
                window, reach = _internals.window_pages(args)
                lane = Lane("window", args.page_size, reach)
                self._add_pages("window.", window, pointers, lane, table, model.get_swa_num_kv_heads)
            elif kind == StateType.MAMBA:
                self._add_states(_internals.recurrent_states(args), pointers, table)
            else:
                raise Unsupported(f"models with a state of the kind {kind.value}")
        self.is_hybrid = bool(args.state_types)

        if envs.SGLANG_MOONCAKE_CUSTOM_MEM_POOL.get() or self.device.type == "npu":
            raise Unsupported("an NPU or SGLANG_MOONCAKE_CUSTOM_MEM_POOL")  # The rows would be on the device.
        self._fields = [
            numpy.ctypeslib.as_array((ctypes.c_uint8 * length).from_address(pointer)).reshape(-1, width)
            for pointer, length, width in zip(args.aux_data_ptrs, args.aux_data_lens, args.aux_item_lens)
        ]
        self.rows = len(self._fields[0])
        self._packed = numpy.zeros((self.rows, sum(args.aux_item_lens) + _TRAILER_BYTES), numpy.uint8)
        view = torch.from_numpy(self._packed)[:, None, None, None, None]
        self._add("first-token", [view], _STATE, len(args.state_types) + 1, 1, str(args.aux_item_lens))

    def config(self, pool: Pool) -> list[dict[str, Any]]:
        return [
            {**shape, "blocks": pool.sizes[group.lane]} for group, shape in zip(self.groups, self._shapes)
        ]

    def pack(self, row: int, outdated: bool) -> None:
        """Copies the first token and what comes with it, such as its log probabilities, into one row.

        `outdated` says whether the weights have changed since the request's offer was opened.
        """
        trailer = numpy.full(_TRAILER_BYTES, outdated, numpy.uint8)
        numpy.concatenate([*(field[row] for field in self._fields), trailer], out=self._packed[row])

    def unpack(self, row: int) -> bool:
        """Returns `outdated`."""
        ends = numpy.cumsum([field.shape[1] for field in self._fields])
        for field, values in zip(self._fields, numpy.split(self._packed[row], ends)):
            field[row] = values
        return bool(self._packed[row, -1])

    @staticmethod
    def needed(spans: Spans) -> Spans:
        """Trims each span to the tokens that its lane needs.

        A window may begin in the middle of a page, and a producer with smaller pages no longer has the tokens
        before it.
        """
        return {
            lane: dataclasses.replace(span, skip=max(span.skip, lane.first_needed(span.tokens)))
            for lane, span in spans.items()
        }

    def _add_pages(
        self,
        prefix: str,
        pool: _internals.Pages,
        pointers: list[int],
        lane: Lane,
        table: int,
        heads: Callable[[int], int],
    ) -> None:
        _check_whole([layer for layers in pool.buffers.values() for layer in layers], pointers)
        for name, layers in pool.buffers.items():
            total = 1 if name == "latent" else heads(1)
            rows, _, values = layers[0].shape
            if {layer.shape for layer in layers} != {(rows, max(1, total // self._tp_size), values)}:
                raise Unsupported(f"layers of {prefix}{name} with unequal or unexpected shapes")
            pages = rows // lane.block_size
            paged = [layer[: pages * lane.block_size].unflatten(0, (pages, -1)) for layer in layers]
            views = [layer.transpose(1, 2)[:, :, None, None] for layer in paged]
            distinct = max(total, self._tp_size) if self._opaque else total
            self._add(prefix + name, views, lane, table, distinct, str(pool.dtype))

    def _add_states(self, entries: list[tuple[str, torch.Tensor]], pointers: list[int], table: int) -> None:
        """Each rank's share is one head, so the two sides must have as many ranks."""
        _check_whole([tensor for _, tensor in entries], pointers)
        kinds: dict[tuple[str, str], list[torch.Tensor]] = {}
        for field, tensor in entries:
            form = f"{tensor.dtype} {list(tensor.shape[1:])} on each of {self._tp_size} ranks"
            kinds.setdefault((field, form), []).append(tensor.view(len(tensor), 1, 1, 1, 1, -1))
        for number, ((field, form), views) in enumerate(kinds.items()):
            self._add(f"state.{number}.{field}", views, _STATE, table, self._tp_size, form)

    def _add(
        self, name: str, views: Sequence[torch.Tensor], lane: Lane, table: int, heads: int, form: str
    ) -> None:
        layers = [view.view(torch.uint8) for view in views]
        staging = Staging(layers, [table] * len(layers), groups=4, heads_last=True)
        self.groups.append(Group(name, lane, self._opaque, staging))
        sizes = {"layers": len(layers), "kv_heads": heads, "vectors": 1, "head_size": layers[0].shape[-1]}
        block = {"block_size": layers[0].shape[-2], "order": staging.order}
        self._shapes.append({"name": name, "dtype": "uint8", "format": form, **sizes, **block})


def _check_whole(tensors: Sequence[torch.Tensor], pointers: Sequence[int]) -> None:
    """SGLang's own backends move what is at `pointers`. This one must not leave any of it out."""
    if [tensor.data_ptr() for tensor in tensors] != list(pointers):
        raise Unsupported("a cache with other buffers than those of its layers")
