"""Engines that die and follow each other on one sidecar. Each but the last is a process of its own."""

import json
import subprocess
import sys

from kvhaul import Client, StartError
from tests.support import ROOT, frozen, kill, plugin_pid, wait_for
from tests.test_client import BLOCK, TOKENS, AttachCase, block

ENGINE = """
import json, os, sys
from kvhaul import Client
client = Client.attach(sys.argv[1], timeout=60)
arena = client.arena()
print(json.dumps(eval(sys.argv[2])), flush=True)
if not os.fork():  # A worker of the engine's, which outlives it.
    os.read(0, 1)
    os._exit(0)
print("forked", flush=True)
os.read(0, 1)
"""


class Restarts(AttachCase):
    def engine(self, call):
        """Starts an engine that makes one call. Returns its process, and the call's result."""
        process = subprocess.Popen(
            [sys.executable, "-W", "ignore", "-c", ENGINE, self.socket, call],
            cwd=ROOT / "python",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.addCleanup(process.communicate)
        result = json.loads(process.stdout.readline())
        process.stdout.readline()
        return process, result

    def test_a_dead_engines_ticket_does_not_read_the_next_ones_blocks(self):
        self.serve()
        dead, ticket = self.engine(f"client.offer('r', arena, [1, 2], {2 * TOKENS})")
        kill(dead.pid)
        engine, consumer = self.attach(), self.start()
        self.offer(engine, "r", 1)

        consumer.pull("r", [ticket], consumer.arena(), [1, 2])
        self.assertEqual(self.outcomes(consumer, 1), [("r", "pull", "lease_expired")])
        self.assert_moves(engine, consumer)  # Its only event.

    def test_a_dead_engines_pull_does_not_write_the_next_ones_blocks(self):
        self.serve()
        producer = self.start()
        tickets, _ = self.offer(producer, "r")
        with frozen(plugin_pid(producer.status())):
            dead, _ = self.engine(f"client.pull('r', {tickets}, arena, [1])")
            kill(dead.pid)
            engine = self.attach()
            block(engine.arena(), 1)[:] = mine = b"\xaa" * BLOCK
        self.assertEqual(self.outcomes(producer, 1), [("r", "offer", "abandoned")])
        self.assert_moves(producer, engine)
        self.assertEqual(block(engine.arena(), 1), mine)

    def test_a_dead_engines_offers_end_before_another_comes(self):
        self.serve()
        dead, _ = self.engine("client.offer('r', arena, [1], 1)")
        self.assertEqual(self.status()["live"]["offers"], 1)
        kill(dead.pid)
        wait_for(lambda: not self.status()["live"]["offers"], "the offer's end")

    def test_a_second_client_is_refused_and_told_who_is_attached(self):
        self.serve()
        first, _ = self.engine("client.offer('r', arena, [1], 1)")
        with self.assertRaisesRegex(StartError, f"pid {first.pid} is attached"):
            Client.attach(self.socket, timeout=2)
        self.assertEqual(self.status()["live"]["offers"], 1)

    def test_a_started_sidecar_belongs_to_its_client(self):
        client = self.start(socket=str(self.socket))
        with self.assertRaises(StartError):
            Client.attach(self.socket, timeout=0.2)
        self.assert_moves(client, self.start())
