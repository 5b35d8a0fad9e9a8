"""Handovers between real SGLang servers, compared with the answers of a single one."""

import json
import unittest

from tests.programs import Failed
from tests.real_sglang.fleet import CHUNK, TOLERANCE, Case, servers
from tests.real_sglang.servers import HAS_MOONCAKE, LONGEST, TRAINED, Pair, Router, prompt
from tests.support import wait_for

TOKEN_BYTES = 3 * 2 * 2 * 32 * 4


class BehindTheRouter(Case):
    def test_a_trained_model_with_no_setting(self):
        plain = {"model": TRAINED, "settings": None, "forked": False}
        alone = self.own("trained", model=TRAINED)
        pair = [self.own(f"trained-{role}", role, **plain) for role in ("prefill", "decode")]
        router = Router(*pair)
        self.addCleanup(router.kill)

        def ask(server, path, **body):
            body = {"model": TRAINED, "temperature": 0, "max_tokens": 12, **body}
            return server.read(server.request("POST", f"/v1/{path}", body))

        def choices(path, **body):
            return [json.loads(ask(server.ready(), path, **body))["choices"] for server in (router, alone)]

        wait_for(
            lambda: len(json.loads(router.ready().read(router.request("GET", "/workers")))["workers"]) == 2,
            "both",
        )
        story = "The lighthouse keeper counted the ships. " * 40
        for prompts in ("The capital of France is", [story, story + "At dawn"]):
            for ours, theirs in zip(*choices("completions", prompt=prompts, logprobs=2), strict=True):
                self.assertEqual(ours["text"], theirs["text"])
                for a, b in zip(*(c["logprobs"]["token_logprobs"] for c in (ours, theirs)), strict=True):
                    self.assertAlmostEqual(a, b, delta=TOLERANCE)
        messages = [{"role": "user", "content": "Name three rivers."}]
        ours, theirs = choices("chat/completions", messages=messages)
        self.assertEqual([c["message"] for c in ours], [c["message"] for c in theirs])
        lines = ask(router, "chat/completions", messages=messages, stream=True).splitlines()
        deltas = [json.loads(line[6:])["choices"][0]["delta"] for line in lines if line.startswith("data: {")]
        self.assertEqual("".join(d.get("content") or "" for d in deltas), theirs[0]["message"]["content"])


class Handovers(Case):
    def test_prompts_of_any_length(self):
        for length in (1, 2, CHUNK, CHUNK + 1, 1024, LONGEST):
            self.assert_hands_over(*servers("prefill", "decode"), length)

    def test_more_at_once_than_the_pools_hold(self):
        for names in (("prefill", "decode"), ("prefill-tp2-pages", "decode-tp2")):
            self.assert_hands_over(*servers(*names), 1500, 30, 900, 1, 1200, 700, 64, 1999, 300, 5)

    def test_chunks_move_while_later_ones_are_computed(self):
        pair, tokens = Pair(*servers("prefill", "decode")), prompt(3 * CHUNK - 10)
        with pair.prefill.hanging(step=3):
            before, connections = pair.decode.pulled_bytes(), pair.send(tokens)
            wait_for(lambda: pair.decode.pulled_bytes() - before == 2 * CHUNK * TOKEN_BYTES, "two chunks")
        self.assert_right(pair.receive(connections), tokens)

    def test_unequal_ranks_and_pages(self):
        self.assert_hands_over(*servers("prefill-tp2-pages", "decode"), 1, 17, 1301)
        self.assert_hands_over(*servers("prefill", "decode-tp2"), 1, 17, 1301)
        self.assert_hands_over(*servers("prefill", "decode-caching"), 1, 17, 1301)

    def test_over_tcp_with_a_secret(self):
        settings = {"transports": ["tcp"], "listen": "0.0.0.0:7100", "checksum": True}
        env = {"KVHAUL_SECRET": "of sixteen bytes or more"}
        prefill = self.own("tcp-prefill", "prefill", "--tp", 2, settings=settings, env=env)
        decode = self.own("tcp-decode", "decode", settings={"transports": ["tcp"]}, env=env)
        self.assert_hands_over(prefill, decode, 1301)
        self.assertEqual(prefill.ask("status", worker=1)["address"], "127.0.0.1:7101")

    def test_a_prefix_that_the_prefill_server_has(self):
        pair, first = Pair(*servers("prefill", "decode")), prompt(700)
        pair.generate(first)
        answer = pair.generate(longer := first + prompt(600))
        self.assert_right(answer, longer)
        self.assertEqual(answer.cached, 700)

    def test_a_prefix_that_the_decoder_has_does_not_move(self):
        for prefill in servers("prefill", "prefill-tp2-pages"):
            pair, first = Pair(prefill, *servers("decode-caching")), prompt(1100)
            pair.generate(first)
            for tokens, lacking in ((first + prompt(500), 500), (first, 0)):
                before = pair.decode.pulled_bytes()
                self.assert_right(pair.generate(tokens), tokens)
                moved = (pair.decode.pulled_bytes() - before) / TOKEN_BYTES
                self.assertTrue(lacking < moved < lacking + 8, f"{moved} tokens' worth has moved")


class Models(Case):
    def assert_data_parallel(self, model, *layout):
        prefill, decode = self.start(model, layout, layout)
        self.assert_hands_over(prefill, decode, *range(100, 900, 100))
        self.assertEqual(len({pid for pid, _ in prefill.prefill_steps()}), 2)
        self.assertTrue(all(decode.ask("status", worker)["peers"] for worker in (0, 1)))

    def test_data_parallel_replicas(self):
        self.assert_data_parallel("model", "--dp-size", 2)

    def test_data_parallel_attention(self):
        self.assert_data_parallel("latent-yarn", "--tp", 2, "--attn-dp-size", 2, "--enable-dp-lm-head")

    def test_mla(self):
        wide_prefill, decode, prefill, wide_decode = self.start(
            "latent-yarn", ("--tp", 2), (), (), ("--tp", 2)
        )
        self.assert_hands_over(wide_prefill, decode, 1, 1301)
        self.assert_hands_over(prefill, wide_decode, 1, 1301)
        self.assert_nothing_held(wide_prefill, decode)

    def test_sliding_windows(self):
        pages = ("--page-size", 16)
        prefill, paged_decode, paged_prefill, decode = self.start(
            "gemma3", (), pages, (*pages, "--tp", 2), ()
        )
        self.assert_hands_over(prefill, paged_decode, 1, 39, 41, 300, 1301)
        self.assert_hands_over(paged_prefill, decode, 1, 39, 41, 300, 1301)
        self.assertIn("window.k", [group["name"] for group in decode.ask("status")["groups"]])

    def test_convolution_states(self):
        states = ("--max-mamba-cache-size", 64)
        prefill, decode, wide_prefill, wide_decode = self.start(
            "lfm2", (), (), ("--tp", 2), ("--tp", 2), arguments=states
        )
        self.assert_hands_over(prefill, decode, 1, 300, 1301)
        self.assert_hands_over(wide_prefill, wide_decode, 1, 300, 1301)
        with self.assertRaisesRegex(Failed, "incompatible: .*mamba is 1 here and 2 there"):
            Pair(wide_prefill, decode).generate(prompt())

    def test_pipeline_stages(self):
        stages = ("--pp-size", 2)
        prefill, decode, _, staged_decode = self.start("deep", stages, (), (), stages)
        for decoder in (decode, staged_decode):
            self.assert_hands_over(prefill, decoder, 1, 300, 1301)
            self.assert_nothing_held(prefill, decoder)

        pair = Pair(prefill, decode)
        with prefill.hanging(step=3) as hung:
            sent = pair.send(prompt(4 * CHUNK), rid="unwanted")
            hung()
            self.abort(decode, "unwanted")
            self.assert_ends_unanswered(decode, sent[1])
        self.assert_ends_unanswered(prefill, sent[0])
        self.assert_nothing_held(prefill, decode)


class OpaquePages(Case):
    def start(self, model, *layouts, **options):
        return super().start(model, *layouts, settings={"cache_form": "pages"}, **options)

    def test_every_model_answers_as_it_does_otherwise(self):
        for model, layout, arguments in (
            ("model", ("--page-size", 16, "--tp", 2), ()),
            ("latent-yarn", (), ()),
            ("gemma3", ("--page-size", 16), ()),
            ("lfm2", (), ("--max-mamba-cache-size", 64)),
        ):
            with self.subTest(model):
                prefill, decode = self.start(model, layout, layout, arguments=arguments)
                self.assert_hands_over(prefill, decode, 1, 39, 41, 300, 1301)
                self.assertNotIn("k", [group["name"] for group in decode.ask("status")["groups"]])
                self.doCleanups()

    def test_an_unlike_peer_is_told_the_field_and_both_values(self):
        prefill, paged, _, wide = self.start("model", (), ("--page-size", 4), (), ("--tp", 2))
        self.assert_fails(
            paged, Pair(prefill, paged).send(prompt())[1], "incompatible: .*page_size=4.*page_size=1"
        )
        # The first rank answers the client, and may do so before it has heard why the second has failed.
        self.assert_fails(wide, Pair(prefill, wide).send(prompt())[1], "kvhaul: ", logged=False)
        self.assertRegex(wide.log.read_text(), "incompatible: .*tp_size=2.* here and ")


class Strangers(Case):
    def test_a_guessed_room_gives_nothing_away_and_its_owner_is_served(self):
        pair, secret, guess = Pair(*servers("prefill", "decode")), prompt(), prompt()
        room = pair.room()
        theirs = pair.decode.send(guess, rid="stranger", **room)
        self.assert_right(pair.generate(secret, **room), secret)
        self.abort(pair.decode, "stranger")
        self.assert_ends_unanswered(pair.decode, theirs)

    def test_halves_with_different_prompts_both_fail(self):
        pair = Pair(*servers("prefill", "decode"))
        room = pair.room()
        for server, connection in [(s, s.send(prompt(), **room)) for s in (pair.prefill, pair.decode)]:
            self.assert_fails(server, connection, "different prompts")

    def test_two_requests_with_one_room_each_get_their_own(self):
        pair, prompts = Pair(*servers("prefill-tp2-pages", "decode-tp2")), [prompt(600), *[prompt(600)] * 2]
        room = pair.room()
        for tokens, connections in [(tokens, pair.send(tokens, **room)) for tokens in prompts]:
            self.assert_right(pair.receive(connections), tokens)

    def test_a_bootstrap_address_that_leads_nowhere(self):
        prefill, decode = servers("prefill", "decode")
        for port in (1, 99999):
            room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": 7}
            self.assert_fails(decode, decode.send(prompt(), **room), "cannot be reached")
        self.assert_nothing_held(prefill, decode)

    @unittest.skipUnless(HAS_MOONCAKE, "Mooncake needs libibverbs")
    def test_a_prefill_server_with_another_backend(self):
        pair = Pair(self.own("mooncake", "prefill", backend="mooncake_tcp"), *servers("decode"))
        self.assert_fails(pair.decode, pair.decode.send(prompt(), **pair.room()), "does not speak")

    def test_odd_requests_cost_only_themselves(self):
        pair = Pair(*servers("prefill", "decode"))
        for room in (0, -1, 1 << 63):
            for server, sent in zip((pair.prefill, pair.decode), pair.send(prompt(), bootstrap_room=room)):
                self.assert_fails(server, sent, "`bootstrap_room` must be")
        ragged = {**pair.room(), "bootstrap_port": 1, "input_embeds": [[1.0], [1.0, 2.0]]}
        self.assert_fails(pair.decode, pair.decode.send(None, **ragged), "cannot be reached")
        tokens = prompt()
        self.assert_right(pair.generate(tokens, rid="a/b\n\u00e9", bootstrap_host="[127.0.0.1]"), tokens)

    def test_a_request_with_no_other_half_takes_no_room_from_others(self):
        pair = Pair(*servers("prefill", "decode"))
        alone = pair.decode.send(prompt(LONGEST), rid="alone", **pair.room())
        for _ in range(2):
            self.assert_nothing_held(pair.prefill, pair.decode)
        self.abort(pair.decode, "alone")
        self.assert_ends_unanswered(pair.decode, alone)

    def test_another_model(self):
        pair = Pair(self.own("retrained", "prefill", model="retrained/model"), *servers("decode"))
        self.assert_fails(pair.decode, pair.send(prompt())[1], r"incompatible: .*model")


class Refusals(Case):
    def assert_refused(self, cause, *arguments, **options):
        server = self.own("refused", "prefill", *arguments, **options)
        self.assertNotEqual(server.exit_code(), 0)
        self.assertRegex(server.log.read_text(), cause)

    def test_options(self):
        self.assert_refused("does not support --optimistic-prefill", "--optimistic-prefill-attempts", 2)

    def test_settings(self):
        self.assert_refused("lisen is not a known key", settings={"lisen": "127.0.0.1:0"})
