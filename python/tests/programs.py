"""Runs engines and routers, and talks to them."""

import atexit
import contextlib
import functools
import http.client
import itertools
import json
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from tests.support import ROOT, wait_for

START_TIMEOUT = 600
forks = multiprocessing.get_context("forkserver")
_running = set()


class Failed(AssertionError):
    """A server's answer was an error."""


class Program:
    """A process group. With `main`, it is a fork that calls that instead of running the command."""

    patience = 300
    host = "127.0.0.1"

    def __init__(self, folder, name, port, command, env=(), main=None):
        self.name, self.port = name, port
        self.log, self.steps = folder / f"{name}.log", folder / f"{name}.steps"
        self.log.write_text("")
        self.steps.touch()
        env = {"TMPDIR": str(folder), "KVHAUL_TEST_STEPS": str(self.steps), **dict(env)}
        self.process = forks.Process(target=_run, args=(list(map(str, command)), env, self.log, main))
        self.process.start()
        _running.add(self)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()  # It may not lead its group yet.
        self.process.join()
        _running.discard(self)

    def exit_code(self):
        self.process.join(START_TIMEOUT)
        assert self.process.exitcode is not None, f"{self.name} has not exited"
        return self.process.exitcode

    def ready(self):
        def healthy():
            assert self.process.is_alive(), f"{self.name} has exited:\n{self.log.read_text()[-8000:]}"
            with contextlib.suppress(OSError, Failed), socket.create_connection((self.host, self.port)):
                return self.read(self.request("GET", "/health")) is not None

        wait_for(healthy, f"{self.name} to start", START_TIMEOUT)
        return self

    def request(self, method, path, body=None, headers=()):
        """Sends a request, and returns its connection. Closing that aborts the request."""
        connection = http.client.HTTPConnection(self.host, self.port, timeout=self.patience)
        connection.request(
            method,
            path,
            None if body is None else json.dumps(body),
            {"Content-Type": "application/json", **dict(headers)},
        )
        return connection

    def read(self, connection):
        with contextlib.closing(connection):
            response = connection.getresponse()
            body = response.read().decode()
        if response.status != 200:
            raise Failed(f"{self.name} answered {response.status}: {body}")
        return body


def _run(command, env, log, main):
    os.setsid()
    with open(log, "a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    os.environ.update(env)
    if not main:
        os.chdir(env["TMPDIR"])
        os.execvp(command[0], command)
    sys.argv = command
    main()


def require_private_network():
    if os.environ.get("KVHAUL_TEST_NETWORK") != "private":
        sys.exit("run these tests through make, which gives them a network of their own")


def scratch_folder(logs):
    """Returns a folder for models, sockets and logs. At the end, those logs go to dist/`logs`."""
    require_private_network()
    path, kept = Path(tempfile.mkdtemp(prefix="kvhaul-")), ROOT / "dist" / logs

    def clean_up():
        for program in list(_running):
            program.kill()
        kept.mkdir(parents=True, exist_ok=True)
        for log in path.glob("*.log"):
            shutil.copy(log, kept)
        print(f"the servers' logs are in {kept}", file=sys.stderr)
        shutil.rmtree(path, ignore_errors=True)

    atexit.register(clean_up)
    return path


@functools.cache
def tiny_models(folder):
    command = [sys.executable, "-m", "tests.models", folder / "models"]
    subprocess.run(command, check=True, env={**os.environ, "HF_HUB_DISABLE_PROGRESS_BARS": "1"})
    return folder / "models"


def only(pairs, turn):
    """Stops the other pairs of a benchmark. Some spin even while they are idle, and would slow a rival."""
    for server in itertools.chain(*pairs.values()):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.process.pid, signal.SIGCONT if server in pairs[turn] else signal.SIGSTOP)
    time.sleep(0.3)
    return pairs[turn]


def longest_gap(stream, hand_over):
    """Returns the longest wait for a token of `stream` between the two times that `hand_over` returns."""
    times, enough = [], threading.Event()

    def listen():
        with contextlib.closing(stream):
            for line in stream.getresponse():
                if enough.is_set():
                    return
                if line.startswith(b"data: {"):
                    times.append(time.monotonic())

    listener = threading.Thread(target=listen)
    listener.start()
    try:
        wait_for(lambda: len(times) > 2, "the other request to be decoding")
        began, ended = hand_over()
        wait_for(lambda: times[-1] > ended, "a token of the other request after the handover")
    finally:
        enough.set()
        listener.join()
    return max(b - a for a, b in itertools.pairwise(times) if b > began and a < ended)
