"""What the tests share: the built programs, and ways to watch and disturb real processes."""

import contextlib
import gc
import json
import os
import signal
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = ROOT / "bin" / "kvhaul"
TIMEOUT = 60  # Seconds. Only a failing test waits this long.


def wait_for(condition, what, timeout=TIMEOUT):
    """Returns the first true result of `condition`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"timed out waiting for {what}")
        time.sleep(0.01)
    return result


def _stat(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def is_running(pid):
    try:
        return _stat(pid)[0] != "Z"
    except OSError:
        return False


def plugin_pid(status, name="tcp"):
    return next(t["pid"] for t in status["transports"] if t["name"] == name)


def sidecar_pid(status):
    parent = int(_stat(status["transports"][0]["pid"])[1])
    assert parent > 1, "the plugin has lost its sidecar"
    return parent


def kill(pid):
    os.kill(pid, signal.SIGKILL)


@contextlib.contextmanager
def uncollected():
    """Leaves cycles of references uncollected, as an engine may for hours."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextlib.contextmanager
def frozen(pid):
    """Stops a process for the duration. A producer's frozen tcp plugin keeps pulls in mid-transfer."""
    os.kill(pid, signal.SIGSTOP)
    wait_for(lambda: _stat(pid)[0] == "T", f"process {pid} to stop")
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def inside(params):
    """Returns what is kvhaul's own in a prefill server's kv_transfer_params."""
    return json.loads(params["kvhaul"])


def tampered(params, **changes):
    return {**params, "kvhaul": json.dumps({**inside(params), **changes})}
