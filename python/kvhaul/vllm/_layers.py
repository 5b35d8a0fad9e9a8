"""Describes each of a worker's layers: by its structure where that is known, and otherwise as pages."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from .._engine.groups import Use
from . import _interface, _layout, _modules, _pages, _specs, _states
from ._groups import Kind, Member, Piece
from ._limits import NotUnderstood, Unsupported
from ._ranks import Ranks
from ._tables import Table

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

log = logging.getLogger("vllm.kvhaul")


def read(
    config: VllmConfig,
    allocation: KVCacheConfig,
    tables: Sequence[Table],
    caches: dict[str, torch.Tensor],
    form: str,
) -> list[Piece]:
    """`form` is the setting `cache_form`."""
    modules, pieces, reasons = _modules.modules(config), [], {}
    for number, table in enumerate(tables):
        for name, spec in table.specs.items():
            if (module := modules.get(name, _modules.Module())).is_borrower:
                continue
            if not isinstance(cache := caches.get(name), torch.Tensor):
                raise Unsupported(f"the layer {name}, for whose cache it is given no tensor")
            try:
                parts = _understood(config, table, name, module, spec, cache, form)
            except NotUnderstood as reason:
                parts, reasons[str(reason)] = [], name
            if not parts or table.shards > 1:
                pages, view = _pages.read(config, allocation, table, module, spec, cache)
                parts = [(dataclasses.replace(kind, use=Use.UNSHARDED), known) for kind, known in parts]
                parts.append((dataclasses.replace(pages, use=Use.SHARDED) if parts else pages, view))
            kernel = f"{module.backend}/{_specs.variant(module)}"
            same = table.shards == 1 and _specs.most_shards(spec) == 1
            for kind, view in parts:
                member = Member(name, kind, kernel, module.is_draft, same and kind.kv_heads == 1)
                pieces.append(Piece(member, view, number))
    for cause, name in reasons.items():
        log.info("%s and its like move as opaque pages, only between servers that are alike: %s", name, cause)
    return pieces


def _understood(
    config: VllmConfig,
    table: Table,
    name: str,
    module: _modules.Module,
    spec: Any,
    cache: torch.Tensor,
    form: str,
) -> list[tuple[Kind, torch.Tensor]]:
    ranks = Ranks.of(config)
    if form == "pages":
        raise NotUnderstood("`cache_form` says so")
    if not _interface.release().is_tested:
        raise NotUnderstood("a release of vLLM that has not been tested")
    if not _interface.is_familiar(spec):
        raise NotUnderstood(f"a cache of the kind {type(spec).__name__}")
    if ranks.in_stage != ranks.tensor:
        raise NotUnderstood("both kinds of context parallelism")
    if type(spec).__name__ == "MambaSpec":
        return _states.split(config, name, module, spec, cache, table.lane)
    if table.lane.is_state:
        raise NotUnderstood("a ring buffer")
    layer = _specs.attention(config, module, spec, cache)
    return [_layout.read(layer, table.lane, form, config.cache_config.cache_dtype, table.shards)]
