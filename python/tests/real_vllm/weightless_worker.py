"""Lets vLLM serve a model that needs a GPU's kernels. The model is built as for a GPU, with no weights, and
never runs. Its cache is real, and so are the scheduler and the connector.

A prefill fills the cache with noise that depends on the prompt. A decoder notes what the request's blocks
hold when it first computes, so that two connectors can be compared.
"""

import contextlib
import os
import zlib
from pathlib import Path
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import AttentionGroup
from vllm.v1.worker.worker_base import CompilationTimes
from vllm.v1.worker.workspace import init_workspace_manager


def _without_experts(kind, *_, **__):
    """These layers have no cache, and would look for their kernels."""
    return mock.MagicMock() if kind.__name__.endswith(("MoE", "MLP")) else object.__new__(kind)


@contextlib.contextmanager
def _as_on_a_gpu(backend):
    with (
        mock.patch.multiple(
            type(current_platform),
            get_attn_backend_cls=lambda *_, **__: AttentionBackendEnum[backend].get_path(),
            get_device_capability=classmethod(lambda *_, **__: DeviceCapability(9, 0)),
            is_cpu=lambda _: False,
            num_compute_units=classmethod(lambda *_: 132),
        ),
        mock.patch.multiple(torch.cuda, Stream=mock.DEFAULT, Event=mock.DEFAULT),
        mock.patch.object(torch.accelerator, "current_device_index", lambda: 0),
        mock.patch.object(torch.nn.Module, "__new__", _without_experts),
        torch.device("meta"),
    ):
        yield


def keep_block_size():
    """On a CPU, vLLM would give MLA blocks of 16 tokens."""
    adjust = current_platform.check_and_update_config

    def adjust_the_rest(config):
        size = config.cache_config.block_size
        adjust(config)
        config.cache_config.block_size = size

    type(current_platform).check_and_update_config = staticmethod(adjust_the_rest)


class Worker(CPUWorker):
    def load_model(self, **_):
        with (
            _as_on_a_gpu(os.environ["KVHAUL_TEST_BACKEND"]),
            set_current_vllm_config(self.vllm_config),
            set_default_torch_dtype(self.model_config.dtype),
        ):
            init_workspace_manager(torch.device("meta"))
            self.model_runner.model = initialize_model(self.vllm_config)

    def get_supported_tasks(self):
        return ("generate",)

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def initialize_from_config(self, cache):
        config, self.cache = self.vllm_config, cache
        with (
            mock.patch.object(self.model_runner, "initialize_kv_cache"),
            mock.patch.object(self.model_runner, "_init_kv_zero_meta"),
        ):
            super().initialize_from_config(cache)
        with (
            mock.patch.object(AttentionGroup, "create_metadata_builders"),
            mock.patch.object(attn_utils, "get_attn_cg_support"),
        ):
            *_, sizes = attn_utils.init_attn_backend(cache, config, self.device)
        layers = config.compilation_config.static_forward_context
        self.caches = attn_utils.init_kv_cache(layers, cache, self.device, sizes, config)
        self.connector = ActiveKVConnector(config, cache, self.caches, None)
        self.connector._polls = False
        self.requests = {}

    def execute_model(self, step):
        self.connector.handle_preemptions(step)
        if not step.total_num_scheduled_tokens:
            return self.connector.no_forward(step)
        self.connector.pre_forward(step)
        for request in step.scheduled_new_reqs:
            self.requests[request.req_id] = request
            if request.sampling_params.max_tokens > 1:
                self._note(request)
            else:
                self._fill(request, [0] * len(request.block_ids))
        for id, blocks in zip(step.scheduled_cached_reqs.req_ids, step.scheduled_cached_reqs.new_block_ids):
            request = self.requests[id]
            if blocks and request.sampling_params.max_tokens == 1:
                filled = list(map(len, request.block_ids))
                request.block_ids = [old + new for old, new in zip(request.block_ids, blocks)]
                self._fill(request, filled)
        tokens = []
        for id, count in step.num_scheduled_tokens.items():
            self.requests[id].num_computed_tokens += count
            tokens.append(
                [7] * (self.requests[id].num_computed_tokens >= len(self.requests[id].prompt_token_ids))
            )
        self.connector.finish_forward()
        news = self.connector.post_forward(step.finished_req_ids)
        self.output = ModelRunnerOutput(list(step.num_scheduled_tokens), tokens, kv_connector_output=news)
        return None

    def sample_tokens(self, _):
        return self.output

    def _pages(self, request, firsts):
        """Yields the request's pages from these places in its tables, with their layers, places and sizes."""
        for group, blocks, first in zip(self.cache.kv_cache_groups, request.block_ids, firsts):
            for name in group.layer_names:
                pages = self.caches[name].view(torch.uint8).unflatten(0, (self.cache.num_blocks, -1))
                yield from (
                    ((name, n, group.block_size), pages[block])
                    for n, block in enumerate(blocks)
                    if block and n >= first
                )

    def _fill(self, request, firsts):
        for name, page in self._pages(request, firsts):
            dice = torch.Generator().manual_seed(
                zlib.crc32(f"{name} {request.prompt_token_ids[:2]}".encode())
            )
            page.copy_(torch.randint(1, 256, page.shape, dtype=torch.uint8, generator=dice))

    def _note(self, request):
        pages = {name: page.clone() for name, page in self._pages(request, [0] * len(request.block_ids))}
        path = Path(os.environ["KVHAUL_TEST_STEPS"]).with_suffix(".cache")
        torch.save((request.num_computed_tokens, pages), path)
        for cache in self.caches.values():
            cache.view(torch.uint8).zero_()
