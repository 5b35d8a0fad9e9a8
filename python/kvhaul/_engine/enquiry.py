"""A consumer's question to a producer that got the request at the same time: see leases.py."""

from __future__ import annotations

from .. import Event
from .commands import Command, Enquire
from .transfer import WAIT_SECONDS, Context, Transfer


class Enquiry(Transfer):
    def __init__(self, context: Context, enquire: Enquire) -> None:
        super().__init__(context, enquire.id, enquire.request_id, "pull")
        self._answer = ""

    def run(self, command: Command) -> None:
        assert isinstance(command, Enquire)

        def pull(id: str) -> None:
            arena, wait = self._client.arena(), command.patience
            self._client.pull(id, command.tickets, arena, groups={}, timeout=WAIT_SECONDS, offer_wait=wait)

        self._leases.request("", pull)

    def on_event(self, name: str, event: Event) -> None:
        super().on_event(name, event)
        self._answer = event.note

    def advance(self) -> None:
        if not self._leases.live:
            self._context.results.answers[self.id] = self._leases.failure or self._answer
            self._end()
