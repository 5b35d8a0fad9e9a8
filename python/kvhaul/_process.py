"""Runs `kvhaul serve` as a child that cannot outlive this process."""

from __future__ import annotations

import collections
import contextlib
import json
import logging
import operator
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

from . import _programs
from ._api import API, Unreachable, check_socket
from ._folder import Folder
from ._lifeline import close_in_forks
from ._log import QueuedLog, records
from ._orphans import reap_session
from ._sidecar import Closing
from ._types import Arena, Refused, StartError

# The sidecar bounds its own start and reports the cause. This only catches one that is stuck,
# and leaves time to fill a very large arena.
_START_SECONDS = 300
_EXIT_SECONDS = 5
_DEFAULT_BLOCK_SIZE = 16
# With an OpenMP library preloaded, as vLLM has it on a CPU, these pin any program that links libc.
_PINNING_VARIABLES = ("GOMP_CPU_AFFINITY", "KMP_AFFINITY", "OMP_PLACES", "OMP_PROC_BIND")


class StartedSidecar:
    """A sidecar that is our child. We kill it when it is lost, and start the next with the same config."""

    is_ours = True
    max_pause = 5.0

    def __init__(self, config: Mapping[str, Any], program: str, timeout: float, log: logging.Logger) -> None:
        found = _programs.find(program)
        if not found:
            raise StartError(
                f"cannot run {program!r}: put kvhaul on PATH, give its path as `program`, "
                "or install the wheel for this platform, which has it"
            )
        self._program = os.path.abspath(found)
        self._config = _copy(config)
        self._port = (
            ""  # The side channel's. If the config asks for any free port, replacements get this one.
        )
        self._reconfiguring = threading.Lock()
        self._log = QueuedLog(log)
        self._cwd = os.getcwd()
        self._socket = check_socket(self._config.get("socket") or "")  # If empty, it goes in the folder.
        self._folder = Folder()
        self.api = API(self._socket or os.path.join(self._folder.path, "api"), timeout)
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def block_sizes(self) -> dict[str, int]:
        """The tokens in a block of each group, unless the config gives them as other than an integer."""
        cache = self._config["cache"]
        groups = cache.get("groups") or [{**cache, "name": "kv"}]
        sizes = {group["name"]: group.get("block_size", _DEFAULT_BLOCK_SIZE) for group in groups}
        return {name: size for name, size in sizes.items() if isinstance(size, int)}

    def connect(self, wanted: Callable[[], bool]) -> Arena:
        """Starts a sidecar and returns its arena once it is ready. If that fails, none is left running."""
        while not self._reconfiguring.acquire(timeout=0.1):  # It must not read a config that is on trial.
            if not wanted():
                raise StartError("the client is closing")
        try:
            return self._start(wanted)
        finally:
            self._reconfiguring.release()

    def _start(self, wanted: Callable[[], bool]) -> Arena:
        if not self._folder.exists():  # Systems sweep old temporary files away.
            self._folder = Folder()
            if not self._socket:
                self.api.path = os.path.join(self._folder.path, "api")
        if self.api.is_listening():
            raise StartError(f"another process is listening on {self.api.path}")
        try:
            self._process = process = self._spawn()
        except OSError as error:
            raise StartError(f"cannot run {self._program}: {error}") from error
        try:
            return self._await_ready(process, wanted)
        except BaseException:
            self._kill()
            raise

    def _await_ready(self, process: subprocess.Popen[bytes], wanted: Callable[[], bool]) -> Arena:
        last_lines: collections.deque[str] = collections.deque(maxlen=20)
        relay = threading.Thread(target=self._relay, args=(process.stderr, last_lines), daemon=True)
        try:
            relay.start()
        except RuntimeError as error:
            if process.stderr:
                process.stderr.close()
            raise StartError(f"cannot start a thread for the sidecar's log: {error}") from error
        deadline = time.monotonic() + _START_SECONDS
        while process.poll() is None and time.monotonic() < deadline and wanted():
            time.sleep(0.01)
            with contextlib.suppress(Unreachable, Refused):
                arena = self.api.map_arena()
                self._port = self.api.call("GET", "/v1/status")["address"].rpartition(":")[2]
                return arena
        how = self._kill() or "was not ready in time"
        relay.join(_EXIT_SECONDS)
        raise StartError(f"the kvhaul sidecar {how}:\n" + "\n".join(last_lines))

    def give_up(self, arena: Arena, symptom: str) -> Refused:
        return Refused("sidecar_lost", f"the sidecar {self._kill() or f'was killed: {symptom}'}")

    def wind_down(self, closing: Closing, drain: bool) -> str:
        if drain and self._process:
            self._process.terminate()  # It serves its live requests for up to `timeouts.drain`, and exits.
            closing.deliver_while_draining()
        # An event gives blocks back, so `shutdown` needs proof that the plugins have been stopped.
        return "shutdown" if self._stop() else "sidecar_lost"

    def release(self) -> None:
        self._stop()
        self.api.detach()
        self._folder.remove()
        self._log.flush()

    def _kill(self) -> str:
        """Kills the sidecar, and waits a few seconds for its end. If it had ended by itself, says how."""
        if not (process := self._process):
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
        self._process = None
        reap_session(process.pid, _EXIT_SECONDS)
        return how

    def _stop(self) -> bool:
        """Ends the sidecar, and reports whether it exited in order, having stopped its plugins."""
        if not (process := self._process):
            return True
        if process.stdin:
            process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS)
        self._kill()
        return process.returncode == 0

    @contextlib.contextmanager
    def reconfigured(self, config: Mapping[str, Any] | None) -> Iterator[None]:
        """Writes the config file for a reload, and puts the last one back if that raises."""
        with self._reconfiguring:
            wanted = self._config if config is None else _copy(config)
            try:
                self._write_config(wanted)
                yield
                self._config = wanted
            except OSError as error:
                raise Refused("invalid", f"cannot write the sidecar's config: {error}") from error
            finally:
                with contextlib.suppress(OSError):
                    self._write_config(self._config)

    def _write_config(self, config: Mapping[str, Any]) -> str:
        config = {**config, "socket": config.get("socket") or self._socket or self.api.path}
        host, _, port = str(config.get("listen", "")).rpartition(":")
        if port == "0" and self._port:  # Routers and tickets have that port by now.
            config["listen"] = f"{host}:{self._port}"
        path = os.path.join(self._folder.path, "config.json")
        with tempfile.NamedTemporaryFile("w", dir=self._folder.path, delete=False) as file:
            json.dump(config, file)
        os.replace(file.name, path)
        return path

    def _spawn(self) -> subprocess.Popen[bytes]:
        path = self._write_config(self._config)
        with unpinned():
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
            close_in_forks(process.stdin)
        return process

    def _relay(self, stderr: IO[bytes], last_lines: collections.deque[str]) -> None:
        with stderr, open(stderr.fileno(), errors="replace", closefd=False) as lines:
            for level, message in records(lines):
                last_lines.append(message)
                self._log.log(level, "%s", message)


def _copy(config: Mapping[str, Any]) -> dict[str, Any]:
    copy: dict[str, Any] = json.loads(json.dumps(dict(config), default=_plain))
    return copy


def _plain(value: Any) -> str | bytes | int:
    """Lets a config hold paths, and numpy's and torch's integers."""
    return os.fspath(value) if isinstance(value, os.PathLike) else operator.index(value)


def _environment() -> dict[str, str]:
    ours = {name: value for name, value in os.environ.items() if name not in _PINNING_VARIABLES}
    # The nixl plugin looks for NIXL's wheel there. This environment need not be the active one.
    imported_from = os.pathsep.join(folder for folder in sys.path if os.path.isabs(folder))
    return {"VIRTUAL_ENV": sys.prefix, **ours, "KVHAUL_PYTHON_PATH": imported_from}


@contextlib.contextmanager
def unpinned() -> Iterator[None]:
    """Keeps a new process or thread off the one core to which this one is bound, as an engine's may be.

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


def _describe(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"died of signal {-status} ({signal.strsignal(-status)})"
