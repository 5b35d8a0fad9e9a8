"""The client among awkward folders and logs, and at its end, against real sidecars from bin/."""

import concurrent.futures
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

from kvhaul import Client, StartError, _log
from tests.support import PROGRAM, ROOT, TIMEOUT, is_running, kill, plugin_pid, sidecar_pid, wait_for
from tests.test_client import ClientCase, block, config

ENGINE = """
import json, logging, sys, kvhaul
logging.getLogger("kvhaul").addHandler(logging.NullHandler())
client = kvhaul.Client.start(json.loads(sys.argv[1]), program=sys.argv[2], timeout=60)
client.restart()
client.arena(60)
print(json.dumps([client._api.path, client.status()]), flush=True)
sys.stdin.read()
"""


class Folders(ClientCase):
    def folder(self, name=""):
        parent = tempfile.TemporaryDirectory()
        self.addCleanup(parent.cleanup)
        os.makedirs(folder := Path(parent.name, name), exist_ok=True)
        return folder

    def engine(self, *wrapper, **env):
        """Returns an engine that has started and restarted a sidecar, its socket and its status."""
        command = [*wrapper, sys.executable, "-c", ENGINE, json.dumps(config()), PROGRAM]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen(command, cwd=ROOT / "python", env={**os.environ, **env}, **pipes)
        self.addCleanup(process.__exit__, None, None, None)
        socket, status = json.loads(process.stdout.readline())
        return process, Path(socket), status

    def test_whatever_tmpdir_is_an_engine_starts_and_its_exit_leaves_no_files(self):
        for tmpdir in (str(self.folder("d" * 120)), "/nowhere", "/proc"):
            with self.subTest(tmpdir):
                process, socket, _ = self.engine(TMPDIR=tmpdir)
                self.assertEqual(socket.parent.stat().st_mode & 0o777, 0o700)
                process.stdin.close()
                self.assertEqual(process.wait(TIMEOUT), 0)
                self.assertFalse(socket.parent.exists())

    def test_tmp_may_be_read_only(self):
        script = 'mount --bind /tmp /tmp && mount -o remount,bind,ro /tmp && exec "$@"'
        wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
        if not shutil.which("unshare") or subprocess.run([*wrapper, "true"], check=False).returncode:
            self.skipTest("it needs a mount namespace")
        _, socket, _ = self.engine(*wrapper, TMPDIR="/tmp")
        self.assertEqual(socket.parents[1], Path("/dev/shm"))

    def test_removing_tmpdir_costs_no_request(self):
        tmpdir = self.folder("t")
        with (
            mock.patch.dict(os.environ, TMPDIR=str(tmpdir)),
            mock.patch.object(tempfile, "tempdir", str(tmpdir)),
        ):
            client = self.start()
        arena, pid = client.arena(), plugin_pid(client.status())
        shutil.rmtree(tmpdir)
        kill(pid)
        wait_for(lambda: client.status()["transports"][0].get("pid") not in (None, 0, pid), "a new plugin")
        self.assert_moves(client, self.start())
        self.assertIs(client.arena(), arena)

    def test_a_sidecar_whose_folder_is_removed_is_replaced(self):
        client = self.start()
        arena = client.arena()
        shutil.rmtree(Path(client._api.path).parent)
        wait_for(lambda: client.arena(TIMEOUT) is not arena, "a new sidecar")
        self.assert_moves(client, self.start())

    def test_the_next_start_removes_a_killed_engines_folder_and_no_other(self):
        living = self.start()
        process, socket, status = self.engine()
        pid = sidecar_pid(status)
        process.kill()
        wait_for(lambda: not is_running(pid), "the sidecar to end")
        following = self.start()
        wait_for(lambda: not socket.parent.exists(), "the folder to go")
        self.assertTrue(Path(living._api.path).exists())
        self.assert_moves(living, following)

    def test_a_relative_socket_works_in_a_deep_folder(self):
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.folder("d" * 200))
        client = self.start(socket="s" * 101)
        os.chdir("/")
        client.restart()
        self.assert_moves(client, self.start())

    def test_a_socket_that_is_too_long_is_refused_with_its_length(self):
        socket = "/" + "é" * 60
        self.assertRaisesRegex(StartError, "has 121 bytes", self.start, socket=socket)
        self.assertRaisesRegex(StartError, "has 121 bytes", Client.attach, socket, timeout=TIMEOUT)


class StuckHandler(logging.Handler):
    """Takes no line until it is released, like a pipe that nobody reads."""

    def __init__(self):
        super().__init__()
        self.reached, self.released, self.lines = threading.Event(), threading.Event(), []

    def emit(self, record):
        self.reached.set()
        self.released.wait()
        self.lines.append(record.getMessage())


class ABlockedLog(ClientCase):
    def setUp(self):
        self.handler, self.log = StuckHandler(), logging.Logger("stuck")
        self.log.addHandler(self.handler)

    def test_it_holds_up_no_event_restart_or_close(self):
        client = Client.start(config(), program=PROGRAM, timeout=TIMEOUT, log=self.log)
        self.addCleanup(client.close)
        self.addCleanup(self.handler.released.set)
        self.offer(client, "r")
        kill(sidecar_pid(client.status()))
        self.assertEqual(self.outcomes(client, 1), [("r", "offer", "sidecar_lost")])
        self.assert_moves(client, self.start())
        client.close()

    def test_it_hides_no_cause_of_a_failed_start(self):
        self.addCleanup(self.handler.released.set)
        transports = [{"name": "absent", "optional": True}]
        with self.assertRaisesRegex(StartError, "no transport could start"):
            Client.start(config(transports=transports), program=PROGRAM, log=self.log)

    def test_what_is_dropped_is_counted(self):
        self.addCleanup(self.handler.released.set)
        log = _log.QueuedLog(self.log)
        log.info("first")
        self.assertTrue(self.handler.reached.wait(TIMEOUT))
        for number in range(_log._QUEUED_LINES + 7):
            log.info("%d", number)
        self.handler.released.set()
        wait_for(lambda: len(self.handler.lines) == _log._QUEUED_LINES + 2, "the queue to empty")
        self.assertRegex(self.handler.lines[-1], "^7 log lines were dropped")


class Draining(ClientCase):
    def test_offers_are_served_to_a_consumer_that_has_not_connected_before(self):
        for transport in ("shm", "tcp"):
            with self.subTest(transport), concurrent.futures.ThreadPoolExecutor(1) as thread:
                producer = self.start(transport, timeouts={"drain": "2m", "lease": "10m", "start": "1m"})
                pid = sidecar_pid(producer.status())
                offers = {id: self.offer(producer, id, number) for number, id in enumerate("ab")}
                with self.assertLogs("kvhaul") as logs:
                    closing = thread.submit(producer.close, drain=True)
                    wait_for(lambda: "shutting down" in str(logs.output), "the drain to begin")

                consumer = self.start(transport)
                for id, (tickets, contents) in offers.items():
                    self.assertFalse(closing.done())
                    consumer.pull(id, tickets, consumer.arena(), [3])
                    self.assertEqual(self.outcomes(consumer, 1), [(id, "pull", "ok")])
                    self.assertEqual(block(consumer.arena(), 3), contents)
                    self.assertEqual(self.outcomes(producer, 1), [(id, "offer", "ok")])
                closing.result(TIMEOUT)
                self.assertFalse(is_running(pid))

    def test_an_unread_offer_lasts_for_the_whole_drain_and_no_longer(self):
        producer, consumer = self.start(timeouts={"drain": "1s", "lease": "10m", "start": "1m"}), self.start()
        tickets, _ = self.offer(producer, "r")
        began = time.monotonic()
        producer.close(drain=True)
        self.assertGreaterEqual(time.monotonic() - began, 1)
        self.assertEqual(self.outcomes(producer, 1), [("r", "offer", "shutdown")])
        consumer.pull("r", tickets, consumer.arena(), [3])
        self.assertEqual(self.outcomes(consumer, 1), [("r", "pull", "peer_lost")])
