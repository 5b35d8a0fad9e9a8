"""The connector between real vLLM servers. `make test-vllm` runs this."""

import concurrent.futures
import contextlib
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

from tests.real_vllm.servers import (
    HERE,
    LEASE_SECONDS,
    POOL_TOKENS,
    START_PATIENCE,
    Program,
    Server,
    bring_up_loopback,
    cpu_arguments,
)
from tests.support import ROOT, frozen, is_running, kill, plugin_pid, sidecar_pid, wait_for

# A server takes a while to start, so the tests share them, each started when first needed.
SERVERS = {
    "alone": {},
    "decode": {"transports": ["shm", "tcp", {"name": "nixl", "optional": True}]},
    "nixl": {"transports": ["nixl"]},
    "shm": {"transports": ["shm"]},
    "tcp": {"transports": ["tcp"]},
    "tcp-block32": {"transports": ["tcp"], "block_size": 32},
    "tp2": {"transports": ["tcp"], "tp": 2, "block_size": 8},
    "bf16-block32": {"transports": ["tcp"], "dtype": "bfloat16", "block_size": 32},
}
running = {}
dice = random.Random(0)
folder = None


def setUpModule():
    global folder
    bring_up_loopback()
    folder = Path(tempfile.mkdtemp(prefix="kvhaul-vllm-"))
    subprocess.run([sys.executable, HERE / "tiny_model.py", folder / "model"], check=True)


def tearDownModule():
    for server in running.values():
        server.kill()
    logs = ROOT / "dist" / "vllm-logs"
    logs.mkdir(parents=True, exist_ok=True)
    for log in folder.glob("*.log"):
        shutil.copy(log, logs)
    print(f"\nthe servers' logs are in {logs}", file=sys.stderr)
    shutil.rmtree(folder, ignore_errors=True)


def servers(*names):
    for name in ("alone", *names):
        if name not in running:
            running[name] = Server(folder, name, **SERVERS[name])
    running["alone"].ready()
    return [running[name].ready() for name in names]


def prompt(length=100):
    return [dice.randrange(512) for _ in range(length)]


class Case(unittest.TestCase):
    def assert_right(self, completion, tokens, run):
        """Checks the text against a server with no connector, and how much of the prompt was computed."""
        self.assertEqual(completion.text, running["alone"].complete(tokens).text)
        if run is not None:
            self.assertEqual(completion.prompt_tokens_run, run)

    def assert_hands_over(self, prefill, decode, length=100):
        tokens = prompt(length)
        self.assert_right(decode.complete(tokens, prefill.prefill(tokens)), tokens, run=1)

    def assert_nothing_held(self, prefill, decode):
        for server in (prefill, decode):
            wait_for(lambda s=server: s.live() == 0, f"the sidecars of {server.name} to be idle")
        # This fits only if no slot of either pool is still taken.
        self.assert_hands_over(prefill, decode, POOL_TOKENS + 1)
        for server in (prefill, decode):
            self.assert_no_blocks_used(server)

    def assert_no_blocks_used(self, server):
        wait_for(lambda: server.metric("kv_cache_usage_perc") == 0, f"the blocks of {server.name} to be free")

    @contextlib.contextmanager
    def logged(self, server, pattern):
        start = len(server.log.read_text())
        yield
        self.assertRegex(server.log.read_text()[start:], pattern)


class HandingOver(Case):
    def check(self, prefill, decode, transport):
        for length in (2, 16, 17, 33, 100, 500):
            with self.subTest(length=length):
                self.assert_hands_over(prefill, decode, length)
        used = {peer["address"]: peer["transport"] for peer in decode.status()["peers"]}
        self.assertEqual(used[prefill.address], transport)
        self.assert_nothing_held(prefill, decode)

    def test_over_shm(self):
        self.check(*servers("shm", "decode"), "shm")

    def test_over_tcp(self):
        self.check(*servers("tcp", "decode"), "tcp")

    def test_over_nixl(self):
        (decode,) = servers("decode")
        if decode.status()["transports"][-1]["state"] != "ready":
            self.skipTest("NIXL is not installed")
        self.check(*servers("nixl", "decode"), "nixl")

    def test_between_unequal_block_sizes(self):
        large, small = servers("tcp-block32", "decode")
        self.check(large, small, "tcp")
        self.check(small, large, "tcp")

    def test_from_two_ranks_to_one_and_back(self):
        two, one = servers("tp2", "decode")
        self.check(two, one, "tcp")
        self.check(one, two, "tcp")

    def test_a_cached_prefix_is_joined_to_what_is_pulled(self):
        prefill, decode = servers("tcp", "decode")
        tokens = prompt(129)
        decode.complete(tokens[:70])
        for _ in ("partly cached", "wholly cached"):
            self.assert_right(decode.complete(tokens, prefill.prefill(tokens)), tokens, run=1)
        self.assert_nothing_held(prefill, decode)

    def test_more_requests_at_once_than_the_pools_hold(self):
        prefill, decode = servers("shm", "decode")
        shared = prompt(40)
        prompts = [shared + prompt(300) for _ in range(12)]
        with concurrent.futures.ThreadPoolExecutor(len(prompts)) as threads:
            completions = list(threads.map(lambda t: decode.complete(t, prefill.prefill(t)), prompts))
        for completion, tokens in zip(completions, prompts):
            self.assert_right(completion, tokens, run=1)
        self.assert_nothing_held(prefill, decode)

    def test_a_request_queued_for_longer_than_its_lease_keeps_it(self):
        prefill, decode = servers("tcp", "decode")
        tokens = prompt()
        # Enough long requests to keep the batch full, so that vLLM never looks at the one behind.
        ahead = [decode.send(prompt(2), max_tokens=900) for _ in range(80)]
        wait_for(lambda: decode.metric("num_requests_waiting") > 60, "the queue to fill")
        queued = decode.send(tokens, prefill.prefill(tokens))
        time.sleep(1.5 * LEASE_SECONDS)
        self.assertEqual(decode.status()["live"]["holds"], 1)
        for connection in ahead:
            connection.close()
        self.assert_right(decode.receive(queued), tokens, run=1)

    def test_the_tickets_of_one_prompt_do_nothing_for_another(self):
        prefill, decode = servers("tcp", "decode")
        tokens, other = prompt(), prompt()
        params = prefill.prefill(tokens)
        self.assert_right(decode.complete(other, params), other, run=len(other))
        self.assert_right(decode.complete(tokens, params), tokens, run=1)


class Faults(Case):
    @contextlib.contextmanager
    def in_mid_transfer(self, prefill, decode, cause):
        """Runs the body while three pulls are stuck. Each request must then be recomputed, rightly."""
        self.assert_hands_over(prefill, decode)
        shared = prompt(40)
        prompts = [shared + prompt() for _ in range(3)]
        handoffs = [prefill.prefill(tokens) for tokens in prompts]
        wait_for(lambda: prefill.status()["live"]["offers"] == 3, "the offers")
        with self.logged(decode, f"the pull of .* failed: {cause}"):
            with frozen(plugin_pid(prefill.status())):
                connections = list(map(decode.send, prompts, handoffs))
                for rank in range(len(decode.sidecars)):
                    wait_for(lambda r=rank: decode.status(r)["live"]["pulls"] == 3, "the pulls to start")
                yield
            completions = list(map(decode.receive, connections))
        for completion, tokens in zip(completions, prompts):
            self.assert_right(completion, tokens, run=None)
            self.assertGreaterEqual(completion.prompt_tokens_run, len(tokens) - len(shared))
            # The same again is served from the prefix cache, which must be clean.
            self.assert_right(decode.complete(tokens), tokens, run=len(tokens) % decode.block_size)

    def replace_sidecar(self, server, rank=0):
        before = server.status(rank)
        kill(sidecar_pid(before))
        wait_for(lambda: server.status(rank)["incarnation"] != before["incarnation"], "a new sidecar")
        wait_for(lambda: not is_running(plugin_pid(before)), "the old plugin to end")

    def test_the_prefill_server_is_killed(self):
        prefill, other, decode = servers("tcp-block32", "tcp", "decode")
        status = prefill.status()
        with self.in_mid_transfer(prefill, decode, "peer_lost"):
            running.pop(prefill.name).kill()
            for pid in (sidecar_pid(status), plugin_pid(status)):
                wait_for(lambda p=pid: not is_running(p), "its sidecar and plugin to die with it")
        self.assert_nothing_held(other, decode)

    def test_the_decoders_plugin_is_killed(self):
        prefill, decode = servers("tcp", "decode")
        with self.in_mid_transfer(prefill, decode, "plugin_crashed"):
            kill(plugin_pid(decode.status()))
            wait_for(lambda: decode.live() == 0, "the pulls to fail")
        self.assert_nothing_held(prefill, decode)

    def test_the_prefill_servers_plugin_is_killed(self):
        prefill, decode = servers("tcp", "decode")
        with self.in_mid_transfer(prefill, decode, "peer_lost"):
            kill(plugin_pid(prefill.status()))
        self.assert_nothing_held(prefill, decode)

    def test_the_decoders_sidecar_is_killed(self):
        prefill, decode = servers("tcp", "decode")
        with self.in_mid_transfer(prefill, decode, "sidecar_lost"):
            self.replace_sidecar(decode)
        self.assert_nothing_held(prefill, decode)

    def test_the_prefill_servers_sidecar_is_killed(self):
        prefill, decode = servers("tcp", "decode")
        with self.in_mid_transfer(prefill, decode, "peer_lost"):
            self.replace_sidecar(prefill)
        self.assert_nothing_held(prefill, decode)

    def test_one_of_the_decoders_two_ranks_fails(self):
        prefill, decode = servers("tcp", "tp2")
        with self.in_mid_transfer(prefill, decode, "sidecar_lost"):
            self.replace_sidecar(decode, rank=1)
        self.assert_nothing_held(prefill, decode)

    def test_the_hello_fails_with_a_server_whose_block_size_also_differs(self):
        stranger, prefill, decode = servers("bf16-block32", "tcp", "decode")
        for _ in range(3):
            tokens = prompt()
            with self.logged(decode, "failed: incompatible: .*dtype"):
                self.assert_right(decode.complete(tokens, stranger.prefill(tokens)), tokens, run=len(tokens))
        wait_for(lambda: stranger.live() == 0, "its offers to end")
        self.assert_no_blocks_used(stranger)
        self.assert_nothing_held(prefill, decode)

    def test_races_within_one_engine(self):
        races = Program(folder, "races", None, [sys.executable, HERE / "one_engine.py", folder / "model"])
        self.addCleanup(races.kill)
        self.assertEqual(races.process.wait(START_PATIENCE), 0, races.log.read_text()[-8000:])

    def test_a_storm_of_aborts(self):
        for prefill, decode in (servers("shm", "decode"), servers("decode", "tp2")):
            with self.subTest(prefill=prefill.name, decode=decode.name):
                self.storm(prefill, decode)

    def storm(self, prefill, decode):
        def abort(connection, delay):
            time.sleep(delay)
            connection.close()

        def one(tokens, fate, delay):
            if fate == "abort the prefill":
                return abort(prefill.send_prefill(tokens), delay)
            params = prefill.prefill(tokens)
            if fate == "abort the decode":
                return abort(decode.send(tokens, params, max_tokens=500), delay)
            return decode.complete(tokens, params)

        shared = prompt(16)
        prompts = [shared + prompt(dice.randint(2, 40)) for _ in range(200)]
        fates = dice.choices(["abort the prefill", "abort the decode", "finish"], [1, 3, 1], k=len(prompts))
        delays = [0.001 * 300 ** dice.random() for _ in prompts]
        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            completions = list(threads.map(one, prompts, fates, delays))
        for completion, tokens in zip(completions, prompts):
            if completion:
                self.assert_right(completion, tokens, run=1)
        self.assert_nothing_held(prefill, decode)


class Starting(Case):
    def test_a_backend_that_cannot_start_ends_the_start_with_the_cause(self):
        plugin = folder / "broken-plugin"
        plugin.write_text("#!/bin/sh\necho 'no RDMA device was found' >&2\nexit 1\n")
        plugin.chmod(0o755)
        broken = [
            Server(folder, f"broken-tp{tp}", [{"name": "rdma", "path": str(plugin)}], tp) for tp in (1, 2)
        ]
        for server in broken:
            self.addCleanup(server.kill)
        for server in broken:
            self.assertNotEqual(server.process.wait(START_PATIENCE), 0)
            self.assertRegex(server.log.read_text(), "(?s)StartError: .*no RDMA device was found")

    def test_the_example(self):
        servers()
        command = [ROOT / "examples/vllm/serve.sh", folder / "model", *cpu_arguments()]
        proxy = Program(folder, "example", 8000, command)
        self.addCleanup(proxy.kill)
        tokens = prompt()
        self.assert_right(proxy.ready().complete(tokens), tokens, run=1)

        tokens = prompt()
        with contextlib.closing(proxy.send(tokens, stream=True)) as connection:
            lines = [line[6:] for line in connection.getresponse() if line.startswith(b"data: {")]
        streamed = "".join(json.loads(line)["choices"][0]["text"] for line in lines)
        self.assertEqual(streamed, running["alone"].complete(tokens).text)
