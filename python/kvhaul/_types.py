"""The values and errors that a Client hands to its caller."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

Ticket = dict[str, str]
"""Names one producer rank's offer. It is plain JSON, so that it can travel through a router."""


@dataclass(frozen=True, eq=False)
class Arena:
    """The memory of one run of a sidecar, laid out as its config's `cache` says.

    A restarted sidecar has a new, empty arena. The old one stays mapped for as long as
    something refers to it or to its buffer.
    """

    buffer: memoryview = field(repr=False)
    incarnation: str


@dataclass(frozen=True)
class Event:
    """How a request ended. Each accepted request has exactly one, and it gives the blocks back.

    After `sidecar_lost` or `unfenced`, a plugin may still write to a pull's blocks. Never use those
    blocks of that arena again. A restarted sidecar's arena is new memory, and all of it is free.
    """

    id: str
    op: str
    """`offer`, `pull` or `watch`. A hold counts as a pull."""
    ok: bool
    code: str = ""
    """Why it failed, as a stable word such as `peer_lost`."""
    cause: str = ""
    transport: str = ""
    bytes: int = 0
    invalid_blocks: tuple[int, ...] = ()
    """The blocks that a failed pull may have left with wrong contents."""
    invalid_groups: Mapping[str, tuple[int, ...]] = field(default_factory=dict, hash=False)
    """Takes the place of `invalid_blocks` if the pull named groups."""
    peers: tuple[str, ...] = field(default=(), compare=False)
    """The addresses of a pull's producers."""
    ms: Mapping[str, float] = field(default_factory=dict, compare=False)
    """Where a pull's time went, in milliseconds: `wait`, `read`, `confirm` and `total`."""
    note: str = ""
    """What the other side's engine has said in its offer, hold or pull."""


class Error(Exception):
    """The base of this package's errors."""


class StartError(Error):
    """The sidecar could not be started or reached. The message has the cause."""


class Refused(Error):
    """A call was not accepted, so it has no event of its own. A hold whose pull is refused still has one."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"
