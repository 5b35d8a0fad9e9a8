"""The groups of the sidecar's cache, as a worker uses them."""

from __future__ import annotations

import enum
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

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

    def part(self, span: Span, start: int = 0, end: int | None = None) -> dict[str, Any] | None:
        """Returns this group's entry in an offer or a pull of the tokens from `start` to `end`, if it has
        one.

        Only the last part of a transfer has no `end`, and a window or a state moves wholly in that part. For
        a span with no slots, the entry moves nothing.
        """
        if self.lane.reach is not None:
            if end is not None:
                return None
            start = 0
        if self.lane.is_state:
            return {"blocks": span.slots or [-1], "tokens": 1, "skip_tokens": 0 if span.slots else 1}
        skip, tokens = self._moved(span)
        table = [-1] * (self.lane.blocks_for(tokens) - len(span.slots)) + span.slots
        tokens = min(tokens, end or tokens)
        skip = min(max(skip, start), tokens)
        first = skip // self.lane.block_size if skip < tokens else self.lane.blocks_for(tokens)
        blocks = [-1] * first + table[first : self.lane.blocks_for(tokens)]
        if self.form is Form.PAGES:
            skip, tokens = first, len(blocks)
        return {"blocks": blocks, "tokens": tokens, "skip_tokens": skip}

    def store(
        self, memory: memoryview, span: Span, tables: Tables, start: int = 0, end: int | None = None
    ) -> None:
        """Copies to the pool the blocks that become full between the tokens `start` and `end`.

        Without an `end`, it copies all that are left.
        """
        due = self._due(span, start, end)
        if self.staging and span.slots[due]:
            self.staging.store(memory, [table[due] for table in tables], span.slots[due])

    def load(
        self, memory: memoryview, span: Span, tables: Tables, start: int = 0, end: int | None = None
    ) -> None:
        """The reverse of `store`."""
        due = self._due(span, start, end)
        if self.staging and span.slots[due]:
            in_part = self.form is Form.TOKENS and not self.lane.is_state
            skip, tokens = (span.skip, span.tokens) if in_part else (0, 0)
            edges = skip if due.start == 0 else 0, tokens if due.stop >= len(span.slots) else 0
            self.staging.load(memory, span.slots[due], [table[due] for table in tables], *edges)

    def clear(self, memory: memoryview, span: Span, start: int, end: int | None) -> None:
        """Zeroes the slots that `load` would copy."""
        if self.staging:
            self.staging.clear(memory, span.slots[self._due(span, start, end)])

    def _due(self, span: Span, start: int, end: int | None) -> slice:
        if self.lane.reach is not None:
            return slice(0, len(span.slots) if end is None else 0)
        size = self.lane.block_size

        def position(token: int) -> int:
            return max(0, min(token, span.tokens) // size - span.skip // size)

        return slice(position(start), len(span.slots) if end is None else position(end))

    def _moved(self, span: Span) -> tuple[int, int]:
        if self.form is not Form.TOKENS and span.slots:
            size = self.lane.block_size
            return span.skip - span.skip % size, span.tokens + -span.tokens % size
        return span.skip, span.tokens


def offered_names(groups: Iterable[Group]) -> list[str]:
    return [group.name for group in groups if group.use is not Use.UNSHARDED]


class Groups:
    """The groups that one kind of transfer moves, at their places in the arena. The methods are Group's."""

    def __init__(
        self, groups: Sequence[Group], places: Mapping[str, slice], blank: Sequence[Group] = ()
    ) -> None:
        """`blank` are loaded with zeros, in place of an earlier request's KV."""
        self._groups, self._places, self.blank = groups, places, blank
        self.lanes = {group.lane for group in groups}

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

    def part(self, spans: Spans, start: int = 0, end: int | None = None) -> dict[str, dict[str, Any]]:
        entries = {group.name: group.part(spans[group.lane], start, end) for group in self._groups}
        return {name: entry for name, entry in entries.items() if entry}

    def store(self, arena: Arena, spans: Spans, tables: Tables, start: int, end: int | None) -> None:
        for group in self._groups:
            group.store(self._memory(arena, group), spans[group.lane], tables, start, end)

    def load(self, arena: Arena, spans: Spans, tables: Tables, start: int, end: int | None) -> None:
        for group in self.blank:
            group.clear(self._memory(arena, group), spans[group.lane], start, end)
        for group in (*self._groups, *self.blank):
            group.load(self._memory(arena, group), spans[group.lane], tables, start, end)

    def _memory(self, arena: Arena, group: Group) -> memoryview:
        return arena.buffer[self._places[group.name]]
