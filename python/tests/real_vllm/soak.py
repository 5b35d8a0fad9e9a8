"""Mixed traffic through real servers, with aborts and kills: `make soak-vllm`.

Every answer must be right or a clear error, and what the servers hold must end where it began.
"""

import collections
import concurrent.futures
import contextlib
import http.client
import os
import random
import threading
import time
from pathlib import Path

import psutil

from tests.programs import Failed
from tests.real_vllm.fleet import Case, servers
from tests.real_vllm.servers import POOL_TOKENS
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


class Soak(Case):
    def setUp(self):
        self.counts, self.over = collections.Counter(), threading.Event()
        self.steady, self.mortal = self.own("steady", "shm"), self.own("mortal-0", "tcp")
        self.decoders = [self.own(policy, "shm", "tcp", policy=policy) for policy in ("recompute", "fail")]
        for server in (*servers("alone"), self.steady, self.mortal, *self.decoders):
            server.ready()

    def request(self, dice, prefixes):
        tokens = dice.choice(prefixes) + [dice.randrange(500) for _ in range(dice.choice((1, 20, 200, 700)))]
        prefill, decode = dice.choice((self.steady, self.mortal)), dice.choice(self.decoders)
        fate = dice.choices(
            ("answered", "abort in prefill", "abort in decode", "never decoded"), (16, 1, 2, 1)
        )[0]
        try:
            connection = prefill.send_prefill(tokens)
            if fate == "abort in prefill":
                time.sleep(dice.random() / 10)
                connection.close()
                return fate
            params = prefill.receive(connection).params
        except (OSError, http.client.HTTPException):
            assert prefill is not self.steady
            return "its prefill server was killed"
        if fate == "never decoded":
            return fate
        connection = decode.send(tokens, params)
        if fate == "abort in decode":
            time.sleep(dice.random() / 10)
            connection.close()
            return fate
        try:
            completion = decode.receive(connection)
        except Failed as error:
            assert decode.name == "fail" and "answered 500" in str(error), error
            return "an error"
        self.assert_right(completion, tokens, run=None)
        return "right, handed over" if completion.prompt_tokens_run == 1 else "right, computed by the decoder"

    def client(self, seed, requests=None):
        dice = random.Random(seed)
        prefixes = [[], [], *([dice.randrange(500) for _ in range(n)] for n in (64, POOL_TOKENS - 750))]
        while not self.over.is_set() and requests != 0:
            self.counts[self.request(dice, prefixes)] += 1
            requests = requests and requests - 1

    def disturb(self, dice):
        server = dice.choice((self.steady, self.mortal, *self.decoders))
        what = dice.choices(("plugin", "sidecar", "prefill server"), (10, 10, 1))[0]
        if what == "prefill server":
            self.mortal.kill()
            self.mortal = self.own(f"mortal-{sum(self.counts.values())}", "tcp").ready()
        else:
            status = server.status()
            name = dice.choice(status["transports"])["name"]
            if not all(transport["pid"] for transport in status["transports"]):
                return
            with contextlib.suppress(ProcessLookupError):
                kill(plugin_pid(status, name) if what == "plugin" else sidecar_pid(status))
        self.counts[f"killed: a {what}"] += 1

    def settle(self):
        for server in (self.steady, self.mortal, *self.decoders):
            wait_for(lambda s=server: all(t["pid"] for t in s.status()["transports"]), "all plugins to run")
        for prefill in (self.steady, self.mortal):
            for decode in self.decoders:
                self.assert_nothing_held(prefill, decode)
        return {server.name: holdings(server) for server in (self.steady, *self.decoders)}

    def test(self):
        with concurrent.futures.ThreadPoolExecutor(CLIENTS) as pool:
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
        self.assertGreater(self.counts["right, handed over"], self.counts["right, computed by the decoder"])
