"""The client's record of its requests, which gives each exactly one event."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence

from ._types import Event


class Ledger:
    """Safe for use from several threads. An id is live from `open` until its event is taken."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._open: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._ended: dict[str, Event] = {}
        self._closed = False

    def open(self, id: str, op: str, writes: Sequence[int]) -> None:
        with self._changed:
            self._open[id] = op, tuple(block for block in writes if block >= 0)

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

    def fail_all(self, code: str, cause: str) -> None:
        with self._changed:
            self.end(
                [
                    Event(id, op, ok=False, code=code, cause=cause, invalid_blocks=writes)
                    for id, (op, writes) in self._open.items()
                ]
            )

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
