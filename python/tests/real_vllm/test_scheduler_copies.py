"""Copies that finish late, and transfers in parts, under vLLM's own scheduler stepped by hand."""

import concurrent.futures
import contextlib
import itertools
import random
import threading
import time
from unittest import mock

from vllm.v1.request import RequestStatus

from kvhaul._engine import cuts
from kvhaul._engine.staging import Staging
from tests.device import long_step
from tests.real_vllm import test_scheduler_groups as hybrids
from tests.real_vllm.engines import IMPATIENT, PREFILL, EngineCase, client, prompt
from tests.real_vllm.stepped import DENSE, answer
from tests.support import TIMEOUT, inside, tampered, wait_for


class CopiesCase(EngineCase):
    @contextlib.contextmanager
    def stuck(self, name, after=0):
        """Holds up Staging's method of that name, but for its first calls. Yields whether one is held."""
        reached, free, calls, copy = (
            threading.Event(),
            threading.Event(),
            itertools.count(),
            getattr(Staging, name),
        )

        def late(*arguments):
            if next(calls) >= after:
                reached.set()
                assert free.wait(TIMEOUT)
            copy(*arguments)

        for engine in self.engines:
            engine.prompt_copies = False
        with mock.patch.object(Staging, name, late):
            try:
                yield reached.is_set
            finally:
                free.set()

    def settle(self):
        """Lets all happen that does not wait for a copy."""
        for _, engine in itertools.product(range(5), self.engines):
            engine.step()
            for worker in engine.workers:
                worker._worker._thread.flush()

    def chunks(self, producer, tokens, count):
        request = producer.add(tokens, PREFILL)
        for _ in range(count):
            producer.step()
        return request

    def assert_read(self, consumer, request):
        self.assert_right(consumer.add(list(request.prompt_token_ids), self.complete(request).params), 1)
        self.assert_nothing_held()


class LateCopies(CopiesCase):
    def test_each_part_is_staged_once_and_in_the_step_that_completes_it(self):
        producer, consumer = self.engine(chunk=10), self.engine()
        with mock.patch.object(Staging, "store", autospec=True, side_effect=Staging.store) as store:
            request = producer.add(prompt(35), PREFILL)
            for parts in (1, 2, 3, 5):
                producer.step()
                self.assertEqual(store.call_count, parts)
            self.assert_read(consumer, request)
        self.assertEqual(
            [call.args[3] for call in store.call_args_list], [[0, 1], [2, 3], [4, 5], [6, 7], [8]]
        )

    def test_the_engine_goes_on_and_keeps_the_blocks_until_they_are_staged(self):
        producer, consumer = self.engine(), self.engine()
        with self.stuck("store") as reached:
            request = self.complete(producer.add(prompt(), PREFILL))
            self.run_until(reached, "the copy")
            self.assert_right(producer.add(prompt(5)), 5)
            self.settle()
            self.assertIn(request.request_id, producer.requests)
        self.assert_read(consumer, request)

    def test_an_aborted_prefill_keeps_its_blocks_and_slots_until_its_copy_is_over(self):
        producer = self.engine(chunk=8)
        with self.stuck("store") as reached:
            request = self.chunks(producer, prompt(60), 2)
            wait_for(reached, "the copy")
            producer.abort(request)
            self.settle()
            self.assertIn(request.request_id, producer.requests)
            self.assertFalse(producer.workers[0]._worker._context.pool.is_unused)
        self.assert_nothing_held()

    def test_the_step_that_reuses_a_preempted_prefills_blocks_waits_for_their_copy(self):
        producer, consumer = self.engine(chunk=8), self.engine()
        with concurrent.futures.ThreadPoolExecutor(1) as apart, self.stuck("store") as reached:
            request = self.chunks(producer, prompt(60), 3)
            wait_for(reached, "the copy")
            producer.scheduler.running.remove(request)
            producer.scheduler._preempt_request(request, 0)
            step = apart.submit(producer.step)
            self.assertRaises(TimeoutError, step.result, 0.2)
        self.assert_read(consumer, request)

    def test_chunks_that_vllm_computes_again_are_staged_anew(self):
        """It does so if another connector's load into them has failed."""
        producer, consumer = self.engine(chunk=8), self.engine()
        request = producer.add(prompt(60), PREFILL)
        with mock.patch.object(Staging, "store"):  # So what is staged now is wrong.
            for _ in range(3):
                producer.step()
        request.num_computed_tokens = 0
        self.assert_read(consumer, request)

    def test_chunks_that_went_to_a_dead_sidecar_are_staged_anew(self):
        producer, consumer = self.engine(chunk=8), self.engine()
        request = self.chunks(producer, prompt(60), 4)
        client(producer).restart()
        client(producer).arena(TIMEOUT)
        self.assert_read(consumer, request)

    def test_a_chunk_whose_copy_failed_is_staged_anew(self):
        producer, consumer = self.engine(chunk=8), self.engine()
        request = self.chunks(producer, prompt(60), 2)
        with mock.patch.object(Staging, "store", side_effect=MemoryError) as store:
            producer.step()
        store.assert_called_once()
        for _ in range(2):  # The scheduler hears of it.
            producer.step()
        self.assert_read(consumer, request)

    def test_a_sidecar_that_dies_under_the_last_copy_offers_nothing(self):
        producer, consumer = self.engine(), self.engine(**IMPATIENT)
        with self.stuck("store") as reached:
            request = self.complete(producer.add(prompt(), PREFILL))
            self.run_until(reached, "the copy")
            client(producer).restart()
            client(producer).arena(TIMEOUT)
        self.assert_right(consumer.add(list(request.prompt_token_ids), request.params), 22)
        self.assert_nothing_held()

    def test_an_aborted_decode_keeps_its_blocks_and_slots_until_its_copy_is_over(self):
        producer, consumer = self.engine(), self.engine()
        tokens = prompt()
        params = self.prefill(producer, tokens)
        with self.stuck("load") as reached:
            request = consumer.add(tokens, params)
            self.run_until(reached, "the copy")
            self.settle()
            self.assertEqual(request.status, RequestStatus.WAITING_FOR_REMOTE_KVS)
            consumer.abort(request)
            self.settle()
            self.assertIn(request.request_id, consumer.requests)
            self.assertFalse(consumer.workers[0]._worker._context.pool.is_unused)
        self.assert_nothing_held()

    def test_what_has_arrived_is_loaded_even_if_the_sidecar_dies_meanwhile(self):
        producer, consumer = self.engine(), self.engine()
        tokens = prompt()
        params = self.prefill(producer, tokens)
        with self.stuck("load") as reached:
            request = consumer.add(tokens, params)
            self.run_until(reached, "the copy")
            client(consumer).restart()
        self.assert_right(request, 1)
        self.assert_nothing_held()


class LateCopiesWithOverlap(LateCopies):
    overlap = True


class LateCopiesOnADevice(LateCopies):
    overlap = on_device = True

    def test_a_handover_waits_for_no_step_after_the_prompts_own(self):
        producer, consumer, tokens = self.engine(), self.engine(), prompt()
        producer.prompt_copies = consumer.prompt_copies = False
        request = producer.add(tokens, PREFILL)
        producer.step()
        producer.add(prompt())
        with producer.stream, long_step():
            producer.step()  # It is queued, and the first one's result is seen.
            self.engines.remove(producer)
            self.assert_right(consumer.add(tokens, request.params), 1)

    def test_the_cache_is_not_unmapped_under_a_copy(self):
        producer = self.engine()
        with concurrent.futures.ThreadPoolExecutor(1) as apart, self.stuck("store") as reached:
            self.complete(producer.add(prompt(200), PREFILL))
            wait_for(reached, "the copy")
            unmapping = apart.submit(producer.workers[0].unregister_kv_caches)
            self.assertRaises(TimeoutError, unmapping.result, 0.2)
        self.assertEqual(producer.workers[0]._worker._context.pool.refused, {}, "no copy is still to come")
        self.assert_nothing_held()


class InParts(CopiesCase):
    def setUp(self):
        super().setUp()
        self.enterContext(mock.patch.object(cuts, "PART_TOKENS", 4))

    def test_any_length_and_cached_prefix_between_unequal_blocks_ranks_and_stages(self):
        for model in (DENSE, hybrids.WINDOWS, hybrids.STATES, hybrids.SPARSE):
            self.engines, size = [], 4 if model is hybrids.SPARSE else 8  # Its blocks move whole.
            one = self.engine(model, pool_tokens=16)
            two = self.engine(model, block_size=size, tp=2, stages=[] if model is DENSE else [1])
            for length, pair in itertools.product((5, 8, 9, 22, 33, 61), itertools.permutations((one, two))):
                for cached in (0, length // 2):
                    tokens = prompt(length)
                    if cached:
                        self.complete(pair[1].add(tokens[:cached]))
                    params = self.prefill(pair[0], tokens)
                    self.assert_right(pair[1].add(tokens, params), 1)
            self.assert_nothing_held()

    def test_the_first_parts_are_loaded_while_the_last_is_staged(self):
        producer, consumer = self.engine(), self.engine()
        with (
            self.stuck("store", after=2),
            mock.patch.object(Staging, "load", autospec=True, side_effect=Staging.load) as load,
        ):
            tokens = prompt(13)
            request = consumer.add(tokens, self.prefill(producer, tokens))
            self.run_until(lambda: sum(len(call.args[2]) for call in load.call_args_list) == 2, "two parts")
            self.settle()
            self.assertEqual(request.status, RequestStatus.WAITING_FOR_REMOTE_KVS)
        self.assert_right(request, 1)
        self.assert_nothing_held()

    def test_a_part_that_is_missing_spoils_the_whole(self):
        producer, consumer = self.engine(), self.engine(**IMPATIENT)
        tokens = prompt()
        params = self.prefill(producer, tokens)
        wait_for(lambda: len(client(producer).requests()) == 7, "all parts to be on offer")
        client(producer).cancel(client(producer).requests()[3]["id"])
        self.assert_right(consumer.add(tokens, params), len(tokens))
        self.assert_right(consumer.add(tokens), len(tokens) % 4)

    def test_a_rejection_frees_every_part(self):
        producer, consumer = self.engine(), self.engine()
        consumer.reject(self.prefill(producer, prompt()))
        self.assert_nothing_held()

    def test_cuts_that_were_changed_on_the_way_never_give_wrong_kv(self):
        producer, consumer = self.engine(pool_tokens=512), self.engine(policy="recompute", **IMPATIENT)
        for changed in ([], [4], [8, 0], [4, 1], [0, 0], [4, -1], [True, 0], "4", [2**63, 0], [4, 2**63]):
            tokens = prompt()
            params = self.prefill(producer, tokens)
            self.assertEqual(inside(params)["cuts"], [4, 0])
            params = tampered(params, cuts=changed)
            self.assert_right(consumer.add(tokens, params), len(tokens))

    def test_a_storm_of_aborts_with_copies_of_any_speed(self):
        producer, consumer = self.engine(chunk=8, tp=2), self.engine(block_size=8, policy="recompute")
        producer.prompt_copies = consumer.prompt_copies = False
        dice, right = random.Random(1), 0

        def slowly(copy):
            return lambda *arguments: (time.sleep(random.random() / 300), copy(*arguments))

        with mock.patch.multiple(Staging, store=slowly(Staging.store), load=slowly(Staging.load)):
            for _ in range(60):
                tokens = prompt(dice.randint(2, 40))
                request = self.chunks(producer, tokens, dice.randrange(4))
                if dice.random() < 0.3 and not request.finished:
                    producer.abort(request)
                    continue
                request = consumer.add(tokens, self.complete(request).params)
                if dice.random() < 0.5:
                    self.assert_right(request, 1)
                    right += 1
                for _ in range(dice.randrange(8)):
                    consumer.step()
                consumer.abort(request)
                self.assertIn(request.token, (None, answer(tokens)))
            self.assert_nothing_held()
        self.assertGreater(right, 10)
