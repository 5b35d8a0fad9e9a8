"""Describes a layer's cache as opaque pages. Between servers that are alike, any cache can move so."""

from __future__ import annotations

import dataclasses
import enum
import fractions
from typing import TYPE_CHECKING, Any

import torch

from .._engine.groups import Form
from .._engine.model import digest
from . import _interface, _specs
from ._groups import Kind
from ._modules import Module
from ._ranks import Ranks
from ._tables import Table

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

_VALUES = (int, float, str, tuple, enum.Enum, fractions.Fraction, torch.dtype)


def read(
    config: VllmConfig,
    allocation: KVCacheConfig,
    table: Table,
    module: Module,
    spec: Any,
    cache: torch.Tensor,
) -> tuple[Kind, torch.Tensor]:
    """The kind's traits are all that the two servers must have in common."""
    view, ranks = _view(cache, allocation.num_blocks, spec.page_size_bytes), Ranks.of(config)
    distinct, name = ranks.in_stage, table.lane.name + (".index" if _specs.is_index(module, spec) else "")
    if table.shards > 1:
        name += f".cp{table.shards}"
    elif _interface.release().is_tested:
        distinct = min(ranks.tensor, _specs.most_shards(spec) or ranks.tensor)
    fields = {f.name: getattr(spec, f.name) for f in dataclasses.fields(spec)}
    traits = {
        "pages": type(spec).__name__,
        "backend": module.backend,
        "vllm": _specs.variant(module),
        "device": _device(cache),
        "cache_dtype": config.cache_config.cache_dtype,
        "layout": cache.ndim > 1 and cache.shape[1] > 1 and allocation.kv_cache_layout,
        "block_size": spec.block_size,
        "kernel_blocks": view.shape[3] > 1 and view.shape[3],
        "tp_size": distinct > 1 and ranks.in_stage,
        "interleave": table.shards > 1 and config.parallel_config.cp_kv_cache_interleave_size,
        "spec": digest({name: str(value) for name, value in fields.items() if isinstance(value, _VALUES)})[
            :8
        ],
    }
    return Kind(
        name, table.lane, "uint8", distinct, 1, view[0].numel(), Form.PAGES, tuple(traits.items())
    ), view


def _view(cache: torch.Tensor, blocks: int, page_bytes: int) -> torch.Tensor:
    """Views a layer's bytes as Staging wants them, with one head.

    A backend's kernels may work on smaller blocks than the scheduler's: those are the parts.
    """
    raw = cache.view(torch.uint8)
    if raw.ndim == 1:  # The layer lays its pages out by itself.
        return raw[: blocks * page_bytes].view(blocks, 1, 1, 1, 1, page_bytes)
    parts = max(1, len(raw) // blocks)
    extent = 1 + sum((size - 1) * stride for size, stride in zip(raw.shape[1:], raw.stride()[1:]))
    if extent > raw[0].numel():  # Other blocks' or layers' values lie between its own.
        return raw[: blocks * parts].unflatten(0, (blocks, parts)).transpose(1, 2)[:, None]
    size, step = max(extent, page_bytes // parts), raw.stride(0)  # A kernel may keep scales in the padding.
    return raw.as_strided((blocks, 1, 1, parts, 1, size), (parts * step, size, size, step, size, 1))


def _device(cache: torch.Tensor) -> str:
    if torch.version.hip and cache.is_cuda:  # fp8 has another encoding on some cards.
        return str(torch.cuda.get_device_properties(cache.device).gcnArchName).partition(":")[0]
    return str(cache.device.type)
