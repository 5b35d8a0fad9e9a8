"""A long transfer goes in parts, so that one is pulled while the next is staged and the last is loaded.

Bytes are right only once their pull has ended `ok`. So each part is a request with a lease of its own.
"""

from __future__ import annotations

import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterable

from .. import Client, Event, Refused, Ticket
from .lanes import Cuts, Lane

_MAX_PARTS = 8
_LEAST_TOKENS = 512
# Cuts at multiples of this rarely split a consumer's block, so that all parts can be pulled at once.
_ALIGNMENT = 256


def cut(tokens: int, lanes: Iterable[Lane]) -> Cuts:
    if not (sizes := [lane.block_size for lane in lanes if lane.reach is None]):
        return ()
    size = max(_LEAST_TOKENS, -(-tokens // _MAX_PARTS))
    size += -size % math.lcm(_ALIGNMENT, *sizes)
    return tuple(range(size, tokens - size // 2, size))


def are_cuts(value: object) -> bool:
    if not (isinstance(value, list) and len(value) < _MAX_PARTS and all(type(cut) is int for cut in value)):
        return False
    return all(earlier < later for earlier, later in zip([0, *value], value))


class Parts:
    """Follows the sidecar's requests for one transfer. When one fails, it cancels the others."""

    def __init__(self, client: Client, id: str, op: str, cuts: Cuts) -> None:
        self._client, self._id, self._op = client, id, op
        self.bounds = list(zip((0, *cuts), (*cuts, None)))
        """For each part, its first token and the first token of the next part, which is None for the last."""
        self.failure: Event | None = None
        self._refused = False
        self._live: set[int] = set()
        self._done: dict[int, Event] = {}

    @staticmethod
    def owner(id: str) -> tuple[str, int]:
        """Returns the transfer and the part that a request of the sidecar's stands for."""
        transfer, _, number = id.partition("/")
        return transfer, int(number or 0)

    def name(self, number: int) -> str:
        return f"{self._id}/{number}" if number else self._id

    def key(self, number: int, key: str) -> str:
        return key if number == 0 else hashlib.sha256(f"{key}/{number}".encode()).hexdigest()

    def tickets(self, number: int, tickets: list[Ticket]) -> list[Ticket]:
        return [{**ticket, "key": self.key(number, ticket["key"])} for ticket in tickets]

    def request(self, number: int, call: Callable[[str], object]) -> None:
        """Makes a call with a part's id, unless the transfer has failed. It may raise Refused."""
        if not self.failure:
            call(self.name(number))
            self._live.add(number)

    def refuse(self, error: Exception) -> None:
        """Fails the transfer for a reason of our own."""
        if not self.failure:
            code, cause = ("copy_failed", repr(error))
            if isinstance(error, Refused):
                code, cause, self._refused = error.code, error.message, True
            self._fail(Event(self._id, self._op, ok=False, code=code, cause=cause))

    def cancel(self) -> None:
        if not self.failure and self.landed < len(self.bounds):
            self._fail(Event(self._id, self._op, ok=False, code="cancelled", cause="the engine cancelled it"))

    def on_event(self, number: int, event: Event) -> None:
        self._live.discard(number)
        if event.ok:
            self._done[number] = event
        elif not self.failure:
            self._fail(event)
        # Our call was refused because this part's hold had just failed, so report the hold's failure.
        elif self._refused and event.code != "cancelled":
            self.failure, self._refused = event, False

    @property
    def landed(self) -> int:
        """How many of the first parts have ended ok."""
        return next(n for n in range(len(self.bounds) + 1) if n not in self._done)

    @property
    def event(self) -> Event | None:
        """The outcome of the whole transfer. It is None while any of its requests is live in the sidecar."""
        if self.failure or self.landed < len(self.bounds):
            return None if self._live else self.failure
        largest = max(self._done.values(), key=lambda event: event.bytes)
        return dataclasses.replace(largest, bytes=sum(event.bytes for event in self._done.values()))

    def _fail(self, event: Event) -> None:
        self.failure = event
        for number in self._live:
            self._client.cancel(self.name(number))
