"""Runs the copies between the engine's cache and the pool, beside the engine's own work."""

from __future__ import annotations

import concurrent.futures
import contextlib
import logging
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._types import Arena
from .serial import Serial

_POLL_SECONDS = 0.0002


class Copied(NamedTuple):
    seconds: float
    error: Exception | None


class Mark(NamedTuple):
    """The work that a copy must come after."""

    stream: Any
    """A device event that follows all the work that the engine's thread has put on its current stream."""
    other: Any
    """A device event that the engine gave us for work on another stream, or None.

    It is waited for with `synchronize`. It may be of a device's own type, such as torch.cuda.Event, and
    torch.Stream.wait_event accepts those but silently does not wait for them.
    """


class Copier:
    """One thread, which copies in the order of submission. This class serves a cache in host memory."""

    def __init__(self) -> None:
        self._thread = Serial("kvhaul-copies")

    def mark(self, other: Any = None) -> Mark:
        """Runs on the engine's thread."""
        return Mark(None, other)

    def submit(
        self, arena: Arena, mark: Mark, copy: Callable[[], None], done: Callable[[Copied], None]
    ) -> None:
        """Calls `copy` after `mark`, and `done` once nothing of it reads or writes, even if it raised."""

        def job() -> None:
            began, failure = time.monotonic(), None
            try:
                if mark.other is not None:
                    mark.other.synchronize()
                self._copy(arena, mark, copy)
            except Exception as error:  # Such as a device with no memory left.
                failure = error
            done(Copied(time.monotonic() - began, failure))

        self._thread.submit(job)

    def flush(self) -> None:
        self._thread.flush()

    def close(self) -> None:
        self._thread.close()

    def _copy(self, arena: Arena, mark: Mark, copy: Callable[[], None]) -> None:
        copy()


class DeviceCopier(Copier):
    """Copies on a stream of its own, to and from an arena that it has pinned."""

    def __init__(self, device: torch.device, arena: Arena, log: logging.Logger) -> None:
        super().__init__()
        self._device, self._log = device, log
        self._stream = torch.Stream(device)
        self._seen: weakref.WeakSet[Arena] = weakref.WeakSet()
        self._pinned: torch.Tensor | None = None  # It keeps its arena mapped.
        self._pin(arena)

    def mark(self, other: Any = None) -> Mark:
        return Mark(torch.accelerator.current_stream(self._device).record_event(), other)

    def close(self) -> None:
        super().close()
        self._pin(None)

    def _copy(self, arena: Arena, mark: Mark, copy: Callable[[], None]) -> None:
        if arena not in self._seen:
            self._pin(arena)
        torch.accelerator.set_stream(self._stream)
        self._stream.wait_event(mark.stream)
        try:
            copy()
        finally:
            over = self._stream.record_event()
            while not over.query():  # To synchronize would keep a core spinning.
                time.sleep(_POLL_SECONDS)

    def _pin(self, arena: Arena | None) -> None:
        # This runs on a throwaway thread. If CUDA refuses to pin, it reports that error a second time, as the
        # failure of the same thread's next kernel.
        with concurrent.futures.ThreadPoolExecutor(1) as apart, contextlib.suppress(RuntimeError):
            apart.submit(self._replace_pinned, arena)  # It is refused while the interpreter exits.

    def _replace_pinned(self, arena: Arena | None) -> None:
        try:
            torch.accelerator.set_stream(self._stream)
            if arena:
                self._seen.add(arena)
            # ROCm counts as "cuda". No other device has a call to pin memory.
            if self._device.type != "cuda":
                return
            runtime, old, self._pinned = torch.cuda.cudart(), self._pinned, None
            if old is not None:
                torch.cuda.check_error(runtime.cudaHostUnregister(old.data_ptr()))
            if arena:
                memory = torch.frombuffer(arena.buffer, dtype=torch.uint8)
                torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), memory.numel(), 0))
                self._pinned = memory
        except RuntimeError as error:
            self._log.warning("the staging pool is not pinned, so copies are slower: %s", error)


def copier_for(device: torch.device, arena: Arena, log: logging.Logger) -> Copier:
    return Copier() if device.type == "cpu" else DeviceCopier(device, arena, log)
