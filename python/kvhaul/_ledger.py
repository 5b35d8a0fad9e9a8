"""The client's record of its requests, which gives each exactly one event."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Iterable

from ._types import Event


class Ledger:
    """Safe for use from several threads. An id is live from `open` until its event is taken."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._open: dict[str, Event] = {}  # What each would end with, but for the code and cause.
        self._ended: dict[str, Event] = {}
        self._closed = False
        self.on_events: Callable[[], None] = lambda: None

    def open(self, if_lost: Event) -> None:
        with self._changed:
            self._open[if_lost.id] = if_lost

    def open_ids(self) -> list[str]:
        with self._changed:
            return list(self._open)

    def has_ended(self, id: str) -> bool:
        with self._changed:
            return id in self._ended

    def end(self, events: Iterable[Event]) -> None:
        """Records events. Those of ids that are not open, as an earlier client leaves, are dropped."""
        with self._changed:
            for event in events:
                if self._open.pop(event.id, None):
                    self._ended[event.id] = event
            self._changed.notify_all()
            if self._ended:
                self.on_events()

    def fail_all(self, code: str, cause: str) -> None:
        with self._changed:
            self.end([dataclasses.replace(event, code=code, cause=cause) for event in self._open.values()])

    def wait_until_idle(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._open, timeout)

    def take(self, timeout: float | None) -> list[Event]:
        with self._changed:
            self._changed.wait_for(lambda: self._ended or self._closed, timeout)
            events, self._ended = list(self._ended.values()), {}
            return events

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
