"""What an offer and a pull have in common in a worker."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .. import Arena, Client, Event
from .commands import Command
from .groups import Groups
from .lanes import Extents, Spans
from .leases import Leases
from .machine import RdmaWatch
from .pool import Pool
from .results import Outcome, Results

if TYPE_CHECKING:
    from .copier import Copied, Copier

WAIT_SECONDS = 600
"""How long a consumer waits for a producer that is alive, and has yet to compute or to find room."""


@dataclass
class Context:
    """What a worker's transfers share."""

    client: Client
    groups: Groups
    pool: Pool
    copier: Copier
    post: Callable[[Callable[[], None]], None]
    """Runs a step on the transfers' thread."""
    log: logging.Logger
    rdma: RdmaWatch
    results: Results = field(default_factory=Results)
    transfers: dict[str, Transfer] = field(default_factory=dict)
    fenced: set[str] = field(default_factory=set)
    """Transfers that must start no more copies, because the engine has taken their blocks back. Each is here
    only until its Cancel has reached the transfers' thread."""
    has_warned_of_draft: bool = False


class Transfer:
    """Runs on the transfers' thread. `advance` follows each input, and does whatever has become due.

    Neither blocks nor slots are given back while a copy can still touch them.
    """

    def __init__(self, context: Context, id: str, request_id: str, op: str) -> None:
        self.id, self.request_id = id, request_id
        self._context, self._client, self._log = context, context.client, context.log
        self._leases = Leases(context.client, id, op)
        self._slots: dict[int, Spans] = {}  # By the part's number.
        self._began = time.monotonic()
        self._staging_seconds = 0.0
        self._copies = 0

    def run(self, command: Command) -> None:
        """Carries out any command but a Lend or a Cancel."""
        raise TypeError(f"{type(self).__name__} {self.id} cannot carry out {type(command).__name__}")

    def on_event(self, name: str, event: Event) -> None:
        self._leases.on_event(name, event)

    def cancel(self) -> None:
        self._leases.fail("cancelled", "the engine cancelled it")

    def advance(self) -> None:
        raise NotImplementedError

    def _take_slots(self, number: int, part: Extents, whole: Extents, is_ready: bool = False) -> bool:
        try:
            spans = self._context.pool.take(self.id, part, whole, is_ready)
        except ValueError as error:
            self._leases.fail("incompatible", f"{error}: raise `pool_tokens`")
            return False
        if spans is not None:
            self._slots[number] = spans
        return spans is not None

    def _free_slots(self, number: int) -> None:
        self._context.pool.give_back(self.id, self._slots.pop(number, {}))

    def _copy(self, arena: Arena, copy: Callable[[], None], then: Callable[[], None]) -> None:
        """Calls `then` once the copy is over. If it has not been made, the transfer has failed by then."""

        def unless_stopped() -> None:
            if self.id in self._context.fenced or self._leases.failure:
                raise _Stopped
            copy()

        def over(copied: Copied) -> None:
            self._staging_seconds += copied.seconds
            self._copies -= 1
            if isinstance(copied.error, _Stopped):
                Transfer.cancel(self)
            elif copied.error:
                self._leases.refuse(copied.error)
            then()
            self.advance()

        self._copies += 1
        self._context.copier.submit(arena, unless_stopped, lambda c: self._context.post(lambda: over(c)))

    def _end(self) -> None:
        """No copy is running, and nothing is left in the sidecar."""
        for number in list(self._slots):
            self._free_slots(number)
        self._context.pool.forget(self.id)
        del self._context.transfers[self.id]

    def _report(self) -> None:
        event, seconds = self._leases.outcome, time.monotonic() - self._began
        figures = event.bytes, seconds, self._staging_seconds
        is_without_rdma = self._context.rdma.is_bypassed(event.transport)
        self._context.results.outcomes.append(
            Outcome(event.op, event.code, event.transport, *figures, self.id, event.cause, is_without_rdma)
        )


class _Stopped(Exception):
    """A copy was not begun, since its transfer had failed or its blocks had been taken back."""
