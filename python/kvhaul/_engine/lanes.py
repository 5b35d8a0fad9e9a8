"""Lanes say which of a request's tokens a layer needs, and spans where those are in the pool."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import NamedTuple


class Extent(NamedTuple):
    """The tokens, or the rows, from `skip` up to `tokens`."""

    skip: int
    tokens: int

    def within(self, start: int, end: int) -> Extent:
        return Extent(max(self.skip, start), min(self.tokens, end))


@dataclass(frozen=True)
class Lane:
    """A class of layers that keep the same tokens, in blocks of the same size. They share their slots.

    A slot is the room for one block in the staging pool.
    """

    name: str
    block_size: int
    reach: int | None = None
    """How many of the last tokens they need, if not all. Such a lane moves once the prompt is computed."""
    chunked: bool = False
    """Whether they need only the tokens since the last multiple of `reach`."""
    in_prefix_cache: bool = True
    """Whether an engine that has a prompt's first tokens cached has them for these layers too."""
    rows: int = 0
    """If not 0, their blocks do not follow the tokens, and a request has at most this many. See `of_rows`."""
    row_tokens: int = 0
    """If not 0, there is about one row for so many tokens."""

    @classmethod
    def full(cls, block_size: int) -> Lane:
        return cls("kv", block_size)

    @classmethod
    def state(cls, block_size: int) -> Lane:
        """A recurrent state stands for all tokens so far, and lies in the block of the last."""
        return cls("state", block_size, reach=1)

    @classmethod
    def of_rows(cls, name: str, rows: int = sys.maxsize, row_tokens: int = 0) -> Lane:
        """The engine says for each request how many rows there are."""
        return cls(name, 1, reach=0, rows=rows, row_tokens=row_tokens)

    @property
    def is_state(self) -> bool:
        return self.name == "state"

    @property
    def grows(self) -> bool:
        """Whether a longer prompt may have more blocks."""
        return bool(self.row_tokens) if self.rows else not self.is_state

    @property
    def most_blocks(self) -> int:
        """How many blocks one request can need."""
        if self.rows:
            return self.rows
        return sys.maxsize if self.reach is None else self.blocks_for(self.reach - 1) + 1

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // (self.row_tokens or self.block_size))

    def blocks_of(self, extent: Extent) -> range:
        """Returns the entries of a request's table that hold the extent."""
        if extent.skip >= extent.tokens:
            return range(0)
        return range(extent.skip // self.block_size, -(-extent.tokens // self.block_size))

    def first_needed(self, tokens: int) -> int:
        """Returns the first token that is needed to go on after `tokens` of them."""
        if self.reach is None:
            return 0
        return tokens - tokens % self.reach if self.chunked else max(0, tokens - self.reach)

    def extent(self, tokens: int, cached: int = 0) -> Extent:
        """Returns what an engine lacks of `tokens` tokens, from the start of a block."""
        first = max(cached if self.in_prefix_cache else 0, self.first_needed(tokens))
        return Extent(first - first % self.block_size, tokens)


@dataclass(frozen=True)
class Span:
    """One lane's tokens in one part of a transfer, with a slot for each block that they touch."""

    skip: int
    tokens: int
    slots: list[int]
    place: int = 0
    """Where in the transfer's tables its first block is."""


class Shard(NamedTuple):
    """A rank's part of the tokens under context parallelism. They are dealt to the ranks in runs."""

    rank: int = 0
    ranks: int = 1
    run: int = 1


Extents = dict[Lane, Extent]
Spans = dict[Lane, Span]
Tables = list[list[int]]
"""For each of the engine's block tables, the blocks of its lane's extent."""
