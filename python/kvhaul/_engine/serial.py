"""A thread that does one job at a time."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

from .._process import unpinned


class Serial:
    """Runs jobs in the order in which they were given. A job must not raise."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        with unpinned():
            self._thread.start()

    def submit(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)

    def flush(self) -> None:
        """Waits for the jobs so far."""
        done = threading.Event()
        self.submit(done.set)
        while not done.wait(0.1) and self._thread.is_alive():
            pass

    def close(self) -> None:
        """Finishes the jobs so far. Later ones never run."""
        self._jobs.put(None)
        self._thread.join()

    def _run(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # It may hold the arena of a dead sidecar.
