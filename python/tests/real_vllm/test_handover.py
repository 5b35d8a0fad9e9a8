"""KV that moves between real servers, whatever the transport and the form of their caches."""

import concurrent.futures
import re
import time
import unittest

from tests.real_vllm.fleet import Case, prompt, servers
from tests.real_vllm.servers import LEASE_SECONDS, OPAQUE
from tests.support import wait_for


class HandingOver(Case):
    def check(self, prefill, decode, transport):
        for length in (2, 16, 17, 33, 100, 500):
            with self.subTest(length=length):
                self.assert_hands_over(prefill, decode, length)
        used = {peer["address"]: peer["transport"] for peer in decode.status()["peers"]}
        self.assertEqual(used[prefill.address], transport)
        self.assert_nothing_held(prefill, decode)

    def test_over_shm(self):
        self.check(*servers("shm", "decode"), "shm")

    def test_over_tcp(self):
        self.check(*servers("tcp", "decode"), "tcp")

    def test_over_nixl(self):
        (decode,) = servers("decode")
        self.assertEqual(decode.status()["transports"][1]["state"], "ready")
        self.check(*servers("nixl", "decode"), "nixl")

    @unittest.skipUnless(OPAQUE, "only CPU_ATTN rearranges its blocks")
    def test_rearranged_blocks_of_unequal_size_are_incompatible(self):
        cause = "format of the group kv is .*arrangement=CPU_ATTN.* block_size=32.* here and .*block_size=64"
        self.assert_incompatible(*servers("large-blocks", "decode"), cause)

    @unittest.skipIf(OPAQUE, "this backend has one layout")
    def test_each_layout_is_read_and_written(self):
        names = ["decode", "tcp", "nixl", "large-blocks", "tp2"]
        ring = dict(zip(names, servers(*names)))
        for prefill, decode in [*zip(names, names[1:]), ("tp2", "decode")]:
            with self.subTest(prefill=prefill, decode=decode):
                self.assert_hands_over(ring[prefill], ring[decode])
        (ring["shm"],) = servers("shm")
        self.assert_hands_over(ring["decode"], ring["shm"])
        self.assert_hands_over(ring["shm"], ring["decode"])
        used = {re.search(r"Using (\w+) KV cache layout", s.log.read_text())[1] for s in ring.values()}
        self.assertEqual(len(used), 6)

    def test_latent_attention(self):
        self.alone = self.own("latent-alone", model="latent", block_size=16)
        one = self.own("latent", "tcp", model="latent", block_size=16, settings={"cache_form": ""})
        two = self.own("latent-tp2", "tcp", model="latent", block_size=16, tp=2)
        for length in (17, 100):
            self.assert_hands_over(one, two, length)
            self.assert_hands_over(two, one, length)

    @unittest.skipIf(OPAQUE, "CPU_ATTN rearranges its blocks")
    def test_between_unequal_block_sizes(self):
        large, small = servers("large-blocks", "decode")
        self.check(large, small, "tcp")
        self.check(small, large, "tcp")

    def test_from_two_ranks_to_one_and_back(self):
        two, one = servers("tp2", "decode")
        self.check(two, one, "tcp")
        self.check(one, two, "tcp")

    def test_a_cached_prefix_is_joined_to_what_is_pulled(self):
        prefill, decode = servers("tcp", "decode")
        tokens = prompt(129)
        decode.complete(tokens[:70])
        for _ in ("partly cached", "wholly cached"):
            self.assert_right(decode.complete(tokens, prefill.prefill(tokens)), tokens, run=1)
        self.assert_nothing_held(prefill, decode)

    def test_more_requests_at_once_than_the_pools_hold(self):
        prefill, decode = servers("shm", "decode")
        shared = prompt(40)
        prompts = [shared + prompt(300) for _ in range(12)]
        with concurrent.futures.ThreadPoolExecutor(len(prompts)) as threads:
            completions = list(threads.map(lambda t: decode.complete(t, prefill.prefill(t)), prompts))
        for completion, tokens in zip(completions, prompts):
            self.assert_right(completion, tokens, run=1)
        self.assert_nothing_held(prefill, decode)

    def test_a_prompt_that_is_longer_than_either_pool(self):
        self.assert_hands_over(*servers("tp2", "decode"), 1500)

    def test_a_request_queued_for_longer_than_its_lease_keeps_it(self):
        prefill, decode = servers("tcp", "decode")
        tokens = prompt()
        # Enough long requests to keep the batch full, so that vLLM never looks at the one behind.
        ahead = [decode.send(prompt(2), max_tokens=900) for _ in range(80)]
        wait_for(lambda: decode.metric("num_requests_waiting") > 60, "the queue to fill")
        queued = decode.send(tokens, prefill.prefill(tokens))
        time.sleep(1.5 * LEASE_SECONDS)
        self.assertEqual(decode.status()["live"]["holds"], 1)
        for connection in ahead:
            connection.close()
        self.assert_right(decode.receive(queued), tokens, run=1)

    def test_the_tickets_of_one_prompt_do_nothing_for_another(self):
        prefill, decode = servers("tcp", "decode")
        tokens, other = prompt(), prompt()
        params = prefill.prefill(tokens)
        self.assert_right(decode.complete(other, params), other, run=len(other))
        self.assert_right(decode.complete(tokens, params), tokens, run=1)
