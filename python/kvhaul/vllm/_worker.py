"""A worker's half of the connector: carries out the scheduler's commands."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .. import Arena, Client, Event, Refused
from ._commands import Cancel, Command, Hold, Offer, Pull, Release

if TYPE_CHECKING:
    from ._staging import Staging

log = logging.getLogger("vllm.kvhaul")


@dataclass
class Results:
    """What vLLM has yet to collect. It counts reports, so each is made exactly once."""

    sent: set[str] = field(default_factory=set)
    """Requests whose engine blocks an offer no longer needs."""
    received: set[str] = field(default_factory=set)
    """Requests whose load is over, whichever way."""
    invalid_blocks: set[int] = field(default_factory=set)
    ended: set[str] = field(default_factory=set)
    """Offers and pulls that no longer use their slots."""


class Worker:
    """Runs on the engine's thread, which alone touches the engine's cache.

    A transport writes to the pool only, and slots are copied onward only after an `ok`. So a failed
    or cancelled pull leaves the engine's blocks as they were, and vLLM may have them back at once.
    """

    def __init__(self, client: Client, staging: Staging, block_size: int) -> None:
        self.results = Results()
        self.address: str = client.status()["address"]
        self._client = client
        self._staging = staging
        self._block_size = block_size
        self._holds: dict[str, str] = {}  # Why each has failed, or "" while it has not.
        self._pulls: dict[str, tuple[Pull, Arena]] = {}  # Those that a request is waiting for.
        self._using_slots: dict[str, str] = {}  # The request of each transfer at the sidecar.

    def run(self, commands: Iterable[Command]) -> None:
        for command in commands:
            self._run(command)

    def poll(self, timeout: float) -> None:
        for event in self._client.events(timeout):
            if event.code == "unfenced":
                self._client.restart()  # Those slots can be trusted again only in a new arena.
            self._on_event(event)

    def close(self) -> None:
        self._client.close()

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
        try:
            arena = self._client.arena()
            self._staging.store(arena, offer.blocks, offer.slots)
            self._client.offer(offer.id, arena, offer.slots, offer.tokens, key=offer.key)
            self._using_slots[offer.id] = offer.request_id
        except Exception as error:  # Such as a device with no memory left for the copy.
            log.warning("cannot offer %s: %s", offer.request_id, error)
            self.results.ended.add(offer.id)
        self.results.sent.add(offer.request_id)

    def _hold(self, hold: Hold) -> None:
        try:
            self._client.hold(hold.id, hold.tickets)
            self._holds[hold.id] = ""
        except Refused as error:  # The lease may still last until the pull.
            log.warning("cannot hold the lease of %s: %s", hold.request_id, error)

    def _pull(self, pull: Pull) -> None:
        self.poll(0)  # If the hold has failed, its event has the cause.
        failure = self._holds.pop(pull.id, "")
        if not failure:
            table = [-1] * (pull.skip // self._block_size) + pull.slots
            try:
                arena = self._client.arena()
                self._client.pull(pull.id, pull.tickets, arena, table, pull.tokens, skip_tokens=pull.skip)
            except Refused as error:
                self._client.cancel(pull.id)  # Its hold may be live.
                failure = str(error)
            else:
                self._pulls[pull.id] = pull, arena
                self._using_slots[pull.id] = pull.request_id
                return
        self._failed(pull, failure)
        self.results.ended.add(pull.id)

    def _release(self, release: Release) -> None:
        if self._holds.pop(release.id, ""):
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
        elif self._holds.pop(id, None) == "":
            self._client.cancel(id)

    def _on_event(self, event: Event) -> None:
        failure = "" if event.ok else f"{event.code}: {event.cause}"
        if event.id in self._holds:
            self._holds[event.id] = failure
        if event.id not in self._using_slots:
            return
        request_id = self._using_slots.pop(event.id)
        if event.id in self._pulls:
            pull, arena = self._pulls.pop(event.id)
            if event.ok:
                log.debug("pulled %d bytes for %s over %s", event.bytes, request_id, event.transport)
                self._arrived(pull, arena)
            else:
                self._failed(pull, failure)
        elif event.op == "offer" and not event.ok:
            # A reader gives up whenever a user does, which is no cause for alarm.
            level = logging.INFO if event.code == "abandoned" else logging.WARNING
            log.log(level, "the offer of %s failed: %s", request_id, failure)
        self.results.ended.add(event.id)

    def _arrived(self, pull: Pull, arena: Arena) -> None:
        try:
            self._staging.load(arena, pull.slots, pull.blocks, pull.tokens - pull.skip)
        except Exception as error:
            self._failed(pull, f"copying to the engine's cache: {error}")
        else:
            self.results.received.add(pull.request_id)

    def _failed(self, pull: Pull, failure: str) -> None:
        log.warning("the pull of %s failed: %s", pull.request_id, failure)
        self.results.invalid_blocks.update(pull.blocks)
        self._dropped(pull)

    def _dropped(self, pull: Pull) -> None:
        self.results.received.add(pull.request_id)
