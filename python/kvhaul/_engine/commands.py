"""What the scheduler tells the workers.

`id` names a transfer, and is never used twice. `blocks` are the engine's cache blocks and `slots`
are the staging pool's; the two lists match one to one.
"""

from __future__ import annotations

from dataclasses import dataclass

from .._types import Ticket


@dataclass(frozen=True)
class Command:
    id: str


@dataclass(frozen=True)
class Offer(Command):
    """Copy the blocks to the slots, and offer those."""

    request_id: str
    key: str
    tokens: int
    blocks: list[int]
    slots: list[int]


@dataclass(frozen=True)
class Hold(Command):
    """Keep the producer's lease while the request is queued. A Pull, Release or Cancel follows."""

    request_id: str
    tickets: list[Ticket]


@dataclass(frozen=True)
class Pull(Command):
    """Pull tokens `skip` up to `tokens` into the slots, and copy those to the blocks."""

    request_id: str
    tickets: list[Ticket]
    skip: int
    tokens: int
    blocks: list[int]
    slots: list[int]


@dataclass(frozen=True)
class Release(Command):
    """Tell the producer that none of its tokens are needed."""

    tickets: list[Ticket]
    tokens: int


@dataclass(frozen=True)
class Cancel(Command):
    """Stop an offer, hold or pull if it is running, and write nothing more to a pull's blocks."""
