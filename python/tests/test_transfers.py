"""Whole transfers between workers whose caches are on a device, allocated as vLLM and as SGLang do."""

import itertools
import random
import threading
import unittest
import weakref
from unittest import mock

from kvhaul._engine import commands
from tests import device
from tests.support import TIMEOUT, uncollected, wait_for

if device.HAS_TORCH:
    from kvhaul._engine.staging import Staging
    from tests import ranks
    from tests.ranks import Prompt, run_until

OK = {""}


@device.needs_torch
class Case(unittest.TestCase):
    kind = "vllm"

    def engine(self, tokens=16384, **options):
        engine = ranks.Engine(self.kind, device.device(), tokens, **options)
        self.addCleanup(engine.close)
        return engine

    def assert_moved(self, producer, consumer, *prompts):
        """Checks every byte of the consumer's cache, and that nothing is left on either side."""
        engines = producer, consumer
        run_until(lambda: all(e.codes(p) for e in engines for p in prompts), *engines)
        for engine, prompt in itertools.product(engines, prompts):
            self.assertEqual(engine.codes(prompt), OK, engine.outcomes[prompt.id])
        self.assertEqual(consumer.loaded(*prompts), [prompt.tokens for prompt in prompts])
        self.assertTrue(consumer.others_are_untouched())
        run_until(lambda: all(producer.sent[p.id] == producer.tp for p in prompts), producer)
        run_until(lambda: producer.is_idle and consumer.is_idle, *engines)


class Steps(Case):
    def test_a_copy_waits_for_the_step_that_wrote_its_tokens(self):
        producer, consumer, prompt = self.engine(), self.engine(), Prompt(2000)
        forward = producer.prepare(prompt)
        with device.long_step():
            forward()
            producer.lend(prompt, [device.record()])
            consumer.pull(prompt)
            wait_for(lambda: consumer.clients[0].status()["live"]["pulls"] == 4, "a pull of each part")
        self.assert_moved(producer, consumer, prompt)

    def test_and_for_no_later_step_on_either_side(self):
        producer, consumer, prompt, later = self.engine(), self.engine(), Prompt(2000), Prompt(600)
        forward, later_forward = producer.prepare(prompt), producer.prepare(later)
        forward()
        written = device.record()
        with device.long_step():
            later_forward()
            producer.lend(prompt, [written])
            producer.lend(later)
            consumer.pull(prompt)
            run_until(lambda: consumer.codes(prompt) and producer.sent[prompt.id], producer, consumer)
        consumer.pull(later)
        self.assert_moved(producer, consumer, prompt, later)

    def test_a_step_may_take_longer_than_any_timeout(self):
        quick = {"timeouts": {"start": "60s", "stall": "1s", "lease": "1s", "pull": "1s", "drain": "1ms"}}
        producer, consumer, prompt = self.engine(**quick), self.engine(**quick), Prompt(2000)
        forward = producer.prepare(prompt)
        with device.long_step():
            forward()
            producer.lend(prompt)
            consumer.pull(prompt)
            wait_for(lambda: any(r["age_ms"] > 2000 for r in consumer.clients[0].requests()), "2 s to pass")
        self.assert_moved(producer, consumer, prompt)

    def test_a_part_is_loaded_once_it_is_computed(self):
        producer, consumer, prompt = self.engine(), self.engine(), Prompt(1300)
        producer.prepare(prompt)()
        producer.lend(prompt, tokens=16)
        consumer.pull(prompt)
        for tokens, loaded in ((600, 512), (1024, 1024), (1296, 1024)):
            producer.lend(prompt, tokens=tokens)
            wait_for(lambda n=loaded: consumer.loaded(prompt) == [n], f"{loaded} tokens to be loaded")
        producer.lend(prompt)
        self.assert_moved(producer, consumer, prompt)

    def test_a_prompt_of_llama_takes_few_kernels_and_no_blocking_copy(self):
        simulation = device.simulation()
        producer, consumer = (self.engine(8192, model=ranks.LLAMA_8B) for _ in "pc")
        self.assertLessEqual(producer.clients[0].status()["arena_bytes"], 2 << 30)
        producer.prepare(prompt := Prompt(8192))()
        simulation.take_counts()
        producer.lend(prompt)
        run_until(lambda: producer.sent[prompt.id], producer)
        staging = simulation.take_counts()
        consumer.pull(prompt)
        run_until(lambda: consumer.codes(prompt), consumer)
        for counts in (staging, simulation.take_counts()):
            self.assertEqual(counts.blocking_copies, 0)
            self.assertIn(counts.kernels, range(1, 65))
            self.assertIn(counts.queued_copies, range(1, 65))
        self.assert_moved(producer, consumer, prompt)

    def test_a_new_sidecars_arena_is_used_as_the_first_was(self):
        producer, consumer = self.engine(), self.engine()
        for _ in range(2):
            consumer.pull(prompt := producer.prefill(700))
            self.assert_moved(producer, consumer, prompt)
            for client in (*producer.clients, *consumer.clients):
                client.restart()
                client.arena(TIMEOUT)


class StepsOfSGLang(Steps):
    kind = "sglang"


class Window(Case):
    def test_every_token_of_a_prompt_that_is_longer_than_either_pool_moves(self):
        for sizes in ((1024, 1024), (None, 1024), (1024, None)):
            producer, consumer = (self.engine(pool_tokens=size) for size in sizes)
            consumer.pull(prompt := producer.prefill(8000))
            self.assert_moved(producer, consumer, prompt)

    def test_sixteen_long_prompts_in_any_order(self):
        dice = random.Random(0)
        for pool_tokens, at_once, sizes in ((1024, 1, (1, 1)), (1024, 16, (2, 1)), (8192, 3, (2, 2))):
            producer, consumer = (self.engine(16 * 8000, pool_tokens=pool_tokens, tp=tp) for tp in sizes)
            prompts = [producer.prefill(8000) for _ in range(16)]
            for prompt in prompts:
                consumer.hold(prompt)
            waiting, loading = dice.sample(prompts, 16), []
            while waiting:
                consumer.pull(prompt := waiting.pop())
                loading.append(prompt)
                has_room = lambda c=consumer, a=loading, n=at_once: sum(not c.codes(p) for p in a) < n  # noqa: E731
                run_until(has_room, producer, consumer)
            self.assert_moved(producer, consumer, *prompts)

    def test_two_servers_with_full_pools_pull_from_each_other(self):
        one, two = (self.engine(64000, pool_tokens=4096, tp=2) for _ in range(2))
        ones, twos = ([engine.prefill(5000) for _ in range(5)] for engine in (one, two))
        for first, second in zip(ones[::-1], twos[::-1]):
            two.pull(first)
            one.pull(second)
        run_until(lambda: all(one.codes(p) and two.codes(p) for p in ones + twos), one, two)
        self.assertEqual(two.loaded(*ones) + one.loaded(*twos), [5000] * 10)

    def test_pulls_whose_prompts_are_not_computed_keep_out_none_that_is(self):
        producer, consumer = self.engine(40000), self.engine(40000, pool_tokens=4096)
        queued = [Prompt(4000) for _ in range(8)]
        for prompt in queued:
            producer.prepare(prompt)()
            producer.lend(prompt, tokens=1)
            consumer.pull(prompt)
        consumer.pull(prompt := producer.prefill(5000))
        run_until(lambda: consumer.codes(prompt), producer, consumer)
        for each in queued:
            producer.lend(each)
        self.assert_moved(producer, consumer, prompt, *queued)

    def test_cuts_within_the_consumers_blocks(self):
        producer = self.engine()
        for block_size in (24, 700):
            consumer = self.engine(block_size=block_size, pool_tokens=1024, tp=2)
            consumer.pull(prompt := producer.prefill(2222))
            self.assert_moved(producer, consumer, prompt)

    def test_what_the_consumer_has_cached_is_not_staged(self):
        producer, consumer = self.engine(pool_tokens=1024), self.engine()
        with mock.patch.object(Staging, "store", autospec=True, side_effect=Staging.store) as store:
            consumer.pull(prompt := producer.prefill(8000), cached=7200)
            run_until(lambda: producer.codes(prompt) and consumer.codes(prompt), producer, consumer)
        self.assertEqual((producer.codes(prompt), consumer.loaded(prompt)), (OK, [800]))
        staged = sum(len(call.args[3]) for call in store.call_args_list) // len(producer.caches[0])
        self.assertLess(staged * producer.lane.block_size, 2048, "what was staged ahead, and what was needed")

    def test_ranks_with_the_same_cache_each_stage_a_share(self):
        producer, consumer = self.engine(model=ranks.LATENT, tp=4), self.engine(model=ranks.LATENT, tp=2)
        with mock.patch.object(Staging, "store", autospec=True, side_effect=Staging.store) as store:
            consumer.pull(prompt := producer.prefill(8192))
            self.assert_moved(producer, consumer, prompt)
        staged = {}
        for staging, _, _, slots in (call.args for call in store.call_args_list):
            staged[staging] = staged.get(staging, 0) + len(slots) * producer.lane.block_size
        self.assertEqual(list(staged.values()), [2048] * 4)


class WindowOfSGLang(Window):
    kind = "sglang"


class Stopping(Case):
    def test_either_side_hears_at_once_that_the_other_has_given_up(self):
        producer, consumer = self.engine(), self.engine()
        for quitter, codes in (
            (producer, ["cancelled", "lease_expired"]),
            (consumer, ["abandoned", "cancelled"]),
        ):
            producer.prepare(prompt := Prompt(3000))()
            producer.lend(prompt, tokens=1)
            consumer.pull(prompt)
            wait_for(lambda: consumer.clients[0].status()["live"]["pulls"] == 6, "a pull of each part")
            wait_for(lambda: len(producer.clients[0].requests()) == 1, "the call to end")
            quitter.run(commands.Cancel(prompt.id))
            run_until(lambda p=prompt: producer.codes(p) and consumer.codes(p), producer, consumer)
            self.assertEqual([*producer.codes(prompt), *consumer.codes(prompt)], codes)
            run_until(lambda: producer.is_idle and consumer.is_idle, producer, consumer)

    def test_a_copy_that_its_sidecars_death_stopped_does_not_keep_the_arena(self):
        producer, consumer, go_on = self.engine(), self.engine(), threading.Event()
        self.addCleanup(go_on.set)
        (worker,), (client,) = producer.workers, producer.clients
        arena = weakref.ref(client.arena())
        with uncollected():
            worker._copier._thread.submit(lambda: go_on.wait(TIMEOUT))
            lost = producer.prefill(1000)
            worker._copier.flush_waits()
            worker._thread.flush()
            client.restart()
            client.arena(TIMEOUT)
            wait_for(lambda: worker._context.transfers[lost.id]._leases.failure, "the offer to fail")
            go_on.set()
            consumer.pull(prompt := producer.prefill(700))
            self.assert_moved(producer, consumer, prompt)
            self.assertEqual(producer.codes(lost), {"sidecar_lost"})
            wait_for(lambda: not arena(), "the dead sidecar's arena to be freed")

    def test_a_pull_that_is_cancelled_between_landing_and_loading_has_failed(self):
        producer, consumer, go_on = self.engine(), self.engine(), threading.Event()
        self.addCleanup(go_on.set)
        (worker,) = consumer.workers
        worker._copier._thread.submit(lambda: go_on.wait(TIMEOUT))
        consumer.pull(prompt := producer.prefill(1000))
        run_until(
            lambda: producer.codes(prompt) and not worker._context.transfers[prompt.id]._leases.live, producer
        )
        worker.cancel(prompt.id)
        worker._thread.flush()
        go_on.set()
        run_until(lambda: consumer.codes(prompt), consumer)
        self.assertEqual((consumer.codes(prompt), consumer.loaded(prompt)), ({"cancelled"}, [0]))

    def test_after_a_fence_no_copy_runs_even_if_the_cancel_is_held_up(self):
        producer, calls = self.engine(), []
        (worker,) = producer.workers
        began, go_on, thaw = (threading.Event() for _ in range(3))
        self.addCleanup(thaw.set)

        def store(*_):
            began.set()
            go_on.wait(TIMEOUT)
            calls.append("copied")

        with mock.patch.object(Staging, "store", store):
            prompt = producer.prefill(1500)  # Three copies.
            began.wait(TIMEOUT)
            worker._post(lambda: thaw.wait(TIMEOUT))  # As a call to a frozen sidecar would.
            fencing = threading.Thread(target=lambda: (worker.fence(prompt.id), calls.append("fenced")))
            fencing.start()
            wait_for(lambda: worker._context.fenced, "the fence to begin")
            go_on.set()
            fencing.join(TIMEOUT)
            thaw.set()
            run_until(lambda: producer.codes(prompt), producer)
        self.assertEqual((calls, producer.codes(prompt)), (["copied", "fenced"], {"cancelled"}))

    def test_the_cache_may_be_freed_once_all_is_fenced(self):
        """The simulated device would end the process if a copy touched it afterwards."""
        device.simulation()
        producer, consumer = self.engine(pool_tokens=1024), self.engine()
        prompt = producer.prefill(8000)
        consumer.pull(prompt)
        run_until(lambda: consumer.loaded(prompt)[0], producer)
        producer.workers[0].fence_all()
        for layer in producer.caches[0]["kv"]:
            layer.untyped_storage()._swap_data_ptr_(layer.new_empty(0).untyped_storage())
        run_until(lambda: producer.codes(prompt) and consumer.codes(prompt), producer, consumer)
        self.assertEqual(consumer.codes(prompt), {"lease_expired"})
