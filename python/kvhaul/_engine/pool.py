"""The scheduler's account of the staging pool."""

from __future__ import annotations

import heapq
import sys
from collections.abc import Iterable, Mapping
from types import MappingProxyType

from .lanes import Lane, Span, Spans

_NO_ROWS: Mapping[str, int] = MappingProxyType({})


class Pool:
    """Hands out each lane's slots, which are the size of its blocks.

    All workers use the same slots for a transfer, so one account serves for all their arenas.
    """

    def __init__(self, lanes: Iterable[Lane], tokens: int, requests: int) -> None:
        """Makes room for `tokens` tokens, but for no more than `requests` windows or states."""
        self.sizes: dict[Lane, int] = {}
        self.capacity = sys.maxsize
        """The most tokens that one transfer can stand for."""
        for lane in lanes:
            if lane.rows:
                self.sizes[lane] = lane.rows
                continue
            slots = requests if lane.is_state else lane.blocks_for(tokens)
            widest = sys.maxsize if lane.reach is None else lane.blocks_for(lane.reach - 1) + 1
            self.sizes[lane] = min(slots, requests * widest)
            if slots < widest:
                self.capacity = min(self.capacity, slots * lane.block_size)
        self._free = {lane: list(range(size)) for lane, size in self.sizes.items()}
        self._taken: dict[str, Spans] = {}

    def has_room(self, tokens: int, cached: int = 0, rows: Mapping[str, int] = _NO_ROWS) -> bool:
        return all(len(_blocks(lane, tokens, cached, rows)) <= len(free) for lane, free in self._free.items())

    def take(self, id: str, tokens: int, cached: int = 0, rows: Mapping[str, int] = _NO_ROWS) -> Spans:
        """Takes slots for the tokens from `cached` up to `tokens`, as far as each lane needs them, and for
        the `rows` of the lanes that have those, by name.

        There must be room. It takes the lowest free slots, since neighbours can be copied together.
        """
        spans = self._taken[id] = {}
        for lane, free in self._free.items():
            blocks = _blocks(lane, tokens, cached, rows)
            slots = [heapq.heappop(free) for _ in blocks]
            spans[lane] = Span(blocks.start * lane.block_size, len(slots) if lane.rows else tokens, slots)
        return dict(spans)

    def give_back(self, id: str) -> None:
        for lane, span in self._taken.pop(id, {}).items():
            for slot in span.slots:
                heapq.heappush(self._free[lane], slot)


def _blocks(lane: Lane, tokens: int, cached: int, rows: Mapping[str, int]) -> range:
    if lane.rows:
        return range(rows.get(lane.name, 0))
    return range(lane.first_block(tokens, cached), lane.blocks_for(tokens))
