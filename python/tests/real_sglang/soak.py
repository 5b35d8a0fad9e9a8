"""`make soak-sglang`."""

import contextlib
import http.client
import time
import uuid

from tests import soak
from tests.programs import Failed
from tests.real_sglang import test_origins
from tests.real_sglang.fleet import CHUNKED, TOLERANCE, Case, servers
from tests.real_sglang.servers import Pair

# A request that is aborted before its server has it leaves the other server waiting for this long.
ENV = {"SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": "20"}
TIE = 1e-4


def parts_at_a_tie(ours, alone):
    """Reports whether two answers agree until the single server itself finds both of their tokens as likely.

    Chunks and batches change a log probability by about 1e-5, which swaps about one token in 200,000.
    """
    for token, logprob, best, top in zip(ours.tokens, ours.logprobs, alone.tokens, alone.top):
        if abs(logprob - top[best]) > TOLERANCE:
            return False
        if token != best:
            return token in top and top[best] - top[token] < TIE
    ranks = zip(ours.top[0].values(), alone.top[0].values())
    return all(abs(a - b) < TIE for a, b in ranks)  # Only the first token's runners-up differ.


class Soak(soak.Soak, Case):
    def setUp(self):
        self.steady, self.mortal = self.start_prefill("steady", "shm"), self.start_prefill("mortal-0", "tcp")
        caching = ("--page-size", 4, "--disaggregation-decode-enable-radix-cache")
        self.decoders = [
            self.own("plain", "decode", env=ENV),
            self.own("caching", "decode", *caching, env=ENV),
        ]
        for server in (*servers("alone"), *self.everyone()):
            server.ready()

    def start_prefill(self, name, transport):
        return self.own(name, "prefill", *CHUNKED, settings={"transports": [transport]}, env=ENV)

    def status(self, server):
        return server.ask("status")

    def update(self, servers, model, version):
        with test_origins.paused(*servers):
            for server in servers:
                test_origins.load(server, model, version)

    def request(self, dice, tokens, prefill, decode):
        aborted, rid = dice.choices((None, prefill, decode), (16, 1, 2))[0], uuid.uuid4().hex
        try:
            prefilling, decoding = Pair(prefill, decode).send(tokens, rid=rid)
            if aborted:
                time.sleep(dice.random() / 10)
                self.abort(aborted, rid)
        except (AssertionError, OSError, http.client.HTTPException):
            assert prefill is not self.steady
            time.sleep(1)
            return "its prefill server was killed"
        with contextlib.closing(prefilling):
            try:
                answer = decode.receive(decoding)
            except AssertionError as error:
                if aborted and "abort" in str(error).lower():
                    return "aborted"
                assert isinstance(error, Failed), error
                self.assertRegex(str(error), r"kvhaul: [a-z_]+: ")
                return "an error"
        try:
            self.assert_right(answer, tokens)
        except AssertionError:
            if not parts_at_a_tie(answer, servers("alone")[0].generate(tokens)):
                raise
            return "right up to a tie"
        return "right, handed over"
