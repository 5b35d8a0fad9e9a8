"""Runs the copies between the engine's cache and the pool, beside the engine's own work."""

from __future__ import annotations

import concurrent.futures
import contextlib
import logging
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._types import Arena
from .serial import Serial

_POLL_SECONDS = 0.0002


class Copied(NamedTuple):
    seconds: float
    error: Exception | None


class Copier:
    """One thread, which copies in the order of submission. This class serves a cache in host memory.

    A copy waits for nothing of the engine's. It is submitted only once `after` has seen its tokens written,
    so a long step holds up no other request's copies.
    """

    def __init__(self) -> None:
        self._thread, self._waiter = Serial("kvhaul-copies"), Serial("kvhaul-steps")

    def mark(self) -> list[Any]:
        """Returns device events that follow all the work that this thread has put on its current stream."""
        return []

    def after(self, events: Sequence[Any], then: Callable[[Exception | None], None]) -> None:
        """Calls `then` on another thread once the device events have happened, and after earlier calls."""

        def job() -> None:
            try:
                self._enter()
                for event in events:  # A stream would take a torch.cuda.Event, and not wait for it.
                    event.synchronize()
            except Exception as error:
                then(error)
            else:
                then(None)

        self._waiter.submit(job)

    def submit(self, arena: Arena, copy: Callable[[], None], done: Callable[[Copied], None]) -> None:
        """Calls `copy`, and `done` once nothing of it reads or writes, even if it raised."""

        def job() -> None:
            began = time.monotonic()
            try:
                self._copy(arena, copy)
            except Exception as error:  # Such as a device with no memory left.
                # Kept in a variable, it would form a cycle with its traceback, which holds the arena.
                done(Copied(time.monotonic() - began, error))
            else:
                done(Copied(time.monotonic() - began, None))

        self._thread.submit(job)

    def flush(self) -> None:
        self._thread.flush()

    def flush_waits(self) -> None:
        self._waiter.flush()

    def close(self) -> None:
        self._waiter.close()
        self._thread.close()

    def _enter(self) -> None:
        """Prepares one of our threads for calls to the device."""

    def _copy(self, arena: Arena, copy: Callable[[], None]) -> None:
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

    def mark(self) -> list[Any]:
        backend = torch.get_device_module(self._device)
        # CUDA's default event spins while it is waited for.
        event = backend.Event(blocking=True) if _is_cuda(backend) else backend.Event()
        event.record(backend.current_stream(self._device))
        return [event]

    def close(self) -> None:
        super().close()
        self._pin(None)

    def _enter(self) -> None:
        torch.accelerator.set_stream(self._stream)

    def _copy(self, arena: Arena, copy: Callable[[], None]) -> None:
        if arena not in self._seen:
            self._pin(arena)
        self._enter()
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
            self._enter()
            if arena:
                self._seen.add(arena)
            backend = torch.get_device_module(self._device)
            if not _is_cuda(backend):  # No other device has a call to pin memory.
                return
            runtime, old, self._pinned = backend.cudart(), self._pinned, None
            if old is not None:
                backend.check_error(runtime.cudaHostUnregister(old.data_ptr()))
            if arena:
                memory = torch.frombuffer(arena.buffer, dtype=torch.uint8)
                backend.check_error(runtime.cudaHostRegister(memory.data_ptr(), memory.numel(), 0))
                self._pinned = memory
        except RuntimeError as error:
            self._log.warning("the staging pool is not pinned, so copies are slower: %s", error)


def _is_cuda(backend: Any) -> bool:
    """ROCm counts too."""
    return hasattr(backend, "cudart")


def copier_for(device: torch.device, arena: Arena, log: logging.Logger) -> Copier:
    return Copier() if device.type == "cpu" else DeviceCopier(device, arena, log)
