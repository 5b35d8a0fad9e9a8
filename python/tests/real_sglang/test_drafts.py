"""Speculative decoding. A wrong draft costs only time, so these tests also compare what it proposes."""

from tests.programs import tiny_models
from tests.real_sglang.fleet import CHUNKED, Case
from tests.real_sglang.servers import Pair, folder, prompt


def drafting():
    return (
        *("--attention-backend", "intel_amx", "--speculative-algorithm", "EAGLE"),
        *("--speculative-draft-model-path", tiny_models(folder()) / "eagle"),
        *("--speculative-num-steps", 3, "--speculative-eagle-topk", 1, "--speculative-num-draft-tokens", 4),
    )


def proposals(server):
    """Returns those since the last call."""
    notes = server.steps.with_suffix(".drafts")
    lines = notes.read_text().splitlines()
    notes.unlink()
    return lines


class Drafts(Case):
    def test_a_draft_on_both_sides_proposes_what_it_would_on_one_server(self):
        single = self.own("drafting", None, *drafting())
        for settings in ({}, {"cache_form": "pages"}):
            prefill = self.own(
                f"drafting-prefill-{len(settings)}", "prefill", *drafting(), *CHUNKED, settings=settings
            )
            decode = self.own(f"drafting-decode-{len(settings)}", "decode", *drafting(), settings=settings)
            for tokens in map(prompt, (2, 300, 1301)):
                self.assert_right(Pair(prefill, decode).generate(tokens, new=8), tokens, new=8)
                single.ready().generate(tokens, new=8)
                self.assertEqual(proposals(decode), proposals(single))

    def test_a_draft_on_one_side(self):
        prefills = self.own("drafting-prefill", "prefill", *drafting()), self.own("plain-prefill", "prefill")
        decoders = self.own("plain-decode", "decode"), self.own("drafting-decode", "decode", *drafting())
        for prefill, decode in zip(prefills, decoders):
            self.assert_hands_over(prefill, decode, 1, 300, 1301)
        self.assertEqual(decoders[1].log.read_text().count("draft model"), 1)
