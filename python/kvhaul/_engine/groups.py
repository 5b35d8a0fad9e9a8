"""The groups of the sidecar's cache, as a worker uses them."""

from __future__ import annotations

import enum
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from .._types import Arena, Refused
from .lanes import Lane, Span, Spans, Tables

if TYPE_CHECKING:
    from .staging import Staging


class Form(enum.Enum):
    """How much is known of what lies in a block. The more, the more two servers may differ."""

    TOKENS = enum.auto()
    """Where each token of each head is."""
    HEADS = enum.auto()
    """Where each head is. The values within a head's block are rearranged, so the block moves whole."""
    PAGES = enum.auto()
    """Nothing. A block moves whole, and the sidecar takes it for one token."""


class Use(enum.Enum):
    """With context parallelism, each rank has only its shard of the tokens. Such layers are in two groups."""

    ALWAYS = enum.auto()
    SHARDED = enum.auto()
    """The rank's own pages. They are offered, and pulled from a server that is sharded alike."""
    UNSHARDED = enum.auto()
    """All tokens. They are pulled from a server that is not sharded, and each rank keeps its own."""


class Turns(NamedTuple):
    """Ranks that have copies of one cache take turns in offering it, so that each stages only its share."""

    ours: int = 0
    ranks: int = 1


NO_TURNS = Turns()


@dataclass(frozen=True)
class Group:
    name: str
    lane: Lane
    form: Form
    staging: Staging | None
    """None in a pipeline stage that has no layer of the group."""
    use: Use = Use.ALWAYS
    is_draft: bool = False
    """A draft model's KV decides only how many of its guesses are right, so a decoder can do without."""
    turns: Turns = NO_TURNS

    def entry(self, span: Span) -> dict[str, Any]:
        """Returns this group's entry in an offer or a pull of the span."""
        if self.lane.is_state:
            return {"blocks": span.slots, "tokens": 1}
        size, first = self.lane.block_size, span.skip // self.lane.block_size
        skip, tokens = span.skip, span.tokens
        if self.form is not Form.TOKENS:
            size = 1 if self.form is Form.PAGES else size
            skip, tokens = first * size, (first + len(span.slots)) * size
        return {"blocks": span.slots, "first_block": first, "skip_tokens": skip, "tokens": tokens}

    def store(self, memory: memoryview, span: Span, tables: Tables) -> None:
        if self.staging:
            self.staging.store(memory, _blocks(span, tables), span.slots)

    def load(
        self, memory: memoryview, span: Span, tables: Tables, edges: dict[str, Any], goes_on: bool
    ) -> None:
        """Whole blocks are copied, so the tokens of the first and the last that were not pulled are zeroed.

        If the producer has cut within a block, two parts have a slot for it. `edges` then keeps the first
        one's tokens for the second.
        """
        if not self.staging:
            return
        if self.form is Form.TOKENS and not self.lane.is_state:
            edge = self.staging.fill(memory, span, edges.pop(self.name, None))
            if goes_on and edge is not None:
                edges[self.name] = edge.copy()
        self.staging.load(memory, span.slots, _blocks(span, tables))


def _blocks(span: Span, tables: Tables) -> Tables:
    return [table[span.place : span.place + len(span.slots)] for table in tables]


def slot_bytes(groups: Iterable[Group]) -> dict[Lane, int]:
    """Returns the bytes that one slot of each lane takes in this worker's pool."""
    sizes: dict[Lane, int] = {}
    for group in groups:
        sizes[group.lane] = sizes.get(group.lane, 0) + (group.staging.slot_bytes if group.staging else 0)
    return sizes


def offered_names(groups: Iterable[Group]) -> list[str]:
    return [group.name for group in groups if group.use is not Use.UNSHARDED]


class Groups:
    """The groups that one kind of transfer moves, at their places in the arena. The methods are Group's."""

    def __init__(
        self, groups: Sequence[Group], places: Mapping[str, slice], blank: Sequence[Group] = ()
    ) -> None:
        """`blank` are loaded with zeros, in place of an earlier request's KV."""
        self._groups, self._places, self.blank = groups, places, blank
        self.lanes = {group.lane for group in (*groups, *blank)}

    @classmethod
    def of(cls, groups: Sequence[Group], status: Mapping[str, Any]) -> Groups:
        return cls(
            groups, {g["name"]: slice(g["offset"], g["offset"] + g["bytes"]) for g in status["groups"]}
        )

    @functools.cached_property
    def offered(self) -> Groups:
        return Groups([group for group in self._groups if group.use is not Use.UNSHARDED], self._places)

    def pulled(self, offered: Collection[str]) -> Groups:
        """Returns those to pull from a server that offers these. Raises Refused if that will not do."""
        alike = any(group.use is Use.SHARDED and group.name in offered for group in self._groups)
        needed = [
            group for group in self._groups if group.use is not (Use.UNSHARDED if alike else Use.SHARDED)
        ]
        missing = [group for group in needed if group.name not in offered]
        if not all(group.is_draft for group in missing):
            ours, theirs = " ".join(offered_names(self._groups)), " ".join(offered)
            raise Refused("incompatible", f"the groups are {ours!r} here and {theirs!r} there")
        return Groups([group for group in needed if group.name in offered], self._places, missing)

    def in_turn(self, turn: int) -> Groups:
        """Returns those that this rank offers in that turn."""
        return Groups([g for g in self._groups if turn % g.turns.ranks == g.turns.ours], self._places)

    def entries(self, spans: Spans) -> dict[str, dict[str, Any]]:
        return {group.name: group.entry(spans[group.lane]) for group in self._groups if group.lane in spans}

    def store(self, arena: Arena, spans: Spans, tables: Tables) -> None:
        for group in self._groups:
            if span := spans.get(group.lane):
                group.store(self._memory(arena, group), span, tables)

    def load(self, arena: Arena, spans: Spans, tables: Tables, edges: dict[str, Any], goes_on: bool) -> None:
        for group in self.blank:
            if group.staging and (span := spans.get(group.lane)):
                group.staging.clear(self._memory(arena, group), span.slots)
        for group in (*self._groups, *self.blank):
            if span := spans.get(group.lane):
                group.load(self._memory(arena, group), span, tables, edges, goes_on)

    def _memory(self, arena: Arena, group: Group) -> memoryview:
        return arena.buffer[self._places[group.name]]
