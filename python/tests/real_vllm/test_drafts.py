"""Speculative decoding between real servers, with a draft model on either side or both."""

import json

from tests.programs import tiny_models
from tests.real_vllm.fleet import Case, folder, prompt, servers


class Drafts(Case):
    def drafting(self, name):
        """The draft is the model itself, so it guesses right exactly if it has the prompt's KV."""
        draft = {
            "method": "draft_model",
            "model": str(tiny_models(folder()) / "model"),
            "num_speculative_tokens": 2,
        }
        return self.own(name, "tcp", arguments=("--speculative-config", json.dumps(draft)))

    def missed(self, prefill, decode):
        """Returns how many of its draft's tokens the decoder has rejected."""

        def rejected():
            drafted, accepted = (
                decode.metric(f"spec_decode_num_{n}_tokens_total") for n in ("draft", "accepted")
            )
            return drafted - accepted

        before = rejected()
        for tokens in map(prompt, (40, 301)):
            answer = decode.complete(tokens, prefill.prefill(tokens), max_tokens=13)
            self.assert_same(answer, servers("alone")[0].complete(tokens, max_tokens=13))
        return rejected() - before

    def test_on_either_side_or_both(self):
        started = self.drafting("drafting-one"), self.drafting("drafting-two"), self.own("undrafted", "tcp")
        one, two, plain = (server.ready() for server in started)
        self.assertLessEqual(
            self.missed(one, two), 4
        )  # vLLM pads each first step with 2 that are no guesses.
        self.assertGreater(self.missed(plain, two), 20)
        self.assertEqual(two.metric("external_prefix_cache_hits_total"), 2 * (39 + 300))
        self.assert_hands_over(one, plain)
