"""Mixed traffic through real servers of either engine, with aborts, kills and updates of the weights.

Every answer must be right or a clear error, and what the servers hold must end where it began.
"""

import collections
import concurrent.futures
import contextlib
import itertools
import os
import random
import sys
import threading
import time
from pathlib import Path

import psutil

from tests.support import kill, plugin_pid, sidecar_pid, wait_for

CLIENTS = 4
WARM_UP_REQUESTS = 60
SLACK_BYTES, SLACK_DESCRIPTORS = 48 << 20, 8


def holdings(server):
    """Returns the private memory and descriptors of a server's processes, sidecars and plugins included."""
    processes = [leader := psutil.Process(server.process.pid), *leader.children(recursive=True)]
    processes = [process for process in processes if process.status() != psutil.STATUS_ZOMBIE]
    memory = sum(info.rss - info.shared for info in (process.memory_info() for process in processes))
    arenas = sum(Path(f"/proc/{process.pid}/maps").read_text().count("memfd:kvhaul") for process in processes)
    return memory, sum(process.num_fds() for process in processes), len(processes), arenas


class Soak:
    """A mixin for an engine's Case, which supplies `start_prefill`, `status`, `update` and `request`.

    Its `setUp` sets `steady` and `mortal`, which are prefill servers, and `decoders`.
    """

    updates = 0
    """Odd during an update of the weights."""

    def weights(self):
        """The model `negated` answers as `model` does, but with other KV."""
        done = (self.updates + 1) // 2
        return ("model", "negated")[done % 2], f"update {done}"

    def has_updated_since(self, updates):
        return updates % 2 or updates != self.updates

    def everyone(self):
        return [self.steady, self.mortal, *self.decoders]

    def client(self, seed, requests=sys.maxsize):
        dice = random.Random(seed)
        prefixes = [[], [], *([dice.randrange(500) for _ in range(n)] for n in (64, 530))]
        for _ in range(requests):
            if self.over.is_set():
                return
            tokens = dice.choice(prefixes) + [
                dice.randrange(500) for _ in range(dice.choice((1, 20, 200, 700)))
            ]
            prefill, decode = dice.choice((self.steady, self.mortal)), dice.choice(self.decoders)
            self.counts[self.request(dice, tokens, prefill, decode)] += 1

    def update_all(self):
        self.updates += 1
        self.update(self.everyone(), *self.weights())
        self.updates += 1

    def disturb(self, dice):
        what = dice.choices(("a plugin", "a sidecar", "a prefill server", "weights"), (10, 10, 1, 3))[0]
        if what == "weights":
            self.update_all()
        elif what == "a prefill server":
            self.mortal.kill()
            successor = self.start_prefill(f"mortal-{sum(self.counts.values())}", "tcp").ready()
            self.update([successor], *self.weights())
            self.mortal = successor
        else:
            status = self.status(dice.choice(self.everyone()))
            name = dice.choice(status["transports"])["name"]
            if not all(transport["pid"] for transport in status["transports"]):
                return
            with contextlib.suppress(ProcessLookupError):
                kill(plugin_pid(status, name) if what == "a plugin" else sidecar_pid(status))
        self.counts[f"replaced: {what}"] += 1

    def settle(self):
        for server in self.everyone():
            wait_for(
                lambda s=server: all(t["pid"] for t in self.status(s)["transports"]), "all plugins to run"
            )
        for prefill, decode in itertools.product((self.steady, self.mortal), self.decoders):
            self.assert_nothing_held(prefill, decode)
        return {server.name: holdings(server) for server in (self.steady, *self.decoders)}

    def test(self):
        self.counts, self.over = collections.Counter(), threading.Event()
        with concurrent.futures.ThreadPoolExecutor(CLIENTS) as pool:
            self.update_all()
            list(pool.map(self.client, range(CLIENTS), [WARM_UP_REQUESTS // CLIENTS] * CLIENTS))
            before, dice = self.settle(), random.Random(0)
            clients = [pool.submit(self.client, CLIENTS + n) for n in range(CLIENTS)]
            end = time.monotonic() + 60 * float(os.environ["KVHAUL_SOAK_MINUTES"])
            try:
                while time.monotonic() < end and not any(client.done() for client in clients):
                    time.sleep(dice.uniform(2, 14))
                    self.disturb(dice)
            finally:
                self.over.set()
                print(*(f"{count:7,} {what}" for what, count in sorted(self.counts.items())), sep="\n")
            for client in clients:
                client.result()
        after = self.settle()
        print("MiB, descriptors, processes and mapped arenas, before and after:")
        for name in before:
            print(f"  {name:10}", *((memory >> 20, *rest) for memory, *rest in (before[name], after[name])))
        for name, (memory, descriptors, *counts) in before.items():
            self.assertLess(after[name][0], memory + SLACK_BYTES, name)
            self.assertLess(after[name][1], descriptors + SLACK_DESCRIPTORS, name)
            self.assertEqual(list(after[name][2:]), counts, name)
        handed_over = sum(count for what, count in self.counts.items() if "handed over" in what)
        self.assertGreater(
            handed_over, self.counts["right, computed by the decoder"] + self.counts["an error"]
        )
