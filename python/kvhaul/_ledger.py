"""The client's record of its requests, which gives each exactly one event."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Collection, Iterable, Iterator

from ._types import Event, Refused


class Ledger:
    """Safe for use from several threads. An id is live from `open` until its event is taken."""

    def __init__(self, changed: threading.Condition) -> None:
        self._changed = changed
        self._open: dict[str, Event] = {}  # What each would end with if lost, but for the code and cause.
        self._ended: dict[str, Event] = {}
        self._in_call: set[str] = set()
        self._closed: Refused | None = None
        self.on_events: Callable[[], None] = lambda: None

    @contextlib.contextmanager
    def turn(self, ids: Collection[str], timeout: float | None = None) -> Iterator[bool]:
        """Keeps other threads from making calls about these ids. Yields False if they were busy for too long.

        A call and its entry here are made within one turn, so that the sidecar and this ledger always agree
        on whether an id is live. Calls about other ids go on meanwhile.
        """
        with self._changed:
            if ours := self._changed.wait_for(lambda: self._in_call.isdisjoint(ids), timeout):
                self._in_call.update(ids)
        try:
            yield ours
        finally:
            if ours:
                self._in_call.difference_update(ids)  # First, since a wait for the lock can be interrupted.
                with self._changed:
                    self._changed.notify_all()

    def open(self, if_lost: Event) -> None:
        with self._changed:
            self._open[if_lost.id] = if_lost
            if self._closed:  # A signal handler has closed the client since our caller looked.
                self.close(self._closed)

    def open_ids(self) -> list[str]:
        with self._changed:
            return list(self._open)

    def is_idle(self) -> bool:
        return not self._open

    def has_ended(self, id: str) -> bool:
        with self._changed:
            return id in self._ended

    def end(self, events: Iterable[Event]) -> None:
        """Records events. It drops those of ids that are not open, such as requests that we have failed."""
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

    def take(self, timeout: float | None) -> list[Event]:
        with self._changed:
            self._changed.wait_for(lambda: self._ended or self._closed, timeout)
            taken, self._ended = self._ended, {}
            return list(taken.values())

    def close(self, how: Refused) -> None:
        with self._changed:
            self._closed = how
            self.fail_all(how.code, how.message)
