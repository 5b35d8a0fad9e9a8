"""Whatever a client makes of its `kv_transfer_params`, vLLM's scheduler lives and gives no wrong answer."""

import collections
import contextlib
import json
import logging
import random
from unittest import mock

from vllm.exceptions import VLLMValidationError
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.utils.hashing import sha256_cbor
from vllm.v1.request import RequestStatus

from kvhaul._engine.cuts import Cuts
from kvhaul.vllm._handoff import Media, _key
from tests.mutations import mutated, rounds
from tests.real_vllm import stepped
from tests.real_vllm import test_scheduler_groups as hybrids
from tests.real_vllm.engines import PREFILL, EngineCase, prompt
from tests.real_vllm.stepped import DENSE, Request, answer
from tests.support import inside

TIMEOUTS = {"start": "60s", "stall": "500ms", "pull": "120s", "lease": "120s", "drain": "1ms"}


def forged(dice, params, tokens):
    if dice.random() < 0.25:
        return mutated(dice, params)
    fields = mutated(dice, inside(params))
    if dice.random() < 0.25:
        with contextlib.suppress(KeyError, TypeError):
            fields["key"] = key_that_fits(fields, tokens)
    return {**params, "kvhaul": json.dumps(fields)}


def key_that_fits(fields, tokens):
    """Without a secret, a client can work this out."""
    salt = [
        fields["nonce"],
        fields.get("origin", {}),
        fields["groups"],
        Cuts(fields["tokens"], *fields["cuts"]),
    ]
    return _key(Request(tokens, None), fields["tokens"], salt, Media(*fields.get("media", ())))


class Forging(EngineCase):
    def setUp(self):
        super().setUp()
        # Of vLLM's hashes for the prefix cache, this takes the fewest kinds of value.
        self.enterContext(mock.patch.object(stepped, "sha256", sha256_cbor))

    def fuzz(self, tables, images=None):
        logging.disable(logging.WARNING)
        self.addCleanup(logging.disable, logging.NOTSET)
        producer = self.engine(tables, transfer_mode="push")
        consumer = self.engine(tables, policy="recompute", timeouts=TIMEOUTS)
        dice, endings = random.Random(0), collections.Counter()
        for _ in rounds(40):
            tokens = prompt()
            params = self.complete(producer.add(tokens, PREFILL, mm_features=images)).params
            params = forged(dice, params, tokens)
            with self.subTest(params), contextlib.suppress(VLLMValidationError):  # An answer of 400.
                request = self.complete(consumer.add(tokens, params))
                if params.get("do_remote_decode"):  # It has become a prefill, whose token means nothing.
                    consumer.connector.reset_cache()
                elif not (images and request.status is RequestStatus.FINISHED_ERROR):
                    self.assertEqual(request.token, answer(tokens))
                endings["loaded" if request.tokens_run == 1 else "not loaded"] += 1
            producer.connector.reset_cache()
        self.assertEqual(len(endings), 2, endings)
        self.assert_nothing_held()

    def test_text(self):
        self.fuzz(DENSE)

    def test_windows(self):
        self.fuzz(hybrids.WINDOWS)

    def test_images_that_the_decoder_lacks(self):
        self.enterContext(mock.patch.object(Request, "has_encoder_inputs", False))
        self.fuzz(DENSE, [MultiModalFeatureSpec(None, "image", "cat", PlaceholderRange(5, 8))])

    def test_a_digest_that_the_prefix_cache_could_not_hash(self):
        engine, tokens = self.engine(DENSE), prompt()
        fields = {**inside(self.prefill(engine, tokens)), "media": [1, 2, "\ud800", 0]}
        fields["key"] = key_that_fits(fields, tokens)
        self.assert_right(self.engine(DENSE).add(tokens, {"kvhaul": json.dumps(fields)}), len(tokens))
