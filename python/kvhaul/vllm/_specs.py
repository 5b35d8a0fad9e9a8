"""Reads vLLM's account of its cache: which tokens each block table keeps, and what a layer holds for one."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._engine.lanes import Lane
from . import _versions
from ._layout import Geometry, Layer
from ._limits import Unsupported

if TYPE_CHECKING:
    import torch
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

# By exact class, since a subclass may keep more or other tokens. In 0.32 a layer's spec says which tokens
# are kept. In 0.35 that is for its manager to say.
_KEEPS = {
    "FullAttentionManager": "all",
    "FullAttentionSpec": "all",
    "MLAAttentionSpec": "all",
    "SlidingWindowManager": "window",
    "SlidingWindowSpec": "window",
    "SlidingWindowMLASpec": "window",
    "ChunkedLocalAttentionManager": "chunk",
    "ChunkedLocalAttentionSpec": "chunk",
    "MambaManager": "state",
    "MambaSpec": "state",
}
_KV_HEADS = re.compile("key_value_heads|kv_heads")


@dataclass(frozen=True)
class Table:
    """One of vLLM's cache groups, with the layers of it that this stage has."""

    lane: Lane
    specs: dict[str, Any]


def tables(config: KVCacheConfig) -> list[Table]:
    if not config.kv_cache_groups:
        raise Unsupported("models that have no cache")
    return list(map(_table, config.kv_cache_groups))


def attention(config: VllmConfig, module: Any, spec: Any, cache: torch.Tensor) -> Layer:
    folded, mode = spec.num_head_slots == 2, spec.kv_quant_mode
    backend, role = module.get_attn_backend().get_name(), getattr(spec, "cache_role", None)
    is_index = "INDEXER" in backend or getattr(role, "name", "") == "INDEXER"
    if mode.name not in ("NONE", "FP8_PER_TENSOR") and not mode.is_per_token_head:
        raise Unsupported(f"the cache type {mode.name.lower()}")
    packed = spec.state_content_bytes is not None and not folded
    encoding = "index" if is_index else config.cache_config.cache_dtype if packed else ""

    heads, ranks = spec.num_kv_heads, config.parallel_config.tensor_parallel_size
    if heads == 1 and ("MLA" in type(spec).__name__ or getattr(spec, "max_tp_shards", None) == 1):
        ranks = 1  # Each has all of it.
    if (packed or is_index or spec.head_size != spec.head_size_v) and not folded:
        size, vectors = spec.state_content_size_bytes // spec.dtype.itemsize, 1
    else:
        size, vectors = spec.head_size, 2
    model = config.model_config
    if getattr(module, "is_draft_layer", False):
        model = config.speculative_config.draft_model_config
    by_layer = getattr(model.model_arch_config, "per_layer_overrides", None) or ()
    counts = stated(_KV_HEADS, vars(model.hf_text_config), *by_layer) | {model.get_total_num_kv_heads()}
    geometry = Geometry(heads, in_all(heads, ranks, counts), size, vectors)
    by_block = packed and not mode.is_per_token_head
    return Layer(cache, geometry, backend, variant(module), folded, encoding, by_block, is_index)


def variant(module: Any) -> str:
    """Kernels may arrange a block anew in each version. CPU_ATTN does so for each instruction set."""
    return "/".join(filter(None, [_versions.installed().partition("+")[0], getattr(module, "isa", "")]))


def stated(keys: re.Pattern[str], *configs: dict[str, Any]) -> set[int]:
    """Returns the numbers that the configs have under such keys, alone or in a list by layer."""
    values = [value for config in configs for key, value in config.items() if keys.search(key)]
    return {n for value in values for n in (value if isinstance(value, list) else [value]) if type(n) is int}


def in_all(heads: int, ranks: int, counts: set[int]) -> int:
    """Returns how many heads the ranks have together, given one rank's and the counts in the model's config.

    A rank's only head may be a copy of its neighbour's, and no spec says so. The largest count that fits
    is the safe guess: taking copies for different heads at worst makes two servers incompatible.
    """
    if heads > 1:
        return heads * ranks
    return max((count for count in counts if count > 0 and ranks % count == 0), default=ranks)


def _table(group: Any) -> Table:
    if hasattr(group, "manager_config"):
        specs, block_size = dict(group.kv_cache_specs), group.block_size
        every = getattr(group, "distinct_specs", None) or specs.values()  # So that all stages refuse alike.
        keeper, rule = group.manager_cls.__name__, group.manager_config.params
    else:
        shared = group.kv_cache_spec
        known = getattr(shared, "kv_cache_specs", None) or {"": shared}
        specs = {name: known.get(name, shared) for name in group.layer_names}
        every, rule = known.values(), next(iter(known.values()))
        block_size, keeper = shared.block_size, type(rule).__name__
    if unknown := {keeper, *(type(spec).__name__ for spec in every)} - {*_KEEPS, "AttentionSpec"}:
        raise Unsupported(f"caches of the kind {', '.join(sorted(unknown))}")
    for flag in ("host_resident", "bounded_replay", "rebuilt_by_replay"):
        if getattr(group, flag, False) or getattr(rule, flag, False):
            raise Unsupported(f"caches with {flag}")
    if not getattr(group, "enable_kv_transfer", True):
        raise Unsupported("caches that vLLM rebuilds after a transfer (enable_kv_transfer is off)")
    if _KEEPS[keeper] != "state" and any(spec.tokens_per_state != 1 for spec in every):
        raise Unsupported("caches of compressed tokens (tokens_per_state)")
    return Table(_lane(_KEEPS[keeper], block_size, rule), specs)


def _lane(keeps: str, block_size: int, rule: Any) -> Lane:
    if keeps == "window":
        reach = rule.sliding_window - 1 + rule.extra_retained_tokens
        return Lane(f"window{rule.sliding_window}", block_size, reach)
    if keeps == "chunk":
        return Lane(f"chunk{rule.attention_chunk_size}", block_size, rule.attention_chunk_size, chunked=True)
    return Lane.state(block_size) if keeps == "state" else Lane.full(block_size)
