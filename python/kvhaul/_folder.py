"""A private folder for a sidecar's config and sockets, which does not depend on TMPDIR."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import shutil
import tempfile
import weakref

from ._types import StartError

_PREFIX = "kvhaul-engine-"


class Folder:
    """A temporary folder that is locked while it is in use.

    An unlocked one must have been left by an engine that was killed, so the next engine removes it.
    """

    def __init__(self) -> None:
        failures = []
        # TMPDIR comes last: it may be too long for a socket, or be removed along with a batch job's files.
        for parent in ("/tmp", "/dev/shm", os.path.abspath(os.environ.get("TMPDIR") or "/var/tmp")):
            try:
                self.path, self._lock = _make(parent)
                break
            except OSError as error:
                failures.append(f"{parent}: {error.strerror}")
        else:
            raise StartError(f"no temporary folder can be written ({'; '.join(failures)})")
        self.remove = weakref.finalize(self, _remove, self.path, self._lock, os.getpid())  # Also at exit.

    def exists(self) -> bool:
        return _is_at(self._lock, self.path)


def _make(parent: str) -> tuple[str, int]:
    for path in glob.glob(os.path.join(glob.escape(parent), _PREFIX + "*")):
        with contextlib.suppress(OSError):  # It is in use, or another user's.
            _remove(path, _lock(path), os.getpid())
    while True:
        path = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
        # Until it is locked, another engine may take it for a leftover.
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            return path, _lock(path)


def _lock(path: str) -> int:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if os.fstat(descriptor).st_uid != os.geteuid():
            raise PermissionError(0, "it belongs to another user")
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not _is_at(descriptor, path):
            raise FileNotFoundError(path)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _is_at(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.lstat(path))
    except OSError:
        return False


def _remove(path: str, lock: int, owner: int) -> None:
    if os.getpid() == owner:  # Not in a forked child.
        if _is_at(lock, path):
            shutil.rmtree(path, ignore_errors=True)
        os.close(lock)
