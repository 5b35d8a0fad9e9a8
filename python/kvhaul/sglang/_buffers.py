"""Reads the buffers that SGLang lists for its backends, in KVArgs.

Each buffer is rows of one size, and each request has a list of rows for each component: one for the pages
of KV, and one for each entry of `state_types`. That is enough to move any cache between servers that are
alike. For the plainest pools we also know where a token's heads are, which lets two servers differ.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from . import _pools
from ._limits import Unsupported

KV = "kv"
# These kinds of state are the same on every rank. So is all of an MLA model's cache, but for the next.
_REPLICATED = ("corrector_ring", "minimax_index_k", "qsa_compressed", "qsa_pending", "request_row")
_NEVER_SHARED = ("draft_ring", "mamba")
# Without MLA, these list all layers' K and then all layers' V.
_HALVES = (KV, "swa", "block_scale", "block_scale_swa")


@dataclass(frozen=True)
class Kind:
    """All that the buffers of a group have in common. Other stages hear of it."""

    component: str
    state_type: str
    is_draft: bool
    row_bytes: int
    dtype: str
    heads: int
    """How many different ones all ranks have. If nothing is known of a row, each rank has one."""
    name: str = ""
    """Set if we know where in a page its tokens and heads are: "k", "v" or "latent"."""
    section: int = 0
    """Tells apart the buffers of one layer that are otherwise alike."""


class Buffer(NamedTuple):
    kind: Kind
    table: int
    """Which of a request's lists has its rows."""
    rows: torch.Tensor | None
    """[row, byte], or None if SGLang has left it out because its layer never reads it."""


class _Component(NamedTuple):
    state_type: str
    pointers: list[int]
    lengths: list[int]
    row_bytes: list[int]
    layers: list[int]


def read(
    args: Any, pools: _pools.Pools, ranks: int, tested: bool, plain: dict[int, _pools.Plain]
) -> list[Buffer]:
    """In a release that has not been `tested`, nothing is taken for replicated."""
    listed = [_Component(KV, args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens, args.kv_layer_ids)]
    states = args.state_data_ptrs, args.state_data_lens, args.state_item_lens, args.state_layer_ids
    listed += map(_Component, (kind.value for kind in args.state_types), *states)
    drafts, seen = pools.draft_pointers(args), collections.Counter[str]()

    def buffers_of(table: int, component: _Component, name: str) -> Iterator[Buffer]:
        state_type = component.state_type
        entries = list(zip(component.pointers, component.lengths, component.row_bytes, strict=True))
        present = [entry for entry in entries if entry[1]]
        # A window's rows are either all pages of tokens, or all opaque.
        understood = state_type == KV or all(pointer in plain for pointer, _, _ in present)
        latest = present[0] if present else None
        for entry in entries if latest else ():
            pointer, length, row_bytes = latest = entry if entry[1] else latest or entry
            row_bytes //= pools.rows_in_item(state_type)
            tensor, is_draft = pools.tensor_at(pointer), pointer in drafts
            shared = state_type in _REPLICATED or (
                pools.is_latent(is_draft) and state_type not in _NEVER_SHARED
            )
            kind = Kind(
                name, state_type, is_draft, row_bytes, str(tensor.dtype), 1 if shared and tested else ranks
            )
            if understood and (known := plain.get(pointer)):
                kind = dataclasses.replace(kind, **known._asdict())
            yield Buffer(kind, table, _rows(tensor, pointer, length, row_bytes) if entry[1] else None)

    buffers: list[Buffer] = []
    for table, component in enumerate(listed):
        name = ("draft." if table and set(component.pointers) <= drafts else "") + component.state_type
        seen[name] += 1
        found = list(buffers_of(table, component, name + (f".{seen[name]}" if seen[name] > 1 else "")))
        for is_draft in (False, True):
            places = [place for place, buffer in enumerate(found) if buffer.kind.is_draft == is_draft]
            buffers += _in_sections(component, found, places, pools.is_latent(is_draft))
    return buffers


def _in_sections(
    component: _Component, buffers: list[Buffer], places: list[int], is_latent: bool
) -> Iterator[Buffer]:
    """Numbers the sections so that each has its layers in order, however they are cut into stages."""
    counts = collections.Counter[tuple[Kind, int]]()
    in_halves = not is_latent and component.state_type in _HALVES and len(places) % 2 == 0
    for count, place in enumerate(places):
        kind, section = buffers[place].kind, 0
        if component.layers and not kind.name:
            section = counts[kind, component.layers[place]]
            counts[kind, component.layers[place]] += 1
        elif in_halves and not kind.name:
            section = 2 * count // len(places)
        yield buffers[place]._replace(kind=dataclasses.replace(kind, section=section))


def _rows(tensor: torch.Tensor, pointer: int, length: int, row_bytes: int) -> torch.Tensor:
    storage = tensor.untyped_storage()
    offset = pointer - storage.data_ptr()
    if offset + length > storage.nbytes():
        raise Unsupported(f"a buffer of {length} bytes that goes beyond its tensor")
    rows = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return rows.set_(storage, offset, (length // row_bytes, row_bytes))
