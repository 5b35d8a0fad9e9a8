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

from .._engine.device_copies import Scratch
from .._engine.groups import Form, Group, Turns, Use
from .._engine.lanes import Lane, Shard
from .._engine.model import digest, format_of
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
    form: Form = Form.TOKENS
    traits: tuple[tuple[str, object], ...] = ()
    """What else the other server must agree on."""
    use: Use = Use.ALWAYS


@dataclass(frozen=True)
class Member:
    """A layer's cache, or one part of its state, as other stages hear of it."""

    layer: str
    kind: Kind
    kernel: str = ""
    is_draft: bool = False
    is_replicated: bool = False
    """Whether vLLM says that all ranks of a stage have the same cache. A guess would not do."""


@dataclass(frozen=True)
class Piece:
    member: Member
    view: torch.Tensor
    """[block, head, K or V, part, token, value]"""
    table: int


@dataclass(frozen=True)
class Layout:
    groups: list[Group]
    shapes: list[dict[str, Any]]

    def config(self, pool: Pool) -> list[dict[str, Any]]:
        return [{**shape, "blocks": pool.sizes[group.lane]} for group, shape in zip(self.groups, self.shapes)]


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


def assemble(
    pieces: Sequence[Piece], stages: Sequence[Sequence[Member]], stage: int, ranks: Turns, shard: Shard
) -> Layout:
    layout, scratch = Layout([], []), Scratch()
    own = {piece.member: piece for piece in pieces}
    stage_of = {member: number for number, members in enumerate(stages) for member in members}
    named = _named(sorted(stage_of, key=lambda member: _numbered(member.layer)))
    for name, members in named.items():
        kind, places = members[0].kind, [stage_of[member] for member in members]
        if places != sorted(places):
            raise Unsupported(f"pipeline stages whose layers of {name} are not in the order of their numbers")
        held = [own[member] for member in members if stage_of[member] == stage]
        staging = _staging(held, scratch, shard if kind.use is Use.UNSHARDED else Shard())
        first = sum(place < stage for place in places)
        turns = ranks if all(member.is_replicated for member in members) else Turns()
        layout.groups.append(Group(name, kind.lane, kind.form, staging, kind.use, members[0].is_draft, turns))
        layout.shapes.append(
            {
                "name": name,
                **_shape(members),
                "layer_range": [first, first + places.count(stage)],
                "take_turns": turns.ranks > 1,
                "block_size": 1 if kind.lane.is_state or kind.form is Form.PAGES else kind.lane.block_size,
                **({"order": staging.order} if staging else {}),
            }
        )
    return layout


def _named(members: Sequence[Member]) -> dict[str, list[Member]]:
    """Sorts members into groups, and names those. Different kinds with the same name are numbered.

    A draft model's groups are apart, and have their shape in their name. So two servers pair whatever
    drafts they have, and move a draft's KV if it is alike.
    """
    kinds = collections.defaultdict(list)
    for member in members:
        kinds[member.kind, member.is_draft].append(member)
    named, counts = {}, collections.Counter[str]()
    for (kind, is_draft), alike in kinds.items():
        name = f"draft.{kind.name}.{digest(_shape(alike))[:6]}" if is_draft else kind.name
        counts[name] += 1
        named[name if counts[name] == 1 else f"{name}.{counts[name]}"] = alike
    return named


def _shape(members: Sequence[Member]) -> dict[str, object]:
    """Returns the keys of a group's config that the sidecars compare."""
    kind = members[0].kind
    sizes = {
        "layers": len(members),
        "kv_heads": kind.kv_heads,
        "vectors": kind.vectors,
        "head_size": kind.head_size,
    }
    return {"dtype": kind.dtype, **sizes, "format": format_of(_traits(members))}


def _numbered(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)


def _traits(members: Sequence[Member]) -> dict[str, object]:
    traits: dict[str, object] = {}
    if members[0].kind.form is Form.HEADS:
        traits["arrangement"] = ",".join(dict.fromkeys(member.kernel for member in members))
    return {**traits, **dict(members[0].kind.traits)}


def _staging(pieces: Sequence[Piece], scratch: Scratch, shard: Shard) -> Staging | None:
    if len(kinds := {(piece.view.dtype, piece.view.device, piece.view.shape) for piece in pieces}) > 1:
        raise Unsupported(f"layers that are alike but whose caches differ in type, device or shape: {kinds}")
    return (
        Staging([piece.view for piece in pieces], [piece.table for piece in pieces], scratch, shard=shard)
        if pieces
        else None
    )
