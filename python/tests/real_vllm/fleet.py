"""The servers that the tests share, each started when first needed, and their common checks."""

import contextlib
import functools
import random
import unittest

from tests.programs import scratch_folder
from tests.real_vllm.servers import BLOCK_SIZE, OPAQUE, POOL_TOKENS, VERSION, Server
from tests.support import wait_for

# Between them they have all six of vLLM's layouts, where the backend lets one choose.
SHARED = {
    "alone": {},
    "decode": {
        "transports": ["shm", {"name": "nixl", "optional": True}, "tcp"],
        "layout": "LBHNC",
        "policy": "recompute",
    },
    "shm": {"transports": ["shm"], "layout": "LBNHC"},
    "tcp": {"transports": ["tcp"], "layout": "BLHNC", "env": {"VLLM_LOG_STATS_INTERVAL": "1"}},
    "nixl": {"transports": ["nixl", "tcp"], "layout": "LHBNC"},
    "large-blocks": {"transports": ["tcp"], "layout": "BLNHC", "block_size": 2 * BLOCK_SIZE},
    "tp2": {
        "transports": ["tcp"],
        "layout": "BHLNC",
        "policy": "recompute",
        "tp": 2,
        "block_size": BLOCK_SIZE if OPAQUE else 8,
    },
}
_running = {}
dice = random.Random(0)


@functools.cache
def folder():
    return scratch_folder(f"vllm-logs/{VERSION}")


def servers(*names):
    for name in names:
        if name not in _running:
            _running[name] = Server(folder(), name, **SHARED[name])
    return [_running[name].ready() for name in names]


def prompt(length=100):
    return [dice.randrange(500) for _ in range(length)]


class Case(unittest.TestCase):
    alone = None  # The server whose answers are right. By default it is the shared one with no connector.

    def own(self, name, *transports, **options):
        """Starts a server for this test alone, and does not wait for it."""
        server = Server(folder(), name, list(transports), **options)
        self.addCleanup(server.kill)
        return server

    def assert_same(self, completion, expected):
        samples = len(completion.texts) // len(expected.texts)
        self.assertEqual(completion.texts, expected.texts * samples)
        self.assertEqual(len(completion.logprobs), len(expected.logprobs) * samples)
        for ours, theirs in zip(completion.logprobs, expected.logprobs * samples):
            self.assertAlmostEqual(ours, theirs, delta=0.002)

    def assert_right(self, completion, tokens, run):
        """Checks the answer against a server with no connector, and how much of the prompt was computed."""
        self.assert_same(completion, (self.alone or servers("alone")[0]).ready().complete(tokens))
        if run is not None:
            self.assertEqual(completion.prompt_tokens_run, run)

    def assert_hands_over(self, prefill, decode, length=100):
        tokens = prompt(length)
        self.assert_right(decode.ready().complete(tokens, prefill.ready().prefill(tokens)), tokens, run=1)

    def assert_nothing_held(self, prefill, decode):
        for server in (prefill, decode):
            wait_for(lambda s=server: s.live() == 0, f"the sidecars of {server.name} to be idle")
        self.assert_hands_over(prefill, decode, POOL_TOKENS + 1)
        for server in (prefill, decode):
            self.assert_no_blocks_used(server)

    def assert_no_blocks_used(self, server):
        wait_for(lambda: server.metric("kv_cache_usage_perc") == 0, f"the blocks of {server.name} to be free")

    def assert_incompatible(self, prefill, decode, cause):
        """The decoder's policy must be to recompute."""
        tokens = prompt()
        with self.logged(decode.ready(), f"failed: incompatible: .*{cause}"):
            params = prefill.ready().prefill(tokens)
            self.assert_right(decode.complete(tokens, params), tokens, run=len(tokens))
        wait_for(lambda: prefill.live() == 0, "the offer to end")

    @contextlib.contextmanager
    def logged(self, server, pattern):
        start = len(server.log.read_text())
        yield
        self.assertRegex(server.log.read_text()[start:], pattern)
