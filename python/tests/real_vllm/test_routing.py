"""What routers and their users really send to real servers."""

import base64
import concurrent.futures
import io

from tests.programs import Failed
from tests.real_vllm.fleet import Case, folder, prompt, servers
from tests.real_vllm.servers import POOL_TOKENS, SERIES, TRAINED, Router, Server
from tests.support import frozen, wait_for

NEARLY_GREEDY = {"temperature": 1, "min_p": 1}  # vLLM refuses several samples at temperature 0.


class BehindTheRouter(Case):
    @classmethod
    def setUpClass(cls):
        cls.alone = Server(folder(), "trained-alone", model=TRAINED)
        cls.decode = Server(folder(), "trained-decode", ["shm", "tcp", "nixl"], model=TRAINED)
        for server in (cls.alone, cls.decode):
            cls.addClassCleanup(server.kill)

    def start(self, name, transport, **settings):
        prefill = self.own(f"trained-{name}", transport, model=TRAINED, settings=settings)
        router = Router(folder(), prefill.ready(), self.decode.ready())
        self.addCleanup(router.kill)
        return prefill, router

    def check(self, router, transport, secret):
        text = f'The secret word is "{secret}". ' + "Nothing here matters. " * 40 + 'The secret word is "'
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 10, "temperature": 0}
        body.update(logprobs=True, cache_salt=secret)
        routed, expected = (
            server.receive(server.ready().request("POST", "/v1/chat/completions", body))
            for server in (router, self.alone)
        )
        self.assertIn(secret, routed.texts[0])
        self.assert_same(routed, expected)
        self.assertEqual(routed.prompt_tokens_run, 1)
        self.assertGreater(self.decode.metric("kvhaul_bytes_total", f'transport="{transport}"'), 0)

    def test_over_shm(self):
        self.check(self.start("shm", "shm")[1], "shm", "pelican")

    def test_over_tcp(self):
        self.check(self.start("tcp", "tcp")[1], "tcp", "walnut")

    def test_over_nixl(self):
        self.check(self.start("nixl", "nixl")[1], "nixl", "lantern")

    def test_both_at_once(self):
        prefill, router = self.start("push", "shm", transfer_mode="push")
        self.check(router, "shm", "compass")  # The router learns the mode from this one's answer.
        with concurrent.futures.ThreadPoolExecutor(1) as apart, frozen(prefill.process.pid):
            checking = apart.submit(self.check, router, "shm", "harbor")
            wait_for(lambda: self.decode.transfers("pull"), "the decoder to have the request first")
        checking.result()

        tokens = prompt(97)
        completion = router.complete(tokens, n=3, **NEARLY_GREEDY)
        self.assert_right(completion, tokens, run=3)
        prefill.kill()
        self.assertRaises(Failed, router.complete, prompt())
        self.assert_no_blocks_used(self.decode)


class Repeats(Case):
    """The decoders here fail a request whose load fails."""

    def test_a_decode_request_is_sent_twice(self):
        prefill, decode = servers("decode", "tcp")
        for length in (10, 100):  # With and without blocks in the prefix cache.
            tokens = prompt(length)
            params = prefill.prefill(tokens)
            for run in (1, length % decode.block_size, length % decode.block_size):
                self.assert_right(decode.complete(tokens, params), tokens, run)
        self.assert_nothing_held(prefill, decode)

    def test_a_decode_request_is_sent_again_to_another_server(self):
        prefill, first, second = servers("decode", "tp2", "tcp")
        tokens = prompt()
        params = prefill.prefill(tokens)
        self.assert_right(first.complete(tokens, params), tokens, run=1)
        self.assert_right(second.complete(tokens, params), tokens, run=len(tokens))
        self.assert_right(second.complete(tokens), tokens, run=len(tokens) % second.block_size)
        self.assert_nothing_held(prefill, second)

    def test_the_samples_of_a_request_share_what_one_of_them_pulled(self):
        prefill, decode = servers("decode", "tcp")
        tokens = prompt(97)
        completion = decode.complete(tokens, prefill.prefill(tokens), n=3, **NEARLY_GREEDY)
        self.assert_right(completion, tokens, run=3)

    def test_the_samples_are_spread_over_data_parallel_engines(self):
        one_numa_node = {"VLLM_CPU_SIM_MULTI_NUMA": "0"}  # Any value lets the engines share it.
        decode = self.own("dp2", "tcp", dp=2, arguments=["--api-server-count", 1], env=one_numa_node)
        (prefill,) = servers("tcp")
        decode.ready()
        for _ in range(3):
            tokens = prompt()
            completion = decode.complete(tokens, prefill.prefill(tokens), n=4, **NEARLY_GREEDY)
            self.assert_right(completion, tokens, run=None)
        self.assertEqual(decode.metric("kvhaul_transfers_total", 'op="pull"'), 3)
        self.assertGreater(decode.metric("kvhaul_failures_total", 'code="lease_expired"'), 0)


class UnreadOffers(Case):
    def check(self, prefill_prompt, **options):
        """A second offer would be left until its lease ran out."""
        prefill, decode = servers("tcp", "decode")
        tokens = prompt(POOL_TOKENS // 2 + 50)
        since = len(prefill.log.read_text())
        params = prefill.prefill(prefill_prompt(tokens), **options)
        self.assert_right(decode.complete(tokens, params), tokens, run=1)
        self.assert_nothing_held(prefill, decode)
        self.assertNotIn("lease_expired", prefill.log.read_text()[since:])

    def test_a_prefill_with_eight_samples_makes_one_offer(self):
        self.check(lambda tokens: tokens, n=8, temperature=1)

    def test_of_a_list_of_prompts_only_the_one_whose_parameters_are_returned_is_offered(self):
        self.check(lambda tokens: [tokens, prompt(len(tokens)), prompt()], n=2, temperature=1)


class Images(Case):
    def chat(self, server, colour, params=None, **options):
        from PIL import Image

        Image.new("RGB", (32, 32), colour).save(png := io.BytesIO(), "PNG")
        image = {"url": f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"}
        content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "t1 t2 t3 " * 10}]
        body = {"messages": [{"role": "user", "content": content}], "kv_transfer_params": params}
        body.update(max_tokens=4, temperature=0, logprobs=True, **options)
        return server.receive(server.ready().request("POST", "/v1/chat/completions", body))

    def test_a_prompt_without_its_image_runs_on_the_images_kv_or_not_at_all(self):
        self.alone = self.own("vision-alone", model="vision")
        server = self.own("vision", "shm", model="vision", policy="recompute")
        tokens = [511] * 16 + [1, 2, 3] * 10
        refusal = "answered 500" if SERIES < (0, 35) else "answered 400: .*1 multimodal item"

        def prefill(colour="red"):  # The salt keeps its blocks from the decode requests, on the same server.
            return self.chat(server, colour, {"do_remote_decode": True}, cache_salt="prefill").params

        for colour in ("red", "green"):
            completion = server.complete(tokens, prefill(colour), max_tokens=4)
            self.assert_same(completion, self.chat(self.alone, colour))
            self.assertEqual(completion.prompt_tokens_run, 1)

        params = prefill()  # Only running the whole prompt gives its log probabilities.
        with self.logged(server, "failing .*: the prompt had 1 multimodal item"):
            self.assertRaisesRegex(
                Failed, refusal, server.complete, tokens, params, prompt_logprobs=0, max_tokens=1
            )
        wait_for(lambda: server.live() == 0, "the lease to be let go")
        self.assertNotIn("no consumer claimed", server.log.read_text())
        self.assert_right(server.complete(tokens), tokens, run=len(tokens))

        params = prefill()
        for colour, run in (("blue", len(tokens)), ("red", 1)):
            completion = self.chat(server, colour, params)
            self.assert_same(completion, self.chat(self.alone, colour))
            self.assertEqual(completion.prompt_tokens_run, run)
