"""Weights that change under running servers.

The model `negated` answers as `model` does, so the shared server knows what is right for both.
"""

import concurrent.futures
import contextlib
import threading

from tests.programs import Failed, tiny_models
from tests.real_sglang.fleet import CHUNK, CHUNKED, SHARED, Case
from tests.real_sglang.servers import Pair, Server, folder, prompt
from tests.support import wait_for

SECRET = {"KVHAUL_SECRET": "correct-horse-battery-staple"}


def load(server, model, version=None):
    """It leaves the prefix cache as it is, as SGLang does anyway while any request is queued."""
    path = str(tiny_models(folder()) / model)
    server.post("/update_weights_from_disk", model_path=path, weight_version=version, flush_cache=False)


@contextlib.contextmanager
def paused(*servers, mode="retract"):
    for server in servers:
        server.post("/pause_generation", mode=mode)
    yield
    for server in servers:
        server.post("/continue_generation")


class Weights(Case):
    @classmethod
    def setUpClass(cls):
        cls.prefill = Server("trained-prefill", "prefill", *CHUNKED, env=SECRET)
        cls.decode = Server("trained-decode", "decode", "--tp", 2, env=SECRET)
        for server in (cls.prefill, cls.decode):
            cls.addClassCleanup(server.kill)
        cls.pair = Pair(cls.prefill, cls.decode)

    def setUp(self):
        for server in (self.prefill, self.decode):
            load(server, "model", "default")

    def assert_refused(self, cause):
        before = self.decode.pulled_bytes()
        for server, connection in zip((self.prefill, self.decode), self.pair.send(prompt())):
            with (
                contextlib.suppress(Failed)
                if server is self.prefill
                else self.assertRaisesRegex(Failed, cause)
            ):
                server.read(connection)
        self.assertEqual(self.decode.pulled_bytes(), before)

    def test_no_kv_moves_until_both_have_the_new_weights_and_version(self):
        load(self.prefill, "negated", "v2")
        self.assert_refused("other_weights: weight_version is 'default' here and 'v2' at")
        self.decode.post("/update_weight_version", new_version="v2")
        self.assert_refused("the weights have been replaced at the prefill server and not here")
        load(self.decode, "negated")
        self.assert_hands_over(self.prefill, self.decode, 100)

    def test_without_a_version_the_weights_tell_in_any_sharding(self):
        load(self.decode, "negated")
        self.assert_refused("the weights have been replaced here and not")
        load(self.prefill, "retrained/model")
        self.assert_refused("the weights in memory differ")
        load(self.prefill, "negated")
        for server in (self.prefill, self.decode):
            server.post("/flush_cache")
        self.assert_hands_over(self.prefill, self.decode, 100)

    def test_a_request_that_an_update_finds_half_prefilled_is_prefilled_again(self):
        tokens, before = (
            prompt(7 * CHUNK),
            self.decode.log.read_text().count("changed on its way (other_weights"),
        )
        with contextlib.ExitStack() as pause:
            with self.prefill.hanging(step=2) as hung:
                connections = self.pair.send(tokens)
                hung()
                pause.enter_context(paused(self.decode, self.prefill))
            for server in (self.prefill, self.decode):
                load(server, "negated")
        self.assert_right(self.pair.receive(connections), tokens)
        self.assertGreater(self.decode.log.read_text().count("changed on its way (other_weights"), before)
        self.assert_nothing_held(self.prefill, self.decode)

    def test_a_loop_of_retractions_and_updates_under_traffic_fails_no_request(self):
        over, answers, shared = threading.Event(), [], prompt(300)

        def client(length):
            while not over.is_set():
                tokens = shared[: length // 2] + prompt(length // 2)
                answers.append((tokens, self.pair.generate(tokens, new=24)))

        with concurrent.futures.ThreadPoolExecutor() as threads:
            clients = [threads.submit(client, length) for length in (5, 100, 300, 600)]
            try:
                for step in range(8):
                    enough = len(answers) + 2
                    wait_for(
                        lambda n=enough: len(answers) >= n or any(c.done() for c in clients),
                        "answers",
                    )
                    with paused(*(self.prefill, self.decode)[:: 1 if step % 4 < 2 else -1]):
                        for server in (self.prefill, self.decode):
                            load(
                                server,
                                "model" if step % 2 else "negated",
                                f"step {step}" if step > 3 else None,
                            )
            finally:
                over.set()
            for each in clients:
                each.result()
        for tokens, answer in answers:
            self.assert_right(answer, tokens, new=24)
        self.assert_nothing_held(self.prefill, self.decode)


class ADecoderThatCaches(Case):
    def setUp(self):
        self.prefill = self.own("cached-prefill", "prefill", *CHUNKED)
        self.decode = self.own("cached-decode", *SHARED["decode-caching"])
        self.pair = Pair(self.prefill, self.decode)

    def test_its_prefixes_are_not_joined_to_kv_of_later_weights(self):
        prefix = prompt(2 * CHUNK)
        self.pair.generate(prefix)
        with self.subTest("between requests"):
            for server in (self.prefill, self.decode):
                load(server, "negated")
            tokens = prefix + prompt(40)
            self.assert_right(self.pair.generate(tokens), tokens)

        with self.subTest("in mid-handover"):
            with contextlib.ExitStack() as pause:
                with self.prefill.hanging(step=2) as hung:
                    sent, awaited = self.pair.send(prefix + prompt(5 * CHUNK))
                    hung()
                    pause.enter_context(paused(self.decode, self.prefill))
                for server in (self.prefill, self.decode):
                    load(server, "model")
            with contextlib.closing(sent):
                self.assert_fails(self.decode, awaited, "other_weights: .*prefix cache")

        with self.subTest("retracted"):
            tokens, before = prompt(200), self.decode.log.read_text().count("Decode batch")
            connections = self.pair.send(tokens, new=400)
            wait_for(lambda: self.decode.log.read_text().count("Decode batch") > before, "it to run")
            with paused(self.decode, self.prefill):
                for server in (self.prefill, self.decode):
                    load(server, "negated")
            self.assert_right(self.pair.receive(connections), tokens, new=400)
            self.assertIn("SGLang has retracted it", self.decode.log.read_text())

        self.pair.generate(prefix)
        before, tokens = self.decode.pulled_bytes(), prefix + prompt(8)
        self.assert_right(self.pair.generate(tokens), tokens)
        few = self.decode.pulled_bytes() - before
        self.assert_hands_over(self.prefill, self.decode, len(tokens))
        self.assertLess(4 * few, self.decode.pulled_bytes() - before, "the new prefix was not cached")
