"""The Client: an engine's calls to a sidecar, and what happens when that sidecar dies."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import threading
import time
import urllib.parse
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ._api import API, Unreachable, check_socket
from ._extents import Groups, lost_pull, request_fields
from ._ledger import Ledger
from ._log import QueuedLog
from ._process import Sidecar
from ._types import Arena, Event, Refused, StartError, Ticket

_POLL_SECONDS = 0.5
_BUSY_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 5.0
_CHANGE_SECONDS = 900  # The sidecar bounds a plugin's start. This only catches one that has frozen.
_STABLE_SECONDS = 30.0  # A sidecar that lived this long is replaced without a pause.


class Client:
    """An engine's connection to one sidecar. Make one with `start` or `attach`.

    No call waits for a peer or a transfer. A request either raises Refused or later has exactly
    one Event, also if the sidecar dies. The methods may be called from any thread.
    """

    @classmethod
    def start(
        cls,
        config: Mapping[str, Any],
        *,
        program: str | os.PathLike[str] = "kvhaul",
        timeout: float = 10,
        log: logging.Logger | None = None,
    ) -> Client:
        """Runs a sidecar with `config`, and returns once it is ready or raises StartError.

        The sidecar is replaced when it dies or leaves a call unanswered for `timeout` seconds,
        and ends when this process does. Its output goes to `log`.
        """
        log = log or logging.getLogger("kvhaul")
        sidecar = Sidecar(config, os.fspath(program), timeout, log)
        try:
            return cls(sidecar.api, sidecar.start(threading.Event()), sidecar, log)
        except BaseException:
            sidecar.close()
            sidecar.api.detach()
            raise

    @classmethod
    def attach(
        cls, socket: str | os.PathLike[str], *, timeout: float = 10, log: logging.Logger | None = None
    ) -> Client:
        """Connects to a sidecar that something else runs, or raises StartError after `timeout` seconds.

        A sidecar has one client at a time. This waits for the last one to go, and then until none of
        that one's requests can read or write the arena.
        """
        api = API(check_socket(os.fspath(socket)), timeout)
        deadline = time.monotonic() + timeout
        while True:
            try:
                return cls(api, api.map_arena(), None, log or logging.getLogger("kvhaul"))
            except (Unreachable, Refused) as error:
                if time.monotonic() >= deadline:
                    what = "no sidecar answered" if isinstance(error, Unreachable) else "could not attach"
                    raise StartError(f"{what} within {timeout:g} s: {error}") from error
            time.sleep(0.02)

    def __init__(self, api: API, arena: Arena, sidecar: Sidecar | None, log: logging.Logger) -> None:
        self._api = api
        self._sidecar = sidecar
        self._block_sizes = sidecar.block_sizes if sidecar else {}  # An attached one does not tell them.
        self._log = QueuedLog(log)
        self._ledger = Ledger()
        self._closing = threading.Event()
        # Held across a call and its entry in the ledger, and across an acknowledgement and its
        # delivery, so that the sidecar and the ledger always agree on which ids are live.
        self._lock = threading.Condition(threading.RLock())
        self._arena: Arena | None = arena
        self._outage = Refused("sidecar_lost", "")  # Why there is no arena, while there is none.
        # Cancels yet to be sent. They go before any new request, which might have the same id.
        self._cancels: list[str] = []
        self._thread = threading.Thread(target=self._run, name="kvhaul-events", daemon=True)
        self._thread.start()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def arena(self, timeout: float | None = 0) -> Arena:
        """Returns the running sidecar's arena. If none is up within `timeout` seconds, raises Refused."""
        with self._lock:
            self._lock.wait_for(lambda: self._arena or self._closing.is_set(), timeout)
            if self._closing.is_set():
                raise Refused("shutdown", "the client is closed")
            if not self._arena:
                raise Refused("sidecar_lost", self._outage.message)
            return self._arena

    def offer(
        self,
        id: str,
        arena: Arena,
        blocks: Sequence[int] | None = None,
        tokens: int | None = None,
        *,
        skip_tokens: int = 0,
        key: str | None = None,
        groups: Groups | None = None,
        open: bool = False,
    ) -> Ticket:
        """Lends `blocks` to a consumer until the event, and returns the ticket that it needs.

        `arena` is the one that the blocks were written to. If the sidecar has been replaced since,
        the call is refused as `restarted` instead of offering the new one's empty memory.

        `groups` takes the place of `blocks`, `tokens` and `skip_tokens`, and has those for each group.
        An `open` offer may start with no tokens, and grows through `extend`.
        """
        body = {**request_fields(blocks, tokens, skip_tokens, groups), "key": key, "open": open or None}
        ticket: Ticket = self._submit("offers", arena, body, Event(id, "offer", ok=False))["ticket"]
        return ticket

    def extend(
        self,
        id: str,
        arena: Arena,
        blocks: Sequence[int] | None = None,
        tokens: int | None = None,
        *,
        skip_tokens: int = 0,
        groups: Groups | None = None,
        open: bool = False,
    ) -> None:
        """Gives an open offer all its tokens so far, and completes it unless it is to stay `open`.

        If the offer has ended, as when its consumer gave up, this is refused as `conflict`.
        """
        body = {**request_fields(blocks, tokens, skip_tokens, groups), "open": open}
        self._call("PUT", f"/v1/offers/{_segment(id)}", self._current(arena), body)

    def hold(
        self,
        id: str,
        tickets: Sequence[Ticket],
        *,
        timeout: float | None = None,
        offer_wait: float | None = None,
    ) -> None:
        """Keeps the producer's lease alive until a pull with the same id. The two share one event.

        A ticket that was written ahead of its offer waits up to `offer_wait` for that.
        """
        body = _consuming(tickets, timeout, offer_wait)
        self._submit("holds", None, body, Event(id, "pull", ok=False))

    def pull(
        self,
        id: str,
        tickets: Sequence[Ticket],
        arena: Arena,
        blocks: Sequence[int] | None = None,
        tokens: int | None = None,
        *,
        skip_tokens: int = 0,
        timeout: float | None = None,
        groups: Groups | None = None,
        offer_wait: float | None = None,
    ) -> None:
        """Starts to copy an offer into `blocks` of `arena`. `tickets` has one from each producer rank.

        `groups` is as in `offer`. Only the groups that it names are copied.
        """
        fields = request_fields(blocks, tokens, skip_tokens, groups)
        body = {**fields, **_consuming(tickets, timeout, offer_wait)}
        self._submit("pulls", arena, body, lost_pull(id, fields, self._block_sizes))

    def cancel(self, id: str) -> None:
        """Asks for a request to end, if it has not. Its blocks are free only at its event."""
        with self._lock, contextlib.suppress(Refused):  # It is sent later, or the sidecar is lost.
            if self._arena:
                self._cancels.append(id)
                self._send_cancels(self._arena)

    def events(self, timeout: float | None = 0) -> list[Event]:
        """Takes the events that have arrived, waiting up to `timeout` seconds for the first."""
        return self._ledger.take(timeout)

    def status(self) -> dict[str, Any]:
        """Returns the sidecar's status: its address, transports, peers and live requests."""
        status: dict[str, Any] = self._call("GET", "/v1/status", self.arena())
        return status

    def requests(self) -> list[dict[str, Any]]:
        """Lists the sidecar's live requests, each with its age, phase, peers and bytes so far."""
        live: list[dict[str, Any]] = self._call("GET", "/v1/requests", self.arena())["requests"]
        return live

    def reload(self, config: Mapping[str, Any] | None = None) -> None:
        """Has the sidecar read its config and secrets again, or raises Refused and changes nothing.

        A sidecar that this client started may be given a whole new `config`, which then also holds for
        its replacements. The arena stays, and no request fails. This waits for any new plugin to start.
        """
        if self._sidecar:
            with self._sidecar.reconfigured(config):
                self._operate("POST", "/v1/reload")
        elif config is None:
            self._operate("POST", "/v1/reload")
        else:
            raise Refused("invalid", "only a sidecar that this client started can be given a config")

    def restart_transport(self, name: str) -> None:
        """Replaces one plugin's process, and waits for the new one. The arena stays, and no request fails."""
        self._operate("POST", f"/v1/transports/{urllib.parse.quote(name, safe='')}/restart")

    def drain(self) -> None:
        """Has the sidecar refuse new requests as `shutdown`, and go on serving the live ones."""
        self._operate("POST", "/v1/drain")

    def undrain(self) -> None:
        """Undoes `drain`."""
        self._operate("DELETE", "/v1/drain")

    def restart(self) -> None:
        """Replaces a sidecar that this client started, for a new arena. Outstanding requests fail."""
        if not self._sidecar:
            raise Refused("invalid", "only a sidecar that this client started can be restarted")
        with self._lock:
            if self._arena:
                self._lose(self._arena, "the engine asked for a restart")

    def close(self, *, drain: bool = False) -> None:
        """Ends all requests, and the sidecar if this client started it. Their events can still be taken.

        With `drain`, a started sidecar first serves its live requests for up to `timeouts.drain`,
        and an attached one for up to this client's `timeout`.
        """
        if self._sidecar and drain:
            with self._lock:
                self._closing.set()  # Its events are still delivered, but it is not replaced.
                self._sidecar.drain()
            self._thread.join()  # That ends when the sidecar has exited, or has stopped answering.
        elif not self._sidecar:
            self._ledger.wait_until_idle(self._api.timeout if drain else 0)
            for id in self._ledger.open_ids():
                self.cancel(id)
            self._ledger.wait_until_idle(self._api.timeout)
        with self._lock:
            self._closing.set()
            self._arena = None
            self._lock.notify_all()
        code = "unfenced"
        if self._sidecar:
            # An event gives blocks back, so it must wait until the plugins have been stopped.
            code = "shutdown" if self._sidecar.stop() else "sidecar_lost"
        self._ledger.fail_all(code, "the client was closed")
        self._ledger.close()
        self._thread.join()
        if self._sidecar:
            self._sidecar.close()  # Only now is it certain that the thread starts no other.
        self._api.detach()

    def _watch(self, wake: Callable[[], None]) -> None:
        """Has `wake` called whenever there are events to take. It must neither wait nor call this client."""
        self._ledger.on_events = wake

    def _submit(self, route: str, arena: Arena | None, body: dict[str, Any], if_lost: Event) -> Any:
        id = if_lost.id
        with self._lock:
            current = self._current(arena)
            if self._ledger.has_ended(id):
                raise Refused("conflict", f"request {id!r} has ended, and its event has not been taken")
            self._send_cancels(current)
            fields = {name: value for name, value in body.items() if value is not None}
            try:
                answer = self._api.call("POST", f"/v1/{route}", current, {"id": id, **fields})
            except (Unreachable, Refused) as error:
                raise self._refusal(current, error, id) from error
            self._ledger.open(if_lost)
            return answer

    def _current(self, expected: Arena | None) -> Arena:
        current = self.arena()
        if expected and expected.incarnation != current.incarnation:
            raise Refused("restarted", "this arena's sidecar has ended; take the new one from arena()")
        return current

    def _send_cancels(self, arena: Arena) -> None:
        """Raises Refused, and keeps the rest, if they cannot be sent now."""
        with self._lock:
            while self._cancels and arena is self._arena:
                id = self._cancels.pop(0)
                try:
                    self._call("DELETE", f"/v1/requests/{_segment(id)}", arena)
                except Refused as error:
                    if _is_busy(error) or arena is not self._arena:
                        self._cancels.append(id)
                        raise

    def _call(self, method: str, target: str, arena: Arena, body: object = None) -> Any:
        try:
            return self._api.call(method, target, arena, body)
        except (Unreachable, Refused) as error:
            raise self._refusal(arena, error) from error

    def _operate(self, method: str, target: str) -> None:
        """Holds no lock, and leaves it to the thread that polls to find a sidecar lost."""
        try:
            self._api.call(method, target, self.arena(), wait=_CHANGE_SECONDS)
        except Unreachable as error:
            raise Refused("sidecar_lost", str(error)) from error

    def _refusal(self, arena: Arena, error: Exception, *unanswered: str) -> Refused:
        """Returns what to raise for a failed call, having dealt with the sidecar's loss if it was one."""
        if isinstance(error, Refused) and error.code != "restarted":
            return Refused(error.code, error.message)
        with self._lock:
            self._lose(arena, str(error), *unanswered)
            return Refused(self._outage.code, self._outage.message)

    def _lose(self, arena: Arena, symptom: str, *unanswered: str) -> None:
        """Gives up the sidecar that owns `arena`, and fails all that it had. The lock is held."""
        if self._arena is not arena:
            return
        self._arena = None
        if self._sidecar:
            how = self._sidecar.kill() or f"was killed: {symptom}"
            self._outage = Refused("sidecar_lost", f"the sidecar {how}")
        elif self._api.has_ended(arena):
            self._outage = Refused("sidecar_lost", f"the sidecar has ended: {symptom}")
        else:
            # It is not ours to kill, so it may wake up and go on writing.
            self._outage = Refused("unfenced", f"the sidecar does not answer: {symptom}")
            self._cancels += [*self._ledger.open_ids(), *unanswered]
        if not self._closing.is_set():
            self._log.warning("%s", self._outage.message)
        self._ledger.fail_all(self._outage.code, self._outage.message)

    def _run(self) -> None:
        """Follows one sidecar after another until the client closes."""
        pause = 0.0
        while not self._closing.is_set():
            began = time.monotonic()
            self._follow()
            if time.monotonic() - began > _STABLE_SECONDS:
                pause = 0.0
            if not self._closing.wait(pause):
                self._reconnect()
            pause = min(max(2 * pause, 0.05), _MAX_BACKOFF_SECONDS if self._sidecar else 0.2)

    def _follow(self) -> None:
        """Delivers the current sidecar's events until it is lost."""
        arena, acknowledged = self._arena, 0
        while arena and arena is self._arena:
            try:
                self._send_cancels(arena)
                events, last = self._api.events(arena, acknowledged, _POLL_SECONDS)
                if events:
                    self._deliver(arena, events, last)
                    acknowledged = last
            except (Unreachable, Refused) as error:
                if _is_busy(error):
                    self._closing.wait(_BUSY_SECONDS)
                    continue
                with self._lock:
                    self._lose(arena, str(error))

    def _deliver(self, arena: Arena, events: list[Event], last: int) -> None:
        with self._lock:
            if arena is self._arena:
                try:
                    self._api.events(arena, last, 0)  # First, so that the caller may use the ids again.
                except (Unreachable, Refused) as error:
                    if not _is_busy(error):  # Else they will be fetched again.
                        self._ledger.end(events)
                    raise
                self._ledger.end(events)

    def _reconnect(self) -> None:
        try:
            arena = self._sidecar.start(self._closing) if self._sidecar else self._api.map_arena()
        except (StartError, Unreachable, Refused) as error:
            if (self._sidecar or isinstance(error, Refused)) and not self._closing.is_set():
                self._outage = Refused("sidecar_lost", str(error))
                self._log.log(logging.ERROR if self._sidecar else logging.DEBUG, "%s", error)
            return
        with self._lock:
            if self._closing.is_set():
                return
            self._arena = arena
            self._lock.notify_all()
        self._log.info("the sidecar at %s is up again", self._api.path)


def _is_busy(error: Exception) -> bool:
    return isinstance(error, Refused) and error.code == "busy"


def _segment(id: str) -> str:
    """With its dots escaped, an id such as ".." is not taken for a step in the path."""
    return urllib.parse.quote(id, safe="").replace(".", "%2E")


def _consuming(tickets: Sequence[Ticket], timeout: float | None, offer_wait: float | None) -> dict[str, Any]:
    waits = {"timeout_ms": _milliseconds(timeout), "offer_wait_ms": _milliseconds(offer_wait)}
    return {"tickets": list(tickets), **waits}


def _milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else max(1, math.ceil(seconds * 1000))
