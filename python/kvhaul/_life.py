"""The states that a client goes through, and who may change them."""

from __future__ import annotations

import enum
import threading

from ._types import Arena, Refused


class State(enum.Enum):
    """Whether the client has a sidecar. It goes round UP, LOSING and DOWN until it is CLOSED."""

    UP = enum.auto()
    """A sidecar is running, and calls go to it."""
    LOSING = enum.auto()
    """A call got no answer, or the engine asked for a restart. The sidecar is being given up."""
    DOWN = enum.auto()
    """It has been given up, and all its requests have failed. The client is trying to get another."""
    CLOSED = enum.auto()


class Goal(enum.IntEnum):
    """What the engine wants. It only ever moves down this list."""

    RUN = enum.auto()
    DRAIN = enum.auto()
    """Close, after the live requests have had their time."""
    STOP = enum.auto()
    """Close now."""


_CLOSED = Refused("shutdown", "the client is closed")


class Life:
    """Any thread may set the goal, or go from UP to LOSING. Only the keeper's thread makes other changes.

    Its lock is never held during a call, a start or a kill.
    """

    def __init__(self, changed: threading.Condition, arena: Arena) -> None:
        self.state, self.goal = State.UP, Goal.RUN
        self.symptom = ""
        """Why the state is LOSING."""
        self._changed = changed
        self._arena: Arena | None = arena  # Set while UP or LOSING.
        self._loss = _CLOSED  # How the last sidecar was lost.
        self._outage = ""  # Why the state is DOWN.

    def arena(self, timeout: float | None) -> Arena:
        """Returns the arena for a new call, or raises Refused if none is up within `timeout` seconds."""
        with self._changed:
            self._changed.wait_for(lambda: self.state is State.UP or self.goal is not Goal.RUN, timeout)
            if self.goal is not Goal.RUN:
                raise Refused(_CLOSED.code, _CLOSED.message)
            if not (arena := self.running()):
                raise Refused("sidecar_lost", self._outage)
            return arena

    def running(self) -> Arena | None:
        """Returns the arena if the state is UP."""
        with self._changed:
            return self._arena if self.state is State.UP else None

    def losing(self) -> Arena | None:
        """Returns the arena if the state is LOSING."""
        with self._changed:
            return self._arena if self.state is State.LOSING else None

    def aim_for(self, goal: Goal) -> None:
        with self._changed:
            self.goal = max(self.goal, goal)
            self._changed.notify_all()

    def pause(self, seconds: float) -> None:
        """Sleeps, but wakes as soon as the goal changes."""
        with self._changed:
            goal = self.goal
            self._changed.wait_for(lambda: self.goal is not goal, seconds)

    def lose(self, arena: Arena, symptom: str) -> None:
        """Has the sidecar that owns `arena` given up, unless that has begun already."""
        with self._changed:
            if self.running() is arena:
                self.state, self.symptom = State.LOSING, symptom
                self._outage = f"the sidecar is being given up: {symptom}"

    def await_loss(self, arena: Arena) -> Refused:
        """Waits until the sidecar that owns `arena` has been given up, and returns what its requests got."""
        with self._changed:
            self._changed.wait_for(lambda: self._arena is not arena)
            return Refused(self._loss.code, self._loss.message)

    def await_closed(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.state is State.CLOSED, timeout)

    # The rest is for the keeper.

    def go_down(self, loss: Refused) -> None:
        self._outage = loss.message
        self._leave(State.DOWN, loss)

    def stay_down(self, why: str) -> None:
        self._outage = why

    def go_up(self, arena: Arena) -> None:
        with self._changed:
            self.state, self._arena = State.UP, arena
            self._changed.notify_all()

    def close(self, loss: Refused) -> None:
        self._leave(State.CLOSED, loss)

    def _leave(self, state: State, loss: Refused) -> None:
        with self._changed:
            if self._arena:
                self._loss = loss
            self.state, self._arena = state, None
            self._changed.notify_all()
