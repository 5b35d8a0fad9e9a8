"""vLLM's CPU platform, without its compiled kernels."""

from __future__ import annotations

from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform

from . import states

# With these instructions vLLM would choose weights and MLA caches that only its kernels can read.
torch.cpu._is_amx_tile_supported = torch.cpu._is_avx512_bf16_supported = lambda: False


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        torch.ops._C.init_cpu_memory_env = lambda _nodes: None
        torch.ops._C.mla_decode_kvcache = _decode_latents
        torch.ops._C.gelu_new = None  # GPT-2 looks it up, and on a CPU never calls it.
        states.supply_kernels()

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, **options: Any) -> Any:
        if attn_selector_config.use_mla:
            return super().get_attn_backend_cls(selected_backend, attn_selector_config, **options)
        return "vllm_on_cpu.attention.Backend"

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """Takes the sampler off its Triton kernels, which take seconds a token when interpreted."""
        super().register_triton_kernel_overrides()
        from vllm.v1.sample.ops import topk_topp_sampler as filters
        from vllm.v1.worker.gpu.sample import sampler

        filters.apply_top_k_top_p_triton = lambda x, k, p, **_: filters.apply_top_k_top_p_pytorch(x, k, p)
        sampler.gumbel_sample = _sample
        states.replace_layers()


def _sample(
    logits: torch.Tensor, requests: torch.Tensor, temperatures: torch.Tensor, *_: Any, **__: Any
) -> torch.Tensor:
    """Ignores a request's seed. The logits have been divided by the temperature."""
    noise = -torch.empty_like(logits, dtype=torch.float32).exponential_().log()
    return torch.where(temperatures[requests, None] > 0, logits + noise, logits).argmax(-1)


def _decode_latents(
    output: torch.Tensor,
    queries: torch.Tensor,
    cache: torch.Tensor,
    scale: float,
    tables: torch.Tensor,
    lengths: torch.Tensor,
) -> None:
    for query, table, length, result in zip(queries, tables, lengths.tolist(), output):
        latents = cache[table[: -(-length // cache.shape[1])].long()].flatten(0, 1)[:length].float()
        weights = torch.softmax(scale * torch.einsum("hd,td->ht", query.float(), latents), dim=1)
        result.copy_(weights @ latents[:, : result.shape[1]])
