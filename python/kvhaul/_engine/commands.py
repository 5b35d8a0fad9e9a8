"""What the scheduler tells the workers.

`id` names a transfer, and is never used twice. `blocks` are in the engine's cache, and the slots of
`spans` in the staging pool.
"""

from __future__ import annotations

from dataclasses import dataclass

from .._types import Ticket
from .lanes import Cuts, Spans, Tables


@dataclass(frozen=True)
class Command:
    id: str


@dataclass(frozen=True)
class Stage(Command):
    """Copy to their slots the whole blocks of the first `tokens` tokens. An Offer or Cancel follows.

    A window or a state goes on changing, and waits for the Offer.
    """

    request_id: str
    run: int
    """Changes when the engine starts the request over. What was staged before is then void, since its blocks
    may have been reused in mid-copy.
    """
    spans: Spans
    blocks: Tables
    tokens: int


@dataclass(frozen=True)
class Offer(Stage):
    """Copy the rest, and offer the slots."""

    key: str
    cuts: Cuts = ()


@dataclass(frozen=True)
class Open(Command):
    """Offer no tokens yet, to a consumer that is waiting already. Grow or Cancel follows."""

    request_id: str
    key: str
    cuts: Cuts


@dataclass(frozen=True)
class Grow(Command):
    """Copy the blocks up to `tokens` to their slots, and add them to the open offer."""

    spans: Spans
    blocks: Tables
    tokens: int
    last: bool
    """Whether this completes the offer. Only then are windows and states copied. Every earlier Grow ends at a
    block's end.
    """


@dataclass(frozen=True)
class Claim(Command):
    request_id: str
    tickets: list[Ticket]
    cuts: Cuts


@dataclass(frozen=True)
class Hold(Claim):
    """Keep the producer's lease while the request is queued. A Pull, Release or Cancel follows."""


@dataclass(frozen=True)
class Pull(Claim):
    """Pull the spans into their slots, and copy those to the blocks."""

    spans: Spans
    blocks: Tables
    offered: list[str]
    """The groups that the producer offers."""


@dataclass(frozen=True)
class Follow(Pull):
    """Pull offers that are still open, for up to `timeout` seconds."""

    timeout: float


@dataclass(frozen=True)
class Release(Claim):
    """Tell the producer that none of its tokens are needed."""


@dataclass(frozen=True)
class Cancel(Command):
    """Stop a transfer if it is running. A copy that has begun is finished first."""
