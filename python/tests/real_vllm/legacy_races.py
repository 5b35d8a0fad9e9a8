"""Races that servers meet only by chance, brought about by stepping vLLM 0.10.2 by hand.

The engine hands requests over to itself. test_faults runs this in a process of its own.
"""

import itertools
import os
import random
import sys
import time
import unittest

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group

from tests.support import TIMEOUT

numbers = itertools.count()
dice = random.Random(0)


class OneEngine(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        connector = KVTransferConfig(
            kv_connector="KvhaulConnector",
            kv_connector_module_path="kvhaul.vllm",
            kv_role="kv_both",
            kv_connector_extra_config={"pool_tokens": 256, "timeouts": {"start": "60s", "stall": "60s"}},
        )
        arguments = EngineArgs(
            model=sys.argv[1],
            dtype="float32",
            block_size=16,
            num_gpu_blocks_override=256,
            enforce_eager=True,
            compilation_config={"level": 0, "custom_ops": ["none"]},
            kv_transfer_config=connector,
        )
        cls.engine = LLMEngine.from_engine_args(arguments)
        cls.core = cls.engine.engine_core.engine_core
        cls.ours = cls.core.scheduler.connector._scheduler

    def setUp(self):
        self.outputs = {}
        self.tokens = [dice.randrange(512) for _ in range(100)]
        self.expected = self.complete(self.add(self.tokens)).outputs[0].token_ids
        self.forget_everything()

    def tearDown(self):
        def busy():
            pool = self.ours._pool
            return self.core.scheduler.requests or self.ours._pulls or not pool.has_room(pool.capacity)

        self.until(lambda: not busy(), lambda: self.complete(self.add([1])))

    def forget_everything(self):
        """Empties the prefix cache and wipes the blocks, so that right KV can only come from a pull."""
        self.assertTrue(self.core.scheduler.reset_prefix_cache())
        for cache in self.core.model_executor.driver_worker.model_runner.kv_caches:
            cache.zero_()

    def add(self, tokens, params=None, new_tokens=8):
        id = str(next(numbers))
        sampling = SamplingParams(
            temperature=0, max_tokens=new_tokens, extra_args={"kv_transfer_params": params}
        )
        self.engine.add_request(id, {"prompt_token_ids": tokens}, sampling)
        return id

    def step(self):
        self.outputs.update((output.request_id, output) for output in self.engine.step() if output.finished)

    def until(self, condition, action=None):
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            self.assertLess(time.monotonic(), deadline)
            (action or self.step)()

    def complete(self, id):
        self.until(lambda: id in self.outputs)
        return self.outputs[id]

    def prefill(self, abort=False):
        id = self.add(self.tokens, {"do_remote_decode": True}, new_tokens=1)
        params = self.complete(id).kv_transfer_params
        if abort:
            self.core.abort_requests([id])
        self.step()
        self.forget_everything()
        return params

    def stage(self, params):
        """Returns a request whose KV is in the pool, and which has not been given blocks."""
        id = self.add(self.tokens, params)
        self.until(lambda: self.ours._arrived)
        return id

    def assert_right(self, id, not_computed):
        output = self.complete(id)
        self.assertEqual(
            (output.outputs[0].token_ids, output.num_cached_tokens), (self.expected, not_computed)
        )

    def test_an_abort_crosses_the_end_of_a_prefill(self):
        self.assert_right(self.add(self.tokens, self.prefill(abort=True)), 99)

    def test_an_abort_crosses_the_end_of_a_pull(self):
        self.engine.abort_request([self.stage(self.prefill())])

    def test_a_cached_prefix_is_not_pulled(self):
        params = self.prefill()
        self.complete(self.add(self.tokens[:48], new_tokens=1))
        with self.assertLogs("vllm.kvhaul", "DEBUG") as logs:
            self.assert_right(self.add(self.tokens, params), 99)
        pulled = [record.args[0] for record in logs.records if record.msg.startswith("pulled")]
        self.assertEqual(pulled, [(99 - 48) * 3 * 2 * 2 * 32 * 4])  # Layers, K and V, heads, values, bytes.

    def test_the_cached_prefix_is_evicted_during_the_pull(self):
        params = self.prefill()
        self.complete(self.add(self.tokens[:48], new_tokens=1))
        id = self.stage(params)
        self.forget_everything()
        self.assert_right(id, 0)

    def test_the_cached_prefix_grows_during_the_pull(self):
        id = self.add(self.tokens, self.prefill())
        self.add(self.tokens[:48], new_tokens=1)
        self.assert_right(id, 99)

    def test_the_sidecar_dies_between_the_pull_and_the_copy(self):
        id = self.stage(self.prefill())
        client = get_kv_transfer_group()._worker._client
        client.restart()
        client.arena(TIMEOUT)
        self.assert_right(id, 99)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1], verbosity=2)
