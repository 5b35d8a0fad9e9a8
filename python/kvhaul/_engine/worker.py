"""A worker's half of the connector: carries out the scheduler's commands."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from .. import Arena, Client, Event, Refused
from .commands import Cancel, Command, Hold, Offer, Pull, Release

if TYPE_CHECKING:
    from .staging import Staging


class Outcome(NamedTuple):
    """How an offer or a pull ended, for the engine's metrics."""

    op: str
    code: str = ""
    """Why it failed, if it did."""
    transport: str = ""
    bytes: int = 0
    seconds: float = 0
    """From the command until the KV was in the engine's cache, or had been read by the consumer."""
    staging_seconds: float = 0


@dataclass
class Results:
    """What the engine has yet to collect. It counts reports, so each is made exactly once."""

    sent: set[str] = field(default_factory=set)
    """Requests whose engine blocks an offer no longer needs."""
    received: set[str] = field(default_factory=set)
    """Requests whose load is over, whichever way."""
    invalid_blocks: set[int] = field(default_factory=set)
    """The blocks of loads that a fault left unwritten."""
    missed: set[str] = field(default_factory=set)
    """Requests whose blocks are unwritten though nothing is broken: the offer was no longer there."""
    ended: set[str] = field(default_factory=set)
    """Offers and pulls that no longer use their slots."""
    outcomes: list[Outcome] = field(default_factory=list)


@dataclass
class _Transfer:
    """An offer or a pull whose slots are in use until its event."""

    request_id: str
    began: float = field(default_factory=time.monotonic)
    staging_seconds: float = 0
    refusal: Refused | None = None
    """Why the sidecar did not take a pull whose hold has yet to end."""


class Worker:
    """Runs on the engine's thread, which alone touches the engine's cache.

    A transport writes to the pool only, and slots are copied onward only after an `ok`. So a failed
    or cancelled pull leaves the engine's blocks as they were, and the engine may have them back at once.
    """

    def __init__(self, client: Client, staging: Staging, block_size: int, log: logging.Logger) -> None:
        self.results = Results()
        self.address: str = client.status()["address"]
        self._client = client
        self._staging = staging
        self._block_size = block_size
        self._log = log
        self._holds: dict[str, Event | None] = {}  # The event of each that has failed.
        self._pulls: dict[str, tuple[Pull, Arena | None]] = {}  # Those that a request is waiting for.
        self._transfers: dict[str, _Transfer] = {}

    def run(self, commands: Iterable[Command]) -> None:
        for command in commands:
            self._run(command)

    def poll(self, timeout: float) -> None:
        for event in self._client.events(timeout):
            if event.code == "unfenced":
                self._client.restart()  # Those slots can be trusted again only in a new arena.
            self._on_event(event)

    def close(self) -> None:
        """Gives up the pulls, and serves the unread offers for up to the sidecar's drain time."""
        for id in (*self._holds, *self._pulls):
            self._client.cancel(id)
        self._client.close(drain=True)

    def _run(self, command: Command) -> None:
        if isinstance(command, Offer):
            self._offer(command)
        elif isinstance(command, Hold):
            self._hold(command)
        elif isinstance(command, Pull):
            self._pull(command)
        elif isinstance(command, Release):
            self._release(command)
        elif isinstance(command, Cancel):
            self._cancel(command.id)

    def _offer(self, offer: Offer) -> None:
        transfer = self._transfers[offer.id] = _Transfer(offer.request_id)
        try:
            arena = self._client.arena()
            self._staging.store(arena, offer.blocks, offer.slots)
            transfer.staging_seconds = time.monotonic() - transfer.began
            self._client.offer(
                offer.id, arena, offer.slots, self._staging.covering(offer.tokens), key=offer.key
            )
        except Exception as error:  # Such as a device with no memory left for the copy.
            self._on_event(_failure(offer.id, "offer", error))
        self.results.sent.add(offer.request_id)

    def _hold(self, hold: Hold) -> None:
        try:
            self._client.hold(hold.id, hold.tickets)
            self._holds[hold.id] = None
        except Refused as error:  # The lease may still last until the pull.
            self._log.warning("cannot hold the lease of %s: %s", hold.request_id, error)

    def _pull(self, pull: Pull) -> None:
        transfer = self._transfers[pull.id] = _Transfer(pull.request_id)
        self._pulls[pull.id] = pull, None
        held = pull.id in self._holds
        if failure := self._holds.pop(pull.id, None):
            self._on_event(failure)
            return
        table = [-1] * (pull.skip // self._block_size) + pull.slots
        tokens = self._staging.covering(pull.tokens)
        try:
            arena = self._client.arena()
            self._client.pull(pull.id, pull.tickets, arena, table, tokens, skip_tokens=pull.skip)
            self._pulls[pull.id] = pull, arena
        except Refused as error:
            if held:  # If the hold has just failed, the refusal is a mere effect. Its event has the cause.
                transfer.refusal = error
                self._client.cancel(pull.id)
            else:
                self._on_event(_failure(pull.id, "pull", error))

    def _release(self, release: Release) -> None:
        if self._holds.pop(release.id, None):
            return
        tokens = release.tokens
        table = [-1] * -(-tokens // self._block_size)
        try:
            arena = self._client.arena()
            self._client.pull(release.id, release.tickets, arena, table, tokens, skip_tokens=tokens)
        except Refused:
            self._client.cancel(release.id)  # Or its hold would go on renewing the lease.

    def _cancel(self, id: str) -> None:
        if id in self._pulls:
            self._client.cancel(id)
            self._dropped(self._pulls.pop(id)[0])
        elif id in self._transfers or (id in self._holds and not self._holds.pop(id)):
            self._client.cancel(id)

    def _on_event(self, event: Event) -> None:
        if event.id in self._holds:
            self._holds[event.id] = event
        if not (transfer := self._transfers.pop(event.id, None)):
            return
        if transfer.refusal and event.code == "cancelled":
            event = _failure(event.id, event.op, transfer.refusal)
        if event.id in self._pulls:
            event = self._end_pull(event, transfer)
        elif event.op == "offer" and not event.ok:
            # A reader gives up whenever a user does, which is no cause for alarm.
            level = logging.INFO if event.code in ("abandoned", "cancelled") else logging.WARNING
            self._log.log(
                level, "the offer of %s failed: %s: %s", transfer.request_id, event.code, event.cause
            )
        self.results.ended.add(event.id)
        seconds = time.monotonic() - transfer.began
        self.results.outcomes.append(
            Outcome(event.op, event.code, event.transport, event.bytes, seconds, transfer.staging_seconds)
        )

    def _end_pull(self, event: Event, transfer: _Transfer) -> Event:
        """Returns the event, or the failure of the copy that followed it."""
        pull, arena = self._pulls.pop(event.id)
        if event.ok and arena:
            self._log.debug("pulled %d bytes for %s over %s", event.bytes, pull.request_id, event.transport)
            began = time.monotonic()
            try:
                self._arrived(pull, arena)
                transfer.staging_seconds = time.monotonic() - began
                return event
            except Exception as error:
                event = _failure(event.id, event.op, error)
        if event.code == "lease_expired":
            self._log.info("recomputing %s: %s: %s", pull.request_id, event.code, event.cause)
            self.results.missed.add(pull.request_id)
        else:
            self._log.warning("the pull of %s failed: %s: %s", pull.request_id, event.code, event.cause)
            self.results.invalid_blocks.update(pull.blocks)
        self._dropped(pull)
        return event

    def _arrived(self, pull: Pull, arena: Arena) -> None:
        self._staging.load(arena, pull.slots, pull.blocks, pull.tokens - pull.skip)
        self.results.received.add(pull.request_id)

    def _dropped(self, pull: Pull) -> None:
        self.results.received.add(pull.request_id)


def _failure(id: str, op: str, error: Exception) -> Event:
    if isinstance(error, Refused):
        return Event(id, op, ok=False, code=error.code, cause=error.message)
    return Event(id, op, ok=False, code="copy_failed", cause=repr(error))
