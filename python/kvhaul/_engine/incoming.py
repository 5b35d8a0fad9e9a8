"""A pull in a worker: from its hold until its KV is in the engine's cache."""

from __future__ import annotations

import dataclasses
import functools
import time
from typing import Any

from .. import Arena, Event, Refused
from .commands import Claim, Follow, Pull
from .lanes import Span, Spans
from .parts import Parts
from .transfer import Context, Transfer


class Incoming(Transfer):
    """A transport writes to the pool only, and a part's slots are copied onward only after its `ok`.

    So the engine may have its blocks back as soon as no copy is running, whatever the transport does.
    """

    def __init__(self, context: Context, claim: Claim) -> None:
        super().__init__(context, claim.id, claim.request_id)
        self.parts = Parts(self._client, claim.id, "pull", claim.cuts)
        self._tickets = claim.tickets
        self._queued = True  # Whether a Pull, Release or Cancel is still to come.
        self._pull: Pull | None = None
        self._waited_for = False  # Whether the engine has yet to hear that the load is over.
        self._cancelled = False
        self._mark: Any = None
        self._arena: Arena | None = None
        self._spans: Spans = {}
        self._asked = self._loading = 0  # Numbers of parts.

    def hold(self) -> None:
        try:
            for number in range(len(self.parts.bounds)):
                tickets = self.parts.tickets(number, self._tickets)
                self.parts.request(number, functools.partial(self._client.hold, tickets=tickets))
        except Refused as error:  # The lease may still last until the pull.
            self._log.warning("cannot hold the lease of %s: %s", self.request_id, error)

    def pull(self, pull: Pull, mark: Any) -> None:
        self._pull, self._mark, self._waited_for = pull, mark, True
        self._begin(pull.spans)

    def release(self) -> None:
        self._begin({lane: Span(1, 1, []) for lane in self._context.groups.lanes})

    def cancel(self) -> None:
        self._queued, self._cancelled = False, True
        self.parts.cancel()

    def advance(self) -> None:
        if self._arena and not self.parts.failure:
            self._ask(self._arena)
            if self._pull and not self._cancelled and self._loading < self.parts.landed:
                self._load(self._pull, self._arena)
        if self._copies or self._queued:
            return
        event = self.parts.event
        if self._waited_for and (event or self._cancelled):
            self._waited_for = False
            self._report(None if self._cancelled else event)
        if event and event.ok and self._cancelled:  # All had landed, but need not have been loaded.
            event = dataclasses.replace(event, ok=False, code="cancelled", cause="the engine cancelled it")
        if event and self._pull:
            self._end(event)
        elif event:
            del self._context.transfers[self.id]

    def _begin(self, spans: Spans) -> None:
        self._queued, self._spans, self._began = False, spans, time.monotonic()
        try:
            self._arena = self._client.arena()
        except Refused as error:
            self.parts.refuse(error)

    def _ask(self, arena: Arena) -> None:
        """Two pulls cannot write one block, so a part that begins within one waits for those before it."""
        sizes = [lane.block_size for lane in self._spans if lane.reach is None]
        timeout = self._pull.timeout if isinstance(self._pull, Follow) else None
        for start, end in self.parts.bounds[self._asked :]:
            if self.parts.landed < self._asked and any(start % size for size in sizes):
                return
            tickets = self.parts.tickets(self._asked, self._tickets)
            groups = self._context.groups.part(self._spans, start, end)
            call = functools.partial(
                self._client.pull, tickets=tickets, arena=arena, groups=groups, timeout=timeout
            )
            try:
                self.parts.request(self._asked, call)
            except Refused as error:
                self.parts.refuse(error)
            self._asked += 1

    def _load(self, pull: Pull, arena: Arena) -> None:
        start, end = self.parts.bounds[self._loading][0], self.parts.bounds[self.parts.landed - 1][1]
        self._loading = self.parts.landed

        def load() -> None:
            if not self._cancelled and not self.parts.failure:
                self._context.groups.load(arena, pull.spans, pull.blocks, start, end)

        self._copy(arena, self._mark, load, lambda error: self.parts.refuse(error) if error else None)

    def _report(self, event: Event | None) -> None:
        """Tells the engine that the load is over. There is no event if the engine has cancelled it."""
        results = self._context.results
        results.received.add(self.request_id)
        if event:
            self._explain(event)
        if event and not event.ok:
            (results.missed if event.code == "lease_expired" else results.failed).add(self.request_id)

    def _explain(self, event: Event) -> None:
        if event.ok:
            self._log.debug("pulled %d bytes for %s over %s", event.bytes, self.request_id, event.transport)
        elif event.code == "lease_expired" and not isinstance(self._pull, Follow):
            self._log.info("recomputing %s: %s: %s", self.request_id, event.code, event.cause)
        else:
            self._log.warning("the pull of %s failed: %s: %s", self.request_id, event.code, event.cause)
