"""Where a pull's time went, for the log."""

from __future__ import annotations

import time

from .. import Event

SLOW_SECONDS = 1.0
"""A load that takes longer is logged."""


class Timeline:
    def __init__(self) -> None:
        self._queued = self._began = self._read_until = time.monotonic()
        self._reading = 0.0
        self._peers: dict[str, None] = {}

    def begin(self) -> None:
        """The request has got its blocks."""
        self._began = self._read_until = time.monotonic()

    @property
    def is_slow(self) -> bool:
        return time.monotonic() - self._began > SLOW_SECONDS

    def add(self, event: Event) -> None:
        """Takes the event of one part. Parts are read side by side, and no moment is counted twice."""
        self._peers.update(dict.fromkeys(event.peers))
        if event.bytes or (event.transport and not event.ok):
            now, took = time.monotonic(), (event.ms.get("read", 0) + event.ms.get("confirm", 0)) / 1000
            self._reading += min(took, now - self._read_until)
            self._read_until = now

    def describe(self, whole: Event, copying: float) -> str:
        took = time.monotonic() - self._began
        route = f" from {', '.join(self._peers)}" if self._peers else ""
        route += f" over {whole.transport}" if whole.transport else ""
        return (
            f"{whole.bytes / (1 << 20):.1f} MiB{route} in {took:.2f} s: reading {self._reading:.2f} s, "
            f"copying to the cache {copying:.2f} s, waiting for the prefill server or the pool "
            f"{max(0, took - self._reading - copying):.2f} s. Before that it queued for "
            f"{self._began - self._queued:.2f} s"
        )
