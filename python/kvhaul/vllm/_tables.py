"""Reads vLLM's block tables: which of a request's tokens each keeps."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._engine.lanes import Extents, Lane, Tables
from . import _interface
from ._limits import Unsupported

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

# Since 0.35 a group's manager says which tokens are kept, and before that its layers' spec does. Their
# classes have these names, with "Manager" or "Spec" after them. Any other goes by its nearest base class.
_FAMILIES = ("FullAttention", "SlidingWindow", "ChunkedLocalAttention", "Mamba", "CircularBuffer")


@dataclass(frozen=True)
class Table:
    """One of vLLM's cache groups, with the layers of it that this stage has."""

    number: int
    lane: Lane
    specs: dict[str, Any]
    shards: int
    """Over how many ranks the tokens are dealt. A block of the lane is one block on each of them."""
    exact: bool
    """Whether what it holds may be of use only after exactly the tokens that made it."""


def tables(config: VllmConfig, cache: KVCacheConfig) -> list[Table]:
    """Leaves out the groups that vLLM rebuilds by itself after a transfer."""
    if _interface.since(0, 36):
        for group in cache.global_kv_cache_groups:  # So that all stages refuse alike.
            _table(config, 0, group)
    moved = [
        _table(config, n, group) for n, group in enumerate(cache.kv_cache_groups) if group.enable_kv_transfer
    ]
    if not moved:
        raise Unsupported("models that have no cache")
    return moved


def blocks_of(tables: Sequence[Table], blocks: Sequence[list[int]], extents: Extents) -> Tables:
    """Picks the extents' blocks from a request's tables.

    It stops at vLLM's null block, number 0. A part that needs one then has too few blocks, and fails.
    """
    entries = [table.lane.blocks_of(extents[table.lane]) for table in tables]
    return [
        list(itertools.takewhile(bool, blocks[table.number][wanted.start : wanted.stop]))
        for table, wanted in zip(tables, entries)
    ]


def _table(config: VllmConfig, number: int, group: Any) -> Table:
    if _interface.since(0, 35):
        specs, keeper, whole = dict(group.kv_cache_specs), group.manager_config.manager_cls, group
        every, rule = list(specs.values()), group.manager_config.params
    else:
        whole = group.kv_cache_spec
        known = getattr(whole, "kv_cache_specs", None) or {"": whole}  # Only some have one for each layer.
        specs = {name: known.get(name, whole) for name in group.layer_names}
        every = list(known.values())
        rule, keeper = every[0], type(every[0])
    if _interface.since(0, 35) and not _interface.release().is_tested:
        _interface.check_fields(group, rule)  # A new field of these may change which tokens are kept.
    if group.host_resident:
        raise Unsupported("HiSparse, whose cache is in host memory")

    lineage = [kind.__name__.removesuffix("Manager").removesuffix("Spec") for kind in keeper.__mro__]
    shards = config.parallel_config.decode_context_parallel_size if whole.dcp_sharded else 1
    block_size = whole.block_size * shards
    family = next((name for name in lineage if name in _FAMILIES), "") or _family_by_size(
        config, whole, block_size, keeper
    )
    lane = _lane(family, block_size, rule, whole.prefix_cacheable)
    per_token = all(spec.tokens_per_state == 1 and _interface.is_familiar(spec) for spec in every)
    familiar = per_token and (lineage[0] == family or keeper is type(every[0]))
    return Table(number, lane, specs, shards, exact=lane.reach is not None or not familiar)


def _family_by_size(config: VllmConfig, group: Any, block_size: int, keeper: type) -> str:
    """Goes by how many blocks the longest request has. If some turn out to be missing, its offer fails."""
    longest = config.model_config.max_model_len
    blocks = group.max_num_blocks_per_req(config, longest)
    if blocks == -(-longest // block_size):
        return "FullAttention"
    if blocks == 1:
        return "CircularBuffer"
    raise Unsupported(f"caches of {keeper.__name__}, whose {blocks} blocks do not follow a request's tokens")


def _lane(family: str, block_size: int, rule: Any, in_prefix_cache: bool) -> Lane:
    if family == "SlidingWindow":
        reach = rule.sliding_window - 1 + rule.extra_retained_tokens
        return Lane(f"window{rule.sliding_window}", block_size, reach, in_prefix_cache=in_prefix_cache)
    if family == "ChunkedLocalAttention":
        return Lane(f"chunk{rule.attention_chunk_size}", block_size, rule.attention_chunk_size, chunked=True)
    if family == "CircularBuffer":  # Its one block stands for all tokens.
        return Lane.state(sys.maxsize)
    return (
        Lane.state(block_size)
        if family == "Mamba"
        else Lane("kv", block_size, in_prefix_cache=in_prefix_cache)
    )
