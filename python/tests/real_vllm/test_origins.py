"""Weights and adapters that change under running servers, and parameters that a client has forged."""

import concurrent.futures
import contextlib
import itertools
import shutil
import socket
import threading

from tests.programs import Failed, tiny_models
from tests.real_vllm.fleet import Case, folder, prompt, servers
from tests.real_vllm.servers import SERIES, Server
from tests.support import tampered, wait_for

SETTINGS = {"timeouts": {"start": "60s", "stall": "4s", "lease": "60s"}}
ROUTES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


def load(server, model):
    path = str(tiny_models(folder()) / model)
    server.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": path})


def update(servers, model, version=None, mode="abort"):
    for server in servers:
        server.post(f"/pause?mode={mode}")
    for server in servers:
        load(server, model)
        if version:
            server.post("/update_weight_version", new_version=version)
    for server in servers:
        server.post("/resume")


class OriginCase(Case):
    def assert_recomputed(self, decode, tokens, params, cause, **options):
        with self.logged(decode, f"recomputing .*: {cause}"):
            completion = decode.complete(tokens, params, **options)
        self.assertEqual(completion.prompt_tokens_run, len(tokens))
        return completion


class Weights(OriginCase):
    """The model `negated` answers as `model` does, so the shared server knows what is right for both."""

    versions = itertools.count(1)

    @classmethod
    def setUpClass(cls):
        cls.prefill, cls.decode, cls.wide = cls.all = [
            Server(folder(), f"trained-{name}", ["tcp"], tp=tp, env=ROUTES, settings=SETTINGS)
            for name, tp in (("p", 1), ("d", 1), ("tp2", 2))
        ]
        for server in cls.all:
            cls.addClassCleanup(server.kill)

    def setUp(self):
        update(self.all, "model", "default")

    def assert_not_loaded(self, prefill, decode, cause):
        tokens = prompt()
        self.assert_right(
            self.assert_recomputed(decode, tokens, prefill.prefill(tokens), cause), tokens, None
        )

    def test_an_offer_from_before_an_update_of_both_is_not_loaded(self):
        for model, version, cause in (
            ("negated", None, "the weights have been"),
            ("model", "v1", "weight_version"),
        ):
            tokens = prompt()
            params = self.prefill.prefill(tokens)
            update([self.prefill, self.decode], model, version)
            self.assert_right(self.assert_recomputed(self.decode, tokens, params, cause), tokens, None)
            self.assert_hands_over(self.prefill, self.decode)
        self.assertGreater(self.decode.metric("kvhaul_failures_total", 'code="other_weights"'), 0)

    def test_no_kv_moves_until_both_have_the_new_weights_and_version(self):
        update([self.prefill], "negated", "v2")
        self.assert_not_loaded(self.prefill, self.decode, "weight_version is 'default' here and 'v2' at")
        self.decode.post("/update_weight_version", new_version="v2")
        self.assert_not_loaded(
            self.prefill, self.decode, "the weights have been replaced at the prefill server"
        )
        update([self.decode], "negated")
        self.assert_hands_over(self.prefill, self.decode)

    def test_without_a_version_the_weights_tell_in_any_sharding(self):
        load(self.wide, "negated")  # With no pause and no reset.
        self.assert_not_loaded(self.prefill, self.wide, "the weights have been replaced here and not")
        load(self.prefill, "retrained/model")
        self.assert_not_loaded(self.prefill, self.wide, "the weights in memory differ")
        load(self.prefill, "negated")
        self.assert_hands_over(self.prefill, self.wide)
        self.assert_hands_over(self.wide, self.prefill)
        load(self.prefill, "elsewhere/copy")  # These are the weights that it started with.
        self.assert_hands_over(self.prefill, self.decode)

    def test_a_prefix_that_is_cached_from_earlier_weights_is_not_handed_over(self):
        tokens = prompt()
        for model in ("model", "negated", "model"):
            for server in (self.prefill, self.decode):
                load(server, model)
            for run in (len(tokens), len(tokens) % self.prefill.block_size):  # The cache is still of use.
                prefilled = self.prefill.receive(self.prefill.send_prefill(tokens))
                self.assertEqual(prefilled.prompt_tokens_run, run)
                self.assert_right(self.decode.complete(tokens, prefilled.params), tokens, run=1)

    def test_a_reset_ends_the_offers_from_before_it_and_no_later_ones(self):
        def counted():
            self.prefill.complete([1, 2])  # An idle vLLM would hear of the end only within 2 s of the offer.
            return self.prefill.metric("kvhaul_failures_total", 'code="cancelled"')

        self.prefill.prefill(prompt())
        wait_for(lambda: self.prefill.transfers("offer") == 1, "the offer")
        self.assert_no_blocks_used(self.prefill)
        with self.logged(self.prefill, "the offer of .* failed: cancelled"):
            self.prefill.post("/reset_prefix_cache?reset_external=true")
            wait_for(counted, "its end", 30)
        for route in ("/reset_prefix_cache", "/reset_prefix_cache?reset_external=true"):
            self.prefill.post(route)
            self.assert_hands_over(self.prefill, self.decode)
            self.decode.post(route)

    def test_a_loop_of_updates_under_traffic_gives_only_right_answers(self):
        over, answers = threading.Event(), []

        def client():
            while not over.is_set():
                tokens = prompt(300)
                with contextlib.suppress(Failed, KeyError, TypeError):  # A pause may abort it.
                    answers.append((tokens, self.decode.complete(tokens, self.prefill.prefill(tokens))))

        def hand_over_some():
            before = len(answers)
            wait_for(lambda: sum(a.prompt_tokens_run == 1 for _, a in answers[before:]) > 2, "handovers")

        with concurrent.futures.ThreadPoolExecutor() as threads:
            clients = [threads.submit(client) for _ in range(4)]
            try:
                for model, mode in itertools.product(("negated", "model"), ("abort", "keep", "wait")):
                    for each, version in (
                        (model, None),
                        ("model" if model == "negated" else "negated", next(self.versions)),
                    ):
                        hand_over_some()
                        update([self.prefill, self.decode], each, version and f"step {version}", mode)
                hand_over_some()
            finally:
                over.set()
            for each in clients:
                each.result()
        for tokens, answer in answers:
            if len(answer.logprobs) == 4:  # It was not cut short.
                self.assert_right(answer, tokens, None)
        self.assert_nothing_held(self.prefill, self.decode)


class Adapters(OriginCase):
    def point(self, server, path):
        server.post("/v1/load_lora_adapter", lora_name="tuned", lora_path=str(path), load_inplace=True)

    def test_a_name_is_known_by_the_adapter_behind_it(self):
        options = {"env": ROUTES, "arguments": ["--enable-lora", "--max-lora-rank", 8], "dtype": "float32"}
        prefill, decode, alone = (
            self.own(f"lora-{n}", *["tcp"][: n != "alone"], **options) for n in ("p", "d", "alone")
        )
        shared = prompt()  # The prefill server keeps it in its prefix cache.
        models, own = tiny_models(folder()), folder() / "own-adapter"

        def hand_over(between=lambda: None):
            tokens, fresh = shared + prompt(), {"cache_salt": str(prompt(4))}
            params = prefill.prefill(tokens, model="tuned")
            between()
            completion = decode.complete(tokens, params, model="tuned", **fresh)
            self.assert_same(completion, alone.complete(tokens, model="tuned", **fresh))
            self.assertNotEqual(completion.logprobs, alone.complete(tokens).logprobs)
            return completion.prompt_tokens_run == 1

        for server, path in (
            (prefill, "adapters/one"),
            (decode, "elsewhere/adapter"),
            (alone, "adapters/one"),
        ):
            self.point(server, models / path)
        self.assertTrue(hand_over())

        with self.logged(decode, "recomputing .*: the LoRA adapter of that name has other weights"):
            self.assertFalse(
                hand_over(lambda: [self.point(each, models / "adapters/two") for each in (decode, alone)])
            )
        self.assertFalse(hand_over())
        self.point(prefill, shutil.copytree(models / "adapters/two", own))
        self.assertTrue(hand_over())

        shutil.copytree(models / "adapters/one", own, dirs_exist_ok=True)
        # Earlier versions go on reading an adapter that was loaded in place, so there the new files count.
        doubt = prefill, "not offering .*: its files have changed since it was loaded"
        with self.logged(*doubt if SERIES >= (0, 36) else (decode, "has other weights")):
            self.assertFalse(hand_over())
        self.point(prefill, own)
        self.assertFalse(hand_over())
        for server in (decode, alone):
            self.point(server, models / "adapters/one")
        self.assertTrue(hand_over())


class Forgeries(OriginCase):
    def test_with_a_secret_the_decoder_dials_only_addresses_that_a_prefill_server_has_signed(self):
        old, new = folder() / "old-secret", folder() / "new-secret"
        old.write_text("\ufeffcorrect-horse-battery-staple\r\n")
        new.write_text("another-secret-of-some-length")
        prefill = self.own("signing", "tcp", env={"KVHAUL_SECRET": "correct-horse-battery-staple"})
        settings = {"secret_file": str(old), "other_secret_files": [str(new)]}
        decode = self.own("checking", "tcp", settings=settings)
        self.assert_hands_over(prefill, decode)

        with socket.create_server(("127.0.0.1", 0)) as victim:
            for forged in ({}, {"signature": None}, {"signature": "\u00e9"}):
                tokens = prompt()
                address = f"127.0.0.1:{victim.getsockname()[1]}"
                params = tampered(prefill.prefill(tokens), addresses=[address], **forged)
                completion = self.assert_recomputed(decode, tokens, params, "ignoring .* not signed")
                self.assert_right(completion, tokens, None)
            victim.setblocking(False)
            self.assertRaises(BlockingIOError, victim.accept)

    def test_an_origin_cannot_be_swapped_for_another(self):
        prefill, decode = servers("tcp", "decode")
        tokens = prompt()
        params = tampered(prefill.prefill(tokens), origin={"version": "v9"})
        self.assert_recomputed(decode, tokens, params, "ignoring .* made for another")
