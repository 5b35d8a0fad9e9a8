"""An offer in a worker: from the first chunk that is staged until the consumer has read the last."""

from __future__ import annotations

import functools
import logging
import time
from typing import TYPE_CHECKING, NamedTuple

from .. import Arena, Refused
from .commands import Command, Offer, Stage
from .parts import Parts
from .transfer import Context, Transfer

if TYPE_CHECKING:
    from .copier import Mark


class _Staged(NamedTuple):
    stage: Stage
    arena: Arena
    tokens: int


class Lending(Transfer):
    """What both kinds of offer share. The engine gets its blocks back after the last copy to the pool, and
    the slots are freed when the offer ends.
    """

    def __init__(self, context: Context, id: str, request_id: str) -> None:
        super().__init__(context, id, request_id)
        self.parts = Parts(self._client, id, "offer", ())
        self._holds_blocks = False

    def advance(self) -> None:
        if self._copies:
            return
        if self._holds_blocks:
            self._holds_blocks = False
            self._context.results.sent.add(self.request_id)
        if event := self.parts.event:
            if not event.ok:
                # A reader gives up whenever a user does, which is no cause for alarm.
                level = logging.INFO if event.code in ("abandoned", "cancelled") else logging.WARNING
                self._log.log(
                    level, "the offer of %s failed: %s: %s", self.request_id, event.code, event.cause
                )
            self._end(event)


class Outgoing(Lending):
    """An offer that is made once the whole prompt is computed. Earlier chunks may be staged before that."""

    _staged: _Staged | None = None  # Only the copier's thread uses this.

    def run(self, command: Command, mark: Mark) -> None:
        if isinstance(command, Offer):
            self._offer(command, mark)
        elif isinstance(command, Stage):
            self._stage(command, mark)
        else:
            super().run(command, mark)

    def _stage(self, stage: Stage, mark: Mark) -> None:
        """Failures are ignored here, since the next copy then starts over from the first token."""
        try:
            arena = self._client.arena()
        except Refused:
            return
        self._copy(arena, mark, functools.partial(self._store, stage, arena, stage.tokens), lambda _: None)

    def _offer(self, offer: Offer, mark: Mark) -> None:
        self.request_id, self._began, self._holds_blocks = offer.request_id, time.monotonic(), True
        self.parts = Parts(self._client, self.id, "offer", offer.cuts)
        try:
            arena = self._client.arena()
        except Refused as error:
            self.parts.refuse(error)
            return
        for number, (_, end) in enumerate(self.parts.bounds):
            store = functools.partial(self._store, offer, arena, end)
            self._copy(arena, mark, store, functools.partial(self._offer_part, offer, arena, number))

    def _store(self, stage: Stage, arena: Arena, end: int | None) -> None:
        """Runs on the copier's thread."""
        last, self._staged = self._staged, None
        start = last.tokens if last and last.arena is arena and _continues(stage, last.stage) else 0
        if not self.parts.failure:
            self._context.groups.offered.store(arena, stage.spans, stage.blocks, start, end)
            self._staged = _Staged(stage, arena, max(start, end or 0))

    def _offer_part(self, offer: Offer, arena: Arena, number: int, error: Exception | None) -> None:
        if error:
            self.parts.refuse(error)
        key = self.parts.key(number, offer.key)
        groups = self._context.groups.offered.part(offer.spans, *self.parts.bounds[number])
        try:
            self.parts.request(number, lambda id: self._client.offer(id, arena, key=key, groups=groups))
        except Refused as refusal:
            self.parts.refuse(refusal)


def _continues(stage: Stage, last: Stage) -> bool:
    same_run = (stage.request_id, stage.run) == (last.request_id, last.run)
    return same_run and all(new[: len(old)] == old for new, old in zip(stage.blocks, last.blocks))
