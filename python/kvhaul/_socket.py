"""Unix sockets whose timeouts do not count the time in which this process stood still."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ._types import Refused

MAX_ADDRESS = 107  # Bytes in the path that a unix socket is bound or connected to.
_STEP_SECONDS = 0.1

_Result = TypeVar("_Result")


class PatientSocket(socket.socket):
    """Waits in short steps, and counts the steps instead of reading a clock.

    If this process or its whole container is paused, or a signal handler runs for long, that costs one step.
    A healthy sidecar is thus never taken for a frozen one because of a pause of our own.
    """

    patience = 0.0
    """For how many seconds the other end may be silent."""
    wanted: Callable[[], bool] | None = None
    """If set, it is asked after each step, and ends the wait by returning False."""

    def recv_into(self, *arguments: Any, **options: Any) -> int:
        return self._patiently(super().recv_into, *arguments, **options)

    def recvmsg(self, *arguments: Any) -> Any:
        return self._patiently(super().recvmsg, *arguments)

    def sendall(self, data: Any, flags: int = 0) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._patiently(self.send, rest, flags) :]

    def _patiently(self, call: Callable[..., _Result], *arguments: Any, **options: Any) -> _Result:
        for _ in range(max(2, math.ceil(self.patience / _STEP_SECONDS))):
            with contextlib.suppress(socket.timeout):
                return call(*arguments, **options)
            if self.wanted and not self.wanted():
                break
        raise socket.timeout("timed out")


def connect(path: str, patience: float) -> PatientSocket:
    try:
        sock = PatientSocket(socket.AF_UNIX)
    except OSError as error:  # A shortage of our own, which says nothing about the sidecar.
        raise Refused("busy", f"this process cannot open a socket: {error}") from error
    try:
        sock.patience = patience
        sock.settimeout(_STEP_SECONDS)
        with _address(path) as address:
            sock.connect(address)
    except BaseException:
        sock.close()
        raise
    return sock


@contextlib.contextmanager
def _address(path: str) -> Iterator[str]:
    """Yields a name for a socket that is short enough to connect to, however deep its folder is."""
    if len(os.fsencode(path)) <= MAX_ADDRESS:
        yield path
        return
    try:
        descriptor = os.open(path, os.O_PATH)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise Refused("busy", f"this process cannot open a socket: {error}") from error
        raise
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)
