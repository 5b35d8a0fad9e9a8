"""vLLM's own scheduler and output aggregator, stepped by hand over the real connector and sidecars.

Only the model is replaced, by the layers of layers.py. It gives the right token only if every byte
that they read was right.
"""

import collections
import concurrent.futures
import contextlib
import copy
import functools
import itertools
import pickle
import tempfile
import threading
from types import SimpleNamespace as Fields
from unittest import mock

import torch
import transformers
import vllm.distributed
from vllm import EngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.utils.hashing import sha256
from vllm.v1 import request as requests
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.structured_output import StructuredOutputManager

from kvhaul._engine.lanes import Shard
from kvhaul.vllm import KvhaulConnector, _connector
from tests.device import simulation
from tests.real_vllm.layers import BLOCKS, Attention, cache_config, cache_group, noise

VOCABULARY = 1 << 24
DENSE = [[Attention("layers.0")]]

kv_cache_utils.init_none_hash(sha256)


def answer(prompt):
    """The token that an engine must give for this prompt."""
    return hash(tuple(prompt)) % VOCABULARY


@functools.cache
def _model_folder():
    folder = tempfile.TemporaryDirectory()
    sizes = {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "mamba_n_groups": 1,
        "hidden_size": 8,
        "num_hidden_layers": 4,
        "vocab_size": VOCABULARY,
    }
    transformers.LlamaConfig(**sizes, architectures=["LlamaForCausalLM"]).save_pretrained(folder.name)
    return folder


def vllm_config(tp=1, pp=1, role="kv_both", policy="fail", **extra):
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
        pipeline_parallel_size=pp,
        kv_transfer_config=connector,
    ).create_engine_config()


class Request(requests.Request):
    numbers = itertools.count()
    # What came of it.
    token = params = None
    tokens_run = 0
    misled = False

    def __init__(self, prompt, params, block_size=4, id=None, **options):
        sampling = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": copy.copy(params)})
        hasher = kv_cache_utils.get_request_block_hasher(block_size, sha256)
        id = id or f"request-{next(self.numbers)}"
        super().__init__(id, prompt, sampling, None, block_hasher=hasher, **options)

    @property
    def finished(self):
        return self.is_finished()


class _Memory:
    """One layer's allocation. The stand-in for its kernels uses it as a CPU tensor, wherever it is."""

    def __init__(self, simulation):
        self._simulation = simulation

    def __call__(self, *shape):
        stale = noise("stale", *shape)
        if not self._simulation:
            return stale
        self._on_device = stale.to(self._simulation.DEVICE)
        return self._simulation.bytes_of(self._on_device)

    def for_engine(self, view):
        if not self._simulation:
            return view
        return self._on_device.view(view.dtype).as_strided(view.shape, view.stride(), view.storage_offset())


class Engine:
    def __init__(
        self,
        tables=DENSE,
        tp=1,
        block_size=4,
        stages=(),
        overlap=False,
        chunk=0,
        pcp=1,
        dcp=1,
        run=1,
        lookahead=0,
        on_device=False,
        **options,
    ):
        """`tables` has the model's layers, by their block table.

        `stages` has the number of the first layer of each later pipeline stage. With `overlap`,
        a step is scheduled before the last one's output is seen, as vLLM does on a GPU. `chunk` limits
        a step's tokens. `pcp` and `dcp` are the sizes of context parallelism, which deals out the tokens in
        runs of `run`. `lookahead` is how far past a token the draft model reads. `on_device` puts each
        layer in an allocation of its own on the simulated device, where steps run late.
        """
        options = {"transports": ["tcp"], "pool_tokens": 64, **options}
        options.setdefault(
            "timeouts", {"start": "60s", "stall": "60s", "pull": "120s", "lease": "120s", "drain": "1ms"}
        )
        self.tables, self.block_size, self.tp, self.dcp, self._run = tables, block_size, tp, dcp, run
        self.workers, self.caches, self._layers = [], [], []
        self._device = simulation() if on_device else None
        self.stream = torch.Stream(self._device.DEVICE) if on_device else None
        config = vllm_config(tp, 1 + len(stages), **options)
        config.cache_config.block_size, config.cache_config.num_gpu_blocks = block_size, BLOCKS
        config.cache_config.mamba_cache_mode = "align"
        config.scheduler_config.async_scheduling = overlap
        config.speculative_config = Fields(draft_model_config=config.model_config)
        parallel = config.parallel_config
        parallel.prefill_context_parallel_size, parallel.decode_context_parallel_size = pcp, dcp
        parallel.cp_kv_cache_interleave_size = run
        places = list(itertools.product(range(1 + len(stages)), range(tp * pcp)))
        for stage, rank in places:
            self._add_worker(config, rank, lambda n, s=stage: sum(n >= first for first in stages) == s)
        self._register(places, tp * pcp)

        config.speculative_config = None
        groups = [cache_group(layers, block_size, tp) for layers in self.tables]
        cache = cache_config(*groups)
        cache.hash_block_size *= dcp
        if hasattr(groups[0], "kv_cache_spec"):  # 0.32 gives its scheduler one spec for each group.
            cache = kv_cache_utils.generate_scheduler_kv_cache_config([cache])
        kind = AsyncScheduler if overlap else Scheduler
        with mock.patch.object(type(config), "num_prefill_lookahead_tokens", lookahead):
            self.scheduler = kind(config, cache, StructuredOutputManager(config), block_size * dcp)
        self.scheduler.max_num_scheduled_tokens = chunk or self.scheduler.max_num_scheduled_tokens
        self.connector = self.scheduler.connector
        handshakes = {place: worker.get_handshake_metadata() for place, worker in zip(places, self.workers)}
        self.connector.set_xfer_handshake_metadata_pp_aware(
            {place: h for place, h in handshakes.items() if h}
        )
        self.requests = self.scheduler.requests  # Until their blocks are freed.
        self._added = {}
        self.recomputed = []  # What vLLM's metrics have been told: each reason, with its tokens.
        self.pulls = []  # And the codes of the pulls that the scheduler has counted, as no worker saw them.
        self.connector.get_kv_connector_stats = self._take_stats
        self.admitting = True  # False is an engine whose batch is full.
        self.prompt_copies = True  # False lets a step go on while the copies that it began are running.
        self._aggregator = KVOutputAggregator(len(places))
        self._in_flight, self._depth = collections.deque(), 1 + overlap

    def _add_worker(self, config, rank, holds):
        config = copy.copy(config)
        config.compilation_config = Fields(static_forward_context={})
        tp, caches = config.parallel_config.tensor_parallel_size, {}
        shard = Shard(rank % self.dcp, self.dcp, self._run)
        for table, layers in enumerate(self.tables):
            for layer in (layer for layer in layers if holds(int(layer.name.split(".")[1]))):
                module, caches[layer.name], run = layer.build(
                    self.block_size, rank % tp, tp, shard, memory := _Memory(self._device)
                )
                caches[layer.name] = memory.for_engine(caches[layer.name])
                config.compilation_config.static_forward_context[layer.name] = module
                self._layers.append((table, run))
        own, whole = (
            [cache_group(layers, self.block_size, tp, held) for layers in self.tables]
            for held in (caches, None)
        )
        cache = cache_config(*own, whole_model=whole)
        self.workers.append(KvhaulConnector(config, KVConnectorRole.WORKER, cache))
        self.caches.append(caches)

    def _register(self, places, tp):
        """Has a thread stand for each worker's process, since the stages talk to each other."""
        own, stages = threading.local(), len(places) // tp
        news, barrier = {}, threading.Barrier(len(places))

        def gather(heard, ours, group):
            news[own.stage, own.rank] = pickle.dumps(ours)
            barrier.wait()
            heard[:] = [pickle.loads(news[stage, own.rank]) for stage in range(stages)]

        def register(place, worker, caches):
            own.stage, own.rank = place
            worker.register_kv_caches(caches)

        with (
            mock.patch.object(torch.distributed, "all_gather_object", gather),
            mock.patch.object(
                _connector,
                "get_pp_group",
                lambda: Fields(world_size=stages, rank_in_group=own.stage, cpu_group=None),
            ),
            mock.patch.multiple(
                vllm.distributed,
                get_tensor_model_parallel_rank=lambda: own.rank % self.tp,
                get_pcp_group=lambda: Fields(rank_in_group=own.rank // self.tp),
                get_dcp_group=lambda: Fields(rank_in_group=own.rank % self.dcp),
            ),
            concurrent.futures.ThreadPoolExecutor(len(places)) as threads,
        ):
            list(threads.map(register, places, self.workers, self.caches))

    def _take_stats(self):
        if stats := KvhaulConnector.get_kv_connector_stats(self.connector):
            self.recomputed += [(o.code, o.tokens) for o in stats.outcomes() if o.op == "recompute"]
            self.pulls += [o.code for o in stats.outcomes() if o.op == "pull"]

    @property
    def reports(self):
        """The requests that some workers have reported, and others have not."""
        return {**self._aggregator._recv_remaining_count, **self._aggregator._send_remaining_count}

    def close(self):
        for connector in (self.connector, *self.workers):
            connector.shutdown()

    def add(self, prompt, params=None, **options):
        request = Request(list(prompt), params, self.block_size * self.dcp, **options)
        self._added[request.request_id] = request
        self.scheduler.add_request(request)
        return request

    def reject(self, params):
        """What vLLM's notify_kv_transfer_request_rejected does."""
        self.abort(self.add([0], params, abort_immediately=True))

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, requests.RequestStatus.FINISHED_ABORTED)

    def step(self):
        self.scheduler.max_num_active_reqs = self.scheduler.max_num_running_reqs if self.admitting else 0
        step = self.scheduler.schedule()
        ids = list(step.num_scheduled_tokens)
        for worker in self.workers:
            metadata = pickle.loads(pickle.dumps(step.kv_connector_metadata))
            worker.handle_preemptions(metadata)
            worker.bind_connector_metadata(metadata)
        tokens = [[] for _ in ids]
        with self.stream or contextlib.nullcontext():
            for id, sampled in zip(ids, tokens):
                forward = self._forward(self.requests[id], step.num_scheduled_tokens[id], sampled)
                self._device.later(forward) if self._device else forward()
            for worker in self.workers:
                worker.wait_for_save()
        computed = self.stream.record_event() if self.stream else None
        for worker in self.workers:
            if self.prompt_copies and worker._worker:
                worker._worker.flush()
        batch = {"req_ids": ids, "sampled_token_ids": tokens}
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:  # Not in 0.35.
            batch["req_id_to_index"] = {id: row for row, id in enumerate(ids)}
        outputs = [
            ModelRunnerOutput(**batch, kv_connector_output=_run_connector(w, step)) for w in self.workers
        ]
        self._in_flight.append((computed, step, self._aggregator.aggregate(outputs)))
        if len(self._in_flight) == self._depth:
            computed, *result = self._in_flight.popleft()
            if computed:
                computed.synchronize()
            for client in self.scheduler.update_from_output(*result).values():
                for output in client.outputs:
                    request = self._added[output.request_id]
                    request.token, request.params = (
                        next(iter(output.new_token_ids), None),
                        output.kv_transfer_params,
                    )

    def _forward(self, request, count, sampled):
        """Returns the step's work. It adds a token to `sampled`, if this is the prompt's last chunk."""
        tokens = tuple(request.all_token_ids[: request.num_computed_tokens])
        tables = self.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        request.tokens_run, is_last = request.tokens_run + count, len(tokens) == request.num_tokens

        def forward():
            for table, run in self._layers:
                request.misled |= not run(tokens, len(tokens) - count, tables[table])
            sampled.extend([answer(tokens) ^ request.misled] * is_last)

        return forward


def _run_connector(worker, step):
    results = worker.get_transfer_results(step.finished_req_ids)
    output = KVConnectorOutput(
        finished_sending=results.finished_sending,
        finished_recving=results.finished_recving,
        failed_recving=results.failed_recving,
        kv_connector_stats=worker.get_kv_connector_stats(),
        kv_connector_worker_meta=worker.build_connector_worker_meta(),
    )
    return pickle.loads(pickle.dumps(output))
