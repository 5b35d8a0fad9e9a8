"""The client, against real sidecars from bin/."""

import concurrent.futures
import contextlib
import gc
import json
import logging
import os
import random
import resource
import select
import subprocess
import sys
import tempfile
import threading
import unittest
import weakref
from pathlib import Path
from unittest import mock

from kvhaul import Client, Refused, StartError, _api, _log, _process
from tests.support import (
    PROGRAM,
    ROOT,
    TIMEOUT,
    frozen,
    is_running,
    kill,
    plugin_pid,
    sidecar_pid,
    uncollected,
    wait_for,
)

TOKENS = 4  # In a block.
BLOCK = 2 * 2 * TOKENS * 2 * 8  # Bytes: layers, K and V, tokens, heads, head size.

logging.getLogger("kvhaul").addHandler(logging.NullHandler())


def config(transport="tcp", model="tiny", **more):
    cache = {"model": model, "dtype": "uint8", "layers": 2, "kv_heads": 2, "head_size": 8}
    cache.update(blocks=64, block_size=TOKENS, order=["block", "layer", "kv", "token", "head"])
    return {
        "listen": "127.0.0.1:0",
        "cache": cache,
        "transports": [{"name": transport}],
        "timeouts": {"start": "60s", "stall": "60s", "pull": "120s", "lease": "120s"},
        **more,
    }


def block(arena, number):
    return arena.buffer[number * BLOCK : (number + 1) * BLOCK]


class ClientCase(unittest.TestCase):
    def start(self, *args, timeout=TIMEOUT, **kwargs):
        client = Client.start(config(*args, **kwargs), program=PROGRAM, timeout=timeout)
        self.addCleanup(client.close)
        return client

    def offer(self, producer, id, number=0):
        arena = producer.arena(TIMEOUT)
        block(arena, number)[:] = contents = random.randbytes(BLOCK)
        return [producer.offer(id, arena, [number], TOKENS)], contents

    def take(self, client, count):
        events = []
        while len(events) < count:
            events += client.events(TIMEOUT) or self.fail(f"only these events came: {events}")
        self.assertEqual(len(events), count, events)
        return sorted(events, key=lambda event: event.id)

    def outcomes(self, client, count):
        return [(e.id, e.op, "ok" if e.ok else e.code) for e in self.take(client, count)]

    def assert_moves(self, producer, consumer):
        tickets, contents = self.offer(producer, "check", 60)
        arena = consumer.arena(TIMEOUT)
        consumer.pull("check", tickets, arena, [61])
        self.assertEqual(self.outcomes(consumer, 1), [("check", "pull", "ok")])
        self.assertEqual(block(arena, 61), contents)
        self.assertEqual(self.outcomes(producer, 1), [("check", "offer", "ok")])

    def assert_refused(self, code, call, *args):
        with self.assertRaises(Refused) as caught:
            call(*args)
        self.assertEqual(caught.exception.code, code, caught.exception)


class Transfers(ClientCase):
    def test_a_pull_writes_its_tokens_and_nothing_else(self):
        for transport in ("shm", "tcp"):
            with self.subTest(transport):
                producer, consumer = self.start(transport), self.start(transport)
                source, target = producer.arena(), consumer.arena()
                source.buffer[:] = random.randbytes(len(source.buffer))
                expected = bytearray(len(target.buffer))
                expected[2 * BLOCK : 3 * BLOCK] = block(source, 1)
                expected[9 * BLOCK : 10 * BLOCK] = block(source, 7)

                ticket = producer.offer("r", source, [5, 7, 1], 3 * TOKENS)
                consumer.pull("r", [ticket], target, [-1, 9, 2], skip_tokens=TOKENS)

                (event,) = self.take(consumer, 1)
                self.assertEqual((event.ok, event.transport, event.bytes), (True, transport, 2 * BLOCK))
                self.assertEqual(target.buffer, expected)
                self.assertEqual(self.outcomes(producer, 1), [("r", "offer", "ok")])

    def test_a_hold_and_its_pull_have_one_event(self):
        producer, consumer = self.start(), self.start()
        tickets, contents = self.offer(producer, "r")
        consumer.hold("r", tickets)
        consumer.pull("r", tickets, consumer.arena(), [3])
        self.assertEqual(self.outcomes(consumer, 1), [("r", "pull", "ok")])
        self.assertEqual(block(consumer.arena(), 3), contents)
        self.take(producer, 1)
        self.assert_moves(producer, consumer)

    def test_a_pull_returns_while_nothing_can_move_and_can_be_cancelled(self):
        producer, consumer = self.start(), self.start()
        self.assert_moves(producer, consumer)
        tickets, _ = self.offer(producer, "r")
        with frozen(plugin_pid(producer.status())):
            consumer.pull("r", tickets, consumer.arena(), [3])
            self.assertEqual(consumer.events(), [])
            consumer.cancel("r")
            (event,) = self.take(consumer, 1)
        self.assertEqual((event.code, event.invalid_blocks), ("cancelled", (3,)))
        self.assertEqual(self.outcomes(producer, 1), [("r", "offer", "abandoned")])

    def test_a_failure_has_its_cause(self):
        producer, consumer = self.start(model="one"), self.start(model="other")
        consumer.pull("r", self.offer(producer, "r")[0], consumer.arena(), [3])
        (event,) = self.take(consumer, 1)
        self.assertEqual(event.code, "incompatible")
        self.assertRegex(event.cause, "one.*other|other.*one")

    def test_the_manuals_example(self):
        example = (ROOT / "docs/python.md").read_text().split("```python")[1].split("```")[0]
        env = {**os.environ, "PATH": str(PROGRAM.parent)}
        output = subprocess.check_output(
            [sys.executable, "-c", example], cwd=ROOT / "python", env=env, text=True
        )
        self.assertEqual(output.strip(), example.rpartition("# ")[2].strip())

    def test_threads_share_a_client(self):
        producer, consumer = self.start(), self.start()

        def move(number):
            tickets, contents = self.offer(producer, f"{number:02}", number)
            consumer.pull(f"{number:02}", tickets, consumer.arena(), [number])
            return contents

        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            expected = b"".join(threads.map(move, range(64)))
        self.assertEqual(self.outcomes(consumer, 64), [(f"{n:02}", "pull", "ok") for n in range(64)])
        self.assertEqual(consumer.arena().buffer[: len(expected)], expected)


class Ids(ClientCase):
    def test_an_id_is_live_until_its_event_is_taken_and_no_longer(self):
        client = self.start()
        for id in ["r"] * 30 + ["a/b?c#d %", "..", "\N{SNOWMAN}"]:
            self.offer(client, id)
            client.cancel(id)
            self.assertEqual(self.outcomes(client, 1), [(id, "offer", "cancelled")])
        self.offer(client, "r")
        client.cancel("r")
        wait_for(lambda: client._ledger.has_ended("r"), "the event to arrive")
        self.assert_refused("conflict", self.offer, client, "r")

    def test_a_refused_call_has_no_event_and_costs_no_sidecar(self):
        client = self.start()
        arena = client.arena()
        self.assert_refused("invalid", client.offer, "twice", arena, [1, 1], 2 * TOKENS)
        self.assert_refused("too_large", client.hold, "huge", [{"address": "x" * (20 << 20)}])
        client.cancel("unknown")
        self.assertIs(client.arena(), arena)
        client.close()
        self.assertEqual(client.events(), [])

    def test_a_stall_between_connecting_and_sending_costs_no_sidecar(self):
        client = self.start()
        arena = client.arena()
        api = _api.API(client._api.path, TIMEOUT)

        def stalled():
            """Waits until the sidecar gives up on the connection."""
            sock = _api.connect(api.path, TIMEOUT)
            while sock.recv_into(bytearray(4096)):
                pass
            return sock

        late = stalled()
        for wait in (0, 1):
            with mock.patch.object(api, "_open", side_effect=[late.dup(), api._open()]):
                self.assertEqual(api.call("GET", "/v1/status", wait=wait)["incarnation"], arena.incarnation)
        late.close()
        api.detach()


class Starting(ClientCase):
    def test_a_failed_start_raises_the_cause(self):
        with self.assertRaisesRegex(StartError, "kvhaul-plugin-absent"):
            self.start("absent")
        with self.assertRaisesRegex(StartError, "(?s)status 2.*colour"):
            self.start(colour="red")
        with self.assertRaisesRegex(StartError, "/nowhere/kvhaul"):
            Client.start(config(), program="/nowhere/kvhaul")

    def test_start_does_not_take_over_another_sidecar(self):
        with tempfile.TemporaryDirectory() as folder, self.start(socket=Path(folder, "s")):
            self.assertRaisesRegex(StartError, "listening", self.start, socket=Path(folder, "s"))

    def test_a_relative_socket_outlasts_a_change_of_folder(self):
        self.addCleanup(os.chdir, os.getcwd())
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            with self.start(socket="api") as client:
                os.chdir("/")
                client.status()

    def test_the_sidecar_dies_with_its_engine_even_if_that_has_forked(self):
        engine = (
            "import json, os, sys, kvhaul\n"
            "client = kvhaul.Client.start(json.loads(sys.argv[1]), program=sys.argv[2])\n"
            "status = client.status()\n"
            "if os.fork() == 0:\n"
            "    print(json.dumps(status), flush=True)\n"
            "sys.stdin.read()\n"
            "os._exit(0)\n"
        )
        command = [sys.executable, "-W", "ignore", "-c", engine, json.dumps(config()), PROGRAM]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with tempfile.TemporaryDirectory() as folder:
            env = {**os.environ, "TMPDIR": folder}
            with subprocess.Popen(command, cwd=ROOT / "python", env=env, **pipes) as process:
                status = json.loads(process.stdout.readline())
                pids = sidecar_pid(status), plugin_pid(status)
                process.kill()
                wait_for(lambda: not any(map(is_running, pids)), "the sidecar and its plugin to end")

    def test_close_ends_the_requests_and_the_sidecar(self):
        client = self.start()
        pid = sidecar_pid(client.status())
        self.offer(client, "r")
        client.close()
        self.assertFalse(is_running(pid))
        self.assertEqual(self.outcomes(client, 1), [("r", "offer", "shutdown")])
        self.assertEqual(client.events(None), [])
        self.assert_refused("shutdown", client.arena)

    def test_close_gives_no_blocks_back_while_the_sidecar_runs(self):
        client = self.start()
        pid = sidecar_pid(client.status())
        self.offer(client, "r")
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            with frozen(pid):
                thread.submit(client.close)
                self.assertEqual(client.events(0.2), [])
            self.assertEqual(self.outcomes(client, 1), [("r", "offer", "shutdown")])
            self.assertFalse(is_running(pid))

    def test_close_can_first_serve_what_is_offered(self):
        producer, consumer = self.start(timeouts={"drain": "10m", "lease": "10m"}), self.start()
        pid, ticket = sidecar_pid(producer.status()), producer.offer("r", producer.arena(), [1], TOKENS)
        with concurrent.futures.ThreadPoolExecutor() as threads, self.assertLogs("kvhaul") as logs:
            closing = threads.submit(producer.close, drain=True)
            wait_for(lambda: "shutting down" in str(logs.output), "the drain to begin")
            consumer.pull("r", [ticket], consumer.arena(), [2])
            closing.result(TIMEOUT)
        self.assertEqual(
            [event.ok for client in (producer, consumer) for event in client.events(TIMEOUT)], [True] * 2
        )
        self.assertFalse(is_running(pid))
        self.assertEqual({record.levelname for record in logs.records}, {"INFO"})

    def test_a_drain_ends_what_nobody_has_read_in_time(self):
        client = self.start(timeouts={"drain": "50ms", "lease": "10m"})
        self.offer(client, "r")
        client.close(drain=True)
        self.assertEqual(self.outcomes(client, 1), [("r", "offer", "shutdown")])

    def test_a_sidecar_is_not_pinned_to_the_one_core_of_its_engine(self):
        cores = os.sched_getaffinity(0)
        if len(cores) < 2:
            self.skipTest("it needs two cores")
        self.addCleanup(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, {min(cores)})
        with mock.patch.dict(os.environ, GOMP_CPU_AFFINITY="0"):
            status = self.start().status()
        self.assertEqual(os.sched_getaffinity(0), {min(cores)})
        for pid in (sidecar_pid(status), plugin_pid(status)):
            self.assertGreater(len(os.sched_getaffinity(pid)), 1)
            self.assertNotIn(b"GOMP_CPU_AFFINITY", Path(f"/proc/{pid}/environ").read_bytes())

    def test_plugins_are_told_where_this_python_has_its_packages(self):
        with (
            mock.patch.dict(os.environ, VIRTUAL_ENV="/another"),
            mock.patch.object(sys, "path", ["", "/a", "/b"]),
        ):
            status = self.start().status()
        self.assertIn(b"KVHAUL_PYTHON_PATH=/a:/b\0", Path(f"/proc/{plugin_pid(status)}/environ").read_bytes())

    def test_a_sidecars_lines_keep_their_level_and_lose_their_prefix(self):
        for format, ready in (("text", "^kvhaul: sidecar ready"), ("json", '^{"@message": "sidecar ready"')):
            with self.subTest(format), self.assertLogs("kvhaul", "DEBUG") as logs:
                client = self.start(log={"format": format})
                kill(plugin_pid(client.status()))
                wait_for(lambda: "SIGKILL" in str(logs.output), "the plugin's death to be logged")
                client.close()
            first = {
                words: next(r for r in logs.records if words in r.message)
                for words in ("sidecar ready", "SIGKILL")
            }
            self.assertRegex(first["sidecar ready"].message, ready)
            self.assertEqual([record.levelname for record in first.values()], ["INFO", "WARNING"])
            self.assertNotRegex(
                str([record.message for record in logs.records]), r"\d{4}-\d\d-\d\dT|\[INFO]|@level"
            )

    def test_each_kind_of_line_has_a_level(self):
        time = "2026-01-02T03:04:05.678Z"
        lines = [
            f"{time} [DEBUG] a: [ERROR]",
            f"{time} [WARN]  b:",
            "  | more",
            "",
            "panic: c",
            "{d",
            '{"e": 1}',
        ]
        self.assertEqual(
            [(logging.getLevelName(level), message) for level, message in _log.records(lines)],
            [
                ("DEBUG", "a: [ERROR]"),
                ("WARNING", "b:"),
                ("WARNING", "  | more"),
                *(("ERROR", x) for x in lines[4:]),
            ],
        )

    def test_a_sidecar_that_close_has_to_kill_is_lost(self):
        client = self.start()
        self.offer(client, "r")
        with frozen(sidecar_pid(client.status())), mock.patch.object(_process, "_EXIT_SECONDS", 0.2):
            client.close()
        self.assertEqual(self.outcomes(client, 1), [("r", "offer", "sidecar_lost")])


class LosingAStartedSidecar(ClientCase):
    def test_each_request_fails_once_and_the_next_works(self):
        producer, consumer = self.start(), self.start()
        self.assert_moves(producer, consumer)
        old, before = consumer.arena(), consumer.status()
        self.offer(consumer, "a")
        consumer.hold("b", self.offer(producer, "b", 1)[0])
        with frozen(plugin_pid(producer.status())):
            consumer.pull("c", self.offer(producer, "c", 2)[0], old, [5])
            kill(sidecar_pid(before))
            events = self.take(consumer, 3)

        self.assertEqual(
            [(e.id, e.op, e.code, e.invalid_blocks) for e in events],
            [
                ("a", "offer", "sidecar_lost", ()),
                ("b", "pull", "sidecar_lost", ()),
                ("c", "pull", "sidecar_lost", (5,)),
            ],
        )
        self.assertNotEqual(consumer.arena(TIMEOUT).incarnation, old.incarnation)
        self.assertEqual(consumer.status()["address"], before["address"])
        producer.cancel("b")
        producer.cancel("c")
        self.take(producer, 2)
        self.assert_moves(producer, consumer)
        self.assert_moves(consumer, producer)

    def test_the_invalid_blocks_are_those_that_the_pull_was_to_write(self):
        producer, consumer = self.start(), self.start()
        ticket = producer.offer("r", producer.arena(), [0, 1, 2], 3 * TOKENS)
        with frozen(sidecar_pid(producer.status())):
            for id, blocks, tokens in (
                ("a", [1, 2, 3, 4], 2 * TOKENS + 1),
                ("b", [5, 6, 7], None),
                ("c", [8, 9], TOKENS + 1),
            ):
                consumer.pull(id, [ticket], consumer.arena(), blocks, tokens, skip_tokens=TOKENS + 1)
            consumer.restart()
        self.assertEqual([event.invalid_blocks for event in self.take(consumer, 3)], [(2, 3), (6, 7), ()])

    def test_what_was_written_to_the_old_arena_cannot_be_offered(self):
        client = self.start()
        old = client.arena()
        block(old, 0)[:4] = b"mine"
        client.restart()
        client.arena(TIMEOUT)
        self.assert_refused("restarted", client.offer, "r", old, [0], TOKENS)
        self.assertEqual(block(old, 0)[:4], b"mine")

    def test_a_frozen_sidecar_is_killed(self):
        client = self.start()
        self.offer(client, "r")
        pid = sidecar_pid(client.status())
        with frozen(pid):
            client._api.timeout = 0.2  # Only now, lest a busy machine pass for a frozen sidecar.
            self.assert_refused("sidecar_lost", self.offer, client, "s", 1)
            client._api.timeout = TIMEOUT
            self.assertFalse(is_running(pid))
        self.assertEqual(self.outcomes(client, 1), [("r", "offer", "sidecar_lost")])

    def test_restarts_go_on_until_one_succeeds(self):
        with tempfile.TemporaryDirectory() as folder:
            plugin, real = Path(folder, "plugin"), PROGRAM.with_name("kvhaul-plugin-tcp")
            plugin.symlink_to(real)
            client = self.start(transports=[{"name": "tcp", "path": plugin}])
            plugin.unlink()
            with self.assertLogs("kvhaul", "ERROR") as logs:
                client.restart()
                wait_for(lambda: "sidecar exited" in str(logs.output), "a start to fail")
            self.assertRaisesRegex(Refused, str(plugin), client.arena)
            plugin.symlink_to(real)
            self.assert_moves(client, self.start())

    def test_a_call_that_finds_its_sidecar_dead_does_not_keep_the_arena(self):
        client, call_on = self.start(), _api.API._call_on
        arena, pid = weakref.ref(client.arena()), sidecar_pid(client.status())

        def too_late(api, sock, method, *rest):
            if method == "POST" and is_running(pid):
                kill(pid)
                wait_for(lambda: select.select([sock], [], [], 0)[0], "the connection to close")
            return call_on(api, sock, method, *rest)

        with uncollected(), mock.patch.object(_api.API, "_call_on", too_late):
            with contextlib.suppress(Refused):  # assertRaises would keep the error in a cycle of its own.
                self.offer(client, "r")
            wait_for(lambda: not arena(), "the dead sidecar's arena to be freed")

    def test_restarts_leave_nothing_behind(self):
        def held():
            gc.collect()
            return len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count("/memfd:")

        before = held()
        with self.start() as client:
            for _ in range(3):
                client.restart()
                client.arena(TIMEOUT)
        wait_for(lambda: all(now <= then for now, then in zip(held(), before)), "descriptors and maps to go")


@contextlib.contextmanager
def no_descriptors(client):
    client._api.close_idle()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    # The standard streams fill this. Under a limit of 0, poll fails even on a socket that is open.
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


class RunningOutOfDescriptors(ClientCase):
    def test_calls_are_busy_and_neither_the_sidecar_nor_a_cancel_is_lost(self):
        client = self.start()
        arena = client.arena()
        self.offer(client, "r")
        with no_descriptors(client):
            self.assert_refused("busy", self.offer, client, "s", 1)
            client.cancel("r")
            self.assertEqual(client.events(1), [])  # Long enough for a poll to end and the next to fail.
        self.assertEqual(self.outcomes(client, 1), [("r", "offer", "cancelled")])
        self.assertIs(client.arena(), arena)

    def test_a_delayed_cancel_spares_a_later_request_with_its_id(self):
        client = self.start()
        with no_descriptors(client):
            client.cancel("r")
        self.offer(client, "r")
        self.assertEqual(client.events(1), [])

    def test_an_id_is_free_once_its_event_is_taken_even_if_no_poll_has_acknowledged_that(self):
        client, go_on = self.start(), threading.Event()
        self.addCleanup(go_on.set)
        self.offer(client, "r")
        poll = client._api.events

        def held_up(arena, after, wait, *rest):
            if after and wait:
                go_on.wait(TIMEOUT)
            return poll(arena, after, wait, *rest)

        with mock.patch.object(client._api, "events", held_up):
            client.cancel("r")
            self.assertEqual(self.outcomes(client, 1), [("r", "offer", "cancelled")])
            self.offer(client, "r")


class AttachCase(ClientCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.socket, self.config = Path(folder.name, "api"), Path(folder.name, "config.json")
        self.config.write_text(json.dumps(config(socket=str(self.socket))))

    def serve(self):
        command = [PROGRAM, "serve", "--config", self.config, "--exit-with-stdin"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)
        self.addCleanup(process.communicate)
        return process

    def attach(self):
        client = Client.attach(self.socket, timeout=TIMEOUT)
        self.addCleanup(client.close)
        return client

    def status(self):
        command = [PROGRAM, "status", "--config", self.config, "--json"]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


class Attaching(AttachCase):
    def test_without_a_sidecar_it_gives_up(self):
        with self.assertRaisesRegex(StartError, str(self.socket)):
            Client.attach(self.socket, timeout=0.05)

    def test_a_relative_socket_outlasts_a_change_of_folder(self):
        self.serve()
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.socket.parent)
        with Client.attach(self.socket.name, timeout=TIMEOUT) as client:
            os.chdir("/")
            client.status()

    def test_it_awaits_the_next_sidecar(self):
        first, client = self.serve(), self.attach()
        self.offer(client, "r")
        first.kill()
        self.assertEqual(self.outcomes(client, 1), [("r", "offer", "sidecar_lost")])
        self.assert_refused("sidecar_lost", client.arena)
        self.serve()
        self.assert_moves(client, self.start())
        client.close()

    def test_a_frozen_sidecar_is_unfenced_and_its_requests_are_cancelled_when_it_wakes(self):
        process, client = self.serve(), self.attach()
        self.offer(client, "r")
        with frozen(process.pid):
            client._api.timeout = 0.2
            self.assert_refused("unfenced", client.status)
            client._api.timeout = TIMEOUT
            self.assertEqual(self.outcomes(client, 1), [("r", "offer", "unfenced")])
        client.arena(TIMEOUT)
        wait_for(lambda: client.status()["live"]["offers"] == 0, "the orphan to be cancelled")
        self.assert_moves(client, self.start())

    def test_close_cancels_its_requests_and_leaves_the_sidecar_to_the_next_client(self):
        self.serve()
        with self.attach() as client:
            self.offer(client, "check")
        self.assertEqual(self.outcomes(client, 1), [("check", "offer", "cancelled")])
        self.assert_moves(self.attach(), self.start())

    def test_close_can_wait_for_its_offers_to_be_read(self):
        self.serve()
        client, consumer = self.attach(), self.start()
        tickets, contents = self.offer(client, "r")
        with concurrent.futures.ThreadPoolExecutor() as pool:
            closed = pool.submit(client.close, drain=True)
            self.assertFalse(concurrent.futures.wait([closed], 0.2).done)
            consumer.pull("r", tickets, consumer.arena(), [0])
        self.assertEqual(self.outcomes(client, 1), [("r", "offer", "ok")])
        self.assertEqual(block(consumer.arena(), 0), contents)
