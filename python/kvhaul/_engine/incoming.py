"""A pull in a worker: from its hold until its KV is in the engine's cache."""

from __future__ import annotations

import dataclasses
import enum
import functools
import time
from typing import TYPE_CHECKING, NamedTuple

from .. import Arena, Event, Refused
from .commands import Claim, Command, Follow, Hold, Pull, Release
from .lanes import Span, Spans
from .parts import Parts
from .transfer import Context, Transfer

if TYPE_CHECKING:
    from .copier import Mark


class _State(enum.Enum):
    HOLDING = enum.auto()
    """The request is queued in the engine. A Pull, Release or Cancel is still to come."""
    RELEASING = enum.auto()
    """No token is needed. We pull none, which frees the producer."""
    LOADING = enum.auto()
    """The parts are being pulled and copied to the engine's blocks, and the engine waits for that."""
    STOPPING = enum.auto()
    """The load has been cancelled. The engine waits to hear that no copy touches its blocks any more."""
    CANCELLED = enum.auto()
    """The engine waits for nothing. The sidecar's requests have yet to end."""


class _Load(NamedTuple):
    pull: Pull
    mark: Mark


class Incoming(Transfer):
    """A transport writes to the pool only, and a part's slots are copied onward only after its `ok`.

    So the engine may have its blocks back as soon as no copy is running, whatever the transport does.
    """

    def __init__(self, context: Context, claim: Claim) -> None:
        super().__init__(context, claim.id, claim.request_id)
        self.parts = Parts(self._client, claim.id, "pull", claim.cuts)
        self._tickets = claim.tickets
        self._state = _State.HOLDING
        self._load: _Load | None = None  # Set from the Pull on. The transfer has slots from then on too.
        self._arena: Arena | None = None
        self._spans: Spans = {}
        self._groups = context.groups
        self._unasked = list(range(len(self.parts.bounds)))  # The parts that have no pull in the sidecar yet.
        self._uncopied = list(self.parts.bounds)  # The bounds of those whose copy has not been queued.

    def run(self, command: Command, mark: Mark) -> None:
        if isinstance(command, Hold):
            self._hold()
        elif isinstance(command, Pull):
            self._load = _Load(command, mark)
            self._begin(_State.LOADING, command.spans)
        elif isinstance(command, Release):
            self._begin(_State.RELEASING, {lane: Span(1, 1, []) for lane in self._context.groups.lanes})
        else:
            super().run(command, mark)

    def cancel(self) -> None:
        engine_waits = self._state in (_State.LOADING, _State.STOPPING)
        self._state = _State.STOPPING if engine_waits else _State.CANCELLED
        self.parts.cancel()

    def advance(self) -> None:
        if self._arena and not self.parts.failure:
            self._ask(self._arena)
            if self._load and self._state is _State.LOADING:
                self._copy_landed(self._load, self._arena)
        if self._copies or self._state is _State.HOLDING:
            return
        if self._state is _State.STOPPING:
            self._context.results.received.add(self.request_id)
            self._state = _State.CANCELLED
        if event := self.parts.event:
            self._finish(event)

    def _hold(self) -> None:
        try:
            for number in range(len(self.parts.bounds)):
                tickets = self.parts.tickets(number, self._tickets)
                self.parts.request(number, functools.partial(self._client.hold, tickets=tickets))
        except Refused as error:  # The lease may still last until the pull.
            self._log.warning("cannot hold the lease of %s: %s", self.request_id, error)

    def _begin(self, state: _State, spans: Spans) -> None:
        self._state, self._spans, self._began = state, spans, time.monotonic()
        try:
            if self._load:
                self._groups = self._groups.pulled(self._load.pull.offered)
            self._arena = self._client.arena()
        except Refused as error:
            self.parts.refuse(error)
        if self._groups.blank and not self._context.has_warned_of_draft:
            self._context.has_warned_of_draft = True
            self._log.warning(
                "a prefill server has no draft model like ours, so ours must guess without the prompt's KV"
            )

    def _ask(self, arena: Arena) -> None:
        """Starts the parts' pulls. A part that begins in mid-block waits for those before it to land,
        since the sidecar does not let two pulls write to one block.
        """
        sizes = [lane.block_size for lane in self._spans if lane.reach is None]
        timeout = self._load.pull.timeout if self._load and isinstance(self._load.pull, Follow) else None
        while self._unasked:
            start, end = self.parts.bounds[number := self._unasked[0]]
            if self.parts.landed < number and any(start % size for size in sizes):
                return
            del self._unasked[0]
            tickets = self.parts.tickets(number, self._tickets)
            groups = self._groups.part(self._spans, start, end)
            call = functools.partial(
                self._client.pull, tickets=tickets, arena=arena, groups=groups, timeout=timeout
            )
            try:
                self.parts.request(number, call)
            except Refused as error:
                self.parts.refuse(error)

    def _copy_landed(self, load: _Load, arena: Arena) -> None:
        """Queues one copy to the engine's blocks for all the parts that have landed since the last."""
        due = [bounds for bounds in self.parts.bounds[: self.parts.landed] if bounds in self._uncopied]
        if not due:
            return
        del self._uncopied[: len(due)]

        def copy() -> None:
            if self._state is _State.LOADING and not self.parts.failure:
                self._groups.load(arena, load.pull.spans, load.pull.blocks, due[0][0], due[-1][1])

        self._copy(arena, load.mark, copy, lambda error: self.parts.refuse(error) if error else None)

    def _finish(self, event: Event) -> None:
        """No copy is running, and nothing is left in the sidecar."""
        results = self._context.results
        if self._state is _State.LOADING:
            self._explain(event)
            results.received.add(self.request_id)
            if not event.ok:
                (results.missed if event.code == "lease_expired" else results.failed).add(self.request_id)
        elif self._state is _State.CANCELLED and event.ok:  # It all landed, but may not have been copied.
            event = dataclasses.replace(event, ok=False, code="cancelled", cause="the engine cancelled it")
        if self._load:
            self._end(event)
        else:
            del self._context.transfers[self.id]

    def _explain(self, event: Event) -> None:
        follows = self._load and isinstance(self._load.pull, Follow)  # Such an engine cannot recompute.
        if event.ok:
            self._log.debug("pulled %d bytes for %s over %s", event.bytes, self.request_id, event.transport)
        elif event.code == "lease_expired" and not follows:
            self._log.info("recomputing %s: %s: %s", self.request_id, event.code, event.cause)
        else:
            self._log.warning("the pull of %s failed: %s: %s", self.request_id, event.code, event.cause)
