"""The scheduler's account of the staging pool."""

from __future__ import annotations

import heapq


class Pool:
    """Hands out slots, each the size of one of the engine's blocks.

    All workers use the same slots for a transfer, so one account serves for all their arenas.
    """

    def __init__(self, tokens: int, block_size: int) -> None:
        self.block_size = block_size
        self._free = list(range(self.slots_for(tokens)))
        self._taken: dict[str, list[int]] = {}
        self.capacity = len(self._free) * block_size

    def slots_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def has_room(self, tokens: int) -> bool:
        return self.slots_for(tokens) <= len(self._free)

    def take(self, id: str, tokens: int) -> list[int]:
        """Returns the lowest free slots, since neighbours are copied together. There must be room."""
        self._taken[id] = [heapq.heappop(self._free) for _ in range(self.slots_for(tokens))]
        return self._taken[id]

    def give_back(self, id: str) -> None:
        for slot in self._taken.pop(id, ()):
            heapq.heappush(self._free, slot)
