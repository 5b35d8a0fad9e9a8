"""The connector under vLLM's own scheduler, stepped by hand to bring about what is rare on servers."""

import itertools
import random
from types import SimpleNamespace as Fields
from unittest import mock

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.lora.request import LoRARequest
from vllm.v1.request import RequestStatus

from kvhaul import Event, Refused, StartError
from kvhaul._engine.staging import Staging
from kvhaul.vllm import KvhaulConnector
from tests.real_vllm.engines import IMPATIENT, PREFILL, EngineCase, client, prompt
from tests.real_vllm.layers import BLOCKS, cache_config, cache_group
from tests.real_vllm.stepped import DENSE, answer, vllm_config
from tests.support import TIMEOUT, frozen, inside, kill, plugin_pid, sidecar_pid, tampered, wait_for


class HandingOver(EngineCase):
    def test_any_length_between_unequal_blocks_and_ranks(self):
        one, two = self.engine(block_size=4), self.engine(block_size=8, tp=2)
        for length in (1, 2, 4, 5, 8, 9, 17, 22, 65):
            with self.subTest(length):
                self.assert_hands_over(one, two, length)
                self.assert_hands_over(two, one, length)
        self.assert_nothing_held()

    def test_a_cached_prefix_is_not_pulled(self):
        producer, consumer = self.engine(), self.engine()
        tokens = prompt(25)
        self.complete(consumer.add(tokens[:9]))
        with self.assertLogs("vllm.kvhaul", "DEBUG") as logs:
            self.assert_right(consumer.add(tokens, self.prefill(producer, tokens)), 1)
            self.assert_right(consumer.add(tokens, self.prefill(producer, tokens)), 1)
            self.assert_nothing_held()
        self.assertNotIn("failed", "\n".join(logs.output), "an offer that is not needed ends ok")
        pulled = [record.args[0] for record in logs.records if record.msg.startswith("pulled")]
        self.assertEqual(pulled, [(24 - 8) * 2 * 2 * 2 * 4])  # Tokens, heads, K and V, values, bytes.

    def test_a_queued_request_holds_its_lease(self):
        producer, consumer = self.engine(), self.engine()
        tokens = prompt()
        consumer.admitting = False
        request = consumer.add(tokens, self.prefill(producer, tokens))
        consumer.step()
        producer.step()
        self.assertEqual(client(consumer).status()["live"], {"offers": 0, "holds": 1, "pulls": 0})
        self.run_until(lambda: not producer.requests, "the blocks of an offer that is staged to be freed")
        consumer.admitting = True
        self.assert_right(request, 1)

    def test_samples_that_share_a_lease_do_not_fail_each_other(self):
        producer, consumer = self.engine(), self.engine()
        tokens = prompt()
        params = self.prefill(producer, tokens)
        first, second = consumer.add(tokens, params), consumer.add(tokens, params)
        self.assert_right(first, 1)
        self.assert_right(second, len(tokens) % 4)
        self.assert_nothing_held()

    def test_a_sample_goes_on_if_the_one_with_the_lease_is_aborted(self):
        producer, consumer = self.engine(), self.engine()
        tokens = prompt()
        params = self.prefill(producer, tokens)
        with frozen(plugin_pid(client(producer).status())):
            first, second = self.start_pull(consumer, tokens, params), consumer.add(tokens, params)
            consumer.step()
            consumer.abort(first)
            self.assert_right(second, len(tokens))
        self.assert_nothing_held()

    def test_a_spent_offer_is_recomputed_whatever_the_policy_and_the_prefix_cache_stays_clean(self):
        producer, first, repeats = self.engine(), self.engine(), []
        for policy, tp in (("fail", 1), ("fail", 2), ("recompute", 2)):
            second = self.engine(policy=policy, tp=tp, **IMPATIENT)
            for cached in (0, 8):
                tokens = prompt()
                params = self.prefill(producer, tokens)
                self.assert_right(first.add(tokens, params), 1)
                self.complete(second.add(tokens[: cached + 1]))
                repeats.append((second, tokens, cached, second.add(tokens, params)))
        for second, tokens, cached, request in repeats:
            self.assert_right(request, len(tokens) - cached)
            self.assert_right(second.add(tokens), len(tokens) % 4)
        self.assert_nothing_held()

    def test_one_rank_of_two_finds_its_share_taken(self):
        producer, rival, consumer = self.engine(), self.engine(tp=2), self.engine(tp=2, **IMPATIENT)
        tokens = prompt()
        params = self.prefill(producer, tokens)
        tickets = [{"address": inside(params)["addresses"][0], "key": inside(params)["key"]}]
        client(rival, 1)._on_events(lambda: None)  # Or its worker would take the event.
        client(rival, 1).hold("rival", tickets)
        client(rival, 1).watch("watch", "rival")
        self.assertTrue(client(rival, 1).events(TIMEOUT)[0].ok)
        self.assert_right(consumer.add(tokens, params), len(tokens))
        client(rival, 1).cancel("rival")
        self.assert_nothing_held()

    def test_samples_share_an_offer_while_it_lasts(self):
        producer, consumer = self.engine(), self.engine()
        tokens = prompt(40)
        together = [producer.add(tokens, PREFILL, id=f"{n}_parent") for n in range(3)]
        producer.abort(together.pop(0))
        params = [self.complete(request).params["kvhaul"] for request in together]
        params.append(self.complete(producer.add(tokens, PREFILL, id="3_parent")).params["kvhaul"])
        self.assertEqual(params, params[:1] * 3)
        self.assert_right(consumer.add(tokens, together[0].params), 1)
        self.assert_nothing_held()

        late = self.complete(producer.add(tokens, PREFILL, id="4_parent"))
        other = self.complete(producer.add(prompt(9), PREFILL, id="5_parent"))
        self.assertNotEqual(late.params["kvhaul"], params[0])
        for request in (late, other):
            self.assert_right(self.engine().add(list(request.prompt_token_ids), request.params), 1)
        self.assert_nothing_held()

    def test_roles_are_kept_to(self):
        producer, consumer = self.engine(role="kv_producer"), self.engine(role="kv_consumer")
        self.assertEqual(inside(self.prefill(consumer, prompt()))["no_offer"], "wrong_role")
        self.assert_hands_over(producer, consumer)


class SmallPools(EngineCase):
    def test_all_of_a_prompt_that_is_longer_than_a_pool_is_moved(self):
        small, large = self.engine(pool_tokens=12, chunk=20), self.engine(block_size=8, tp=2)
        self.assert_hands_over(small, large, 150)
        self.assert_hands_over(large, small, 150)
        self.assert_nothing_held()

    def test_prompts_wait_in_their_blocks_and_are_pulled_in_any_order(self):
        producer, consumer = self.engine(pool_tokens=32, tp=2), self.engine(pool_tokens=16)
        prompts = [prompt(55) for _ in range(16)]
        handoffs = [(tokens, self.prefill(producer, tokens)) for tokens in prompts]
        self.assertEqual(len(producer.requests), 16)
        random.Random(0).shuffle(handoffs)
        for tokens, params in handoffs[:4]:
            self.assert_right(consumer.add(tokens, params), 1)
        for request in list(itertools.starmap(consumer.add, handoffs[4:])):
            self.assert_right(request, 1)
        self.assert_nothing_held()

    def test_a_rank_that_fails_does_not_leave_the_others_waiting_for_room(self):
        producer, consumer = self.engine(pool_tokens=1), self.engine(tp=2, policy="recompute")
        tokens = prompt(150)
        with mock.patch.object(client(consumer, 1), "pull", side_effect=Refused("busy", "")):
            self.assert_right(consumer.add(tokens, self.prefill(producer, tokens)), len(tokens))
        self.assert_nothing_held()

    def test_two_servers_whose_caches_are_full_of_offers_for_each_other(self):
        pair = [self.engine(pool_tokens=16, timeouts={"start": "60s", "stall": "1s"}) for _ in range(2)]
        prompts = [prompt(BLOCKS * 3), prompt(BLOCKS * 3)]
        handoffs = list(map(self.prefill, pair, prompts))
        for request in list(map(type(pair[0]).add, reversed(pair), prompts, handoffs)):
            self.assertEqual(self.complete(request).token, answer(list(request.prompt_token_ids)))

    def test_a_pause_does_not_wait_long_for_a_decoder_that_only_holds(self):
        producer, consumer = self.engine(timeouts={"start": "60s", "stall": "1s"}), self.engine()
        tokens, consumer.admitting = prompt(200), False
        request = consumer.add(tokens, self.prefill(producer, tokens))
        origins = producer.connector._scheduler.origins
        origins.engine = Fields(weight_version="", is_asleep=False, is_paused=True)
        self.run_until(lambda: not producer.requests, "the blocks to be freed")
        consumer.admitting = True
        self.assert_right(request, len(tokens))

    def test_a_handover_that_has_begun_outlasts_a_drain_of_both_sidecars(self):
        producer, consumer = self.engine(pool_tokens=16), self.engine(pool_tokens=16)
        tokens, consumer.admitting = prompt(100), False
        request = consumer.add(tokens, self.prefill(producer, tokens))
        self.run_until(lambda: client(consumer).requests(), "the hold")
        for engine in self.engines:
            client(engine).drain()
        consumer.admitting = True
        self.assert_right(request, 1)

    def test_the_size_is_logged(self):
        with self.assertLogs("vllm.kvhaul") as logs:
            self.engine()
        self.assertRegex("\n".join(logs.output), r"the staging pool takes \d+ MiB, in blocks: 16 of kv")


class FailedPulls(EngineCase):
    def test_the_policy_decides_and_the_prefix_cache_stays_clean(self):
        for policy in ("fail", "recompute"):
            with self.subTest(policy):
                producer, consumer = self.engine(model="another", block_size=8), self.engine(policy=policy)
                tokens = prompt()
                self.complete(consumer.add(tokens[:5]))
                with self.assertLogs("vllm.kvhaul", "WARNING") as logs:
                    request = self.complete(consumer.add(tokens, self.prefill(producer, tokens)))
                self.assertRegex("\n".join(logs.output), "incompatible.*another")
                if policy == "fail":
                    self.assertEqual((request.status, request.token), (RequestStatus.FINISHED_ERROR, None))
                else:
                    self.assert_right(request, len(tokens) - 4)
                self.assertEqual(self.complete(consumer.add(tokens)).token, answer(tokens))
                self.assert_nothing_held()

    def test_one_rank_of_two_loses_its_sidecar(self):
        for policy in ("fail", "recompute"):
            with self.subTest(policy):
                producer, consumer = self.engine(), self.engine(tp=2, policy=policy)
                self.assert_hands_over(producer, consumer)
                tokens = prompt()
                params = self.prefill(producer, tokens)
                with frozen(plugin_pid(client(producer).status())):
                    request = self.start_pull(consumer, tokens, params)
                    kill(sidecar_pid(client(consumer, 1).status()))
                    self.run_until(lambda c=consumer: c.reports or not c.requests, "that rank to report")
                if policy == "fail":
                    self.assertEqual(self.complete(request).status, RequestStatus.FINISHED_ERROR)
                else:
                    self.assert_right(request, len(tokens))
                client(consumer, 1).arena(TIMEOUT)
                self.assert_hands_over(producer, consumer)

    def test_a_producer_is_found_again_after_its_sidecar_dies(self):
        producer, consumer = self.engine(), self.engine(policy="recompute")
        tokens = prompt()
        consumer.admitting = False
        request = consumer.add(tokens, self.prefill(producer, tokens))
        self.run_until(lambda: client(consumer).status()["peers"], "the hello")
        client(producer).restart()
        client(producer).arena(TIMEOUT)
        consumer.admitting = True
        self.assert_right(request, len(tokens))
        self.assert_hands_over(producer, consumer)
        self.assert_nothing_held()

    def test_the_first_cause_is_logged_when_the_hold_fails_just_before_the_pull(self):
        producer, consumer = self.engine(), self.engine()
        tokens = prompt()
        params = self.prefill(producer, tokens)
        self.engines.remove(producer)
        producer.close()
        pull = client(consumer).pull

        def pull_late(id, *arguments, **options):
            wait_for(lambda: client(consumer)._ledger.has_ended(id.partition("/")[0]), "the hold to fail")
            pull(id, *arguments, **options)

        with mock.patch.object(client(consumer), "pull", pull_late), self.assertLogs("vllm.kvhaul") as logs:
            self.assertEqual(self.complete(consumer.add(tokens, params)).status, RequestStatus.FINISHED_ERROR)
        self.assertRegex("\n".join(logs.output), "the pull of .* failed: peer_lost")
        self.assert_nothing_held()

    def test_a_copy_that_fails_is_a_failed_load(self):
        producer, consumer = self.engine(), self.engine(policy="recompute")
        tokens = prompt()
        with mock.patch.object(Staging, "load", side_effect=MemoryError):
            self.assert_right(consumer.add(tokens, self.prefill(producer, tokens)), len(tokens))
        self.assert_nothing_held()

    def test_a_lease_is_let_go_even_if_its_release_is_refused(self):
        producer, consumer = self.engine(), self.engine()
        tokens = prompt(5)
        self.complete(consumer.add(tokens))
        with mock.patch.object(client(consumer), "pull", side_effect=Refused("busy", "")):
            self.assert_right(consumer.add(tokens, self.prefill(producer, tokens)), 1)
        self.assert_nothing_held()

    def test_unfenced_slots_are_reused_only_in_a_new_arena(self):
        engine = self.engine()
        old = client(engine).arena()
        with mock.patch.object(
            client(engine), "events", return_value=[Event("p", "pull", False, "unfenced")]
        ):
            client(engine)._ledger.on_events()
            engine.step()
        self.assertNotEqual(client(engine).arena(TIMEOUT).incarnation, old.incarnation)


class Aborts(EngineCase):
    def test_an_abort_at_any_step_on_either_side_frees_everything(self):
        producer, consumer = self.engine(tp=2), self.engine(tp=2, block_size=8)
        dice = random.Random(1)
        for _ in range(40):
            tokens = prompt(dice.randint(2, 12))
            request = producer.add(tokens, PREFILL)
            if dice.random() < 0.2:
                producer.abort(request)
                continue
            self.complete(request)
            producer.step()
            consumer.admitting = dice.random() < 0.8
            request = consumer.add(tokens, request.params)
            for _ in range(dice.randrange(5)):
                consumer.step()
            consumer.abort(request)
            self.assertIn(request.token, (None, answer(tokens)))
        consumer.admitting = True
        self.assert_nothing_held()
        self.assert_hands_over(producer, consumer)

    def test_an_abort_in_mid_transfer_frees_the_blocks_at_once_and_nothing_writes_them_later(self):
        producer, consumer = self.engine(), self.engine()
        self.assert_hands_over(producer, consumer)
        tokens = prompt()
        params = self.prefill(producer, tokens)
        with frozen(plugin_pid(client(producer).status())):
            request = self.start_pull(consumer, tokens, params)
            cache = consumer.caches[0]["layers.0"].view(torch.uint8)
            before = cache.clone()
            consumer.abort(request)
            for _ in range(1 + self.overlap):
                consumer.step()
            self.assertEqual(consumer.requests, {})
        self.assert_nothing_held()
        self.assertTrue(cache.equal(before))

    def test_a_request_rejected_before_admission_frees_its_lease(self):
        producer, consumer = self.engine(), self.engine(tp=2)
        consumer.reject(self.prefill(producer, prompt()))
        self.assert_nothing_held()

    def test_only_a_rejection_frees_a_lease_without_its_prompt_and_not_one_in_use(self):
        producer, consumer = self.engine(), self.engine()
        tokens = prompt()
        params = self.prefill(producer, tokens)
        consumer.abort(consumer.add([0], params))
        consumer.reject(tampered(params, key=[]))
        consumer.step()
        request = consumer.add(tokens, params)
        consumer.reject(params)
        self.assert_right(request, 1)
        self.assert_nothing_held()


class UntrustedParameters(EngineCase):
    def test_nonsense_is_ignored(self):
        producer, consumer = self.engine(), self.engine()
        tokens = prompt(3)
        good = self.prefill(producer, tokens)
        cases = [
            {"do_remote_prefill": True},
            *({"kvhaul": junk} for junk in (7, None, "{", "[]", "[" * 10**5)),
        ]
        for name in inside(good):
            for value in (None, True, -1, 10**18, 2.5, "", "\ud800", [], [7], {}):
                cases.append(tampered(good, **{name: value}))
        for params in cases:
            with self.subTest(params):
                self.assert_right(consumer.add(tokens, params), len(tokens))
        self.assert_right(consumer.add(tokens, good), 1)
        self.assert_nothing_held()

    def test_a_malformed_address_is_recomputed(self):
        producer, consumer = self.engine(), self.engine()
        tokens = prompt(3)
        good = self.prefill(producer, tokens)
        bad = [
            "127.0.0.1",
            ":1",
            "127.0.0.1:0",
            "127.0.0.1:65536",
            "127.0.0.1:1\n",
            "::1:1",
            "[:::]:1",
            "a b:1",
        ]
        for addresses in [*([address] for address in bad), inside(good)["addresses"] * 129]:
            with self.subTest(addresses[0]):
                params = tampered(good, addresses=addresses)
                self.assert_right(consumer.add(tokens, params), len(tokens))
        self.assert_right(consumer.add(tokens, good), 1)

    def test_a_pull_that_the_sidecar_refuses_fails_the_request_alone(self):
        producer, consumer = self.engine(), self.engine()
        tokens = prompt()
        with (
            mock.patch.object(client(consumer), "pull", side_effect=Refused("invalid", "no")),
            self.assertLogs("vllm.kvhaul") as logs,
        ):
            request = self.complete(consumer.add(tokens, self.prefill(producer, tokens)))
        self.assertRegex("\n".join(logs.output), "failed: invalid: no")
        self.assertEqual(request.status, RequestStatus.FINISHED_ERROR)
        self.assert_hands_over(producer, consumer)

    def test_the_kv_of_one_input_cannot_be_passed_off_as_anothers(self):
        producer, consumer = self.engine(), self.engine()
        tokens = prompt(4)
        params = self.prefill(producer, tokens)
        self.assert_right(consumer.add(prompt(4), params), 4)
        self.assert_right(consumer.add(tokens, params, lora_request=LoRARequest("x", 1, "/x")), 4)


class HandingOverWithOverlap(HandingOver):
    overlap = True


class FailedPullsWithOverlap(FailedPulls):
    overlap = True


class AbortsWithOverlap(Aborts):
    overlap = True


class HandingOverOnADevice(HandingOver):
    overlap = on_device = True


class SmallPoolsOnADevice(SmallPools):
    overlap = on_device = True


class Voiding(EngineCase):
    """vLLM's reset, and new weights, at each step of a handover. What is given up is computed."""

    def new_weights(self, *engines):
        for origins in (engine.connector._scheduler.origins for engine in engines):
            origins.engine = Fields(weight_version=f"v{self.round}", is_asleep=False, is_paused=False)

    def test_on_the_decoder(self):
        producer, consumer = self.engine(), self.engine()
        for self.round, (steps, reset) in enumerate(itertools.product(range(3), (True, False))):
            tokens = prompt()
            request = consumer.add(tokens, self.prefill(producer, tokens))
            if steps:
                consumer.step()
            if steps > 1:
                self.run_until(
                    lambda r=request: r.request_id in consumer.scheduler.finished_recving_kv_req_ids,
                    "the load",
                )
            if reset:
                self.assertTrue(consumer.scheduler.reset_connector_cache())
            else:
                self.new_weights(producer, consumer)
            self.assert_right(request, len(tokens))
            self.assert_hands_over(producer, consumer)
            self.assert_nothing_held()
        self.assertEqual(consumer.pulls, ["cache_reset", "other_weights"])  # The two that never began.

    def test_a_prefill_that_the_weights_change_under_is_not_offered(self):
        producer, self.round = self.engine(chunk=8), 1
        request = producer.add(prompt(), PREFILL)
        producer.step()
        producer.step()
        self.new_weights(producer)
        self.assertEqual(inside(self.complete(request).params)["no_offer"], "other_weights")
        self.assert_nothing_held()


class Starting(EngineCase):
    def make(self, config):
        return KvhaulConnector(config, KVConnectorRole.SCHEDULER, cache_config(cache_group(*DENSE)))

    def test_what_is_not_supported_is_refused_by_name(self):
        for section, name, value, words in [
            ("parallel_config", "prefill_context_parallel_size", 2, "prefill context parallelism"),
            ("model_config", "is_encoder_decoder", True, "encoder-decoder"),
        ]:
            config = vllm_config()
            changed = property(lambda _, v=value: v)
            with mock.patch.object(type(getattr(config, section)), name, changed, create=True):
                self.assertRaisesRegex(ValueError, words, self.make, config)

    def test_a_changed_interface_is_refused_with_the_tested_versions(self):
        with self.assertRaisesRegex(ValueError, "interface of vLLM .*tested with 0.32 to 0.36"):
            KvhaulConnector(vllm_config(), KVConnectorRole.SCHEDULER, Fields())

    def test_a_setting_that_the_sidecar_refuses_ends_the_start(self):
        self.assertRaisesRegex(StartError, "pool_size", self.engine, pool_size=1)
        self.assertRaisesRegex(StartError, "kvhaul-plugin-absent", self.engine, transports=["absent"])
