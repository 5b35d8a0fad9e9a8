"""Runs `kvhaul serve` as a child that cannot outlive this process."""

from __future__ import annotations

import collections
import contextlib
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import IO, Any

from ._api import API, Unreachable
from ._log import records
from ._types import Arena, Refused, StartError

# The sidecar bounds its own start and reports the cause. This only catches one that is stuck,
# and leaves time to fill a very large arena.
_START_SECONDS = 300
_EXIT_SECONDS = 5
_DEFAULT_BLOCK_SIZE = 16
# With an OpenMP library preloaded, as vLLM has it on a CPU, these pin any program that links libc.
_PINNING_VARIABLES = ("GOMP_CPU_AFFINITY", "KMP_AFFINITY", "OMP_PLACES", "OMP_PROC_BIND")

_lifelines: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()


def _drop_lifelines() -> None:
    """Keeps a forked child from holding our sidecars' standard input open after we have died."""
    for pipe in list(_lifelines):
        pipe.close()


os.register_at_fork(after_in_child=_drop_lifelines)


class Sidecar:
    """Starts one config's sidecar, as often as it is asked to."""

    def __init__(self, config: Mapping[str, Any], program: str, timeout: float, log: logging.Logger) -> None:
        found = shutil.which(program)
        if not found:
            raise StartError(f"cannot run {program!r}: put kvhaul on PATH, or give its path as `program`")
        self._program = os.path.abspath(found)
        self._config = json.loads(json.dumps(dict(config), default=os.fspath))
        self._log = log
        self._folder = tempfile.mkdtemp(prefix="kvhaul-")
        self._remove_folder = weakref.finalize(self, _remove, self._folder, os.getpid())  # Also at exit.
        self._cwd = os.getcwd()
        self._config["socket"] = self._config.get("socket") or os.path.join(self._folder, "api")
        self.api = API(self._config["socket"], timeout)
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def block_size(self) -> int | None:
        """The tokens in a block, unless the config gives them as something other than an integer."""
        size = self._config["cache"].get("block_size", _DEFAULT_BLOCK_SIZE)
        return size if isinstance(size, int) else None

    def start(self, closing: threading.Event) -> Arena:
        """Returns the arena of a sidecar that is ready, or raises StartError and leaves none running."""
        if self.api.is_listening():
            raise StartError(f"another process is listening on {self.api.path}")
        try:
            self._process = process = self._spawn()
        except OSError as error:
            raise StartError(f"cannot run {self._program}: {error}") from error
        last_lines: collections.deque[str] = collections.deque(maxlen=20)
        relay = threading.Thread(target=self._relay, args=(process.stderr, last_lines), daemon=True)
        relay.start()
        deadline = time.monotonic() + _START_SECONDS
        while process.poll() is None and time.monotonic() < deadline and not closing.wait(0.01):
            with contextlib.suppress(Unreachable, Refused):
                arena = self.api.map_arena()
                self._keep_port(self.api.call("GET", "/v1/status")["address"])
                return arena
        how = self.kill() or "was not ready in time"
        relay.join(_EXIT_SECONDS)
        raise StartError(f"the kvhaul sidecar {how}:\n" + "\n".join(last_lines))

    def kill(self) -> str:
        """Makes sure that the sidecar is dead. If it had ended by itself, says how."""
        process, self._process = self._process, None
        if not process:
            return ""
        how = ""
        try:
            how = _describe(process.wait(0.1))  # Its sockets close a moment before it can be reaped.
        except subprocess.TimeoutExpired:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
        if process.stdin:
            process.stdin.close()
        return how

    def drain(self) -> None:
        """Tells the sidecar to serve its live requests for up to `timeouts.drain`, and then exit."""
        if process := self._process:
            process.terminate()

    def stop(self) -> bool:
        """Ends the sidecar, and reports whether it exited in order, having stopped its plugins."""
        process = self._process
        if not process:
            return True
        if process.stdin:
            process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS)
        self.kill()
        return process.returncode == 0

    def close(self) -> None:
        self.stop()
        self._remove_folder()

    def _spawn(self) -> subprocess.Popen[bytes]:
        os.makedirs(self._folder, 0o700, exist_ok=True)  # Old temporary folders get swept away.
        path = os.path.join(self._folder, "config.json")
        with open(path, "w") as file:
            json.dump(self._config, file)
        with _unpinned():
            process = subprocess.Popen(
                [self._program, "serve", "--config", path, "--exit-with-stdin"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                cwd=self._cwd,
                env=_environment(),
                start_new_session=True,  # A terminal's Ctrl-C is for the engine to handle.
            )
        if process.stdin:
            _lifelines.add(process.stdin)
        return process

    def _keep_port(self, address: str) -> None:
        """Makes later starts take the port that this one was given, since others now know it."""
        host, _, port = str(self._config.get("listen", "")).rpartition(":")
        if port == "0":
            self._config["listen"] = f"{host}:{address.rpartition(':')[2]}"

    def _relay(self, stderr: IO[bytes], last_lines: collections.deque[str]) -> None:
        with stderr, open(stderr.fileno(), errors="replace", closefd=False) as lines:
            for level, message in records(lines):
                last_lines.append(message)
                self._log.log(level, "%s", message)


def _environment() -> dict[str, str]:
    ours = {name: value for name, value in os.environ.items() if name not in _PINNING_VARIABLES}
    # The nixl plugin looks for NIXL's wheel there, and an environment can be used without activating it.
    return {"VIRTUAL_ENV": sys.prefix, **ours}


@contextlib.contextmanager
def _unpinned() -> Iterator[None]:
    """Keeps a child off the one core to which this thread is bound, where it would compete with the engine.

    It gets the cores of our parent, or all if that is pinned too. A wider binding, such as to a
    NUMA node, is a placement that a sidecar should share.
    """
    own = cores = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):  # The parent may be gone, and a sandbox may forbid the change.
        if len(cores) == 1:
            cores = os.sched_getaffinity(os.getppid())
        if len(cores) == 1:
            cores = set(range(os.cpu_count() or 1))
        os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, own)


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # Not in a forked child.
        shutil.rmtree(folder, ignore_errors=True)


def _describe(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"died of signal {-status} ({signal.strsignal(-status)})"
