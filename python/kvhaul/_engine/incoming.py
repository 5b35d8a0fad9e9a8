"""A pull in a worker: from its hold until its KV is in the engine's cache."""

from __future__ import annotations

import collections
import enum
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

from .. import Arena, Event, Refused
from .commands import Claim, Command, Hold, Pull, Release
from .leases import CALL, NOTHING, WHOLE, name_of, tickets_of
from .timeline import Timeline
from .transfer import WAIT_SECONDS, Context, Transfer

# How many parts may have slots at once, and how many more are watched while the pool is short of room.
_PARTS_AT_ONCE = 8
_PARTS_WATCHED = 3
_WATCH = "watch-"
_ADVICE = {
    "incompatible": ". A hash after @ stands for a checkpoint's weights, and the others for its settings. "
    'Each server logs what it has loaded at start, in the line "kvhaul pairs with"'
}


class _State(enum.Enum):
    HOLDING = enum.auto()
    """The request is queued in the engine. A Pull, Release or Cancel is still to come."""
    LOADING = enum.auto()
    """The parts are being pulled and copied to the engine's blocks, and the engine waits for that."""
    STOPPING = enum.auto()
    """The load has been cancelled. The engine waits to hear that no copy touches its blocks any more."""
    OVER = enum.auto()
    """The engine waits for nothing. The sidecar's requests have yet to end."""


class Incoming(Transfer):
    """A transport writes to the pool only, and a part's slots are copied onward only after its `ok`.

    So the engine may have its blocks back as soon as no copy is running, whatever the transport does.

    Parts get slots, and are copied, in order. While the pool has plenty of room, a part is pulled before it
    is known to be on offer. Otherwise it is watched first. See pool.py.
    """

    _pull: Pull
    _arena: Arena

    def __init__(self, context: Context, claim: Claim) -> None:
        super().__init__(context, claim.id, claim.request_id, "pull")
        self._tickets = claim.tickets
        self._state, self._timeline = _State.HOLDING, Timeline()
        self._groups = context.groups
        self._unpulled: collections.deque[int] = collections.deque()
        self._uncopied: collections.deque[int] = collections.deque()  # Those whose copy has not been queued.
        self._watched: set[int] = set()
        self._ready: set[int] = set()
        self._landed: set[int] = set()
        self._edges: dict[str, Any] = {}  # Only the copier's thread uses this. See Group.load.

    def run(self, command: Command) -> None:
        if isinstance(command, Hold):
            self._hold(WHOLE)
        elif isinstance(command, Pull):
            self._begin(command)
        elif isinstance(command, Release):
            self._release()
        else:
            super().run(command)

    def on_event(self, name: str, event: Event) -> None:
        super().on_event(name, event)
        self._timeline.add(event)
        if event.ok and name.startswith(_WATCH):
            self._ready.add(int(name.removeprefix(_WATCH)))
        elif event.ok and name != CALL and self._state is _State.LOADING:
            self._landed.add(int(name or self._pull.cuts.last))

    def cancel(self) -> None:
        self._state = _State.STOPPING if self._state in (_State.LOADING, _State.STOPPING) else _State.OVER
        super().cancel()

    def advance(self) -> None:
        if self._state is _State.LOADING and not self._leases.failure:
            self._copy_landed()
            self._pull_parts()
        if self._copies or self._state is _State.HOLDING:
            return
        # After a failure, the events that are still to come may have its true cause.
        is_done = not self._leases.live if self._leases.failure else not self._uncopied
        if self._state is _State.STOPPING or (self._state is _State.LOADING and is_done):
            self._tell_engine()
        if self._state is _State.OVER and not self._leases.live:
            self._end()

    def _request(self, call: Callable[..., None], name: str, **fields: Any) -> None:
        fields.update(tickets=tickets_of(name, self._tickets), part_of=self.id)
        self._leases.request(name, functools.partial(call, **fields))

    def _hold(self, name: str, **waits: Any) -> None:
        self._request(self._client.hold, name, **waits)

    def _ask(self, name: str, **fields: Any) -> None:
        self._request(self._client.pull, name, arena=self._arena, **fields)

    @property
    def _waits(self) -> dict[str, float | None]:
        return {"timeout": self._pull.timeout, "offer_wait": self._pull.timeout or WAIT_SECONDS}

    def _release(self) -> None:
        self._state = _State.OVER
        try:
            self._arena = self._client.arena()
        except Refused as error:
            self._leases.refuse(error)
            return
        self._ask(CALL, groups={}, note=NOTHING)
        self._ask(WHOLE, groups={})

    def _begin(self, pull: Pull) -> None:
        self._pull, self._state, self._began = pull, _State.LOADING, time.monotonic()
        self._timeline.begin()
        try:
            self._groups, self._arena = self._groups.pulled(pull.offered), self._client.arena()
        except Refused as error:
            self._leases.refuse(error)
            return
        if self._groups.blank and not self._context.has_warned_of_draft:
            self._context.has_warned_of_draft = True
            self._log.warning(
                "a prefill server has no draft model like ours, so ours must guess without the prompt's KV"
            )
        self._extents = {lane: pull.extents[lane] for lane in self._groups.lanes}
        first = pull.cuts.first(self._extents)
        self._unpulled.extend(range(first, pull.cuts.last + 1))
        self._uncopied.extend(self._unpulled)
        if WHOLE not in self._leases.live:
            self._hold(WHOLE, timeout=pull.timeout)
        self._pull_parts(most=1)  # The call can wait for the part that is needed first.
        self._ask(CALL, groups={}, note=str(first))

    def _pull_parts(self, most: int = _PARTS_AT_ONCE) -> None:
        while self._unpulled and len(self._slots) < most and not self._leases.failure:
            part = self._pull.cuts.part(number := self._unpulled[0], self._extents)
            if not self._take_slots(number, part, self._extents, is_ready=number in self._ready):
                for waiting in itertools.islice(self._unpulled, _PARTS_WATCHED):
                    self._watch(waiting)
                return
            self._unpulled.popleft()
            self._ask(
                name_of(number, self._pull.cuts),
                groups=self._groups.entries(self._slots[number]),
                **self._waits,
            )

    def _watch(self, number: int) -> None:
        if number not in self._watched:
            self._watched.add(number)
            if (name := name_of(number, self._pull.cuts)) != WHOLE:
                self._hold(name, **self._waits)
            hold = self._leases.id_of(name)
            self._leases.request(f"{_WATCH}{number}", functools.partial(self._client.watch, hold=hold))

    def _copy_landed(self) -> None:
        while self._uncopied and self._uncopied[0] in self._landed:
            number = self._uncopied.popleft()
            edges = self._edges, number != self._pull.cuts.last
            load = functools.partial(
                self._groups.load, self._arena, self._slots[number], self._pull.blocks, *edges
            )
            self._copy(self._arena, load, functools.partial(self._free_slots, number))

    def _tell_engine(self) -> None:
        results, event = self._context.results, self._leases.outcome
        results.received.add(self.request_id)
        if self._state is _State.LOADING:
            self._explain(event)
            if not event.ok:
                (results.missed if event.code == "lease_expired" else results.failed).add(self.request_id)
                results.failures[self.request_id] = event
        self._report()
        self._state = _State.OVER

    def _explain(self, event: Event) -> None:
        id, times = self.request_id, self._timeline.describe(event, self._staging_seconds)
        if not event.ok:
            cause, advice = f"{event.code}: {event.cause}", _ADVICE.get(event.code, "")
            self._log.warning("the pull of %s failed: %s. It got %s%s", id, cause, times, advice)
        elif self._timeline.is_slow:
            self._log.info("the pull of %s was slow. It got %s", id, times)
        if event.ok:
            self._log.debug("pulled %d bytes for %s over %s", event.bytes, id, event.transport)
