"""Caches whose structure the connector does not know, drafts, context parallelism and absent images.

All run under vLLM's own scheduler, stepped by hand.
"""

import dataclasses
import functools
from unittest import mock

import torch
from vllm.config import ModelConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.request import RequestStatus

from kvhaul.vllm._interface import since
from tests.real_vllm.engines import IMPATIENT, PREFILL, prompt
from tests.real_vllm.layers import Attention, State
from tests.real_vllm.stepped import Request
from tests.real_vllm.test_scheduler_groups import MEDLEY, GroupsCase, mamba, names
from tests.support import inside, tampered


class Other(Attention):
    def spec(self, block_size, tp):
        plain = super().spec(block_size, tp)
        return derived(type(plain))(**vars(plain))


@functools.cache
def derived(spec):
    return dataclasses.dataclass(frozen=True, kw_only=True)(type("OtherSpec", (spec,), {}))


UNKNOWN = [
    [Attention("layers.0"), Attention("layers.1", backend="NEW", rearranged=True)],
    [Other("layers.2", rearranged=True)],
    [Attention("layers.3", fields={"kv_quant_mode": caches.KVQuantMode.NVFP4}, rearranged=True)],
    [State("layers.4", "abstract.MambaBase", ((2, 1),))],
    [dataclasses.replace(mamba("layers.5"), recurrent=())],
    [Attention("layers.6", window=10, backend="NEW", rearranged=True)],
]
LATENT = [[Attention(f"layers.{n}", heads=1, latent=True, backend="FLASHMLA") for n in range(2)]]


class Case(GroupsCase):
    def assert_incompatible(self, producer, consumer, words):
        tokens = prompt(40)
        with self.assertLogs("vllm.kvhaul", "WARNING") as logs:
            self.assert_right(consumer.add(tokens, self.prefill(producer, tokens)), len(tokens))
        self.assertRegex("\n".join(logs.output), f"incompatible: .*{words}")


class Pages(Case):
    def test_what_is_unknown_moves_with_no_setting(self):
        one, staged = self.engine(UNKNOWN, tp=2), self.engine(UNKNOWN, tp=2, stages=[2], chunk=8)
        self.assert_both_ways(one, staged, (2, 5, 9, 33, 65))
        self.assert_each_group_matters(staged, one)
        self.assert_nothing_held()

    def test_what_is_known_can_be_made_to_move_as_pages(self):
        one, two = (self.engine(MEDLEY, tp=2, cache_form="pages") for _ in range(2))
        self.assert_both_ways(one, two, (2, 9, 33))
        self.assert_each_group_matters(one, two)

    def test_the_pages_of_mla_are_the_same_on_all_ranks(self):
        model = [[dataclasses.replace(layer, backend="NEW_MLA", rearranged=True) for layer in LATENT[0]]]
        self.assert_both_ways(self.engine(model), self.engine(model, tp=4), (9, 33))

    def test_an_unlike_server_is_incompatible_with_both_values(self):
        def engine(backend="NEW", **options):
            return self.engine([[Attention("layers.0", backend=backend)]], policy="recompute", **options)

        ours = engine()
        for words, other in [
            ("backend=NEWER .* here and .*backend=NEW .* there", engine("NEWER")),
            ('"" here and "pages=.*backend=NEW .* there', engine("FLASH_ATTN")),
            ("block_size=8 .* here and .*block_size=4 .* there", engine(block_size=8)),
            ("kv_heads.* is 2 here and 1 there", engine(tp=2)),
        ]:
            with self.subTest(words):
                self.assert_incompatible(ours, other, words)
        self.assert_nothing_held()


class Drafts(Case):
    def drafting(self, head_size=2, **options):
        draft = Attention(
            "layers.12", fields={"head_size": head_size, **options.pop("fields", {})}, draft=True
        )
        return self.engine([[Attention("layers.0"), draft]], **options), draft.guesses

    def test_on_either_side_or_both(self):
        plain = self.engine()
        (one, guesses), (staged, _), (unlike, _) = (
            self.drafting(),
            self.drafting(stages=[1]),
            self.drafting(4),
        )
        self.assertRegex(" ".join(sorted(names(staged))), r"^draft\.kv\.\w+ kv$")
        for producer, has_its_kv in ((staged, True), (plain, False), (unlike, False)):
            self.assert_both_ways(one, producer, [22])
            self.assert_hands_over(producer, one)
            self.assertEqual(guesses[-1], has_its_kv)
        self.assert_nothing_held()

    def test_a_draft_that_gets_no_kv_sees_none_of_an_earlier_request(self):
        consumer, _ = self.drafting()
        tokens = prompt(9)
        request = self.start_pull(consumer, tokens, self.prefill(self.engine(), tokens))
        (blocks,) = consumer.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        self.complete(request)
        self.assertFalse(consumer.caches[0]["layers.12"][blocks[:2]].view(torch.uint8).any())

    def test_an_fp8_draft_under_a_target_that_is_not(self):
        fp8 = {"dtype": torch.uint8, "kv_quant_mode": caches.KVQuantMode.FP8_PER_TENSOR}
        (producer, _), (consumer, guesses) = self.drafting(fields=fp8), self.drafting(fields=fp8)
        self.assert_hands_over(producer, consumer)
        self.assertTrue(guesses[-1])

    def test_states_that_have_room_for_drafts_on_one_side(self):
        plain, longer = (
            [[dataclasses.replace(mamba("layers.0"), drafts=n)], [Attention("layers.1")]] for n in (0, 2)
        )
        self.assert_both_ways(self.engine(plain), self.engine(longer, tp=2), (2, 22))

    def test_the_prefill_stops_before_the_tokens_that_a_draft_would_look_past(self):
        for looks_ahead in ((4, 4), (4, 0), (0, 4)):
            producer, consumer = (self.engine(lookahead=n) for n in looks_ahead)
            tokens = prompt(23)
            prefill = self.complete(producer.add(tokens, PREFILL))
            self.assertEqual(prefill.tokens_run, 20 if looks_ahead[0] else 23)
            self.assert_right(consumer.add(tokens, prefill.params), 3)
        self.assertIn("no_offer", inside(self.prefill(self.engine(lookahead=4), prompt(3))))


class ContextParallelism(Case):
    def test_a_sharded_decoder_takes_its_tokens_from_any_server_that_is_not(self):
        producers = self.engine(LATENT), self.engine(LATENT, tp=2, block_size=8, stages=[1])
        for run in (1, 2, 4):
            consumer = self.engine(LATENT, tp=4, dcp=2, run=run)
            for producer in producers:
                for length in (2, 6, 9, 40):
                    self.assert_hands_over(producer, consumer, length)
        self.assert_nothing_held()

    def test_heads_that_two_ranks_share_out_by_tokens(self):
        self.assert_hands_over(self.engine(), self.engine(tp=4, dcp=2), 43)

    def test_servers_that_are_sharded_alike(self):
        one, two = (self.engine(LATENT, tp=2, dcp=2, policy="recompute") for _ in range(2))
        self.assert_both_ways(one, two, (2, 9, 43))
        self.assert_hands_over(self.engine(LATENT, pcp=2, dcp=2, role="kv_producer"), one, 43)
        self.assert_incompatible(one, self.engine(LATENT, policy="recompute"), "'kv' here and 'kv.cp2' there")
        other = self.engine(LATENT, tp=2, dcp=2, run=4, policy="recompute")
        self.assert_incompatible(one, other, "interleave=4 .* here and .*interleave=1 ")
        self.assert_nothing_held()

    def test_a_prefill_server_whose_ranks_have_copies(self):
        producer = self.engine(tp=2, pcp=2, role="kv_producer")
        self.assertEqual(len(producer.connector._scheduler.offers.addresses), 2)
        self.assert_hands_over(producer, self.engine())
        self.assert_nothing_held()
        self.assertRaisesRegex(ValueError, "kv_producer", self.engine, pcp=2)


class AbsentImages(Case):
    def setUp(self):
        super().setUp()
        self.enterContext(mock.patch.object(Request, "has_encoder_inputs", False))
        self.producer, self.consumer = self.engine(), self.engine(policy="recompute", **IMPATIENT)

    def offered(self, tokens, image="cat"):
        features = [MultiModalFeatureSpec(None, "image", image, PlaceholderRange(5, 8))]
        return self.complete(self.producer.add(tokens, PREFILL, mm_features=features)).params

    def assert_refused(self, tokens, params, words, **options):
        with self.assertLogs("vllm.kvhaul", "WARNING") as logs:
            request = self.consumer.add(tokens, params, **options)
            self.assertEqual(self.complete(request).status, RequestStatus.FINISHED_ERROR)
        self.assertEqual(request.tokens_run, 0)
        self.assertRegex("\n".join(logs.output), f"had 1 multimodal item.*{words}")

    def test_their_kv_is_loaded_and_cached_for_the_same_images_only(self):
        tokens = prompt()
        first = self.pulled_with(tokens, "cat")
        self.assertEqual(self.pulled_with(tokens, "dog"), first)
        self.assertLess(self.pulled_with(tokens, "cat"), first)
        self.assert_right(self.consumer.add(tokens), len(tokens))

    def pulled_with(self, tokens, image):
        with self.assertLogs("vllm.kvhaul", "DEBUG") as logs:
            self.assert_right(self.consumer.add(tokens, self.offered(tokens, image)), 1)
        return sum(record.args[0] for record in logs.records if record.msg.startswith("pulled"))

    def test_their_placeholders_are_never_computed(self):
        tokens = prompt()
        params = self.offered(tokens)
        self.assert_right(self.engine().add(tokens, params), 1)
        self.assert_refused(tokens, params, "cannot be loaded")

        tokens = prompt()
        params = tampered(self.offered(tokens), addresses=["127.0.0.1:1"])  # The policy is to recompute.
        self.assert_refused(tokens, params, "cannot be loaded")
        self.producer.connector.reset_cache()

        tokens = prompt(13)  # The decoder would have to run the image's last token.
        self.assert_refused(tokens, self.offered(tokens), "cannot be loaded")
        self.assert_nothing_held()

    def test_with_m_rope_the_decoder_needs_the_positions_that_they_gave(self):
        if not since(0, 36):
            self.skipTest("the model runner that takes the positions is optional")
        self.enterContext(mock.patch.object(ModelConfig, "uses_mrope", True))

        def offered(tokens):
            image = MultiModalFeatureSpec(None, "image", "cat", PlaceholderRange(5, 8))
            request = self.producer.add(tokens, PREFILL, mm_features=[image])
            request.mrope_position_delta = -4
            return self.complete(request).params

        tokens, other = prompt(), prompt()
        self.assert_right(self.consumer.add(tokens, offered(tokens)), 1)
        self.assert_refused(other, {**offered(other), "mrope_position_delta": None}, "positions")

    def test_without_an_offer_they_are_not_computed_either(self):
        self.producer, tokens = self.engine(role="kv_consumer"), prompt()
        self.assert_refused(tokens, self.offered(tokens), "kv_role is kv_consumer")

    def test_stand_ins_for_them_get_their_kv_and_are_never_computed(self):
        def image(inputs="image_embeds"):  # As Dynamo does, with new values each time.
            feature = MultiModalFeatureSpec({inputs: 0}, "image", str(prompt(1)), PlaceholderRange(5, 8))
            return {"mm_features": [feature]}

        tokens = prompt()
        params = self.offered(tokens)
        self.assert_right(self.consumer.add(tokens, params, **image("pixel_values")), len(tokens))
        self.assert_refused(tokens, tampered(params, nonce="other"), "cannot be loaded", **image())
        self.assert_right(self.consumer.add(tokens, params, **image()), 1)
        self.assert_refused(tokens, params, "cannot be loaded", **image())
        self.assert_nothing_held()
