"""Reaps what a killed sidecar leaves to this process.

Linux hands a dead sidecar's plugins to process 1 or to the nearest subreaper. In a container that is often
the engine, which would otherwise gain a zombie for each.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path


def reap_session(leader: int, seconds: float) -> None:
    """Kills and reaps our children in a dead sidecar's session. It leaves all other children alone."""
    deadline = time.monotonic() + seconds
    while (orphans := list(_children_in_session(leader))) and time.monotonic() < deadline:
        for pid in orphans:
            with contextlib.suppress(ChildProcessError, ProcessLookupError):  # The engine has reaped it.
                if os.waitpid(pid, os.WNOHANG)[0] == 0:
                    os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)


def _children_in_session(leader: int) -> Iterator[int]:
    ours = str(os.getpid()).encode(), str(leader).encode()
    with contextlib.suppress(OSError):  # There is no /proc, or no descriptor for it.
        for name in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError, ValueError):  # It has just gone.
                _, parent, _, session = (
                    Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()[:4]
                )
                if (parent, session) == ours and int(name) != leader:
                    yield int(name)
