"""The client's thread, which delivers events and replaces a sidecar that is lost."""

from __future__ import annotations

import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable

from ._api import Unreachable
from ._cancels import Cancels
from ._ledger import Ledger
from ._life import Goal, Life, State
from ._log import QueuedLog
from ._sidecar import Sidecar
from ._types import Arena, Refused, StartError

_POLL_SECONDS = 0.5
_BRIEFLY = 0.05
_STABLE_SECONDS = 30.0  # A sidecar that lived this long is replaced without a pause.
_MAX_SURPRISES = 5  # So many unexpected exceptions in a row, and the sidecar is given up.


class Keeper:
    """Only this thread kills, replaces and stops sidecars. Other threads ask for that through `life`.

    When a sidecar dies or leaves a call unanswered, whichever thread notices sets the state to LOSING.
    This thread then:

    1. gives the sidecar up, which kills one that the client started;
    2. fails all outstanding requests, as `sidecar_lost`, or as `unfenced` if it is an attached one that
       may only be frozen;
    3. connects to the next, with growing pauses, until that works or the client closes.

    No request is sent again. The next sidecar has a new, empty arena.
    """

    def __init__(self, sidecar: Sidecar, arena: Arena, log: logging.Logger) -> None:
        # This guards `life` and `ledger`. It is reentrant, and a wait releases it wholly, so a signal handler
        # can wait for this thread whatever it has interrupted.
        self.changed = threading.Condition(threading.RLock())
        self.life, self.ledger = Life(self.changed, arena), Ledger(self.changed)
        self.cancels = Cancels(sidecar.api, self.ledger)
        self._sidecar, self._api, self._log = sidecar, sidecar.api, QueuedLog(log)
        self._acknowledged = 0  # The number of the last event that was delivered.
        self._latest: tuple[str, int, set[str]] = ("", 0, set())  # See `free_id`.
        self._thread = threading.Thread(target=self._run, name="kvhaul-events", daemon=True)
        self._thread.start()

    def close(self, goal: Goal) -> None:
        """Returns when every request has its event, and the sidecar has been released."""
        self.life.aim_for(goal)
        while self._thread.is_alive() and not sys.is_finalizing():  # By then our thread no longer runs.
            if self.life.await_closed(_POLL_SECONDS):
                break

    def free_id(self, id: str, arena: Arena) -> None:
        """Lets a new request have an id whose event has just been taken. The caller has that id's turn.

        The next poll acknowledges that event, but may not have reached the sidecar yet.
        """
        incarnation, last, ids = self._latest
        if incarnation == arena.incarnation and id in ids:
            self._api.events(arena, last, 0)

    # The rest runs on the keeper's thread.

    def _run(self) -> None:
        pause = 0.0
        while self._running():
            began = time.monotonic()
            self._deliver_while(self._running)
            if time.monotonic() - began > _STABLE_SECONDS:
                pause = 0.0
            with self.changed:
                if self._running():
                    self.life.pause(pause)
            if self._running() and self.life.state is State.DOWN:
                self._guarded(self._reconnect)
            pause = min(max(2 * pause, _BRIEFLY), self._sidecar.max_pause)
        self._close()

    def _running(self) -> bool:
        return self.life.goal is Goal.RUN

    def _guarded(self, step: Callable[[], object]) -> bool:
        """Reports whether the step went without an unexpected exception, such as a MemoryError."""
        try:
            step()
        except Exception:
            self._log.error("the kvhaul client carries on after this:\n%s", traceback.format_exc())
            return False
        return True

    def _deliver_while(self, wanted: Callable[[], bool]) -> None:
        """Delivers events while `wanted` is true, or until the sidecar has been lost and given up."""
        surprises = 0
        while wanted() and (arena := self.life.running()):
            if self._guarded(lambda: self._poll(arena, lambda: wanted() and self.life.state is State.UP)):
                surprises = 0
            elif (surprises := surprises + 1) == _MAX_SURPRISES:
                self.life.lose(arena, "the client keeps failing to take its events, and has logged why")
            else:
                self.life.pause(_BRIEFLY)
        self._guarded(self._give_up)

    def _poll(self, arena: Arena, wanted: Callable[[], bool]) -> None:
        try:
            self.cancels.send_all(arena)
            events, last = self._api.events(arena, self._acknowledged, _POLL_SECONDS, wanted)
            if not events:
                self._api.close_idle()  # A new connection shows that the sidecar's socket is still there.
                return
            with self.ledger.turn([event.id for event in events], _POLL_SECONDS) as ours:
                # While closing, no id is reused, and a signal handler may have interrupted a turn for good.
                if self._running() and not ours:
                    return  # The next poll fetches them again.
                self._latest = arena.incarnation, last, {event.id for event in events}
                self.ledger.end(events)
                self._acknowledged = last
        except (Unreachable, Refused) as error:
            if isinstance(error, Refused) and error.code == "busy":
                self.life.pause(_BRIEFLY)
            elif wanted():  # Otherwise it is we who ended the wait.
                self.life.lose(arena, str(error))

    def _give_up(self) -> None:
        if not (arena := self.life.losing()):
            return
        loss = self._sidecar.give_up(arena, self.life.symptom)
        if self._running():
            self._log.warning("%s", loss.message)
        with self.changed:
            if loss.code == "unfenced":  # If it wakes, it must not go on with them.
                self.cancels.add(self.ledger.open_ids())
            self.ledger.fail_all(loss.code, loss.message)
            self.life.go_down(loss)

    def _reconnect(self) -> None:
        try:
            arena = self._sidecar.connect(self._running)
        except StartError as error:
            if self._running() and not isinstance(error.__cause__, Unreachable):  # That would be no news.
                self.life.stay_down(str(error))
                self._log.log(logging.ERROR if self._sidecar.is_ours else logging.DEBUG, "%s", error)
            return
        self._acknowledged = 0
        self.life.go_up(arena)
        self._log.info("the sidecar at %s is up again", self._api.path)

    def _close(self) -> None:
        code = "unfenced"
        try:
            self._give_up()
            code = self._sidecar.wind_down(self, self.life.goal is Goal.DRAIN)
            self._sidecar.release()
        finally:
            loss = Refused(code, "the client was closed")
            with self.changed:
                self.ledger.close(loss)
                self.life.close(loss)

    # These implement _sidecar.Closing.

    def deliver_while_draining(self) -> None:
        self._deliver_while(lambda: self.life.goal is Goal.DRAIN)

    def deliver_until_idle(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._deliver_while(lambda: not self.ledger.is_idle() and time.monotonic() < deadline)

    def cancel_all(self) -> None:
        self.cancels.add(self.ledger.open_ids())
