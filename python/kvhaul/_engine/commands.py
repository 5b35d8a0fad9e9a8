"""What the scheduler tells the workers. All get the same commands, in the same order.

`id` names a transfer, and is never used twice. `blocks` are in the engine's cache.
"""

from __future__ import annotations

import urllib.parse
from dataclasses import dataclass

from .._types import Ticket
from .cuts import Cuts
from .lanes import Extents, Tables


def transfer_id(kind: str, number: int, request_id: str) -> str:
    """The sidecar's log and `kvhaul requests` show this. A client may have chosen the request's id."""
    return f"{kind}-{number}:{urllib.parse.quote(request_id[:128], safe='', errors='replace')[:256]}"


@dataclass(frozen=True)
class Command:
    id: str


@dataclass(frozen=True)
class Lend(Command):
    """Begin an offer. Once that has ended, a worker ignores its Greet, Grow, Open and Reserve."""

    request_id: str
    cuts: Cuts
    extents: Extents


@dataclass(frozen=True)
class Greet(Command):
    """Let a consumer that knows `key` enquire about the offer, before it is opened."""

    key: str


@dataclass(frozen=True)
class Grow(Command):
    """The first `tokens` tokens are in the blocks. Copy them to the pool, as it has room.

    Windows, states and rows need their tables only once all the tokens are there.
    """

    blocks: Tables
    tokens: int


@dataclass(frozen=True)
class Open(Command):
    """Let the consumer that knows `key` read what has been staged, and the rest as it is."""

    key: str
    answer: str = ""
    """For the consumer that enquires."""


@dataclass(frozen=True)
class Reserve(Command):
    """The prompt is computed and its consumer waits, so the offer must get room in its turn. See pool.py."""


@dataclass(frozen=True)
class Reclaim(Command):
    """Report the request as sent once the offer reads its blocks no more."""

    request_id: str


@dataclass(frozen=True)
class Claim(Command):
    request_id: str
    tickets: list[Ticket]


@dataclass(frozen=True)
class Enquire(Claim):
    """Get a greeting's answer. The producer has `patience` seconds to greet, and far longer to answer."""

    patience: float


@dataclass(frozen=True)
class Hold(Claim):
    """Keep the producer's lease while the request is queued. A Pull, Release or Cancel follows."""


@dataclass(frozen=True)
class Pull(Claim):
    """Pull the extents through the pool into the blocks."""

    cuts: Cuts
    extents: Extents
    blocks: Tables
    offered: list[str]
    """The groups that the producer offers."""
    timeout: float | None = None
    """For an engine that cannot compute the prompt itself: how long it may all take, in seconds."""


@dataclass(frozen=True)
class Release(Claim):
    """Tell the producer that none of its tokens are needed."""


@dataclass(frozen=True)
class Cancel(Command):
    """Stop a transfer if it is running. A copy that has begun is finished first."""
