"""The servers that the tests share, each started when first needed, and their common checks."""

import contextlib
import json
import unittest

from tests.programs import Failed
from tests.real_sglang.servers import LONGEST, Pair, Server, prompt
from tests.support import wait_for

CHUNK = 256
CHUNKED = ("--chunked-prefill-size", CHUNK)
TOLERANCE = 0.002  # Of a log probability.
SHARED = {
    "alone": (None,),
    "prefill": ("prefill", *CHUNKED),
    "prefill-tcp": ("prefill",),
    "decode": ("decode",),
    "prefill-tp2-pages": ("prefill", *CHUNKED, "--tp", 2, "--page-size", 16),
    "decode-tp2": ("decode", "--tp", 2),
    "decode-caching": ("decode", "--page-size", 4, "--disaggregation-decode-enable-radix-cache"),
}
_running = {}


def servers(*names):
    for name in names:
        if name not in _running:
            _running[name] = Server(
                name, *SHARED[name], settings={"transports": ["tcp"]} if "tcp" in name else {}
            )
    return [_running[name].ready() for name in names]


class Case(unittest.TestCase):
    alone = None  # The server whose answers are right. By default it is the shared one.

    def own(self, *arguments, **options):
        """Starts a server for this test alone, and does not wait for it."""
        server = Server(*arguments, **options)
        self.addCleanup(server.kill)
        return server

    def start(self, model, *layouts, arguments=(), **options):
        """The first layout is a prefill server's, the second a decoder's, and so on."""
        name = f"{self._testMethodName[5:25]}-{model}"
        self.alone = self.own(name, None, *arguments, model=model)
        roles = [("prefill", *CHUNKED), ("decode",)] * len(layouts)
        return [
            self.own(f"{name}-{n}", *role, *layout, *arguments, model=model, **options)
            for n, (role, layout) in enumerate(zip(roles, layouts))
        ]

    def assert_right(self, answer, tokens, **fields):
        expected = (self.alone or servers("alone")[0]).ready().generate(tokens, **fields)
        # The log probabilities tell wrong KV from a tie between two tokens.
        both = f"\nprompt: {tokens}\nours: {answer}\nalone: {expected}"
        self.assertEqual((answer.tokens, answer.likeliest), (expected.tokens, expected.likeliest), both)
        for ours, theirs in zip(answer.logprobs, expected.logprobs):
            self.assertAlmostEqual(ours, theirs, delta=TOLERANCE)

    def assert_hands_over(self, prefill, decode, *lengths):
        """All at once."""
        pair, prompts = Pair(prefill, decode), [prompt(length) for length in lengths]
        before = decode.prefill_steps()
        for tokens, answer in zip(prompts, list(map(pair.receive, list(map(pair.send, prompts))))):
            self.assert_right(answer, tokens)
        self.assertEqual(decode.prefill_steps(), before, "the decoder has computed a prompt")

    def assert_nothing_held(self, prefill, decode):
        """A scheduler that finds a page missing when it becomes idle ends its server."""
        for server in (prefill, decode):
            wait_for(lambda s=server: not s.ask("requests")["requests"], f"{server.name} to have no transfer")
        self.assert_hands_over(prefill, decode, LONGEST)

    def assert_fails(self, server, connection, cause, logged=True):
        """Checks the error that the client gets, and that the server's log has it."""
        with self.assertRaisesRegex(Failed, cause):
            server.read(connection)
        if logged:
            self.assertRegex(server.log.read_text(), cause)

    def abort(self, server, rid):
        server.post("/abort_request", rid=rid)

    def assert_ends_unanswered(self, server, connection):
        with contextlib.suppress(Failed):
            self.assertEqual(
                json.loads(server.read(connection))["meta_info"]["finish_reason"]["type"], "abort"
            )
