"""Releases of vLLM that have not been tested. These tests also suit one that really has not."""

import contextlib
import dataclasses
from unittest import mock

import vllm
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.request import Request

from kvhaul.vllm import _interface
from tests.real_vllm.engines import EngineCase, prompt
from tests.real_vllm.fleet import Case
from tests.real_vllm.layers import Attention
from tests.real_vllm.servers import BLOCK_SIZE, VERSION
from tests.real_vllm.test_scheduler_groups import MEDLEY

# A version that has the installed one's interface, as a nightly build of it would.
UNTESTED = f"{VERSION}rc1.dev1" if _interface.release().is_tested else VERSION
if not _interface.since(0, 37) and _interface.since(0, 36):
    UNTESTED = "0.99.0"


def version(number):
    return mock.patch.object(vllm, "__version__", number)


@contextlib.contextmanager
def renamed(owner, name):
    original = vars(owner)[name]
    delattr(owner, name)
    try:
        with mock.patch.object(owner, f"{name}_v2", original, create=True):
            yield
    finally:
        setattr(owner, name, original)


class UntestedEngines(EngineCase):
    def untested(self, *tables, number=UNTESTED, **options):
        with version(number):
            return self.engine(*tables, policy="recompute", **options)

    def test_every_kind_of_layer_moves_between_servers_that_are_alike(self):
        model = [*MEDLEY, [Attention("layers.11", heads=1, backend="NEW", rearranged=True)]]
        producer, consumer = (self.untested(model, tp=2, stages=[3]) for _ in range(2))
        for length in (2, 9, 33):
            self.assert_hands_over(producer, consumer, length)
        self.assert_nothing_held()

    def test_an_unlike_server_is_incompatible_by_name(self):
        model = [[Attention("layers.0"), Attention("layers.1")]]
        other_backend = [[dataclasses.replace(layer, backend="FLASHINFER") for layer in model[0]]]
        ours = self.untested(model)
        for words, other in [
            (f"vllm={UNTESTED}.post1", self.untested(model, number=f"{UNTESTED}.post1")),
            ("backend=FLASHINFER", self.untested(other_backend)),
            ("block_size=8", self.untested(model, block_size=8)),
            ("tp_size=2", self.untested(model, tp=2)),
        ]:
            for producer, consumer in ((ours, other), (other, ours)):
                tokens = prompt()
                with self.subTest(words), self.assertLogs("vllm.kvhaul", "WARNING") as logs:
                    self.assert_right(consumer.add(tokens, self.prefill(producer, tokens)), len(tokens))
                self.assertRegex("\n".join(logs.output), f"incompatible.*{words}")

    def test_a_renamed_hook_is_refused_by_name(self):
        with renamed(KVConnectorBase_V1, "on_new_request"):
            self.assertRaisesRegex(ValueError, "KVConnectorBase_V1.on_new_request is gone", self.untested)

    def test_a_hook_with_another_argument_is_refused_by_name(self):
        with mock.patch.object(KVConnectorBase_V1, "on_new_request", lambda self, request, priority: None):
            self.assertRaisesRegex(ValueError, "on_new_request takes .*priority", self.untested)

    def test_a_renamed_internal_is_refused_by_name(self):
        with version(UNTESTED), renamed(Request, "update_block_hashes"):
            self.assertRaisesRegex(ValueError, "Request.update_block_hashes is gone", _interface.check_names)

    def test_a_new_field_of_a_spec_that_is_set_makes_its_layers_move_as_pages(self):
        kind = type(Attention("").spec(4, 1))
        later = dataclasses.make_dataclass(
            kind.__name__, [("ring_slots", int, 0)], bases=(kind,), frozen=True, kw_only=True
        )
        with mock.patch.object(caches, kind.__name__, later):
            ring = [[Attention("layers.0", fields={"ring_slots": 2})]]
            ring[0][0].rearranged = True
            self.assert_hands_over(self.engine(ring), self.engine(ring))


class UntestedServers(Case):
    def test_they_start_with_one_warning_and_pair_only_if_alike(self):
        env = {"KVHAUL_TEST_BEFORE": f"vllm.__version__ = {UNTESTED!r}"}
        options = {"env": env, "policy": "recompute", "settings": {"cache_form": ""}}
        one, two = (self.own(f"untested-{n}", "tcp", **options) for n in (1, 2))
        unlike = self.own("untested-unlike", "tcp", block_size=2 * BLOCK_SIZE, **options)
        self.assert_hands_over(one, two)
        self.assert_hands_over(two, one, 301)
        self.assert_incompatible(unlike, two, f"block_size={2 * BLOCK_SIZE}")
        self.assertEqual(one.log.read_text().count(f"has not been tested with vLLM {UNTESTED}"), 1)
