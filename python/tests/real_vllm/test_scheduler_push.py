"""Requests that a router sends to both servers at once, under vLLM's own scheduler stepped by hand."""

import itertools
import random
import secrets
import tempfile
import time
from types import SimpleNamespace as Fields
from unittest import mock

from vllm.lora.request import LoRARequest
from vllm.v1.request import RequestStatus

from kvhaul._engine.staging import Staging
from tests.real_vllm import test_scheduler_groups as hybrids
from tests.real_vllm.engines import IMPATIENT, PREFILL, EngineCase, client, prompt
from tests.real_vllm.layers import BLOCKS
from tests.real_vllm.stepped import DENSE, answer

PUSH = {"transfer_mode": "push"}


class Dispatch:
    """One request, as vllm-router sends it."""

    def __init__(self, identity, tokens):
        self.tokens, self._name = tokens, secrets.token_hex(16)
        kept = {key: identity[key] for key in ("remote_engine_id", "remote_host", "remote_port")}
        self.params = {"do_remote_prefill": True, "remote_request_id": self._name, **kept}

    def send(self, engine, params, sample="", **options):
        id = f"{sample}cmpl-{self._name}-0-{secrets.token_hex(4)}"
        return engine.add(self.tokens, params, id=id, **options)

    def prefill(self, engine, **options):
        return self.send(engine, PREFILL, **options)

    def decode(self, engine, **options):
        return self.send(engine, self.params, **options)


class Together(EngineCase):
    def producer(self, *tables, **options):
        engine = self.engine(*tables, **PUSH, **options)
        self.identity = self.complete(engine.add([1], PREFILL)).params  # Even with nothing to offer.
        return engine

    def dispatch(self, length=40):
        return Dispatch(self.identity, prompt(length))

    def free_blocks(self, engine):
        return engine.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    def test_whichever_server_gets_it_first(self):
        for model in (DENSE, hybrids.WINDOWS, hybrids.STATES):
            self.engines = []
            producer = self.producer(model, chunk=12, pool_tokens=16)
            consumer = self.engine(model, block_size=8, tp=2)
            for length, lead in itertools.product((2, 9, 61), (-3, 0, 2, 20)):
                request = self.dispatch(length)
                first = request.decode(consumer) if lead < 0 else request.prefill(producer)
                for _ in range(abs(lead)):
                    (consumer if lead < 0 else producer).step()
                second = request.prefill(producer) if lead < 0 else request.decode(consumer)
                self.assert_right(first if lead < 0 else second, 1)
            self.assert_nothing_held()

    def test_the_first_chunks_are_loaded_before_the_last_is_computed(self):
        producer, consumer = self.producer(chunk=16), self.engine()
        request = self.dispatch(70)
        prefill, decode = request.prefill(producer), request.decode(consumer)
        with mock.patch.object(Staging, "load", autospec=True, side_effect=Staging.load) as load:
            for _ in range(2):
                producer.step()
            self.engines.remove(producer)
            self.run_until(lambda: load.call_count == 4, "two chunks")
        self.assertEqual(prefill.tokens_run, 32)
        self.engines.append(producer)
        self.assert_right(decode, 1)

    def test_a_router_that_sends_one_after_the_other_and_passes_all_on(self):
        self.assert_hands_over(self.producer(), self.engine())
        self.assert_nothing_held()

    def test_such_a_prefill_may_take_longer_than_a_lease(self):
        producer, consumer = self.producer(chunk=1, timeouts={"start": "60s", "lease": "1s"}), self.engine()
        request = producer.add(tokens := prompt(600), PREFILL)
        while not request.finished:
            producer.step()
            time.sleep(0.003)
        self.assert_right(consumer.add(tokens, request.params), 1)

    def test_samples_share_one_transfer(self):
        producer, consumer = self.producer(), self.engine()
        request = self.dispatch(22)
        decodes = [request.decode(consumer, sample=f"{n}_") for n in range(3)]
        consumer.abort(decodes.pop(0))
        for n in range(3):
            request.prefill(producer, sample=f"{n}_")
        self.assert_right(decodes[0], 1)
        self.assert_right(decodes[1], 22 % 4)
        self.assert_nothing_held()

    def test_the_decoder_has_no_blocks_until_the_prefill_begins_however_long_that_takes(self):
        producer, consumer = (
            self.producer(),
            self.engine(timeouts={"start": "60s", "stall": "1s", "pull": "1s"}),
        )
        producer.admitting, request = False, self.dispatch()
        request.prefill(producer)
        decode = request.decode(consumer)
        self.run_until(
            lambda: any(r["age_ms"] > 3500 for r in client(consumer).requests()), "the time to pass"
        )
        self.assertEqual(self.free_blocks(consumer), BLOCKS - 1)
        producer.admitting = True
        self.assert_right(decode, 1)

    def test_a_prefill_that_never_arrives_is_computed_by_the_decoder(self):
        self.producer()
        consumer = self.engine(timeouts={"start": "60s", "stall": "1s"})
        with self.assertLogs("vllm.kvhaul", "WARNING") as logs:
            self.assert_right(self.dispatch().decode(consumer), 40)
        self.assertRegex("\n".join(logs.output), r"its prefill did not begin: .* \(lease_expired, ")
        self.assert_nothing_held()

    def test_so_at_once_is_one_that_is_aborted_or_preempted_or_whose_server_dies(self):
        consumer = self.engine(policy="recompute")  # Its stall time is longer than this test waits.

        def preempt(producer, request):
            if request.status == RequestStatus.RUNNING:
                producer.scheduler.running.remove(request)
                producer.scheduler._preempt_request(request, 0)
            producer.abort(request)

        def is_waiting(request, has_begun):
            follows = any(each["phase"] == "following" for each in client(consumer).requests())
            return follows and (request.status == RequestStatus.WAITING_FOR_REMOTE_KVS) == has_begun

        for has_begun, stop in itertools.product((False, True), (type(consumer).abort, preempt, None)):
            producer = self.producer(chunk=8)
            request, producer.admitting = self.dispatch(), has_begun
            prefill, decode = request.prefill(producer), request.decode(consumer)
            producer.step()
            self.engines = [consumer]
            self.run_until(lambda r=decode, b=has_begun: is_waiting(r, b), "the decoder to wait")
            if stop:
                stop(producer, prefill)
                self.engines.append(producer)
            else:
                producer.close()
            self.assert_right(decode, 40)
            self.assert_nothing_held()

    def test_an_abort_at_any_step_on_either_side_frees_everything(self):
        options = {"timeouts": {**IMPATIENT["timeouts"], "stall": "2s", "lease": "2s"}}
        producer, consumer = self.producer(chunk=8, tp=2, **options), self.engine(tp=2, **options)
        dice, decodes = random.Random(0), []
        for _ in range(30):
            request = self.dispatch(dice.randint(2, 30))
            sides = [(producer, request.prefill(producer)), (consumer, request.decode(consumer))]
            for _, (engine, _) in itertools.product(range(dice.randrange(6)), sides):
                engine.step()
            engine, victim = dice.choice(sides)
            engine.abort(victim)
            decodes.append(sides[1][1])
        for decode in map(self.complete, decodes):
            self.assertIn(decode.token, (None, answer(list(decode.prompt_token_ids))))
            self.assertNotEqual(decode.status, RequestStatus.FINISHED_ERROR)
        self.assert_nothing_held()

    def test_two_prompts_that_each_fill_a_cache_and_come_in_opposite_orders(self):
        producer, consumer = self.producer(pool_tokens=16), self.engine(pool_tokens=16)
        requests = [self.dispatch(BLOCKS * 4 * 2 // 3) for _ in range(2)]
        decodes = [request.decode(consumer) for request in requests]
        consumer.step()
        for request in reversed(requests):
            request.prefill(producer)
        for decode in decodes:
            self.assert_right(decode, 1)
        self.assert_nothing_held()

    def test_other_weights_and_another_adapter_load_nothing(self):
        producer, consumer = self.producer(), self.engine()
        request = self.dispatch(4)
        request.prefill(producer)
        self.assert_right(request.decode(consumer, lora_request=LoRARequest("x", 1, "/x")), 4)
        consumer.connector._scheduler.origins.engine = Fields(
            weight_version="v2", is_asleep=False, is_paused=False
        )
        request = self.dispatch()
        request.prefill(producer)
        self.assert_right(request.decode(consumer), 40)

    def test_an_identity_that_is_not_signed_is_not_dialled(self):
        secret = self.enterContext(tempfile.NamedTemporaryFile(buffering=0))
        secret.write(b"of sixteen bytes or more")
        producer, consumer = self.producer(secret_file=secret.name), self.engine(secret_file=secret.name)
        good = self.identity["remote_engine_id"]
        for forged in ("kvhaul,", "kvhaul,,127.0.0.1:1", good + ",127.0.0.1:1", good + "\n"):
            request = Dispatch({**self.identity, "remote_engine_id": forged}, prompt())
            self.assert_right(request.decode(consumer), 22)
        self.assertEqual(client(consumer).status()["peers"], [])
        (request := self.dispatch()).prefill(producer)
        self.assert_right(request.decode(consumer), 1)


class TogetherOnADevice(Together):
    overlap = on_device = True
