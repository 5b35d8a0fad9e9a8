"""A lifeline is a pipe or a socket whose end tells a sidecar that this process has died."""

from __future__ import annotations

import os
import socket
import weakref
from typing import IO

_lifelines: weakref.WeakSet[IO[bytes] | socket.socket] = weakref.WeakSet()


def close_in_forks(lifeline: IO[bytes] | socket.socket) -> None:
    """Keeps a forked child from holding a lifeline open after we have died."""
    _lifelines.add(lifeline)


def _close_all() -> None:
    for lifeline in list(_lifelines):
        lifeline.close()


os.register_at_fork(after_in_child=_close_all)
