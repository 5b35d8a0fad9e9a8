"""What two servers compare before KV moves: checkpoints, weights in memory and secrets."""

import importlib.util
import json
import os
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from kvhaul._engine import model
from kvhaul._engine.origin import Origin
from kvhaul._engine.trust import Trust
from kvhaul._engine.weights import Shard, Weights, read_shard

HAS_TORCH = bool(importlib.util.find_spec("torch"))


class FolderCase(unittest.TestCase):
    def folder(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        return Path(folder.name)


class Checkpoints(FolderCase):
    def fingerprint(self, *shards, index=None):
        folder = self.folder()
        for number, tensors in enumerate(shards):
            header, at = {"__metadata__": {"saved": str(folder)}}, 0
            for name, data in tensors.items():
                header[name] = {
                    "dtype": "U8",
                    "shape": [len(data)],
                    "data_offsets": [at, at := at + len(data)],
                }
            text = json.dumps(header).encode()
            content = len(text).to_bytes(8, "little") + text + b"".join(tensors.values())
            (folder / f"model-{number}.safetensors").write_bytes(content)
        if index:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
        return model.fingerprint(model.find_weights(str(folder)))

    def test_shards_and_their_order_do_not_matter(self):
        a, b = {"a": os.urandom(100_000)}, {"b": b"small"}
        whole = self.fingerprint({**a, **b})
        self.assertEqual(self.fingerprint(b, a), whole)
        self.assertEqual(
            self.fingerprint({"a": b"stale"}, {**b, **a}, index={"a": "model-1.safetensors"}), whole
        )

    def test_any_byte_of_a_small_model_and_any_name_does(self):
        weights = bytes(100_000)
        changed = [weights[:at] + b"x" + weights[at + 1 :] for at in (0, 50_001, 99_999)]
        prints = [self.fingerprint({"w": each}) for each in (weights, weights + b"\0", *changed)]
        prints.append(self.fingerprint({"v": weights}))
        self.assertEqual(len(set(prints)), len(prints))

    def test_of_a_large_model_little_is_read_and_yet_each_tensor_shows(self):
        large = {"before": bytes(4 << 20), "after": bytes(4 << 20)}
        with (
            mock.patch.object(model, "_SAMPLES", 16),
            mock.patch.object(os, "pread", wraps=os.pread) as reads,
        ):
            first = self.fingerprint({**large, "norm": b"1", "attn.k_scale": b"1"})
            self.assertEqual(reads.call_count, 4 + 4 + 1 + 1)
            normed = self.fingerprint({**large, "norm": b"2", "attn.k_scale": b"1"})
            scaled = self.fingerprint({**large, "norm": b"1", "attn.k_scale": b"2"})
        self.assertEqual([a == b for a, b in zip(first, normed)], [False, True])
        self.assertEqual([a == b for a, b in zip(first, scaled)], [True, False])

    @unittest.skipUnless(HAS_TORCH, "torch is not installed; `make test-vllm` runs these")
    def test_torchs_own_files_are_read_by_name_too(self):
        import torch

        folder, tensors = self.folder(), {"a": b"abc", "attn.v_scale": b"1"}
        torch.save(
            {n: torch.tensor(list(data), dtype=torch.uint8) for n, data in tensors.items()},
            folder / "pytorch_model.bin",
        )
        self.assertEqual(model.fingerprint(model.find_weights(str(folder))), self.fingerprint(tensors))

    def test_a_config_is_the_same_wherever_it_came_from(self):
        ours = model.digest_of_settings(
            {"a": 1, "b": 2, "_name_or_path": "/here", "transformers_version": "4"}
        )
        self.assertEqual(ours, model.digest_of_settings({"b": 2, "a": 1, "_name_or_path": "/there"}))
        self.assertNotEqual(ours, model.digest_of_settings({"a": 1, "b": 3}))


class Server:
    """Its weights are a word, which `packing` changes beyond recognition."""

    def __init__(self, packing="", named=True):
        self.content, self.version, self.packing = "first", "default", packing
        self.weights = Weights(self.read, self.version, named)

    def read(self):
        return [Shard(self.packing, self.content + self.packing, {"w": hash(self.content + self.packing)})]

    def update(self, content=None, version=None):
        self.weights.before_change()
        self.weights.after_change()
        self.content, self.version = content or self.content, version or self.version
        return self.weights.origin(self.version)


class Updates(unittest.TestCase):
    def test_a_version_speaks_only_for_the_weights_that_it_came_with(self):
        one, other = Server(), Server(packing="packed")
        self.assertEqual(one.update().difference(other.update()), "")
        self.assertIn(
            "give both servers one new weight_version", one.update("b").difference(other.update("b"))
        )
        self.assertEqual(one.update(version="v1").difference(other.update(version="v1")), "")
        self.assertEqual(one.update("c", "v2").difference(other.update("c", "v2")), "")
        self.assertIn("in memory differ", one.update("d", "v3").difference(other.update(version="v3")))
        self.assertEqual(one.update("e", "v4").difference(other.update("e", "v4")), "")
        self.assertIn("in memory differ", one.update("f").difference(other.update()))

    def test_a_version_does_not_hide_a_difference_that_the_hashes_can_show(self):
        self.assertIn("in memory differ", Server().update("b", "v1").difference(Server().update("c", "v1")))

    def test_a_version_that_came_unread_does_not_speak_for_later_weights(self):
        for later, vouched in ((None, True), ("c", False)):
            server = Server()
            server.weights.before_change()
            server.weights.after_change()
            server.content, server.version = "b", "v1"
            server.weights.version_came_unread()
            self.assertEqual(
                (server.update(later) if later else server.weights.origin("v1")).vouched, vouched
            )

    def test_weights_that_were_replaced_before_any_reading_never_pass_for_the_first(self):
        server = Server()
        server.weights.after_change()
        server.content = "b"
        self.assertIn("have been replaced here", server.update().difference(Server().update()))

    def test_weights_that_cannot_be_read_match_no_others(self):
        with self.assertLogs("kvhaul", "WARNING"):
            one, other = (
                Weights(lambda: [read_shard(None, "0", False)], "default", named=False) for _ in range(2)
            )
            self.assertIn("in memory differ", one.origin("default").difference(other.origin("default")))
        self.assertEqual(one.origin("v1").difference(other.origin("v1")), "")

    def test_weights_that_came_from_no_file_are_compared_from_the_start(self):
        one, other = Server(named=False), Server(named=False)
        other.content = "another"
        self.assertIn(
            "in memory differ", one.weights.origin("default").difference(other.weights.origin("default"))
        )

    def test_only_what_fields_returns_is_parsed(self):
        origin = Server().update("b", "v" * 1000)
        self.assertEqual(Origin.parse(origin.fields()), origin)
        for fields in (None, [], {"other": "x"}, {"version": 1}, {"vouched": "yes"}, {"adapter": "x" * 301}):
            self.assertRaises(ValueError, Origin.parse, fields)

    @unittest.skipUnless(HAS_TORCH, "torch is not installed; `make test-vllm` runs these")
    def test_in_memory_one_changed_value_shows_and_so_does_another_order(self):
        import torch

        def shard(weight, scale=1.0):
            module = torch.nn.Module()
            for name, tensor in (
                ("w", weight),
                ("odd", torch.ones(3, dtype=torch.bfloat16)),
                ("none", torch.ones(0)),
            ):
                module.register_parameter(name, torch.nn.Parameter(tensor))
            module.register_buffer("_k_scale", torch.tensor(scale))
            module.register_buffer("scratch", torch.rand(4))
            return read_shard(module, "0", experts_move=False)

        weight = torch.rand(512, 512)
        poked = weight.clone()
        poked[3, 5] += 1
        shards = [shard(weight), shard(poked), shard(weight.flip(0)), shard(weight, 2.0)]
        self.assertEqual(len({each.exact for each in shards}), len(shards))
        self.assertEqual(shard(weight.t()).exact, shards[0].exact)
        halves = sum(shard(half).sums["w"] for half in weight.chunk(2, dim=1))
        self.assertEqual(halves % (1 << 64), shards[0].sums["w"] % (1 << 64))


class Secrets(FolderCase):
    def test_a_file_is_read_as_the_sidecar_reads_it_and_again_when_it_changes(self):
        file = self.folder() / "secret"
        file.write_bytes(b"\xef\xbb\xbf0123456789abcdef\r\n")
        trust = Trust({"secret_file": str(file), "allowed_networks": ["10.0.0.0/8"]})
        self.assertEqual(trust.terms().secrets, [b"0123456789abcdef"])
        self.assertEqual(list(map(trust.terms().allows, ("::ffff:10.1.2.3", "11.0.0.1"))), [True, False])
        for content in (
            b"\xff123456789abcdef",
            b"",
            b"short",
        ):  # The last two are refused, and change nothing.
            file.write_bytes(content)
            self.assertEqual(trust.terms().secrets, [b"\xff123456789abcdef"])
        self.assertRaisesRegex(ValueError, "5 bytes", Trust, {"secret_file": str(file)})

    @unittest.skipUnless(importlib.util.find_spec("yaml"), "PyYAML is not installed")
    def test_an_overlay_wins(self):
        folder = self.folder()
        for name in "ab":
            (folder / name).write_text(name * 16)
        (folder / "overlay").write_text(f"secret_file: {folder}/b\nother_secret_files: [{folder}/a]")
        trust = Trust({"secret_file": str(folder / "a"), "overlay_file": str(folder / "overlay")})
        self.assertEqual(trust.terms().secrets, [b"b" * 16, b"a" * 16])
