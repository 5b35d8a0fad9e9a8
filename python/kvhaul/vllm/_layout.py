"""Finds where each token's K and V lie in an attention backend's cache tensor."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ._limits import Unsupported

# A shape is not enough to go by: other backends, such as CPU_ATTN and ROCM_ATTN, declare the
# same shapes as these and then rearrange the values inside each block.
_PLAIN_BACKENDS = frozenset(
    {
        "FLASH_ATTN",
        "FLASHINFER",
        "FLEX_ATTENTION",
        "TREE_ATTN",
        "TRITON_ATTN",
        "XFORMERS",
        "CUTLASS_MLA",
        "FLASH_ATTN_MLA",
        "FLASHINFER_MLA",
        "FLASHMLA",
        "TRITON_MLA",
    }
)

# Copies are made on integers of the same width, which every device can index, unlike fp8.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


@dataclass(frozen=True)
class Geometry:
    """One rank's part of one layer."""

    block_size: int
    heads: int
    head_size: int
    mla: bool


def canonical(cache: torch.Tensor, backend: str, geometry: Geometry) -> torch.Tensor:
    """Views a layer's cache as [block, head, K or V, part, token, value], without copying.

    A backend's kernels may work on smaller blocks than the scheduler's: those are the parts.
    The tensor's strides can be anything, as when the layers share one allocation.
    """
    if backend not in _PLAIN_BACKENDS:
        raise Unsupported(f"the attention backend {backend}")
    if not isinstance(cache, torch.Tensor) or cache.element_size() not in _INTEGERS:
        raise Unsupported(f"a cache of type {getattr(cache, 'dtype', type(cache).__name__)}")
    wanted = (geometry.heads, 1 if geometry.mla else 2, geometry.head_size)
    matches = []
    for view in _readings(cache.view(_INTEGERS[cache.element_size()]), geometry.mla):
        blocks, heads, kv, tokens, values = view.shape
        parts, rest = divmod(geometry.block_size, tokens)
        if (heads, kv, values) == wanted and rest == 0 and blocks % parts == 0:
            matches.append(view.unflatten(0, (-1, parts)).permute(0, 2, 3, 1, 4, 5))
    if len(matches) != 1:
        raise Unsupported(f"the cache shape {tuple(cache.shape)} of {backend}, given {geometry}")
    return matches[0]


def _readings(cache: torch.Tensor, mla: bool) -> list[torch.Tensor]:
    """Returns each way to read the tensor as [block, head, K or V, token, value]."""
    if cache.ndim == 5 and not mla:  # [2, block, token, head, value] or [block, 2, token, head, value]
        return [cache.permute(1, 3, 0, 2, 4), cache.permute(0, 3, 1, 2, 4)]
    if cache.ndim == 4 and not mla and cache.shape[3] % 2 == 0:  # [block, head, token, K then V]
        return [cache.unflatten(3, (2, -1)).transpose(2, 3)]
    if cache.ndim == 4 and mla:  # [block, 1, token, latent]
        return [cache[:, :, None]]
    if cache.ndim == 3 and mla:  # [block, token, latent]
        return [cache[:, None, None]]
    return []
