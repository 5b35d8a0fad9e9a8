"""What a worker reports."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from .._types import Event


class Outcome(NamedTuple):
    """How an offer or a pull ended, or that a prompt is computed again."""

    op: str
    """`offer`, `pull` or `recompute`."""
    code: str = ""
    """Why it failed, if it did."""
    transport: str = ""
    bytes: int = 0
    seconds: float = 0
    """From the command until the KV was in the engine's cache, or had been read by the consumer."""
    staging_seconds: float = 0
    id: str = ""
    cause: str = ""
    is_without_rdma: bool = False
    """Whether it used tcp on a machine that has RDMA."""
    tokens: int = 0
    """How many are computed again."""


@dataclass
class Results:
    """What the engine has yet to collect. Each report must be made exactly once, since the engine counts them
    to know when all its workers are done.
    """

    sent: set[str] = field(default_factory=set)
    """Requests whose engine blocks an offer no longer needs."""
    received: set[str] = field(default_factory=set)
    """Requests whose load is over, whichever way."""
    failed: set[str] = field(default_factory=set)
    """Requests whose blocks a fault left unwritten."""
    missed: set[str] = field(default_factory=set)
    """Requests whose blocks are unwritten though nothing is broken: the offer was no longer there."""
    failures: dict[str, Event] = field(default_factory=dict)
    """What happened to each request of those two sets."""
    ended: set[str] = field(default_factory=set)
    """Offers that are over."""
    called: set[str] = field(default_factory=set)
    """Offers that need a Reserve."""
    answers: dict[str, str | Event] = field(default_factory=dict)
    """For each enquiry that is over, its answer or its failure."""
    outcomes: list[Outcome] = field(default_factory=list)

    def add(self, later: Results) -> None:
        self.sent |= later.sent
        self.received |= later.received
        self.failed |= later.failed
        self.missed |= later.missed
        self.failures.update(later.failures)
        self.ended |= later.ended
        self.called |= later.called
        self.answers.update(later.answers)
        self.outcomes += later.outcomes
