"""Finds where each token's K and V lie in an attention backend's cache tensor."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .._engine.staging import Staging
from ._limits import Unsupported

# A shape is not enough to go by: an opaque backend declares the same shapes as a plain one, and
# then rearranges the values inside each head's block.
_OPAQUE_BACKENDS = frozenset({"CPU_ATTN", "ROCM_ATTN"})
_PLAIN_BACKENDS = frozenset(
    {
        "FLASH_ATTN",
        "FLASHINFER",
        "FLEX_ATTENTION",
        "TREE_ATTN",
        "TRITON_ATTN",
        "TRITON_FLASH_ATTN",
        "TRITON_FLASHINFER",
        "XFORMERS",
        "CPU_MLA",
        "CUTLASS_MLA",
        "FLASH_ATTN_MLA",
        "FLASHINFER_MLA",
        "FLASHMLA",
        "TRITON_MLA",
    }
)


@dataclass(frozen=True)
class Geometry:
    """One rank's part of one layer."""

    block_size: int
    heads: int
    head_size: int
    mla: bool


@dataclass(frozen=True)
class Layer:
    cache: torch.Tensor
    backend: str
    variant: str = ""
    """Whatever else decides how an opaque backend arranges a block."""
    heads_folded: bool = False
    """Whether the shape is [block, K or V, token, all heads' values], which can look like the usual one."""


@dataclass(frozen=True)
class Layout:
    staging: Staging
    dtype: torch.dtype
    traits: dict[str, Any]
    """What the other server must have in common with this one, beyond the geometry."""


def read(layers: Mapping[str, Layer], geometry: Geometry, declared_form: str, by_number: bool) -> Layout:
    """Raises Unsupported for a cache that it cannot read with certainty."""
    names = _by_number(layers) if by_number else sorted(layers)
    opaque = "opaque" in {_form(layer.backend, declared_form) for layer in layers.values()}
    views = [_canonical(layers[name], geometry, opaque) for name in names]
    if len(kinds := {(view.dtype, view.device, view.shape) for view in views}) != 1:
        raise Unsupported(f"layers whose caches differ in type, device or shape: {kinds}")
    traits: dict[str, Any] = {}
    if names != sorted(names):  # A connector that sorts them as text does not say so, and must not match.
        traits["layers"] = "by-number"
    if opaque:
        kernels = dict.fromkeys(f"{layers[name].backend}/{layers[name].variant}" for name in names)
        traits["arrangement"] = ",".join(kernels)
        traits["block_size"] = geometry.block_size
        if views[0].shape[3] > 1:
            traits["kernel_block_size"] = views[0].shape[4]
    return Layout(Staging(views, opaque), views[0].dtype, traits)


def dtype_name(dtype: torch.dtype, cache_dtype: str) -> str:
    """vLLM keeps an fp8 cache in tensors of bytes, so the name of its type is in the config."""
    if dtype in (torch.float32, torch.float16, torch.bfloat16):
        return str(dtype).removeprefix("torch.")
    if cache_dtype in ("fp8", "fp8_e4m3", "fp8_e5m2"):
        if torch.version.hip:
            raise Unsupported("an fp8 cache on ROCm, whose encoding differs from one card to another")
        return "fp8_e4m3" if cache_dtype == "fp8" else cache_dtype
    raise Unsupported(f"the cache type {cache_dtype} ({dtype})")


def _by_number(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(9), name))


def _form(backend: str, declared_form: str) -> str:
    if backend in _OPAQUE_BACKENDS and declared_form == "plain":
        raise Unsupported(f'"cache_form": "plain" with {backend}, which rearranges its blocks')
    if backend not in _OPAQUE_BACKENDS | _PLAIN_BACKENDS and not declared_form:
        raise Unsupported(
            f"the attention backend {backend} unless kv_connector_extra_config has `cache_form`: "
            '"plain" if its tensors hold each token where their shape says, '
            'or "opaque" if it rearranges the values within each head\'s block'
        )
    return "opaque" if backend in _OPAQUE_BACKENDS else declared_form or "plain"


def _canonical(layer: Layer, geometry: Geometry, opaque: bool) -> torch.Tensor:
    """Views a layer's cache as [block, head, K or V, part, token, value], without copying.

    A backend's kernels may work on smaller blocks than the scheduler's: those are the parts.
    The tensor's strides can be anything, as when the layers share one allocation.
    """
    if not isinstance(layer.cache, torch.Tensor):
        raise Unsupported(f"a cache of type {type(layer.cache).__name__}")
    wanted = (geometry.heads, 1 if geometry.mla else 2, geometry.head_size)
    matches = []
    for view in _readings(layer, geometry, opaque):
        blocks, heads, kv, tokens, values = view.shape
        parts, rest = divmod(geometry.block_size, tokens)
        if (heads, kv, values) == wanted and rest == 0 and blocks % parts == 0:
            matches.append(view.unflatten(0, (-1, parts)).permute(0, 2, 3, 1, 4, 5))
    if len(matches) != 1:
        raise Unsupported(f"the cache shape {tuple(layer.cache.shape)} of {layer.backend}, given {geometry}")
    return matches[0]


def _readings(layer: Layer, geometry: Geometry, opaque: bool) -> list[torch.Tensor]:
    """Returns each way to read the tensor as [block, head, K or V, token, value]."""
    cache, heads = layer.cache, geometry.heads
    if geometry.mla:  # [block, 1, token, latent] or [block, token, latent]
        return [cache[:, :, None]] if cache.ndim == 4 else [cache[:, None, None]] if cache.ndim == 3 else []
    if cache.ndim == 5 and not opaque:  # [2, block, token, head, value] or [block, 2, token, head, value]
        return [cache.permute(1, 3, 0, 2, 4), cache.permute(0, 3, 1, 2, 4)]
    if cache.ndim != 4:
        return []
    if not layer.heads_folded:  # [block, head, token, K then V]
        return [] if cache.shape[3] % 2 else [cache.unflatten(3, (2, -1)).transpose(2, 3)]
    if cache.shape[3] % heads or not cache[0, 0].is_contiguous():
        return []
    if opaque:  # As ROCM_ATTN has it, the K or the V of a block is one run for each head.
        return [cache.flatten(2).unflatten(2, (heads, cache.shape[2], -1)).transpose(1, 2)]
    return [cache.unflatten(3, (heads, -1)).permute(0, 3, 1, 2, 4)]
