"""`make soak-sglang`."""

import contextlib
import http.client
import time
import uuid

from tests import soak
from tests.programs import Failed
from tests.real_sglang import test_origins
from tests.real_sglang.fleet import CHUNKED, Case, servers
from tests.real_sglang.servers import Pair

# A request that is aborted before its server has it leaves the other server waiting for this long.
ENV = {"SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": "20"}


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
        self.assert_right(answer, tokens)
        return "right, handed over"
