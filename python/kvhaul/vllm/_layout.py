"""Finds where each token's K and V lie in an attention backend's cache tensor."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from .._engine.groups import Form
from .._engine.lanes import Lane
from ._groups import Kind
from ._limits import NotUnderstood, Unsupported

# A shape is not enough to go by: an opaque backend declares the same shapes as a plain one, and
# then rearranges the values inside each head's block. The cache of any other backend moves as pages.
_OPAQUE_BACKENDS = frozenset({"CPU_ATTN", "ROCM_ATTN"})
_PLAIN_BACKENDS = frozenset(
    {
        "FLASH_ATTN",
        "FLASH_ATTN_DIFFKV",
        "FLASHINFER",
        "FLEX_ATTENTION",
        "TRITON_ATTN",
        "TRITON_ATTN_DIFFKV",
        "TRITON_FLASH_ATTN",
        "TRITON_FLASHINFER",
        "CPU_MLA",
        "CUTLASS_MLA",
        "FLASH_ATTN_MLA",
        "FLASH_ATTN_MLA_SPARSE",
        "FLASHINFER_MLA",
        "FLASHINFER_MLA_SPARSE",
        "FLASHMLA",
        "FLASHMLA_SPARSE",
        "TRITON_MLA",
    }
)


@dataclass(frozen=True)
class Geometry:
    """One rank's part of one layer."""

    heads: int
    total_heads: int
    """Those of all ranks together."""
    head_size: int
    vectors: int
    """2 for K and V of one size. Anything else that a head has for a token counts as 1."""


@dataclass(frozen=True)
class Layer:
    cache: torch.Tensor
    geometry: Geometry
    backend: str
    heads_folded: bool = False
    """Whether the shape is [block, K or V, token, all heads' values], which can look like the usual one."""
    encoding: str = ""
    """Set if a vector is not simply values of the cache's type, as when it has their scales in it."""


def read(
    layer: Layer, lane: Lane, declared_form: str, cache_dtype: str, shards: int = 1
) -> tuple[Kind, torch.Tensor]:
    """Raises NotUnderstood for a cache that it cannot read with certainty."""
    geometry, opaque = layer.geometry, _form(layer.backend, declared_form) == "opaque"
    if opaque and shards > 1:
        raise NotUnderstood("blocks that are both rearranged and sharded")
    view = _canonical(layer, lane.block_size // shards, opaque)
    traits: dict[str, object] = {}
    if opaque:
        traits["block_size"] = lane.block_size
        if view.shape[3] > 1:
            traits["kernel_block_size"] = view.shape[4]
    if layer.encoding:
        if torch.version.hip:
            raise NotUnderstood(f"the encoding {layer.encoding} on ROCm, where it differs from card to card")
        traits["encoding"] = f"{layer.encoding}/{view.dtype}"
        dtype, head_size = "uint8", geometry.head_size * view.element_size()
    else:
        dtype, head_size = dtype_name(view.dtype, cache_dtype), geometry.head_size
    form, sizes = Form.HEADS if opaque else Form.TOKENS, (geometry.total_heads, geometry.vectors, head_size)
    return Kind(lane.name, lane, dtype, *sizes, form, tuple(traits.items())), view


def dtype_name(dtype: torch.dtype, cache_dtype: str) -> str:
    """vLLM keeps an fp8 cache in tensors of bytes, so the name of its type is in the config."""
    if dtype in (torch.float32, torch.float16, torch.bfloat16):
        return str(dtype).removeprefix("torch.")
    if cache_dtype in ("fp8", "fp8_e4m3", "fp8_e5m2"):
        if torch.version.hip:
            raise NotUnderstood("an fp8 cache on ROCm, whose encoding differs from one card to another")
        return "fp8_e4m3" if cache_dtype == "fp8" else cache_dtype
    raise NotUnderstood(f"the cache type {cache_dtype} ({dtype})")


def _form(backend: str, declared_form: str) -> str:
    if backend in _OPAQUE_BACKENDS and declared_form == "plain":
        raise Unsupported(f'"cache_form": "plain" with {backend}, which rearranges its blocks')
    if backend not in _OPAQUE_BACKENDS | _PLAIN_BACKENDS and not declared_form:
        raise NotUnderstood(f"the attention backend {backend}")
    return "opaque" if backend in _OPAQUE_BACKENDS else declared_form or "plain"


def _canonical(layer: Layer, block_size: int, opaque: bool) -> torch.Tensor:
    """Views a layer's cache as [block, head, K or V, part, token, value], without copying.

    A backend's kernels may work on smaller blocks than the scheduler's: those are the parts.
    The tensor's strides can be anything, as when the layers share one allocation.
    """
    geometry = layer.geometry
    wanted = (geometry.heads, geometry.vectors, geometry.head_size)
    matches = []
    for view in _readings(layer, opaque):
        blocks, heads, kv, tokens, values = view.shape
        parts, rest = divmod(block_size, tokens)
        if (heads, kv, values) == wanted and rest == 0 and blocks % parts == 0:
            matches.append(view.unflatten(0, (-1, parts)).permute(0, 2, 3, 1, 4, 5))
    if len(matches) != 1:
        raise NotUnderstood(
            f"the cache shape {tuple(layer.cache.shape)} of {layer.backend}, "
            f"given {geometry} in blocks of {block_size}"
        )
    return matches[0]


def _readings(layer: Layer, opaque: bool) -> list[torch.Tensor]:
    """Returns each way to read the tensor as [block, head, K or V, token, value]."""
    cache, heads = layer.cache, layer.geometry.heads
    if layer.geometry.vectors == 1:  # [block, head, token, vector]
        return [cache[:, :, None]] if cache.ndim == 4 else []
    if cache.ndim != 4:
        return []
    if not layer.heads_folded:  # [block, head, token, K then V]
        return [] if cache.shape[3] % 2 else [cache.unflatten(3, (2, -1)).transpose(2, 3)]
    if cache.shape[3] % heads or not cache[0, 0].is_contiguous():
        return []
    if opaque:  # As ROCM_ATTN has it, the K or the V of a block is one run for each head.
        return [cache.flatten(2).unflatten(2, (heads, cache.shape[2], -1)).transpose(1, 2)]
    return [cache.unflatten(3, (heads, -1)).permute(0, 3, 1, 2, 4)]
