"""Real servers whose peers, sidecars and plugins die, and whose clients give up."""

import concurrent.futures
import contextlib
import time

from tests.programs import Failed
from tests.real_vllm.fleet import Case, dice, prompt, servers
from tests.real_vllm.servers import BLOCK_SIZE
from tests.support import frozen, is_running, kill, plugin_pid, sidecar_pid, wait_for


class Faults(Case):
    @contextlib.contextmanager
    def in_mid_transfer(self, prefill, decode, cause):
        """Runs the body while three pulls are stuck. Each request must then be recomputed, rightly."""
        self.assert_hands_over(prefill, decode)
        shared = prompt(40)
        prompts = [shared + prompt() for _ in range(3)]
        handoffs = [prefill.prefill(tokens) for tokens in prompts]
        wait_for(lambda: prefill.transfers("offer") == 3, "the offers")
        with self.logged(decode, f"the pull of .* failed: {cause}"):
            with frozen(plugin_pid(prefill.status())):
                connections = list(map(decode.send, prompts, handoffs))
                for rank in range(len(decode.sidecars)):
                    wait_for(lambda r=rank: decode.transfers("pull", r) == 3, "the pulls to start")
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
        prefill = self.own("killed", "tcp").ready()
        other, decode = servers("tcp", "decode")
        status = prefill.status()
        with self.in_mid_transfer(prefill, decode, "peer_lost"):
            prefill.kill()
            for pid in (sidecar_pid(status), plugin_pid(status)):
                wait_for(lambda p=pid: not is_running(p), "its sidecar and plugin to die with it")
        self.assert_nothing_held(other, decode)

    def test_the_prefill_server_is_dead_when_the_decode_request_arrives(self):
        prefill = self.own("dead", "tcp")
        other, recomputing, failing = servers("shm", "decode", "tcp")
        prompts = [prompt(20) for _ in range(12)]
        handoffs = [prefill.ready().prefill(tokens) for tokens in prompts]
        status = prefill.status()
        prefill.kill()
        wait_for(lambda: not is_running(plugin_pid(status)), "its sidecar to die with it")
        for tokens, params, decode in zip(prompts, handoffs, [recomputing, failing] * 6):
            with self.logged(decode, "the pull of .* failed: peer_lost"):
                if decode is recomputing:
                    self.assert_right(decode.complete(tokens, params), tokens, run=len(tokens))
                else:
                    self.assertRaisesRegex(Failed, "answered 500", decode.complete, tokens, params)
        self.assertEqual(failing.metric("kvhaul_failures_total", 'op="pull"', 'code="peer_lost"'), 6)
        self.assert_nothing_held(other, recomputing)

    def test_a_frozen_prefill_server_costs_the_stall_time(self):
        (prefill,) = servers("tcp")
        decode = self.own("impatient", "tcp", policy="recompute", settings={"timeouts": {"pull": "10m"}})
        self.assert_hands_over(prefill, decode)
        tokens = prompt()
        params, status = prefill.prefill(tokens), prefill.status()
        with (
            frozen(sidecar_pid(status)),
            frozen(plugin_pid(status)),
            self.logged(decode, "failed: (stalled|peer_lost): .*5s"),
        ):
            completion = decode.complete(tokens, params)
        self.assert_right(completion, tokens, run=len(tokens))
        self.assert_nothing_held(prefill, decode)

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
        stranger = self.own("stranger", "tcp", dtype="bfloat16", block_size=2 * BLOCK_SIZE)
        prefill, decode = servers("tcp", "decode")
        for _ in range(3):
            self.assert_incompatible(stranger, decode, "dtype")
        self.assert_no_blocks_used(stranger)
        self.assert_nothing_held(prefill, decode)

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
