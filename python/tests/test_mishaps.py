"""The client in an engine that is interrupted, forks, stands still or is short of something."""

import json
import subprocess
import sys
import threading
from unittest import mock

from kvhaul import _api
from tests.support import ROOT, TIMEOUT, frozen, is_running, sidecar_pid, wait_for
from tests.test_client import TOKENS, AttachCase, ClientCase, config

PROLOGUE = """
import faulthandler, json, os, signal, sys, kvhaul
from tests.support import *
faulthandler.register(signal.SIGALRM, chain=True)  # An engine that hangs says where, and dies.
signal.alarm(TIMEOUT)
def start(**options):
    return kvhaul.Client.start(json.loads(sys.argv[1]), program=PROGRAM, **options)
"""


def engine(script, *arguments):
    command = [sys.executable, "-W", "ignore", "-c", PROLOGUE + script, json.dumps(config()), *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=ROOT / "python", text=True, **pipes)


class Mishaps(AttachCase):
    def succeeds(self, process):
        with process:
            output, errors = process.communicate(timeout=10 * TIMEOUT)
        self.assertEqual(process.returncode, 0, errors)
        return output

    def test_close_returns_in_a_signal_handler_wherever_that_interrupts_a_call(self):
        """The signal comes before every fourth line that the package runs in an offer and a cancel."""
        self.serve()
        script = """
def interrupt(line, client, drain):
    def trace(frame, event, _):
        nonlocal line
        if os.path.dirname(frame.f_code.co_filename) != os.path.dirname(kvhaul.__file__):
            return None
        if event == "line" and (line := line - 1) == 0:
            signal.raise_signal(signal.SIGTERM)
        return trace
    signal.signal(signal.SIGTERM, lambda *_: client.close(drain=drain))
    signal.alarm(TIMEOUT)
    arena, accepted = client.arena(), []
    sys.settrace(trace)
    try:
        client.offer("r", arena, [0], 1)
        accepted.append("r")
        client.cancel("r")
    except kvhaul.Refused:
        pass
    sys.settrace(None)
    client.close()
    assert [event.id for event in client.events()] == accepted, accepted
    return line <= 0

sys.argv[1] = json.dumps({**json.loads(sys.argv[1]), "timeouts": {"drain": "1ms"}})
line = 1
while interrupt(line, start() if line % 3 else kvhaul.Client.attach(sys.argv[2]), drain=line % 15 == 1):
    line += 4
print(line)
"""
        self.assertGreater(int(self.succeeds(engine(script, self.socket))), 100)

    def test_a_forked_child_is_refused_and_its_parent_notices_nothing(self):
        self.serve()
        script = """
for client in (start(), kvhaul.Client.attach(sys.argv[2])):
    arena = client.arena()
    client.offer("r", arena, [0], 1)
    if not (child := os.fork()):
        calls = [client.arena, client.events, client.status, client.reload, client.restart, client.drain]
        for call in [*calls, lambda: client.cancel("r"), lambda: client.offer("s", arena, [1], 1)]:
            try:
                call()
                os._exit(1)
            except kvhaul.Refused as error:
                assert str(os.getppid()) in error.message
        client.close()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert [request["id"] for request in client.requests()] == ["r"]
    assert client.arena() is arena and client.events() == []
    client.reload()
    client.close()
"""
        self.succeeds(engine(script, self.socket))

    def test_a_pause_of_the_whole_container_costs_no_sidecar(self):
        script = """
client = start()
arena, client._api.timeout = client.arena(), 2
print(sidecar_pid(client.status()), flush=True)
sys.stdin.readline()
print(flush=True)
client.offer("r", arena, [0], 1)
assert client.arena() is arena
"""
        process = engine(script)
        with frozen(int(process.stdout.readline())):
            print(file=process.stdin, flush=True)
            process.stdout.readline()
            wait_for(lambda: self.waits(process.pid), "the call")
            with frozen(process.pid):
                threading.Event().wait(3)  # The pause is the fault: it outlasts the client's timeout.
            wait_for(lambda: self.waits(process.pid) or process.poll() is not None, "the engine to go on")
        self.succeeds(process)

    @staticmethod
    def waits(pid):
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] == "S"

    def test_an_engine_that_inherits_orphans_is_left_no_zombie(self):
        """A subreaper inherits them as process 1 does. The engine's own child must keep its exit status."""
        script = """
import ctypes, subprocess
assert ctypes.CDLL(None).prctl(36, 1, 0, 0, 0) == 0  # PR_SET_CHILD_SUBREAPER
own, client = subprocess.Popen(["sh", "-c", "exit 7"]), start()
client._sidecar.max_pause = 0
for _ in range(10):
    old = client.arena()
    kill(sidecar_pid(client.status()))
    wait_for(lambda: client._life.running() not in (None, old), "the next sidecar")
client.close()
assert own.wait() == 7
try:
    sys.exit(f"this child was left: {os.waitpid(-1, os.WNOHANG)}")
except ChildProcessError:
    pass
"""
        self.succeeds(engine(script))


class Surprises(ClientCase):
    def test_a_thread_that_cannot_start_once_only_delays_the_restart(self):
        client = self.start()
        start, failed = threading.Thread.start, []

        def fail_once(thread):
            if "_relay" in repr(thread._target) and not failed:
                failed.append(client._sidecar._process.pid)
                raise RuntimeError("can't start new thread")
            start(thread)

        with mock.patch.object(threading.Thread, "start", fail_once):
            client.restart()
            client.arena(TIMEOUT)
        self.assertFalse(is_running(failed[0]))
        self.assert_moves(client, self.start())

    def test_one_unexpected_exception_costs_neither_the_sidecar_nor_an_event(self):
        client = self.start()
        arena = client.arena()
        self.offer(client, "r")
        with mock.patch.object(_api, "_event", wraps=_api._event, side_effect=[MemoryError, mock.DEFAULT]):
            client.cancel("r")
            self.assertEqual(self.outcomes(client, 1), [("r", "offer", "cancelled")])
        self.assertIs(client.arena(), arena)

    def test_requests_still_end_if_the_exception_never_stops(self):
        client = self.start()
        self.offer(client, "r")
        with mock.patch.object(_api, "_event", side_effect=MemoryError):
            client.cancel("r")
            self.assertEqual(self.outcomes(client, 1), [("r", "offer", "sidecar_lost")])
        self.assert_moves(client, self.start())

    def test_a_call_that_hangs_holds_up_no_other_thread(self):
        client = self.start()
        arena, pid = client.arena(), sidecar_pid(client.status())
        with frozen(pid):
            caller = threading.Thread(target=client.offer, args=("r", arena, [0], TOKENS))
            caller.start()
            wait_for(lambda: client._ledger._in_call, "the call to begin")
            self.assertIs(client.arena(), arena)
            self.assertEqual(client.events(), [])
        caller.join()
