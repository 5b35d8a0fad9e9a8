"""vLLM's own scheduler and output aggregator, stepped by hand over the real connector and sidecars.

Only the model is replaced. Its KV is a hash of the tokens so far, and its one output token is a
hash of all the KV in the request's blocks, so that any wrong value shows.
"""

import collections
import functools
import itertools
import pickle
import tempfile
import zlib
from types import SimpleNamespace as Fields
from unittest import mock

import torch
import transformers
from vllm import EngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as caches
from vllm.v1 import request as requests
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.structured_output import StructuredOutputManager

from kvhaul.vllm import KvhaulConnector

HEADS = 2
BLOCKS = 256
VOCABULARY = 1 << 24

kv_cache_utils.init_none_hash(sha256)


def kv(prefix, head):
    return zlib.crc32(repr((list(prefix), head)).encode()) % (1 << 24)


def sample(values):
    return hash(tuple(values)) % VOCABULARY


def answer(prompt):
    """The token that an engine must give for this prompt."""
    return sample(kv(prompt[: n + 1], head) for head in range(HEADS) for n in range(len(prompt)))


@functools.cache
def _model_folder():
    folder = tempfile.TemporaryDirectory()
    sizes = {
        "num_attention_heads": HEADS,
        "hidden_size": 2 * HEADS,
        "num_hidden_layers": 1,
        "vocab_size": VOCABULARY,
    }
    transformers.LlamaConfig(**sizes, architectures=["LlamaForCausalLM"]).save_pretrained(folder.name)
    return folder


def vllm_config(tp=1, role="kv_both", policy="fail", **extra):
    connector = KVTransferConfig(
        kv_connector="KvhaulConnector",
        kv_connector_module_path="kvhaul.vllm",
        kv_role=role,
        kv_load_failure_policy=policy,
        kv_connector_extra_config=extra,
    )
    return EngineArgs(
        model=_model_folder().name,
        skip_tokenizer_init=True,
        load_format="dummy",
        enforce_eager=True,
        tensor_parallel_size=tp,
        kv_transfer_config=connector,
    ).create_engine_config()


def cache_group(block_size=4, heads=HEADS, window=None):
    sizes = {"block_size": block_size, "num_kv_heads": heads, "head_size": 2, "dtype": torch.float32}
    windowed = {"sliding_window": window} if window else {}
    if hasattr(caches, "KVCacheGroupSpec"):
        spec = caches.SlidingWindowSpec if window else caches.FullAttentionSpec
        return caches.KVCacheGroupSpec(["layer"], spec(**sizes, **windowed))
    manager = managers.SlidingWindowManager if window else managers.FullAttentionManager
    policy = caches.ManagerConfig(manager, manager.Params(**windowed))
    return caches.KVCacheGroup({"layer": caches.AttentionSpec(**sizes)}, policy, block_size)


def cache_config(*groups):
    return caches.KVCacheConfig(BLOCKS, [], list(groups))


class Request(requests.Request):
    numbers = itertools.count()
    # What came of it.
    token = params = None
    tokens_run = 0

    def __init__(self, prompt, params, block_size=4, id=None, **options):
        sampling = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": params})
        hasher = kv_cache_utils.get_request_block_hasher(block_size, sha256)
        id = id or f"request-{next(self.numbers)}"
        super().__init__(id, prompt, sampling, None, block_hasher=hasher, **options)

    @property
    def finished(self):
        return self.is_finished()


class Engine:
    def __init__(self, tp=1, block_size=4, overlap=False, **options):
        """With `overlap`, a step is scheduled before the last one's output is seen, as vLLM does on a GPU."""
        options = {"listen": "127.0.0.1:0", "transports": ["tcp"], "pool_tokens": 64, **options}
        options.setdefault("pool_wait_seconds", 120)
        options.setdefault(
            "timeouts", {"start": "60s", "stall": "60s", "pull": "120s", "lease": "120s", "drain": "1ms"}
        )
        self.block_size, self.heads = block_size, HEADS // tp
        config, cache = vllm_config(tp, **options), cache_config(cache_group(block_size, self.heads))
        config.cache_config.block_size, config.cache_config.num_gpu_blocks = block_size, BLOCKS
        config.scheduler_config.async_scheduling = overlap
        backend = Fields(get_name=lambda: "FLASH_ATTN")
        config.compilation_config.static_forward_context["layer"] = Fields(get_attn_backend=lambda: backend)

        self.workers = [KvhaulConnector(config, KVConnectorRole.WORKER, cache) for _ in range(tp)]
        self.caches = [torch.zeros(BLOCKS, self.heads, block_size, 4) for _ in range(tp)]
        for rank, worker in enumerate(self.workers):
            with mock.patch("kvhaul.vllm._connector.get_tensor_model_parallel_rank", return_value=rank):
                worker.register_kv_caches({"layer": self.caches[rank]})
        kind = AsyncScheduler if overlap else Scheduler
        self.scheduler = kind(config, cache, StructuredOutputManager(config), block_size)
        self.connector = self.scheduler.connector
        self.connector.set_xfer_handshake_metadata(
            {rank: worker.get_handshake_metadata() for rank, worker in enumerate(self.workers)}
        )
        self.requests = self.scheduler.requests  # Until their blocks are freed.
        self.admitting = True  # False is an engine whose batch is full.
        self._aggregator = KVOutputAggregator(tp)
        self._in_flight, self._depth = collections.deque(), 1 + overlap

    @property
    def reports(self):
        """The requests that some workers have reported, and others have not."""
        return {**self._aggregator._recv_remaining_count, **self._aggregator._send_remaining_count}

    def close(self):
        for connector in (self.connector, *self.workers):
            connector.shutdown()

    def add(self, prompt, params=None, **options):
        request = Request(prompt, params, self.block_size, **options)
        self.scheduler.add_request(request)
        return request

    def reject(self, params):
        """What vLLM's notify_kv_transfer_request_rejected does."""
        self.abort(self.add([0], params, abort_immediately=True))

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, requests.RequestStatus.FINISHED_ABORTED)

    def blocks(self, request):
        return self.scheduler.kv_cache_manager.get_block_ids(request.request_id)[0]

    def step(self):
        self.scheduler.max_num_active_reqs = self.scheduler.max_num_running_reqs if self.admitting else 0
        step = self.scheduler.schedule()
        ids = list(step.num_scheduled_tokens)
        tokens = [[self._forward(self.requests[id], step.num_scheduled_tokens[id])] for id in ids]
        batch = {"req_ids": ids, "sampled_token_ids": tokens}
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:  # Not in 0.35.
            batch["req_id_to_index"] = {id: row for row, id in enumerate(ids)}
        outputs = [
            ModelRunnerOutput(**batch, kv_connector_output=_run_connector(w, step)) for w in self.workers
        ]
        self._in_flight.append((step, self._aggregator.aggregate(outputs)))
        if len(self._in_flight) == self._depth:
            known = dict(self.requests)
            for client in self.scheduler.update_from_output(*self._in_flight.popleft()).values():
                for output in client.outputs:
                    request = known[output.request_id]
                    request.token, request.params = (
                        next(iter(output.new_token_ids), None),
                        output.kv_transfer_params,
                    )

    def _forward(self, request, count):
        prompt, blocks = list(request.prompt_token_ids), self.blocks(request)

        def cell(head, position):
            block, slot = divmod(position, self.block_size)
            return self.caches[head // self.heads][blocks[block], head % self.heads, slot]

        request.tokens_run += count
        for head, n in itertools.product(range(HEADS), range(len(prompt) - count, len(prompt))):
            cell(head, n).fill_(kv(prompt[: n + 1], head))
        return sample(int(cell(head, n)[3]) for head in range(HEADS) for n in range(len(prompt)))


def _run_connector(worker, step):
    worker.bind_connector_metadata(pickle.loads(pickle.dumps(step.kv_connector_metadata)))
    worker.start_load_kv(None)
    sent, received = worker.get_finished(step.finished_req_ids)
    output = KVConnectorOutput(
        finished_sending=sent,
        finished_recving=received,
        invalid_block_ids=worker.get_block_ids_with_load_errors(),
        kv_connector_stats=worker.get_kv_connector_stats(),
        kv_connector_worker_meta=worker.build_connector_worker_meta(),
    )
    return pickle.loads(pickle.dumps(output))
