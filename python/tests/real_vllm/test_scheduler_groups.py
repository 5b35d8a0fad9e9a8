"""Caches of several groups, and pipeline stages, under vLLM's own scheduler stepped by hand."""

import itertools
import random
from unittest import mock

import torch
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.request import RequestStatus

from kvhaul._engine.groups import Group
from tests.real_vllm.engines import IMPATIENT, PREFILL, EngineCase, client, prompt
from tests.real_vllm.layers import Attention, State
from tests.real_vllm.stepped import answer
from tests.support import frozen, inside, kill, plugin_pid, sidecar_pid, tampered

WINDOW = 10
TOKEN_BYTES = 2 * 2 * 2 * 4  # In one layer: heads, K and V, values, bytes.
MAMBA = "mamba_mixer2.MambaMixer2"
DELTA = "gdn.base.GatedDeltaNetAttention"


def mamba(name, groups=1):
    return State(name, MAMBA, ((4, 2), (groups, 5), (groups, 5)), (4, 2, 5))


def windowed(name):
    return Attention(name, window=WINDOW)


WINDOWS = [[windowed("layers.0"), windowed("layers.3")], [windowed("layers.1")], [Attention("layers.2")]]
STATES = [[mamba("layers.0"), mamba("layers.3")], [Attention("layers.1")], [mamba("layers.2")]]
# Each table is some other way in which layers differ.
MEDLEY = [
    [Attention("layers.0"), Attention("layers.10", heads=4)],
    [State("layers.1", DELTA, ((2, 3), (2, 3), (4, 5)), (4, 5, 3))],
    [Attention("layers.2", fields={"head_size": 3, "head_size_v": 1}, backend="FLASH_ATTN_DIFFKV")],
    [State("layers.3", "short_conv.ShortConv", ((12, 1),))],
    [mamba("layers.4", groups=4)],
    [State("layers.5", "linear.base.LinearAttention", recurrent=(2, 3, 3))],
    [State("layers.6", "abstract.MambaBase", ((3, 1),), replicated=True)],
    [Attention("layers.7", chunk=16)],
    [
        Attention(
            "layers.8",
            window=WINDOW,
            backend="TRITON_ATTN",
            fields={
                "dtype": torch.int8,
                "kv_quant_mode": caches.KVQuantMode.INT8_PER_TOKEN_HEAD,
                "state_content_bytes": 2 * (2 + 4),  # K and V, each with its scale.
            },
        )
    ],
]
SPARSE = [
    [
        layer
        for n in range(2)
        for layer in (
            Attention(f"layers.{n}.attn", heads=1, latent=True, backend="FLASHMLA_SPARSE"),
            Attention(
                f"layers.{n}.indexer",
                heads=1,
                latent=True,
                backend="DEEPSEEK_V32_INDEXER",
                rearranged=True,
                fields={"dtype": torch.uint8, "head_size": 7, "cache_role": caches.SparseCacheRole.INDEXER},
            ),
        )
    ]
]


def names(engine):
    return {group["name"] for group in client(engine).status()["groups"]}


class GroupsCase(EngineCase):
    def pulled(self, producer, consumer, tokens):
        """Hands a prompt over, and returns how many bytes that took."""
        with self.assertLogs("vllm.kvhaul", "DEBUG") as logs:
            self.assert_right(consumer.add(tokens, self.prefill(producer, tokens)), 1)
        return sum(record.args[0] for record in logs.records if record.msg.startswith("pulled"))

    def assert_both_ways(self, one, other, lengths):
        for length in lengths:
            with self.subTest(length=length):
                self.assert_hands_over(one, other, length)
                self.assert_hands_over(other, one, length)

    def assert_each_group_matters(self, producer, consumer):
        load = Group.load
        for name in names(consumer):
            with mock.patch.object(Group, "load", lambda g, *rest, n=name: g.name == n or load(g, *rest)):
                tokens = prompt()
                request = self.complete(consumer.add(tokens, self.prefill(producer, tokens)))
            self.assertEqual((request.misled, request.tokens_run), (True, 1), name)


class Kinds(GroupsCase):
    def test_every_kind_of_layer_between_unequal_blocks_ranks_and_stages(self):
        one = self.engine(MEDLEY)
        many = self.engine(MEDLEY, tp=2, stages=[1, 7], block_size=8)
        self.assert_both_ways(one, many, (2, 5, 9, 17, 18, 33, 65))
        self.assert_each_group_matters(one, many)
        self.assert_nothing_held()

    def test_heads_and_states_that_several_ranks_have(self):
        one, four = (self.engine(STATES, tp=tp) for tp in (1, 4))
        self.assertEqual(names(one), {"kv", "mamba.x", "mamba.b", "mamba.c", "mamba.state"})
        self.assert_both_ways(one, four, [22])
        self.assert_each_group_matters(four, one)
        self.assert_nothing_held()

    def test_index_keys_move_as_whole_blocks_beside_the_latents(self):
        one, many = self.engine(SPARSE), self.engine(SPARSE, tp=2, stages=[1])
        self.assertEqual(names(one), {"kv", "kv.index"})
        self.assert_both_ways(one, many, (2, 9, 23))
        self.assert_each_group_matters(many, one)
        tokens, other = prompt(), self.engine(SPARSE, block_size=8, policy="recompute")
        with self.assertLogs("vllm.kvhaul", "WARNING") as logs:
            self.assert_right(other.add(tokens, self.prefill(one, tokens)), len(tokens))
        self.assertRegex("\n".join(logs.output), "incompatible.*block_size=8")
        self.assert_nothing_held()

    def test_a_stage_with_no_cache_at_all(self):
        model = [[Attention("layers.0"), Attention("layers.2")]]
        self.assert_both_ways(self.engine(model), self.engine(model, stages=[1, 2]), [22])
        self.assert_nothing_held()


class Windows(GroupsCase):
    def test_only_the_blocks_of_a_window_move(self):
        small, large = self.engine(WINDOWS), self.engine(WINDOWS, block_size=8, stages=[1])
        twin = self.engine(WINDOWS, block_size=8)
        # After 46 tokens the window reaches back to token 37, which is in a block from 36, or from 32.
        for producer, consumer, start in ((small, large, 36), (large, small, 36), (large, twin, 32)):
            self.assertEqual(
                self.pulled(producer, consumer, prompt(47)), (46 + 3 * (46 - start)) * TOKEN_BYTES
            )
        self.assert_both_ways(small, large, range(2, 28))
        self.assert_each_group_matters(large, small)
        self.assert_nothing_held()

    def test_a_block_that_arrived_in_part_is_not_found_by_a_shorter_prompt(self):
        producer, consumer = self.engine(WINDOWS), self.engine(WINDOWS, block_size=8)
        for length in range(40, 48):
            tokens = prompt(length)
            self.pulled(producer, consumer, tokens)
            for shorter in (tokens[:41], tokens[:33], tokens):
                self.assertEqual(self.complete(consumer.add(shorter)).token, answer(shorter))

    def test_a_model_with_nothing_but_windows_has_no_longest_prompt(self):
        producer, consumer = (self.engine(WINDOWS[:2], pool_tokens=16) for _ in range(2))
        self.assertEqual(self.pulled(producer, consumer, prompt(102)), 3 * (101 - 92) * TOKEN_BYTES)

    def test_a_window_that_is_wider_than_the_pool(self):
        model = [
            [Attention("layers.0")],
            [Attention("layers.1", window=50)],
            [Attention("layers.2", chunk=40)],
        ]
        one, two = self.engine(model, pool_tokens=1), self.engine(model, pool_tokens=1, block_size=8)
        self.assert_both_ways(one, two, (9, 41, 50, 58, 81, 119))
        self.assert_nothing_held()

    def test_parameters_that_misplace_a_window_load_nothing_wrong(self):
        producer, consumer = self.engine(WINDOWS), self.engine(WINDOWS, block_size=8, policy="recompute")
        for starts in (7, {"window10": "36"}, {"window10": 38}, {"kv": 1}, {"window10": -1}, {}):
            tokens = prompt(47)
            params = self.prefill(producer, tokens)
            self.assertEqual(inside(params)["starts"], {"window10": 36})
            lying = tampered(params, starts=starts)
            self.assert_right(consumer.add(tokens, lying), len(tokens))
            consumer.reject(params)
            self.assert_nothing_held()


class Hybrids(GroupsCase):
    def pairs(self, **options):
        for model in (WINDOWS, STATES):
            self.engines = []
            yield self.engine(model), self.engine(model, block_size=8, stages=[1], **options)

    def test_a_prefix_hit_on_either_side(self):
        for one, two in self.pairs():
            for producer, consumer in ((one, two), (two, one)):
                whole, tokens = self.pulled(producer, consumer, prompt(43)), prompt(43)
                for engine in (producer, consumer):
                    self.complete(engine.add(tokens[:17]))
                prefill = self.complete(producer.add(tokens, PREFILL))
                self.assertEqual(prefill.tokens_run, 42 - 16)
                self.assert_right(consumer.add(tokens, prefill.params), 1)

                tokens = prompt(43)
                self.complete(consumer.add(tokens[:17]))
                self.assertEqual(self.pulled(producer, consumer, tokens), whole - 16 * TOKEN_BYTES)
                self.assertLessEqual(self.pulled(producer, consumer, tokens), whole - 16 * TOKEN_BYTES)
                # Whatever the prefill and the pull left in the caches is right for a prompt that goes on.
                for engine, length in itertools.product((producer, consumer), (41, 42, 43)):
                    longer = tokens[:length] + prompt(9)
                    self.assertEqual(self.complete(engine.add(longer)).token, answer(longer))
            self.assert_nothing_held()

    def test_one_stage_of_two_loses_its_sidecar(self):
        for policy in ("fail", "recompute"):
            for producer, consumer in self.pairs(policy=policy):
                self.assert_hands_over(producer, consumer)
                tokens = prompt(25)
                params = self.prefill(producer, tokens)
                with frozen(plugin_pid(client(producer).status())):
                    request = self.start_pull(consumer, tokens, params)
                    kill(sidecar_pid(client(consumer, 1).status()))
                    self.run_until(lambda c=consumer: c.reports, "that stage to report")
                if policy == "fail":
                    self.assertEqual(self.complete(request).status, RequestStatus.FINISHED_ERROR)
                else:
                    self.assert_right(request, len(tokens))
                self.assertEqual(self.complete(consumer.add(tokens)).token, answer(tokens))

    def test_a_spent_offer_is_recomputed(self):
        for producer, consumer in self.pairs(**IMPATIENT):
            tokens = prompt(25)
            params = self.prefill(producer, tokens)
            self.assert_right(self.engine(producer.tables).add(tokens, params), 1)
            self.assert_right(consumer.add(tokens, params), len(tokens))
            self.assert_right(consumer.add(tokens), 1)
            self.assert_nothing_held()

    def test_a_prompt_that_is_longer_than_the_pool(self):
        for large, small in self.pairs(pool_tokens=1):
            self.assert_both_ways(large, small, (90, 97))
            self.assert_nothing_held()

    def test_requests_take_turns_at_the_slots_of_windows_and_states(self):
        for producer, consumer in self.pairs(pool_requests=1):
            prompts = [prompt(20) for _ in range(3)]
            for request in list(map(consumer.add, prompts, [self.prefill(producer, p) for p in prompts])):
                self.assert_right(request, 1)
            self.assert_nothing_held()

    def test_aborts_at_any_step(self):
        dice = random.Random(1)
        for producer, consumer in self.pairs():
            for _ in range(15):
                tokens = prompt(dice.randint(2, 20))
                request = consumer.add(tokens, self.prefill(producer, tokens))
                for _ in range(dice.randrange(5)):
                    consumer.step()
                consumer.abort(request)
                self.assertIn(request.token, (None, answer(tokens)))
            self.assert_nothing_held()
            self.assert_hands_over(producer, consumer)


class HybridsWithOverlap(Hybrids):
    overlap = True


class HybridsOnADevice(Hybrids):
    overlap = on_device = True


class StoppingEarly(GroupsCase):
    def test_a_prompt_that_cannot_be_cut_is_run_whole_and_not_offered(self):
        producer = self.engine(STATES)
        for length, offered in ((4, True), (5, False)):
            image = MultiModalFeatureSpec(None, "image", "hash", PlaceholderRange(17, length))
            with mock.patch.object(type(producer.add([0])), "has_encoder_inputs", False):
                request = self.complete(producer.add(prompt(), PREFILL, mm_features=[image]))
            self.assertEqual(inside(request.params).get("no_offer"), None if offered else "not_offered")
            self.assertEqual(request.tokens_run, 22 - offered)
