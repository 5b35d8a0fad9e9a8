"""Sorts a model's layers into the sidecar's groups.

vLLM's own groups depend on its settings and stages. These depend on the model alone: layers that are
alike form a group, in the order of their numbers, so that two servers arrive at the same ones.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._engine.groups import Group
from .._engine.lanes import Lane
from .._engine.model import format_of
from .._engine.pool import Pool
from .._engine.staging import Staging
from ._limits import Unsupported


@dataclass(frozen=True)
class Kind:
    """All that the layers of a group have in common."""

    name: str
    lane: Lane
    dtype: str
    kv_heads: int
    vectors: int
    head_size: int
    opaque: bool = False
    traits: tuple[tuple[str, object], ...] = ()
    """What else the other server must agree on."""


@dataclass(frozen=True)
class Member:
    """A layer's cache, or one part of its state, as other stages hear of it."""

    layer: str
    kind: Kind
    kernel: str = ""
    is_draft: bool = False


@dataclass(frozen=True)
class Piece:
    member: Member
    view: torch.Tensor
    """[block, head, K or V, part, token, value]"""
    table: int


@dataclass(frozen=True)
class Layout:
    groups: list[Group]
    config: list[dict[str, Any]]


def exchange(pipeline: Any, read: Callable[[], list[Piece]]) -> tuple[list[Piece], list[list[Member]]]:
    """Returns this stage's pieces and every stage's members. A stage knows only its own layers."""

    def tell(news: list[Member] | str) -> list[Any]:
        heard = [news] * pipeline.world_size
        if pipeline.world_size > 1:
            torch.distributed.all_gather_object(heard, news, group=pipeline.cpu_group)
        return heard

    try:
        pieces = read()
    except Exception as error:
        tell(str(error))  # Or the others would wait for ever.
        raise
    stages = tell([piece.member for piece in pieces])
    for stage, news in enumerate(stages):
        if isinstance(news, str):
            raise ValueError(f"in pipeline stage {stage}: {news}")
    return pieces, stages


def assemble(pieces: Sequence[Piece], stages: Sequence[Sequence[Member]], stage: int, pool: Pool) -> Layout:
    layout = Layout([], [])
    own = {piece.member: piece for piece in pieces}
    stage_of = {member: number for number, members in enumerate(stages) for member in members}
    named = _named(sorted(stage_of, key=lambda member: _numbered(member.layer)))
    for name, members in named.items():
        kind, places = members[0].kind, [stage_of[member] for member in members]
        if places != sorted(places):
            raise Unsupported(f"pipeline stages whose layers of {name} are not in the order of their numbers")
        staging = _staging([own[member] for member in members if stage_of[member] == stage], len(named))
        first = sum(place < stage for place in places)
        layout.groups.append(Group(name, kind.lane, kind.opaque, staging))
        layout.config.append(
            {
                "name": name,
                "dtype": kind.dtype,
                "layers": len(members),
                "layer_range": [first, first + places.count(stage)],
                "kv_heads": kind.kv_heads,
                "vectors": kind.vectors,
                "head_size": kind.head_size,
                "blocks": pool.sizes[kind.lane],
                "block_size": 1 if kind.lane.is_state else kind.lane.block_size,
                "format": format_of(_traits(members)),
                **({"order": staging.order} if staging else {}),
            }
        )
    return layout


def _named(members: Sequence[Member]) -> dict[str, list[Member]]:
    """Sorts members into groups, and names those.

    Different kinds with the same name are numbered. A draft model's groups get a prefix instead, so that
    adding a draft does not change the other groups' names.
    """
    kinds = collections.defaultdict(list)
    for member in members:
        kinds[member.kind].append(member)
    named, counts = {}, collections.Counter[str]()
    for kind, alike in kinds.items():
        name = f"draft.{kind.name}" if all(member.is_draft for member in alike) else kind.name
        counts[name] += 1
        named[name if counts[name] == 1 else f"{name}.{counts[name]}"] = alike
    return named


def _numbered(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)


def _traits(members: Sequence[Member]) -> dict[str, object]:
    traits: dict[str, object] = {}
    if members[0].kind.opaque:
        traits["arrangement"] = ",".join(dict.fromkeys(member.kernel for member in members))
    return {**traits, **dict(members[0].kind.traits)}


def _staging(pieces: Sequence[Piece], groups: int) -> Staging | None:
    if len(kinds := {(piece.view.dtype, piece.view.device, piece.view.shape) for piece in pieces}) > 1:
        raise Unsupported(f"layers that are alike but whose caches differ in type, device or shape: {kinds}")
    return (
        Staging([piece.view for piece in pieces], [piece.table for piece in pieces], groups)
        if pieces
        else None
    )
