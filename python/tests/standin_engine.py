"""A STAND-IN for current vLLM's engine, which drives the real connector and real sidecars.

It calls the connector in vLLM's order and is as unforgiving: a report for an unknown request, or
one too many, fails an assertion. Its model's KV is a hash of the tokens so far, and its one output
token is a hash of all the KV in the request's blocks, so that any wrong value shows.
"""

import collections
import importlib.util
import itertools
import pickle
import zlib
from types import SimpleNamespace as Fields

from tests import standin_vllm
from tests.standin_vllm import KVConnectorRole, RequestStatus
from tests.support import PROGRAM

from kvhaul.vllm import KvhaulConnector  # isort: skip (needs the stand-in to be installed)

HEADS = 2
BLOCKS = 256
HAS_TORCH = importlib.util.find_spec("torch") is not None


def kv(prefix, head):
    return zlib.crc32(repr((prefix, head)).encode()) % (1 << 24)


def answer(prompt):
    """The token that an engine must give for this prompt."""
    return hash(tuple(kv(prompt[: n + 1], head) for head in range(HEADS) for n in range(len(prompt))))


class FullAttentionSpec(Fields):
    pass


def vllm_config(tp=1, role="kv_both", **extra):
    return Fields(
        kv_transfer_config=Fields(
            kv_connector_extra_config=extra,
            is_kv_producer=role != "kv_consumer",
            is_kv_consumer=role != "kv_producer",
        ),
        parallel_config=Fields(tensor_parallel_size=tp, pipeline_parallel_size=1, data_parallel_rank=0),
        cache_config=Fields(cache_dtype="auto"),
        model_config=Fields(
            served_model_name="hash",
            revision=None,
            quantization=None,
            is_hybrid=False,
            is_attention_free=False,
            is_encoder_decoder=False,
            use_mla=False,
            get_head_size=lambda: 1,
            get_total_num_kv_heads=lambda: HEADS,
            get_num_kv_heads=lambda parallel: HEADS // parallel.tensor_parallel_size,
        ),
        compilation_config=Fields(
            static_forward_context={
                "layer": Fields(get_attn_backend=lambda: Fields(get_name=lambda: "FLASH_ATTN"))
            }
        ),
    )


def cache_config(*specs):
    return Fields(kv_cache_groups=[Fields(kv_cache_spec=spec) for spec in specs])


class TorchCache:
    """One layer of one rank, in current vLLM's shape, behind the connector's own Staging."""

    def __init__(self, connector, heads, block_size):
        import torch

        self.tensor = torch.zeros(BLOCKS, heads, block_size, 2)
        connector.register_kv_caches({"layer": self.tensor})

    def __getitem__(self, where):
        return int(self.tensor[where][0])

    def __setitem__(self, where, value):
        self.tensor[where] = value


class PlainCache(collections.defaultdict):
    """Takes the place of both the tensor and Staging where there is no torch."""

    def __init__(self, connector, heads, block_size):
        super().__init__(int)
        self.cells = list(itertools.product(range(heads), range(block_size)))
        self.cache_config = {"dtype": "float32", "layers": 1, "kv_heads": HEADS, "head_size": 1}
        self.cache_config.update(block_size=block_size, order=["block", "head", "token", "layer", "kv"])
        connector._staging = lambda _: self
        connector.register_kv_caches({})

    def _pairs(self, blocks, slots):
        assert len(blocks) == len(slots)
        for block, slot in zip(blocks, slots):
            for number, cell in enumerate(self.cells):
                yield (block, *cell), 2 * (slot * len(self.cells) + number)

    def store(self, arena, blocks, slots):
        for where, index in self._pairs(blocks, slots):
            arena.buffer.cast("i")[index] = self[where]

    def load(self, arena, slots, blocks, tokens):
        for where, index in self._pairs(blocks, slots):
            self[where] = arena.buffer.cast("i")[index]


class Request:
    numbers = itertools.count()

    def __init__(self, prompt, params, abort_immediately=False):
        self.abort_immediately = abort_immediately
        self.request_id = f"request-{next(self.numbers)}"
        self.prompt_token_ids, self.num_prompt_tokens = prompt, len(prompt)
        self.kv_transfer_params = params
        self.sampling_params = Fields(prompt_logprobs=None)
        self.lora_request, self.mm_features = None, []
        self.status, self.num_computed_tokens = RequestStatus.WAITING, 0
        self.blocks, self.received = [], False
        # What came of it.
        self.token, self.params, self.tokens_run = None, None, 0

    @property
    def finished(self):
        return self.status.name.startswith("FINISHED")


class Engine:
    def __init__(self, tp=1, block_size=4, policy="fail", role="kv_both", **extra):
        extra = {"program": str(PROGRAM), "listen": "127.0.0.1:0", "transports": ["tcp"], **extra}
        extra.setdefault("pool_tokens", 64)
        extra.setdefault("pool_wait_seconds", 120)
        extra.setdefault("timeouts", {"start": "60s", "stall": "60s", "pull": "120s", "lease": "120s"})
        configs = vllm_config(tp, role, **extra), cache_config(FullAttentionSpec(block_size=block_size))
        self.block_size, self.policy, self.heads = block_size, policy, HEADS // tp
        self.workers, self.caches = [], []
        for standin_vllm.current.rank in range(tp):
            self.workers.append(KvhaulConnector(configs[0], KVConnectorRole.WORKER, configs[1]))
            self.caches.append(
                (TorchCache if HAS_TORCH else PlainCache)(self.workers[-1], self.heads, block_size)
            )
        self.connector = KvhaulConnector(configs[0], KVConnectorRole.SCHEDULER, configs[1])
        self.connector.set_xfer_handshake_metadata(
            {rank: worker.get_handshake_metadata() for rank, worker in enumerate(self.workers)}
        )
        self.requests = {}  # Until their blocks are freed.
        self.admitting = True  # False is an engine whose batch is full.
        self.prefix_cache = {}
        self.unused = list(range(BLOCKS))
        self.reports = collections.Counter()

    def close(self):
        for connector in (self.connector, *self.workers):
            connector.shutdown()

    def add(self, prompt, params=None, abort_immediately=False):
        request = Request(prompt, params, abort_immediately)
        self.requests[request.request_id] = request
        self.connector.on_new_request(request)
        if abort_immediately:
            self.abort(request)
        return request

    def reject(self, params):
        """What vLLM's notify_kv_transfer_request_rejected does."""
        self.add([0], params, abort_immediately=True)

    def abort(self, request):
        if not request.finished:
            self._finish(request, RequestStatus.FINISHED_ABORTED)

    def step(self):
        batch = [r for r in list(self.requests.values()) if self.admitting and self._schedule(r)]
        metadata = self.connector.build_connector_meta(Fields(total_num_scheduled_tokens=len(batch)))
        sent, received, invalid, merged = [], [], set(), None
        for rank, worker in enumerate(self.workers):
            for request in batch:
                self._forward(request, rank)
            worker.bind_connector_metadata(pickle.loads(pickle.dumps(metadata)))
            worker.start_load_kv(None)
            worker.wait_for_save()
            sending, recving = worker.get_finished(set())
            sent += self._from_all("sent", sending)
            received += self._from_all("received", recving)
            invalid |= worker.get_block_ids_with_load_errors()
            if meta := pickle.loads(pickle.dumps(worker.build_connector_worker_meta())):
                merged = merged.aggregate(meta) if merged else meta

        self._handle_invalid_blocks(invalid)
        for request in batch:
            self._sample(request)
        self.connector.update_connector_output(Fields(kv_connector_worker_meta=merged))
        for request in (self.requests[id] for id in received):
            if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                request.received = True
            else:
                self._free(request)
        for id in sent:
            self._free(self.requests[id])

    def _schedule(self, request):
        if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS and request.received:
            request.status = RequestStatus.WAITING
            self._remember(request)
        if request.status != RequestStatus.WAITING:
            return False
        external, loading = 0, False
        if request.num_computed_tokens == 0:
            hits = self._lookup(request.prompt_token_ids[:-1])
            external, loading = self.connector.get_num_new_matched_tokens(
                request, len(hits) * self.block_size
            )
            if external is None:
                return False
            assert loading == (external > 0)
            request.blocks, request.num_computed_tokens = hits, len(hits) * self.block_size + external
        needed = request.num_computed_tokens if loading else request.num_prompt_tokens
        while len(request.blocks) * self.block_size < needed:
            request.blocks.append(self.unused.pop())
        self.connector.update_state_after_alloc(
            request, Fields(get_block_ids=lambda: (request.blocks,)), external
        )
        request.status = RequestStatus.WAITING_FOR_REMOTE_KVS if loading else RequestStatus.RUNNING
        return not loading

    def _cell(self, request, head, position):
        return request.blocks[position // self.block_size], head % self.heads, position % self.block_size

    def _forward(self, request, rank):
        for head in range(rank * self.heads, (rank + 1) * self.heads):
            for n in range(request.num_computed_tokens, request.num_prompt_tokens):
                self.caches[rank][self._cell(request, head, n)] = kv(request.prompt_token_ids[: n + 1], head)

    def _sample(self, request):
        cells = itertools.product(range(HEADS), range(request.num_prompt_tokens))
        request.token = hash(tuple(self.caches[h // self.heads][self._cell(request, h, n)] for h, n in cells))
        request.tokens_run = request.num_prompt_tokens - request.num_computed_tokens
        request.num_computed_tokens = request.num_prompt_tokens
        self._remember(request)
        self._finish(request, RequestStatus.FINISHED_LENGTH_CAPPED)

    def _from_all(self, kind, ids):
        """vLLM counts reports, not ranks."""
        for id in ids:
            assert id in self.requests, f"{id} was reported as {kind}, but is unknown"
            self.reports[kind, id] += 1
            if self.reports[kind, id] == len(self.workers):
                del self.reports[kind, id]
                yield id

    def _handle_invalid_blocks(self, invalid):
        for request in list(self.requests.values()):
            bad = [n for n, block in enumerate(request.blocks) if block in invalid]
            if bad and not request.finished:
                request.num_computed_tokens = min(request.num_computed_tokens, bad[0] * self.block_size)
                if self.policy == "fail":
                    self._finish(request, RequestStatus.FINISHED_ERROR)

    def _finish(self, request, status):
        loading = request.status == RequestStatus.WAITING_FOR_REMOTE_KVS and not request.received
        request.status = status
        keep, request.params = self.connector.request_finished(request, request.blocks)
        if not keep and not loading:
            self._free(request)

    def _free(self, request):
        assert request.finished
        del self.requests[request.request_id]
        self.unused += [block for block in request.blocks if block not in self.prefix_cache.values()]

    def _prefixes(self, tokens):
        return [tuple(tokens[:end]) for end in range(self.block_size, len(tokens) + 1, self.block_size)]

    def _remember(self, request):
        for prefix, block in zip(
            self._prefixes(request.prompt_token_ids[: request.num_computed_tokens]), request.blocks
        ):
            self.prefix_cache.setdefault(prefix, block)

    def _lookup(self, tokens):
        known = itertools.takewhile(self.prefix_cache.__contains__, self._prefixes(tokens))
        return [self.prefix_cache[prefix] for prefix in known]
