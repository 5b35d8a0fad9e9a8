"""The scheduler's account of the staging pool."""

from __future__ import annotations

import heapq
import sys
from collections.abc import Iterable

from .lanes import Lane, Span, Spans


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
            slots = requests if lane.is_state else lane.blocks_for(tokens)
            widest = sys.maxsize if lane.reach is None else lane.blocks_for(lane.reach - 1) + 1
            self.sizes[lane] = min(slots, requests * widest)
            if slots < widest:
                self.capacity = min(self.capacity, slots * lane.block_size)
        self._free = {lane: list(range(size)) for lane, size in self.sizes.items()}
        self._taken: dict[str, Spans] = {}

    def has_room(self, tokens: int, cached: int = 0) -> bool:
        return all(
            lane.blocks_for(tokens) - lane.first_block(tokens, cached) <= len(free)
            for lane, free in self._free.items()
        )

    def take(self, id: str, tokens: int, cached: int = 0) -> Spans:
        """Takes slots for the tokens from `cached` up to `tokens`, as far as each lane needs them.

        There must be room. It takes the lowest free slots, since neighbours can be copied together.
        """
        spans = self._taken[id] = {}
        for lane, free in self._free.items():
            first = lane.first_block(tokens, cached)
            slots = [heapq.heappop(free) for _ in range(first, lane.blocks_for(tokens))]
            spans[lane] = Span(first * lane.block_size, tokens, slots)
        return dict(spans)

    def give_back(self, id: str) -> None:
        for lane, span in self._taken.pop(id, {}).items():
            for slot in span.slots:
                heapq.heappush(self._free[lane], slot)
