"""Reads vLLM's account of its cache: which tokens each block table keeps, and what a layer holds for one."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._engine.lanes import Lane
from . import _interface
from ._internals import Module
from ._layout import Geometry, Layer
from ._limits import Unsupported

if TYPE_CHECKING:
    import torch
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

# By exact class, since a subclass may keep more or other tokens. Since 0.35 a group's manager says which
# tokens are kept. Before that its layers' spec does.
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
    if _interface.since(0, 36):
        for group in config.global_kv_cache_groups:  # So that all stages refuse alike.
            _table(group)
    return list(map(_table, config.kv_cache_groups))


def attention(config: VllmConfig, module: Module, spec: Any, cache: torch.Tensor) -> Layer:
    folded, mode = spec.num_head_slots == 2, spec.kv_quant_mode
    role = spec.cache_role if _interface.since(0, 35) or type(spec).__name__ == "MLAAttentionSpec" else None
    is_index = "INDEXER" in module.backend or (role is not None and role.name == "INDEXER")
    if mode.name not in ("NONE", "FP8_PER_TENSOR") and not mode.is_per_token_head:
        raise Unsupported(f"the cache type {mode.name.lower()}")
    packed = spec.state_content_bytes is not None and not folded
    encoding = "index" if is_index else config.cache_config.cache_dtype if packed else ""

    if (packed or is_index or spec.head_size != spec.head_size_v) and not folded:
        size, vectors = spec.state_content_size_bytes // spec.dtype.itemsize, 1
    else:
        size, vectors = spec.head_size, 2
    geometry = Geometry(spec.num_kv_heads, _all_heads(config, module, spec), size, vectors)
    installed = _interface.release()
    # Kernels may arrange a block anew in each version.
    variant = "/".join(filter(None, [installed.version.partition("+")[0], module.instruction_set]))
    by_block, alike = packed and not mode.is_per_token_head, not installed.is_tested
    return Layer(cache, geometry, module.backend, variant, folded, encoding, by_block, is_index, alike)


def stated(keys: re.Pattern[str], *configs: dict[str, Any]) -> set[int]:
    """Returns the numbers that the configs have under such keys, alone or in a list by layer."""
    values = [value for config in configs for key, value in config.items() if keys.search(key)]
    return {n for value in values for n in (value if isinstance(value, list) else [value]) if type(n) is int}


def in_all(heads: int, ranks: int, counts: set[int]) -> int:
    """Returns how many heads the ranks have together, given one rank's and the counts in the model's config.

    A rank's only head may be a copy of its neighbour's, and few specs say so. The largest count that fits
    is the safe guess: taking copies for different heads at worst makes two servers incompatible.
    """
    if heads > 1:
        return heads * ranks
    return max((count for count in counts if count > 0 and ranks % count == 0), default=ranks)


def _all_heads(config: VllmConfig, module: Module, spec: Any) -> int:
    """Returns how many different heads the ranks have together."""
    heads, ranks = spec.num_kv_heads, config.parallel_config.tensor_parallel_size
    if not _interface.release().is_tested:
        return int(heads * ranks)
    if spec.max_tp_shards:
        return int(heads * min(ranks, spec.max_tp_shards))
    if heads > 1:
        return int(heads * ranks)
    if "MLA" in type(spec).__name__:
        return 1
    model = config.speculative_config.draft_model_config if module.is_draft else config.model_config
    by_layer = model.model_arch_config.per_layer_overrides or ()
    counts = stated(_KV_HEADS, vars(model.hf_text_config), *by_layer) | {model.get_total_num_kv_heads()}
    return in_all(heads, ranks, counts)


def _table(group: Any) -> Table:
    if _interface.since(0, 35):
        specs, block_size = dict(group.kv_cache_specs), group.block_size
        every, rule = list(specs.values()), group.manager_config.params
        keeper = group.manager_config.manager_cls.__name__
    else:
        shared = group.kv_cache_spec
        known = getattr(shared, "kv_cache_specs", None) or {"": shared}  # Only some have one for each layer.
        specs = {name: known.get(name, shared) for name in group.layer_names}
        every, block_size = list(known.values()), shared.block_size
        rule, keeper = every[0], type(every[0]).__name__
    if unknown := {keeper, *(type(spec).__name__ for spec in every)} - {*_KEEPS, "AttentionSpec"}:
        raise Unsupported(f"caches of the kind {', '.join(sorted(unknown))}")
    _interface.check_fields(group, rule, *every)
    # Only some rules have these flags, so a missing one is no error. If a release renames one and it is set,
    # `check_fields` above has refused it as a new field.
    for flag in ("bounded_replay", "rebuilt_by_replay"):
        if getattr(rule, flag, False):
            raise Unsupported(f"caches with {flag}")
    if group.host_resident:
        raise Unsupported("caches with host_resident")
    if not group.enable_kv_transfer:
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
