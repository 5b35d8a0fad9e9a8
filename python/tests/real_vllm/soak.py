"""`make soak-vllm`. Requests go to the two servers in turn, or to both at once."""

import http.client
import json
import time
import uuid

from tests import soak
from tests.programs import Failed
from tests.real_vllm import test_origins
from tests.real_vllm.fleet import Case, servers

FATES = {"answered": 16, "abort in prefill": 1, "abort in decode": 2, "never decoded": 1}
ENV = {
    **test_origins.ROUTES,
    "KVHAUL_TEST_BEFORE": "from tests.real_vllm import timing_worker; timing_worker.stop_spinning()",
}


class Soak(soak.Soak, Case):
    update = staticmethod(test_origins.update)

    def setUp(self):
        self.identities = {}  # What a router remembers of each prefill server.
        self.steady, self.mortal = self.start_prefill("steady", "shm"), self.start_prefill("mortal-0", "tcp")
        self.decoders = [
            self.own(policy, "shm", "tcp", policy=policy, env=ENV) for policy in ("recompute", "fail")
        ]
        for server in (*servers("alone"), *self.everyone()):
            server.ready()

    def start_prefill(self, name, transport):
        return self.own(name, transport, settings={"transfer_mode": "push"}, env=ENV)

    def status(self, server):
        return server.status()

    def request(self, dice, tokens, prefill, decode):
        fate, updates, decoding = dice.choices(list(FATES), FATES.values())[0], self.updates, None
        together = prefill in self.identities and fate != "never decoded" and dice.random() < 0.5
        name = {"transfer_id": uuid.uuid4().hex} if together else {}
        if together:
            decoding = decode.send(tokens, {"do_remote_prefill": True, **self.identities[prefill], **name})
        try:
            prefilling = prefill.send(tokens, {"do_remote_decode": True, **name}, max_tokens=1)
            if fate == "abort in prefill":
                self.abort(dice, prefilling)
            elif not together or fate == "answered":
                params = json.loads(prefill.read(prefilling))["kv_transfer_params"]
                if params:  # A pause may have ended it.
                    self.identities[prefill] = {"remote_engine_id": params["remote_engine_id"]}
        except (OSError, http.client.HTTPException):
            assert prefill is not self.steady
            if decoding:
                decoding.close()
            return "its prefill server was killed"
        except Failed as error:
            assert self.is_paused(error, updates), error
            if decoding:
                decoding.close()
            return "refused in a pause"
        if not together and fate in ("abort in prefill", "never decoded"):
            return fate
        decoding = decoding or decode.send(tokens, params)
        if fate == "abort in decode":
            self.abort(dice, decoding)
            prefilling.close()
            return fate
        return self.judge(decode, decoding, tokens, updates, "at once" if together else "in turn")

    def is_paused(self, error, updates):
        return self.has_updated_since(updates) and "Generation is paused" in str(error)

    def abort(self, dice, connection):
        time.sleep(dice.random() / 10)
        connection.close()

    def judge(self, decode, connection, tokens, updates, dispatch):
        try:
            answer = json.loads(decode.read(connection))
        except Failed as error:
            if self.is_paused(error, updates):
                return "refused in a pause"
            assert decode.name == "fail" and "answered 500" in str(error), error
            return "an error"
        if answer["choices"][0]["finish_reason"] == "abort":
            assert self.has_updated_since(updates), answer
            return "ended by a pause"
        completion = decode.completion(answer)
        self.assert_right(completion, tokens, run=None)
        is_handed_over = completion.prompt_tokens_run == 1
        return f"right, handed over {dispatch}" if is_handed_over else "right, computed by the decoder"
