"""Lanes say which of a request's tokens a layer needs, and spans where those are in the pool."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Lane:
    """A class of layers that keep the same tokens, in blocks of the same size. They share their slots.

    A slot is the room for one block in the staging pool.
    """

    name: str
    block_size: int
    reach: int | None = None
    """How many of the last tokens they need, if not all."""
    chunked: bool = False
    """Whether they need only the tokens since the last multiple of `reach`."""
    in_prefix_cache: bool = True
    """Whether an engine that has a prompt's first tokens cached has them for these layers too."""
    rows: int = 0
    """If not 0, their blocks do not follow the tokens, and the pool has this many. See `of_rows`."""

    @classmethod
    def full(cls, block_size: int) -> Lane:
        return cls("kv", block_size)

    @classmethod
    def state(cls, block_size: int) -> Lane:
        """A recurrent state stands for all tokens so far, and lies in the block of the last."""
        return cls("state", block_size, reach=1)

    @classmethod
    def of_rows(cls, name: str, rows: int) -> Lane:
        """The engine says for each request how many rows there are. They move at its end, like a state."""
        return cls(name, 1, reach=0, rows=rows)

    @property
    def is_state(self) -> bool:
        return self.name == "state"

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def first_needed(self, tokens: int) -> int:
        """Returns the first token that is needed to go on after `tokens` of them."""
        if self.reach is None:
            return 0
        return tokens - tokens % self.reach if self.chunked else max(0, tokens - self.reach)

    def first_block(self, tokens: int, cached: int = 0) -> int:
        return max(cached if self.in_prefix_cache else 0, self.first_needed(tokens)) // self.block_size


@dataclass(frozen=True)
class Span:
    """Tokens `skip` up to `tokens` of one lane, with a slot for each block that they touch."""

    skip: int
    tokens: int
    slots: list[int]


class Shard(NamedTuple):
    """A rank's part of the tokens under context parallelism. They are dealt to the ranks in runs."""

    rank: int = 0
    ranks: int = 1
    run: int = 1


Spans = dict[Lane, Span]
Tables = list[list[int]]
"""For each of the engine's block tables, the blocks that match its lane's slots one to one."""
Cuts = tuple[int, ...]
"""The tokens at which a transfer is cut into parts, each with a lease of its own. See parts.py."""
