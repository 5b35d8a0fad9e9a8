"""LoRA adapters, which each server knows by its own ids and paths."""

from tests.programs import tiny_models
from tests.real_sglang.fleet import Case
from tests.real_sglang.servers import Pair, folder, prompt


def loading(**adapters):
    paths = (f"{name}={tiny_models(folder()) / path}" for name, path in adapters.items())
    return "--lora-backend", "torch_native", "--lora-paths", *paths


class Adapters(Case):
    def test_kv_moves_only_between_adapters_with_the_same_content(self):
        both = loading(one="adapters/one", two="adapters/two")
        self.alone, prefill = self.own("adapted", None, *both), self.own("adapted-prefill", "prefill", *both)
        copies = loading(one="elsewhere/adapter", two="adapters/one")
        pair, tokens = Pair(prefill, self.own("adapted-decode", "decode", "--tp", 2, *copies)), prompt(300)

        adapted, plain = pair.generate(tokens, lora_path="one"), pair.generate(tokens)
        self.assert_right(adapted, tokens, lora_path="one")
        self.assert_right(plain, tokens)
        self.assertNotEqual(adapted.tokens, plain.tokens)

        self.assert_fails(pair.decode, pair.send(tokens, lora_path="two")[1], "other_weights: .*adapter")
        room = pair.room()
        prefill.send(tokens, lora_path="one", **room)
        self.assert_fails(pair.decode, pair.decode.send(tokens, **room), "other_weights: .*adapter")
