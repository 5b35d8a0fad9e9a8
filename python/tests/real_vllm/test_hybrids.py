"""Tiny models of today's families, between real servers that differ in ranks, stages and blocks."""

import concurrent.futures
import itertools
from types import MappingProxyType

from tests.programs import Failed
from tests.real_vllm.fleet import Case, folder, prompt
from tests.real_vllm.servers import BLOCK_SIZE, OPAQUE, SERIES, Server
from tests.support import frozen, kill, plugin_pid, wait_for


class Family:
    """Each server but `alone` is both a prefill and a decode server."""

    model = ""
    groups = frozenset()
    dtype = "float32"
    # The first stage has no full attention, except on 0.32, which does not start so.
    stages = (2, 3) if OPAQUE else (1, 4)
    caches_prefixes = True
    shortest = 2
    options = MappingProxyType({"max_tokens": 2, "logprobs": 0})  # Steps are slow, and the first shows most.

    def bytes_for(self, tokens):
        """What `one` must pull from itself, or a server like it, for so many tokens."""
        raise NotImplementedError

    @classmethod
    def setUpClass(cls):
        def start(name, *transports, **options):
            options = {"model": cls.model, "dtype": cls.dtype, "blocks": 1024, **options}
            options["arguments"] = [] if cls.caches_prefixes else ["--no-enable-prefix-caching"]
            server = Server(folder(), f"{cls.model}-{name}", list(transports), **options)
            server.options = cls.options
            cls.addClassCleanup(server.kill)
            return server

        # CPU_ATTN moves whole blocks, and vLLM makes them no smaller than a state.
        sizes = [BLOCK_SIZE * 4] * 3 if OPAQUE else [16, 48, 64]
        cls.alone = start("alone")
        cls.one = start("one", "tcp", block_size=sizes[0], policy="recompute")
        cls.ranks = start("ranks", "tcp", block_size=sizes[1], tp=2, env={"VLLM_SSM_CONV_STATE_LAYOUT": "DS"})
        cls.staged = start("staged", "tcp", block_size=sizes[2], stages=cls.stages, policy="recompute")
        for server in (cls.alone, cls.one, cls.ranks, cls.staged):
            server.ready()

    def both_ways(self, one, other):
        for length, pair in itertools.product((self.shortest, 65, 150), ((one, other), (other, one))):
            with self.subTest(length=length, prefill=pair[0].name):
                self.assert_hands_over(*pair, length)
        for server in (one, other):
            wait_for(lambda s=server: s.live() == 0, f"the sidecars of {server.name} to be idle")
            self.assert_no_blocks_used(server)

    def pulled(self, prefill, decode, tokens):
        """Hands a prompt over, and returns how many bytes were pulled and how many tokens prefilled."""
        before = decode.metric("kvhaul_bytes_total")
        prefilled = prefill.receive(prefill.send_prefill(tokens))
        self.assert_right(decode.complete(tokens, prefilled.params), tokens, run=1)
        return decode.metric("kvhaul_bytes_total") - before, prefilled.prompt_tokens_run

    def test_between_one_rank_and_two(self):
        self.both_ways(self.one, self.ranks)

    def test_between_one_stage_and_two(self):
        if not self.stages:
            self.skipTest("this vLLM cannot load the model in stages")
        self.both_ways(self.one, self.staged)

    def test_between_two_ranks_and_two_stages(self):
        if not self.stages:
            self.skipTest("this vLLM cannot load the model in stages")
        self.both_ways(self.ranks, self.staged)

    def test_no_more_moves_than_is_needed(self):
        self.assertEqual(self.pulled(self.staged, self.one, prompt(257))[0], self.bytes_for(256))

    def test_the_answer_is_wrong_without_any_one_group(self):
        self.assertEqual({group["name"] for group in self.one.status()["groups"]}, self.groups)
        for group, (prefill, decode) in zip(
            sorted(self.groups), itertools.cycle([(self.ranks, self.one), (self.one, self.staged)])
        ):
            tokens = prompt(65)
            with self.subTest(group), decode.leaving_out(group):
                completion, expected = (
                    decode.complete(tokens, prefill.prefill(tokens)),
                    self.alone.complete(tokens),
                )
                self.assertEqual(completion.prompt_tokens_run, 1)
                self.assertRaises(AssertionError, self.assert_same, completion, expected)

    def test_a_prefix_hit_on_either_side(self):
        if not self.caches_prefixes:
            self.skipTest("vLLM has no prefix cache for this model on a CPU")
        for prefill, decode in ((self.one, self.staged), (self.staged, self.ranks), (self.ranks, self.one)):
            with self.subTest(prefill=prefill.name):
                unit = 384 if OPAQUE else 192  # A whole number of everyone's blocks.
                all_bytes, all_tokens = self.pulled(prefill, decode, prompt(unit + 30))
                tokens = prompt(unit + 30)
                for server in (prefill, decode):
                    server.complete(tokens[: unit + 1])
                some_bytes, some_tokens = self.pulled(prefill, decode, tokens)
                self.assertLess(some_bytes, all_bytes)
                self.assertEqual(some_tokens, all_tokens - unit)
                self.pulled(prefill, decode, tokens)
                longer = tokens + prompt(5)
                self.assert_right(decode.complete(longer), longer, run=None)

    def test_requests_at_once(self):
        prompts = [prompt(length) for length in (30, 70, 90, 110, 130, 64)]
        with concurrent.futures.ThreadPoolExecutor(len(prompts)) as threads:
            completions = list(threads.map(lambda t: self.staged.complete(t, self.one.prefill(t)), prompts))
        for completion, tokens in zip(completions, prompts):
            self.assert_right(completion, tokens, run=1)

    def test_a_failed_pull_is_recomputed_or_fails_as_the_policy_says(self):
        for prefill, decode in ((self.one, self.staged), (self.staged, self.one), (self.staged, self.ranks)):
            self.assert_hands_over(prefill, decode)
            tokens = prompt(129)
            params, last = prefill.prefill(tokens), len(prefill.sidecars) - 1
            wait_for(lambda p=prefill, r=last: p.transfers("offer", r) == 1, "the offer")
            with self.subTest(decode=decode.name), self.logged(decode, "the pull of .* failed: peer_lost"):
                with frozen(plugin := plugin_pid(prefill.status(last))):
                    connection = decode.send(tokens, params)
                    wait_for(lambda d=decode: d.transfers("pull", len(d.sidecars) - 1), "the pull")
                    kill(plugin)
                if decode is self.ranks:
                    self.assertRaisesRegex(Failed, "answered 500", decode.receive, connection)
                else:
                    self.assert_right(decode.receive(connection), tokens, run=len(tokens))
            self.assert_right(decode.complete(tokens), tokens, run=None)  # Its prefix cache must be clean.
            self.assert_hands_over(prefill, decode)
            self.assert_no_blocks_used(decode)


class Gemma3(Family, Case):
    model, groups, stages = "gemma3", {"kv", "window40"}, (1, 3)

    def bytes_for(self, tokens):
        in_window = 128 if OPAQUE else 48  # The blocks of the last 39 tokens.
        return (tokens + 3 * in_window) * 2 * 2 * 32 * 4


class Granite4(Family, Case):
    model, groups = "granite4", {"kv", "mamba.x", "mamba.b", "mamba.c", "mamba.state"}
    caches_prefixes = not OPAQUE
    if SERIES < (0, 35):
        stages = ()  # Their loader looks for the other stage's weights.

    def bytes_for(self, tokens):
        return (2 * tokens * 2 * 2 * 32 + 3 * (3 * (256 + 8 + 8) + 256 * 8)) * 4


class Qwen35(Family, Case):
    model, groups = "qwen3.5", {"kv", "delta.q", "delta.k", "delta.v", "delta.state"}
    if OPAQUE:
        model, dtype = "qwen3.5-wide", "bfloat16"
        shortest = 3  # With or without a connector, its CPU kernel fails on a prefill of one token.
        options = MappingProxyType({"max_tokens": 1, "logprobs": 8})

        def assert_same(self, completion, expected):
            """In bfloat16, two ranks round otherwise than one, and may pick another of two close tokens."""
            self.assertEqual(len(completion.likeliest), 8)
            for ours, theirs in zip(completion.likeliest, expected.likeliest):
                self.assertAlmostEqual(ours, theirs, delta=0.04)

    def bytes_for(self, tokens):
        if OPAQUE:
            # vLLM widens the state on processors with AVX-512 BF16.
            width = 4 if "Reset SSM cache type to float32" in self.one.log.read_text() else 2
            return (2 * tokens * 2 * 2 * 256 + 3 * 3 * 3 * 256) * 2 + 3 * 2 * 128 * 128 * width
        return (2 * tokens * 2 * 2 * 64 + 3 * (3 * (64 + 64 + 128) + 4 * 32 * 32)) * 4


class LFM2(Family, Case):
    model, groups = "lfm2", {"kv", "conv"}

    def bytes_for(self, tokens):
        return (2 * tokens * 2 * 2 * 32 + 3 * 2 * 128) * 4


class DeepSeekV3(Family, Case):
    model, groups, stages, caches_prefixes = "latent", {"kv"}, (1, 2), False

    def bytes_for(self, tokens):
        return 3 * tokens * (512 + 64) * 4


class OpaquePages(Case):
    def test_every_model_answers_as_it_does_otherwise(self):
        for model in ("model", "gemma3", "granite4"):
            with self.subTest(model):
                options = {"model": model, "blocks": 1024, "block_size": 4 * BLOCK_SIZE}
                self.alone = self.own(f"pages-{model}", **options)
                pair = [
                    self.own(f"pages-{model}-{n}", "tcp", settings={"cache_form": "pages"}, **options)
                    for n in (1, 2)
                ]
                for length in (2, 65, 150):
                    self.assert_hands_over(*pair, length)
                self.assertNotIn("mamba.x", [group["name"] for group in pair[1].status()["groups"]])
                self.doCleanups()
