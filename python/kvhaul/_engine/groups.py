"""The groups of the sidecar's cache, as a worker uses them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._types import Arena
from .lanes import Lane, Span, Spans, Tables

if TYPE_CHECKING:
    from .staging import Staging


@dataclass(frozen=True)
class Group:
    name: str
    lane: Lane
    opaque: bool
    """Whether the values within each head's block are rearranged, so that it must move whole."""
    staging: Staging | None
    """None in a pipeline stage that has no layer of the group."""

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
            skip, tokens = (0, 0) if self.lane.is_state else self._moved(span)
            edges = skip if due.start == 0 else 0, tokens if due.stop >= len(span.slots) else 0
            self.staging.load(memory, span.slots[due], [table[due] for table in tables], *edges)

    def _due(self, span: Span, start: int, end: int | None) -> slice:
        if self.lane.reach is not None:
            return slice(0, len(span.slots) if end is None else 0)
        size = self.lane.block_size

        def position(token: int) -> int:
            return max(0, min(token, span.tokens) // size - span.skip // size)

        return slice(position(start), len(span.slots) if end is None else position(end))

    def _moved(self, span: Span) -> tuple[int, int]:
        if self.opaque and span.slots:
            size = self.lane.block_size
            return span.skip - span.skip % size, span.tokens + -span.tokens % size
        return span.skip, span.tokens


class Groups:
    """All of a worker's groups, at their places in the arena. The methods are those of Group."""

    def __init__(self, groups: Sequence[Group], status: Mapping[str, Any]) -> None:
        places = {g["name"]: slice(g["offset"], g["offset"] + g["bytes"]) for g in status["groups"]}
        self._placed = [(group, places[group.name]) for group in groups]
        self.lanes = {group.lane for group in groups}

    def part(self, spans: Spans, start: int = 0, end: int | None = None) -> dict[str, dict[str, Any]]:
        entries = {group.name: group.part(spans[group.lane], start, end) for group, _ in self._placed}
        return {name: entry for name, entry in entries.items() if entry}

    def store(self, arena: Arena, spans: Spans, tables: Tables, start: int, end: int | None) -> None:
        for group, place in self._placed:
            group.store(arena.buffer[place], spans[group.lane], tables, start, end)

    def load(self, arena: Arena, spans: Spans, tables: Tables, start: int, end: int | None) -> None:
        for group, place in self._placed:
            group.load(arena.buffer[place], spans[group.lane], tables, start, end)
