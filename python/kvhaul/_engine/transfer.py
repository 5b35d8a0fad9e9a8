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
from .parts import Parts
from .results import Outcome, Results

if TYPE_CHECKING:
    from .copier import Copied, Copier, Mark


@dataclass
class Context:
    """What a worker's transfers share."""

    client: Client
    groups: Groups
    copier: Copier
    post: Callable[[Callable[[], None]], None]
    """Runs a step on the transfers' thread."""
    log: logging.Logger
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

    parts: Parts

    def __init__(self, context: Context, id: str, request_id: str) -> None:
        self.id, self.request_id = id, request_id
        self._context, self._client, self._log = context, context.client, context.log
        self._began = time.monotonic()
        self._staging_seconds = 0.0
        self._copies = 0

    def run(self, command: Command, mark: Mark) -> None:
        """Carries out any command but a Cancel. Copies that it begins come after `mark`."""
        raise TypeError(f"{type(self).__name__} {self.id} cannot carry out {type(command).__name__}")

    def cancel(self) -> None:
        self.parts.cancel()

    def advance(self) -> None:
        raise NotImplementedError

    def _copy(
        self, arena: Arena, mark: Mark, copy: Callable[[], None], then: Callable[[Exception | None], None]
    ) -> None:
        def unless_fenced() -> None:
            if self.id in self._context.fenced:
                raise RuntimeError("the engine has taken its blocks back")
            copy()

        def over(copied: Copied) -> None:
            self._staging_seconds += copied.seconds
            self._copies -= 1
            then(copied.error)
            self.advance()

        self._copies += 1
        self._context.copier.submit(arena, mark, unless_fenced, lambda c: self._context.post(lambda: over(c)))

    def _end(self, event: Event) -> None:
        """Gives the slots back."""
        results, seconds = self._context.results, time.monotonic() - self._began
        del self._context.transfers[self.id]
        results.ended.add(self.id)
        figures = event.bytes, seconds, self._staging_seconds
        results.outcomes.append(
            Outcome(event.op, event.code, event.transport, *figures, self.id, event.cause)
        )
