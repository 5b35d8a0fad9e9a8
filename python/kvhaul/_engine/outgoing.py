"""An offer in a worker: from the first part that is staged until the consumer has read the last."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import time
import zlib

from .. import Arena, Event, Refused
from .commands import Command, Greet, Grow, Lend, Open, Reclaim, Reserve
from .groups import Groups
from .leases import CALL, GREETING, WHOLE, key_of, name_of
from .transfer import Context, Transfer


class Outgoing(Transfer):
    """Stages its parts in order, each once it is computed and the pool has room.

    The engine gets its blocks back after the last copy, and a part's slots are freed when it has been read.
    """

    def __init__(self, context: Context, lend: Lend) -> None:
        super().__init__(context, lend.id, lend.request_id, "offer")
        self._cuts, self._extents = lend.cuts, lend.extents
        self._first = lend.cuts.first(lend.extents)  # The consumer may turn out to need only later parts.
        self._unstaged = collections.deque(range(self._first, lend.cuts.last + 1))
        self._unoffered: collections.deque[int] = collections.deque()
        self._offered: dict[str, int] = {}  # The parts' numbers, by their requests' names.
        self._computed = Grow(lend.id, [], 0)
        self._arena: Arena | None = None
        self._key = self._answer = ""
        self._has_opened = self._may_be_unheld = False
        self._is_called = False  # Whether the consumer waits, and the scheduler is still to hear of that.
        self._reclaimed_by: list[str] = []

    def run(self, command: Command) -> None:
        if isinstance(command, Grow):
            self._computed = max(self._computed, command, key=lambda grow: grow.tokens)
            self._renew()
        elif isinstance(command, Open):
            self._key, self._answer, self._began = command.key, command.answer, time.monotonic()
        elif isinstance(command, Greet):
            self._may_be_unheld = True
            self._leases.request(
                GREETING, lambda id: self._client.offer(id, self._client.arena(), key=command.key, open=True)
            )
        elif isinstance(command, Reserve):
            self._context.pool.reserve(self.id)
        elif isinstance(command, Reclaim):
            self._reclaimed_by.append(command.request_id)
        else:
            super().run(command)

    def on_event(self, name: str, event: Event) -> None:
        if name == GREETING and event.code == "lease_expired":  # The router may pass the key on instead.
            self._leases.excuse(name)
        super().on_event(name, event)
        if name in self._offered:
            self._free_slots(self._offered.pop(name))
        elif name == CALL and event.ok and not self._leases.failure:
            self._is_called, self._may_be_unheld = True, False
            if GREETING in self._leases.live:
                self._leases.drop(GREETING)
            self._skip_to(min(int(event.note), self._cuts.early) if event.note.isdecimal() else None)

    def advance(self) -> None:
        if not self._leases.failure and (arena := self._present_arena()):
            self._stage(arena)
            if self._key:
                self._offer(arena)
        if self._copies or (self._unstaged and not self._leases.failure):
            return
        self._context.results.sent.update(self._reclaimed_by)
        self._reclaimed_by.clear()
        if not self._leases.live and (self._has_opened or self._leases.failure):
            self._finish()

    def _present_arena(self) -> Arena | None:
        """Until the offer is opened, the blocks are still ours, and it can start over with a new sidecar."""
        if self._has_opened:
            return self._arena
        try:
            arena = self._client.arena()
        except Refused as error:
            if self._key:
                self._leases.refuse(error)
            return None
        if self._arena not in (None, arena):
            if self._copies:
                return None
            while self._unoffered:
                self._free_slots(number := self._unoffered.pop())
                self._unstaged.appendleft(number)
        self._arena = arena
        return arena

    def _renew(self) -> None:
        """Keeps alive an offer that was opened early, for a consumer that may come only after the prefill."""
        if self._arena and self._may_be_unheld and WHOLE in self._leases.live - self._offered.keys():
            with contextlib.suppress(Refused):  # It has just ended, and its event will say how.
                self._client.extend(self._leases.id_of(WHOLE), self._arena, groups={}, open=True)

    def _groups(self, number: int) -> Groups:
        """The id decides who begins, so that short prompts are not all the same rank's turn."""
        return self._context.groups.offered.in_turn(zlib.crc32(self.id.encode()) + number)

    def _stage(self, arena: Arena) -> None:
        while (
            self._unstaged and self._cuts.tokens_before(number := self._unstaged[0]) <= self._computed.tokens
        ):
            groups = self._groups(number)
            part = self._cuts.part(number, {lane: self._extents[lane] for lane in groups.lanes})
            if not self._take_slots(number, part, self._extents):
                self._ask_for_reservation()
                return
            self._unstaged.popleft()
            store = functools.partial(groups.store, arena, self._slots[number], self._computed.blocks)
            self._copy(arena, store, functools.partial(self._unoffered.append, number))

    def _ask_for_reservation(self) -> None:
        """The scheduler gives it, since all ranks must do so in the same order."""
        if self._is_called and self._computed.tokens >= self._cuts.tokens:
            self._is_called = False
            if not self._context.pool.is_queued(self.id):
                self._context.results.called.add(self.id)

    def _offer(self, arena: Arena) -> None:
        offer, part_of = functools.partial(self._client.offer, arena=arena), self._leases.id_of(WHOLE)
        if not self._has_opened:
            self._has_opened = True
            self._leases.request(WHOLE, functools.partial(offer, key=self._key, open=True))
            self._leases.request(
                CALL, functools.partial(offer, key=key_of(CALL, self._key), groups={}, part_of=part_of)
            )
            if GREETING in self._leases.live:
                with contextlib.suppress(Refused):  # It has just ended, and its event will say how.
                    self._client.extend(self._leases.id_of(GREETING), arena, groups={}, note=self._answer)
        while self._unoffered and not self._leases.failure:
            if (number := self._unoffered.popleft()) < self._first:
                self._free_slots(number)
                continue
            groups = self._groups(number).entries(self._slots[number])
            name = name_of(number, self._cuts)
            self._offered[name] = number
            if name == WHOLE:
                self._complete(arena, groups)
            else:
                key = key_of(name, self._key)
                self._leases.request(name, functools.partial(offer, key=key, groups=groups, part_of=part_of))

    def _complete(self, arena: Arena, groups: dict[str, dict[str, object]]) -> None:
        try:
            self._client.extend(self._leases.id_of(WHOLE), arena, groups=groups)
        except Refused as error:
            self._leases.refuse(error)

    def _skip_to(self, first: int | None) -> None:
        """Gives up the parts that the consumer has cached. With None, it needs no part at all."""
        self._first = self._cuts.last + 1 if first is None else first
        while self._unstaged and self._unstaged[0] < self._first:
            self._unstaged.popleft()
        for name, number in self._offered.items():
            if number < self._first and name != WHOLE:
                self._leases.drop(name)
        if first is None and WHOLE in self._leases.live - self._offered.keys() and self._arena:
            self._complete(self._arena, {})

    def _finish(self) -> None:
        if event := self._leases.failure:
            # A reader gives up whenever a user does, which is no cause for alarm.
            level = logging.INFO if event.code in ("abandoned", "cancelled") else logging.WARNING
            self._log.log(level, "the offer of %s failed: %s: %s", self.request_id, event.code, event.cause)
        self._end()
        self._report()
        self._context.results.ended.add(self.id)
