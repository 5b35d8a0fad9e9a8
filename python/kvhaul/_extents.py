"""A request's blocks and tokens, with or without groups, as the sidecar takes them."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from ._types import Event

Groups = Mapping[str, Mapping[str, Any]]
"""By a group's name: its `blocks`, its `tokens` and perhaps its `skip_tokens` and `first_block`."""

_DEFAULT_GROUP = "kv"


def request_fields(
    blocks: Sequence[int] | None,
    tokens: int | None,
    skip_tokens: int,
    groups: Groups | None,
    first_block: int = 0,
) -> dict[str, Any]:
    """Returns the fields of an offer or a pull. Whether they go together is for the sidecar to say."""
    fields = _extent(
        {"blocks": blocks, "tokens": tokens, "skip_tokens": skip_tokens, "first_block": first_block or None}
    )
    if groups is not None:
        fields["groups"] = {name: _extent(extent) for name, extent in groups.items()}
    return fields


def _extent(given: Mapping[str, Any]) -> dict[str, Any]:
    """Copies an extent, with numpy's and torch's integers as plain ones."""
    extent = {name: value for name, value in given.items() if value is not None}
    if "blocks" in extent:
        extent["blocks"] = [operator.index(block) for block in extent["blocks"]]
    for name in ("tokens", "skip_tokens", "first_block"):
        if hasattr(extent.get(name), "__index__"):
            extent[name] = operator.index(extent[name])
    return extent


def lost_pull(id: str, fields: Mapping[str, Any], block_sizes: Mapping[str, int]) -> Event:
    """Returns the event that a pull gets if its sidecar is lost. The code and the cause are added then."""
    if "groups" not in fields:
        return Event(id, "pull", ok=False, invalid_blocks=_written(fields, block_sizes.get(_DEFAULT_GROUP)))
    groups = {name: _written(extent, block_sizes.get(name)) for name, extent in fields["groups"].items()}
    return Event(id, "pull", ok=False, invalid_groups=groups)


def _written(extent: Mapping[str, Any], block_size: int | None) -> tuple[int, ...]:
    """Returns the blocks that a pull writes, or all of its blocks if the block size is not known."""
    blocks, skip, tokens = extent.get("blocks", []), extent.get("skip_tokens", 0), extent.get("tokens")
    if tokens == skip:
        return ()
    first = extent.get("first_block", 0)
    if block_size and all(isinstance(number, int) for number in (skip, tokens or 0, first)):
        blocks = blocks[
            max(0, skip // block_size - first) : -(-tokens // block_size) - first if tokens else None
        ]
    return tuple(block for block in blocks if block >= 0)
