"""Each prompt that was meant to be handed over and is computed again is counted once, with its reason."""

import collections
import json
import re
from unittest import mock

import msgspec
from google.protobuf import json_format, struct_pb2
from vllm.v1.request import RequestStatus

from kvhaul._engine import timeline
from tests.real_vllm.engines import IMPATIENT, PREFILL, EngineCase, client, prompt
from tests.support import frozen, plugin_pid, tampered

NIXL_PARAMS = {
    "do_remote_prefill": True,
    "do_remote_decode": False,
    "remote_block_ids": [[1, 2]],
    "remote_engine_id": "e",
    "remote_host": "127.0.0.1",
    "remote_port": 1,
}


class Counting(EngineCase):
    def assert_counted(self, consumer, request, reason, cause, tokens=21):
        consumer.recomputed.clear()
        with self.assertLogs("vllm.kvhaul") as logs:
            self.assert_right(request, tokens + 1)
        self.assertEqual(consumer.recomputed, [(reason, tokens)])
        lines = [line for line in logs.output if f"recomputing {request.request_id}:" in line]
        self.assertEqual(len(lines), 1, logs.output)
        self.assertRegex(lines[0], f"{cause}.*{re.escape(f'({reason}, {tokens} tokens)')}")

    def test_what_is_handed_over_or_cached_or_never_was_to_be_is_not_counted(self):
        producer, consumer = self.engine(), self.engine(tp=2)
        tokens = prompt()
        params = self.prefill(producer, tokens)
        for sample in [consumer.add(tokens, params) for _ in range(3)]:
            self.complete(sample)
        self.complete(consumer.add(tokens, self.prefill(producer, tokens)))
        self.assert_hands_over(producer, consumer, 1)
        self.assert_right(consumer.add(prompt()), 22)
        self.assert_nothing_held()
        self.assertEqual((producer.recomputed, consumer.recomputed), ([], []))

    def test_the_wrong_role_is_named_on_either_side(self):
        producer, consumer = self.engine(role="kv_producer"), self.engine(role="kv_consumer", chunk=8)
        tokens = prompt()
        with self.assertLogs("vllm.kvhaul", "WARNING") as logs:
            params = self.prefill(self.engine(role="kv_consumer"), tokens)
        self.assertIn("kv_role is kv_consumer", logs.output[0])
        self.assert_counted(consumer, consumer.add(tokens, params), "wrong_role", "prefill server's kv_role")
        request = producer.add(tokens, self.prefill(self.engine(), tokens))
        self.assert_counted(producer, request, "wrong_role", "kv_role is kv_producer")

    def test_parameters_that_are_missing_or_not_ours(self):
        consumer = self.engine(role="kv_consumer")
        for params, reason, cause in [
            (None, "no_params", "no kv_transfer_params"),
            ({}, "no_params", "no kv_transfer_params"),
            (dict(NIXL_PARAMS), "other_connector", "another connector"),
            ({"kvhaul": "{"}, "bad_params", "not written by"),
            ({"kvhaul": json.dumps({"no_offer": "\n"})}, "bad_params", "ignoring"),
        ]:
            self.assert_counted(consumer, consumer.add(prompt(), params), reason, cause)
        self.assert_nothing_held()

    def test_a_failed_pull_is_counted_once_for_all_ranks_and_only_if_it_is_recomputed(self):
        producer = self.engine()
        recomputing, failing = self.engine(tp=2, policy="recompute"), self.engine(tp=2)
        tokens = prompt()
        params = tampered(self.prefill(producer, tokens), addresses=["127.0.0.1:1"])
        self.assert_counted(recomputing, recomputing.add(tokens, params), "peer_lost", "127.0.0.1:1")
        self.assertEqual(self.complete(failing.add(tokens, params)).status, RequestStatus.FINISHED_ERROR)
        self.assertEqual(failing.recomputed, [])

    def test_a_spent_offer_counts_only_what_the_prefix_cache_lacks(self):
        producer, consumer = self.engine(), self.engine(**IMPATIENT)
        tokens = prompt()
        params = self.prefill(producer, tokens)
        self.assert_right(self.engine().add(tokens, params), 1)
        self.complete(consumer.add(tokens[:9]))
        self.assert_counted(consumer, consumer.add(tokens, params), "lease_expired", "no lease", tokens=13)

    def test_what_vllm_takes_away_after_the_load(self):
        producer, consumer = self.engine(), self.engine()
        tokens = prompt()
        request = consumer.add(tokens, self.prefill(producer, tokens))
        request.max_tokens = 1000
        self.run_until(lambda: request.num_output_tokens, "its first token")
        self.assertTrue(consumer.scheduler.reset_prefix_cache(reset_running_requests=True))
        self.run_until(lambda: consumer.recomputed, "it to run again")
        self.assertEqual(consumer.recomputed, [("preempted", 21)])


class Explaining(EngineCase):
    def test_a_slow_pull_is_listed_and_logged_under_the_requests_id(self):
        producer, consumer = self.engine(), self.engine()
        self.assert_hands_over(producer, consumer)
        tokens = prompt()
        params = self.prefill(producer, tokens)
        with mock.patch.object(timeline, "SLOW_SECONDS", 0), self.assertLogs("vllm.kvhaul") as logs:
            with frozen(plugin_pid(client(producer).status())):
                request = consumer.add(tokens, params, id="cmpl-a/b\u00e9")
                self.run_until(lambda: "reading" in str(client(consumer).requests()), "its read")
                for live in client(consumer).requests():
                    self.assertRegex(live["id"], r"^pull-\d+:cmpl-a%2Fb%C3%A9(/|$)")
            self.assert_right(request, 1)
        (line,) = [line for line in logs.output if "slow" in line]
        self.assertRegex(line, r"cmpl-a/b. was slow.* from 127.0.0.1:\d+ over tcp in .* reading .* copying")


def through_protobuf(params):
    return json_format.MessageToDict(json_format.ParseDict(params, struct_pb2.Struct()))


def without_empty_values(params):
    return {key: value for key, value in params.items() if value}


class Routers(EngineCase):
    def test_the_parameters_survive_other_encodings_and_additions(self):
        producer, consumer = self.engine(tp=2), self.engine()
        for change in (
            through_protobuf,
            without_empty_values,
            lambda params: msgspec.msgpack.decode(msgspec.msgpack.encode(params)),
            lambda params: json.loads(json.dumps(params, sort_keys=True), parse_int=float),
            lambda params: collections.OrderedDict(params, remote_host="10.0.0.5", prompt_token_ids=[1]),
        ):
            tokens = prompt()
            self.assert_right(consumer.add(tokens, change(self.prefill(producer, tokens))), 1)

    def test_a_prefill_always_answers_with_parameters_that_ask_nothing_of_another_connector(self):
        for role, length in (("kv_both", 22), ("kv_both", 1), ("kv_consumer", 22)):
            params = self.complete(self.engine(role=role).add(prompt(length), PREFILL)).params
            self.assertIs(params["do_remote_prefill"], False)
            self.assertIsInstance(params["kvhaul"], str)
