"""Reads from a layer's spec what it holds for one token."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from . import _interface
from ._layout import Geometry, Layer
from ._limits import NotUnderstood
from ._modules import Module

if TYPE_CHECKING:
    import torch
    from vllm.config import VllmConfig

_KV_HEADS = re.compile("key_value_heads|kv_heads")


def attention(config: VllmConfig, module: Module, spec: Any, cache: torch.Tensor) -> Layer:
    folded, mode = spec.num_head_slots == 2, spec.kv_quant_mode
    packed = spec.state_content_bytes is not None and not folded
    if spec.tokens_per_state != 1:
        raise NotUnderstood("compressed tokens")
    if is_index(module, spec):
        raise NotUnderstood("index keys")
    if (packed or mode.name not in ("NONE", "FP8_PER_TENSOR")) and not mode.is_per_token_head:
        raise NotUnderstood(f"rows that are packed as {config.cache_config.cache_dtype}")

    if (packed or spec.head_size != spec.head_size_v) and not folded:
        size, vectors = spec.state_content_size_bytes // spec.dtype.itemsize, 1
    else:
        size, vectors = spec.head_size, 2
    geometry = Geometry(spec.num_kv_heads, _all_heads(config, module, spec), size, vectors)
    encoding = config.cache_config.cache_dtype if packed else ""
    return Layer(cache, geometry, module.backend, folded, encoding)


def is_index(module: Module, spec: Any) -> bool:
    """Reports whether the layer holds the keys by which sparse attention picks tokens."""
    role = getattr(spec, "cache_role", None)  # Only some kinds of spec have one.
    return "INDEXER" in module.backend or (role is not None and role.name == "INDEXER")


def variant(module: Module) -> str:
    """Returns what decides, beside the backend, how a block is arranged. Each version may do it anew."""
    return "/".join(filter(None, [_interface.release().version.partition("+")[0], module.instruction_set]))


def most_shards(spec: Any) -> int | None:
    """With more ranks than this, neighbours have copies of one cache. None means that it is not known."""
    kinds = [kind.__name__ for kind in type(spec).__mro__]
    if "MambaSpec" in kinds:
        return 1 if spec.tp_replicated else None
    if "AttentionSpec" not in kinds:
        return None
    is_latent = spec.num_kv_heads == 1 and any("MLA" in kind for kind in kinds)
    return spec.max_tp_shards or (1 if is_latent else None)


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
    if shards := most_shards(spec):
        return int(heads * min(ranks, shards))
    if heads > 1:
        return int(heads * ranks)
    model = config.speculative_config.draft_model_config if module.is_draft else config.model_config
    by_layer = model.model_arch_config.per_layer_overrides or ()
    counts = stated(_KV_HEADS, vars(model.hf_text_config), *by_layer) | {model.get_total_num_kv_heads()}
    return in_all(heads, ranks, counts)
