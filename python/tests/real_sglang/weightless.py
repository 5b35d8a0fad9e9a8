"""Lets SGLang serve a model that needs a GPU's kernels: all is real but the model and its attention.

A prefill fills the cache with noise that depends on the prompt. A decoder notes what its cache holds when it
first computes, so that two backends can be compared.
"""

import ctypes
import functools
import hashlib
import json
import os
import types
import zlib
from pathlib import Path
from unittest import mock

import numpy
import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache import allocation, deepseek_v4_memory_pool, kv_cache_configurator
from sglang.srt.model_executor import model_runner
from sglang.srt.model_executor.forward_batch_info import PPProxyTensors
from sglang.srt.model_loader import loader
from sglang.srt.runtime_context import get_parallel
from sglang.srt.speculative.draft_utils import DraftBackendFactory

from tests.real_sglang import preloaded


class _Model(torch.nn.Module):
    def __init__(self, config, *_, **__):
        super().__init__()
        self.config = config.hf_text_config
        layers, parallel = config.num_hidden_layers, get_parallel()
        if parallel.pp_size > 1:
            self.start_layer, self.end_layer = (
                layers * stage // parallel.pp_size for stage in (parallel.pp_rank, parallel.pp_rank + 1)
            )

    def forward(self, pp_proxy_tensors=None):
        raise NotImplementedError

    def get_embed_and_head(self):
        return torch.zeros(1), torch.zeros(1)

    def set_embed_and_head(self, *_):
        pass


class _Attention(AttentionBackend):
    def init_forward_metadata(self, *_):
        pass

    def get_cpu_graph_seq_len_fill_value(self):
        return 1


def _forward(runner, batch, *_):
    if get_parallel().pp_group.is_last_rank:
        rows = (
            len(batch.seq_lens)
            if batch.forward_mode.is_extend_without_speculative()
            else len(batch.input_ids)
        )
        logits = torch.rand(rows, runner.model_config.vocab_size, generator=_dice(batch.seq_lens.tolist()))
        hidden = torch.zeros(len(batch.input_ids), runner.model_config.spec_hidden_size, dtype=runner.dtype)
        output = LogitsProcessorOutput(next_token_logits=logits, hidden_states=hidden)
    else:
        output = PPProxyTensors({"hidden_states": torch.zeros(1)})
    return model_runner.ModelRunnerOutput(logits_output=output, can_run_graph=False)


def _dice(*seed):
    return torch.Generator().manual_seed(zlib.crc32(repr(seed).encode()))


def _buffers(scheduler):
    """Yields all that SGLang has told its backend of, each with a name."""
    args = (
        scheduler.disagg_prefill_bootstrap_queue or scheduler.disagg_decode_prealloc_queue
    ).kv_manager.kv_args
    kinds = ["kv", *(kind.value for kind in args.state_types)]
    lists = zip(kinds, [args.kv_data_ptrs, *args.state_data_ptrs], [args.kv_data_lens, *args.state_data_lens])
    for n, (kind, pointers, lengths) in enumerate(lists):
        for m, (pointer, length) in enumerate(zip(pointers, lengths)):
            if length:
                yield (
                    f"{kind} {n}.{m}",
                    numpy.frombuffer((ctypes.c_char * length).from_address(pointer), "u1"),
                )


def _run_batch(scheduler, batch, *rest, **options):
    if not batch.forward_mode.is_prebuilt() and not batch.forward_mode.is_idle():
        request, parallel = batch.reqs[0], get_parallel()
        if not vars(request).setdefault("kvhaul_test_seen", []):
            request.kvhaul_test_seen.append(True)
            (_fill if scheduler.disagg_prefill_bootstrap_queue else _note)(scheduler, request, parallel)
    return preloaded.run_batch(scheduler, batch, *rest, **options)


def _fill(scheduler, request, parallel):
    rank = 0 if scheduler.tp_worker.model_runner.use_mla_backend else parallel.attn_tp_rank
    dice = numpy.random.default_rng([*request.origin_input_ids[:8], parallel.pp_rank, rank])
    for _, values in _buffers(scheduler):
        values[:] = dice.integers(1 << 63, size=len(values) // 8 + 1).view("u1")[: len(values)]


def _note(scheduler, _, parallel):
    held = {
        name: [int(numpy.count_nonzero(values)), hashlib.sha256(values).hexdigest()]
        for name, values in _buffers(scheduler)
    }
    Path(os.environ["KVHAUL_TEST_STEPS"]).with_suffix(f".cache.{parallel.tp_rank}").write_text(
        json.dumps(held)
    )
    parallel.tp_group.barrier()  # Or rank 0 could answer before the others have written.


def _emptying(start):
    @functools.wraps(start)
    def start_empty(scheduler):
        start(scheduler)
        for _, values in _buffers(scheduler):  # Some are allocated with whatever the memory held.
            values[:] = 0

    return start_empty


def supply():
    # The cache is laid out as for a Blackwell card.
    torch.cuda.get_device_capability = lambda *_: (10, 0)
    kv_cache_configurator.current_platform = mock.Mock(
        wraps=kv_cache_configurator.current_platform, is_cpu=lambda: False
    )
    loader._initialize_model = _Model
    model_runner.build_attention_backends = lambda **_: types.SimpleNamespace(attn_backend=_Attention())
    model_runner.ModelRunner._forward_raw = _forward
    DraftBackendFactory.create_decode_backend = lambda _: None
    DraftBackendFactory.create_draft_extend_backend = lambda _: _Attention()
    Scheduler.run_batch = _run_batch
    Scheduler.init_disaggregation = _emptying(Scheduler.init_disaggregation)
    allocation.get_last_loc_triton = allocation.get_last_loc_torch
    deepseek_v4_memory_pool.clear_unaccepted_c128_draft_states = lambda *_, **__: None
