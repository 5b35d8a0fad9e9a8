"""An open offer in a worker: its consumer reads each chunk while the engine computes the next."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from .. import Arena, Refused
from .commands import Command, Grow, Open
from .outgoing import Lending
from .parts import Parts

if TYPE_CHECKING:
    from .copier import Mark


class Growing(Lending):
    """An offer that is made before its prompt is computed.

    All its parts are opened at the start, and each is completed as soon as its tokens are staged.
    """

    _arena: Arena
    _tokens = 0

    def run(self, command: Command, mark: Mark) -> None:
        if isinstance(command, Open):
            self._open(command)
        elif isinstance(command, Grow):
            self._grow(command, mark)
        else:
            super().run(command, mark)

    def _open(self, command: Open) -> None:
        self.parts = Parts(self._client, self.id, "offer", command.cuts)
        try:
            self._arena = self._client.arena()
            for number in range(len(self.parts.bounds)):
                key = self.parts.key(number, command.key)
                offer = functools.partial(self._client.offer, arena=self._arena, key=key, open=True)
                self.parts.request(number, offer)
        except Refused as error:
            self.parts.refuse(error)

    def _grow(self, grow: Grow, mark: Mark) -> None:
        staged, self._tokens, self._holds_blocks = self._tokens, grow.tokens, grow.last
        for number, (first, following) in enumerate(self.parts.bounds):
            start, end = max(first, staged), following
            if not grow.last:
                end = min(grow.tokens, following or grow.tokens)
            if not self.parts.failure and (end is None or start < end):
                store = functools.partial(self._store_tokens, grow, start, end)
                self._copy(self._arena, mark, store, functools.partial(self._extend, grow, number, end))

    def _store_tokens(self, grow: Grow, start: int, end: int | None) -> None:
        """Runs on the copier's thread."""
        if not self.parts.failure:
            self._context.groups.offered.store(self._arena, grow.spans, grow.blocks, start, end)

    def _extend(self, grow: Grow, number: int, end: int | None, error: Exception | None) -> None:
        if error:
            self.parts.refuse(error)
        if self.parts.failure:
            return
        first, following = self.parts.bounds[number]
        groups = self._context.groups.offered.part(grow.spans, first, end)
        try:
            self._client.extend(self.parts.name(number), self._arena, groups=groups, open=end != following)
        except Refused as refusal:
            if refusal.code != "conflict":  # The offer has ended, and its event will say how.
                self.parts.refuse(refusal)
