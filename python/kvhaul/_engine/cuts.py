"""Cuts a transfer into parts. One is pulled while the next is staged and the last is loaded, and each gives
its slots back, so a prompt of any length passes through a small pool.

Both servers must cut alike though their blocks differ, so the cuts go by tokens. First come the parts of the
layers that keep every token, which can move while the prompt is computed. Then come any extra parts, for
windows and rows that are too many for one. The last part has the rest of every lane.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from typing import NamedTuple

from .lanes import Extent, Extents, Lane

PART_TOKENS = 512
"""A part has at most so many, unless a block has more. Every pool has room for such a part."""


class Cuts(NamedTuple):
    tokens: int
    size: int
    extra: int = 0

    @classmethod
    def of(cls, tokens: int, size: int, reach: int = 0) -> Cuts:
        """`reach` is how many of the last tokens the prefill server's widest window has."""
        reach = min(reach, tokens)
        return cls(tokens, size, -(-reach // size) if reach > size else 0)

    @classmethod
    def parse(cls, tokens: int, fields: object) -> Cuts:
        if not (isinstance(fields, list) and list(map(type, fields)) == [int, int]):
            raise ValueError("`cuts` is not two numbers")
        size, extra = fields
        if not (PART_TOKENS // 8 < size < 1 << 31 and 0 <= extra <= 2 * tokens // size + 2):
            raise ValueError("`cuts` does not fit the prompt")
        return cls(tokens, size, extra)

    def fields(self) -> list[int]:
        return [self.size, self.extra]

    @property
    def early(self) -> int:
        """How many parts can move before the prompt's end."""
        return (self.tokens - 1) // self.size

    @property
    def last(self) -> int:
        return self.early + self.extra

    def first(self, extents: Extents) -> int:
        """Returns the first part that has any of the extents, or else the first that is not early."""
        skips = [extent.skip for lane, extent in extents.items() if lane.reach is None]
        return min([self.early, *(skip // self.size for skip in skips)])

    def tokens_before(self, number: int) -> int:
        """Returns how many tokens must be computed before a part can be staged."""
        return (number + 1) * self.size if number < self.early else self.tokens

    def part(self, number: int, extents: Extents) -> Extents:
        """Returns what one part has of a transfer's extents. It leaves out the lanes that have nothing."""
        found = {lane: extent.within(*self._bounds(number, lane, extent)) for lane, extent in extents.items()}
        return {lane: extent for lane, extent in found.items() if extent.skip < extent.tokens}

    def _bounds(self, number: int, lane: Lane, whole: Extent) -> tuple[int, int]:
        is_last, before_last = number == self.last, self.last - number
        if not lane.grows:
            return 0, sys.maxsize if is_last else 0
        if lane.reach is None and is_last:
            return self.early * self.size, sys.maxsize
        if (lane.reach is None) != (number < self.early):
            return 0, 0
        if lane.reach is None:
            return number * self.size, (number + 1) * self.size
        size = lane.blocks_for(self.size) if lane.rows else self.size
        start = (whole.tokens - size if lane.rows else self.early * size) - before_last * size
        return 0 if number == self.early else start, sys.maxsize if is_last else start + size


def part_size(lanes: Iterable[Lane], pool_tokens: int | None) -> int:
    """Returns the tokens in a part that this server offers. It never cuts one of its own blocks.

    A small pool has smaller parts, so that it can still stage some ahead.
    """
    most = min(max((pool_tokens or sys.maxsize) // 8, PART_TOKENS // 4), PART_TOKENS)
    unit = math.lcm(*(lane.row_tokens or lane.block_size for lane in lanes if lane.grows))
    return max(unit, most - most % unit)


def reach_of(lane: Lane, extent: Extent) -> int:
    """Returns for how many tokens an extent stands, if it has to wait for the prompt's end and can be cut."""
    if lane.reach is None or not lane.grows:
        return 0
    return extent.tokens * lane.row_tokens if lane.rows else lane.reach
