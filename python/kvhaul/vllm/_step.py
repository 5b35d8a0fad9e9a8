"""What the scheduler and the workers tell each other in each of vLLM's steps."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata

from .._engine.commands import Command
from .._types import Event


@dataclass
class Step(KVConnectorMetadata):
    fenced: list[str] = field(default_factory=list)
    """The offers whose blocks this step may overwrite."""
    commands: list[Command] = field(default_factory=list)
    after: list[Command] = field(default_factory=list)
    """These wait until the step's tokens have been computed."""
    computes: bool = False

    @property
    def has_work(self) -> bool:
        return bool(self.fenced or self.commands or self.after)


@dataclass
class Report:
    """vLLM's KVConnectorWorkerMetadata."""

    ended: collections.Counter[str] = field(default_factory=collections.Counter)
    """On how many workers each offer ended."""
    missed: set[str] = field(default_factory=set)
    called: set[str] = field(default_factory=set)
    answers: dict[str, str | Event] = field(default_factory=dict)
    failures: dict[str, Event] = field(default_factory=dict)

    def aggregate(self, other: Report) -> Report:
        sets = self.missed | other.missed, self.called | other.called
        answers, failures = {**other.answers, **self.answers}, {**other.failures, **self.failures}
        return Report(self.ended + other.ended, *sets, answers, failures)
