"""A transfer's requests in the sidecar. Bytes are right only once their pull has ended `ok`, so each part
is a request with a lease of its own.

The last part's lease has the transfer's key, and stands for the whole: it is opened first, keeps the others
alive, and is held by the consumer from the start. So either side hears at once if the other gives up.

One more lease, the call, lends nothing. The consumer pulls it when it has blocks to load into, and its note
names the first part that it needs.

The greeting lends nothing either. It is for a consumer that got its request at the same time as the producer,
and so has not been told the key. Its note tells it, once the producer begins to compute.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable

from .. import Client, Event, Refused, Ticket
from .cuts import Cuts

WHOLE, CALL, GREETING = "", "call", "greeting"
"""The other requests are named by their parts' numbers."""
NOTHING = "nothing"
"""The note of a consumer that needs no part."""


def name_of(number: int, cuts: Cuts) -> str:
    return WHOLE if number == cuts.last else str(number)


def key_of(name: str, key: str) -> str:
    return hashlib.sha256(f"{key}/{name}".encode()).hexdigest() if name else key


def tickets_of(name: str, tickets: list[Ticket]) -> list[Ticket]:
    return [{**ticket, "key": key_of(name, ticket["key"])} for ticket in tickets]


class Leases:
    """Follows the requests. When one fails, it cancels the others."""

    def __init__(self, client: Client, id: str, op: str) -> None:
        self._client, self._id = client, id
        self._done = Event(id, op, ok=True)
        self.failure: Event | None = None
        self._refused = False
        self.live: set[str] = set()
        self._excused: set[str] = set()

    @staticmethod
    def owner(id: str) -> tuple[str, str]:
        """Returns the transfer and the name that a request of the sidecar's stands for."""
        transfer, _, name = id.partition("/")
        return transfer, name

    def id_of(self, name: str) -> str:
        return f"{self._id}/{name}" if name else self._id

    def request(self, name: str, call: Callable[[str], object]) -> None:
        """Makes a call with a request's id, unless the transfer has failed. A refusal fails it."""
        if not self.failure:
            try:
                call(self.id_of(name))
                self.live.add(name)
            except Refused as error:
                self.refuse(error)

    def excuse(self, name: str) -> None:
        """Lets a request fail without failing the transfer."""
        self._excused.add(name)

    def drop(self, name: str) -> None:
        """Cancels a request that has turned out not to be needed."""
        self.excuse(name)
        self._client.cancel(self.id_of(name))

    def refuse(self, error: Exception) -> None:
        """Fails the transfer for a reason of our own."""
        if isinstance(error, Refused):
            self._refused = self._refused or not self.failure
            self.fail(error.code, error.message)
        else:
            self.fail("copy_failed", repr(error))

    def fail(self, code: str, cause: str) -> None:
        if not self.failure:
            self.failure = dataclasses.replace(self._done, ok=False, code=code, cause=cause)
            for name in sorted(self.live):
                self._client.cancel(self.id_of(name))

    def on_event(self, name: str, event: Event) -> None:
        self.live.discard(name)
        if event.ok:
            total, transport = self._done.bytes + event.bytes, self._done.transport or event.transport
            self._done = dataclasses.replace(self._done, bytes=total, transport=transport)
        elif name not in self._excused:
            # If our call was refused because its lease had just ended, report why that was.
            if self.failure and self._refused and event.code != "cancelled":
                self.failure, self._refused = event, False
            self.fail(event.code, event.cause)

    @property
    def outcome(self) -> Event:
        return self.failure or self._done
