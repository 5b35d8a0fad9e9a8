"""Sorts SGLang's buffers into the sidecar's groups."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .._engine.device_copies import Scratch
from .._engine.groups import Form, Group, Turns
from .._engine.lanes import Extent, Extents, Lane, Tables
from .._engine.model import digest, format_of
from .._engine.pool import Pool
from .._engine.staging import Staging
from . import _buffers, _pools
from ._buffers import KV, Buffer, Kind
from ._first_token import Rows
from ._ranks import Ranks
from ._settings import Settings

_WINDOWS = ("swa", "block_scale_swa")
# These have rows for each request, and not for each page. Any other is cut as if it followed the pages.
_BY_REQUEST = (
    "c128_state",
    "corrector_ring",
    "draft_ring",
    "dsa_tail",
    "qsa_pending",
    "request_row",
    "swa_ring",
)
_FIRST_TOKEN = "first-token"


class _Share(NamedTuple):
    """What one stage has of a group."""

    layers: int
    rows: int


class Cache:
    """A request's block tables are its pages, then its rows of each of SGLang's states, then its first token.

    All is described in bytes, with the true type in the format.
    """

    def __init__(
        self,
        args: Any,
        pools: _pools.Pools,
        ranks: Ranks,
        settings: Settings,
        likeness: Mapping[str, object],
        tested: bool,
        drafts: bool,
    ) -> None:
        """Opaque pages move only between servers that have the same `likeness`."""
        self.kv = Lane.full(args.page_size)
        self.groups: list[Group] = []
        self._shapes: list[dict[str, Any]] = []
        self._pools, self._ranks, self._scratch = pools, ranks, Scratch()
        self._state_types = [kind.value for kind in args.state_types]
        self._row_lanes: dict[int, Lane] = {}  # By this stage's table.

        plain = pools.plain_buffers(ranks.tensor) if tested and settings.cache_form != "pages" else {}
        buffers = _buffers.read(args, pools, ranks.tensor, tested, plain) if ranks.holds_cache else []
        devices = [buffer.rows.device for buffer in buffers if buffer.rows is not None]
        self.device = devices[0] if devices else torch.device("cpu")
        own = collections.defaultdict(list)
        for buffer in buffers:
            own[buffer.kind].append(buffer)
        stages = ranks.exchange(
            {kind: _Share(len(alike), max(map(_count_rows, alike))) for kind, alike in own.items()}
        )
        kinds = sorted({kind for stage in stages for kind in stage}, key=dataclasses.astuple)
        lanes, names = self._lanes(stages), collections.Counter[str]()
        for kind in kinds:
            shares = [stage.get(kind, _Share(0, 0)) for stage in stages]
            names[name := _name(kind)] += 1
            traits = (
                {"type": kind.dtype}
                if kind.name
                else {"type": kind.dtype, **likeness, **self._parallel(kind, shares)}
            )
            self._add(
                name + (f".{names[name]}" if names[name] > 1 else ""),
                kind,
                lanes[kind.component],
                shares,
                own[kind],
                traits,
            )

        self._first_tokens = [
            Rows(pools.first_tokens, args.aux_data_ptrs, of_draft) for of_draft in (False, True)[: 1 + drafts]
        ]
        for is_draft, rows in enumerate(self._first_tokens):
            self._add_first_token(rows, bool(is_draft))

    @property
    def lanes(self) -> list[Lane]:
        return list(dict.fromkeys([self.kv, *(group.lane for group in self.groups)]))

    def config(self, pool: Pool) -> list[dict[str, Any]]:
        return [
            {**shape, "blocks": pool.sizes[group.lane]} for group, shape in zip(self.groups, self._shapes)
        ]

    def other_tables(self, states: Any, row: int) -> Tables:
        """Returns a request's tables but the first, from SGLang's `state_indices` and `aux_index`."""
        return [*map(_pools.rows_of, self._state_types, states or ()), [row]]

    def count_rows(self, tables: Tables) -> dict[str, int]:
        """A decoder tells the prefill server this, which would otherwise know only at the prompt's end."""
        return {lane.name: len(tables[table]) for table, lane in self._row_lanes.items()}

    def fit(self, tables: Tables, rows: Mapping[str, int]) -> Tables:
        """Shortens a prefill server's tables to the rows that the decoder has room for.

        Only a window may be longer here. Both end at the last token.
        """
        for table, lane in self._row_lanes.items():
            ours, theirs = len(tables[table]), rows.get(lane.name, 0)
            is_window = table <= len(self._state_types) and self._state_types[table - 1] in _WINDOWS
            if lane.name in rows and (ours < theirs or (ours > theirs and not is_window)):
                raise ValueError(f"{lane.name} has {ours} rows here and {theirs} at the decoder")
            tables[table] = tables[table][ours - theirs :]
        return tables

    def pack(self, row: int, outdated: bool) -> None:
        """`outdated` says whether the weights have changed since the request's offer was opened."""
        for rows in self._first_tokens:
            rows.pack(row, outdated)

    def unpack(self, row: int) -> bool:
        """Returns `outdated`."""
        flags = [rows.unpack(row) for rows in self._first_tokens]
        return flags[0]

    def extents(self, tokens: int, cached: int, rows: Mapping[str, int]) -> Extents:
        """Returns what a request's tables hold, for a decoder that has `cached` tokens and so many `rows`."""
        return {
            lane: Extent(0, rows.get(lane.name, 0)) if lane.rows else lane.extent(tokens, cached)
            for lane in self.lanes
        }

    @staticmethod
    def needed(extents: Extents) -> Extents:
        """Trims each extent to the tokens that its lane needs.

        A window may begin in the middle of a page, and a producer with smaller pages no longer has the tokens
        before it.
        """
        return {
            lane: extent if lane.rows else extent.within(lane.first_needed(extent.tokens), extent.tokens)
            for lane, extent in extents.items()
        }

    def _lanes(self, stages: list[dict[Kind, _Share]]) -> dict[str, Lane]:
        """Returns each component's lane."""
        lanes, page = {KV: self.kv}, self.kv.block_size
        for kind, share in (each for stage in stages for each in stage.items() if each[0].component != KV):
            if kind.name:
                lanes[kind.component] = Lane("window", page, self._pools.window())
                continue
            if kind.state_type in _WINDOWS:
                lane = Lane.of_rows(kind.component, self.kv.blocks_for(self._pools.window()) + 1, page)
            elif kind.state_type in _BY_REQUEST:
                lane = Lane.of_rows(kind.component, -(-share.rows // self._pools.requests))
            elif kind.state_type == "mamba":
                lane = Lane.of_rows(kind.component, 1)
            else:
                lane = Lane.of_rows(kind.component, row_tokens=page)
            lanes.setdefault(kind.component, lane)
        return lanes

    def _parallel(self, kind: Kind, shares: list[_Share]) -> dict[str, object]:
        """A group with more buffers than layers has sections that we cannot tell apart across stages."""
        mixed = len(shares) > 1 and sum(share.layers for share in shares) > self._pools.layers
        stages = ",".join(str(share.layers) for share in shares if share.layers)
        return {"tp_size": kind.heads > 1 and kind.heads, "stages": mixed and "," in stages and stages}

    def _add(
        self,
        name: str,
        kind: Kind,
        lane: Lane,
        shares: list[_Share],
        own: list[Buffer],
        traits: Mapping[str, object],
    ) -> None:
        heads = max(1, kind.heads // self._ranks.tensor)
        tokens = lane.block_size if kind.name else 1
        views = [
            None if b.rows is None else b.rows.view(len(b.rows), 1, 1, tokens, heads, -1).movedim(4, 1)
            for b in own
        ]
        staging = None
        if any(view is not None for view in views):
            # A device rearranges at no cost, and a transport is slow with the short pieces of unequal ranks.
            on_host = self.device.type == "cpu"
            staging = Staging(views, [buffer.table for buffer in own], self._scratch, heads_last=on_host)
            if lane.rows:
                self._row_lanes[own[0].table] = lane
        shape = {
            "dtype": "uint8",
            "layers": sum(share.layers for share in shares),
            "kv_heads": kind.heads,
            "vectors": 1,
            "head_size": kind.row_bytes // tokens // heads,
            "format": format_of(traits),
        }
        if (
            kind.is_draft
        ):  # So two servers pair whatever drafts they have, and move a draft's KV if it is alike.
            name += f".{digest(shape)[:6]}"
        first = sum(share.layers for share in shares[: self._ranks.stage])
        turns = Turns(self._ranks.rank, self._ranks.tensor) if kind.heads == 1 else Turns()
        layout = {
            "take_turns": turns.ranks > 1,
            "layer_range": [first, first + len(own)],
            "block_size": tokens,
            **({"order": staging.order} if staging else {}),
        }
        self.groups.append(
            Group(
                name,
                lane,
                Form.TOKENS if kind.name else Form.PAGES,
                staging,
                is_draft=kind.is_draft,
                turns=turns,
            )
        )
        self._shapes.append({"name": name, **shape, **layout})

    def _add_first_token(self, rows: Rows, is_draft: bool) -> None:
        """Only the last stage of a prefill server has it, and every stage of a decoder needs it."""
        kind = Kind(_FIRST_TOKEN, _FIRST_TOKEN, is_draft, rows.packed.shape[1], rows.format, 1)
        shares = [
            _Share(int(stage == self._ranks.stage_of_first_token), 0) for stage in range(self._ranks.stages)
        ]
        own = [Buffer(kind, len(self._state_types) + 1, rows.packed)] * shares[self._ranks.stage].layers
        lane = Lane.of_rows(_FIRST_TOKEN, 1)
        self._add(_name(kind), kind, lane, shares, own, {"fields": rows.format})


def _name(kind: Kind) -> str:
    component = kind.component.removeprefix("draft.")
    name = component if not kind.name else kind.name if component == KV else f"window.{kind.name}"
    return f"draft.{name}" if kind.is_draft else name


def _count_rows(buffer: Buffer) -> int:
    return 0 if buffer.rows is None else len(buffer.rows)
