"""The Client: an engine's calls to a sidecar. _keeper.py says what happens when that sidecar dies."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ._api import API, Unreachable, check_socket, is_lost, segment
from ._extents import Groups, lost_pull, request_fields
from ._keeper import Keeper
from ._life import Goal
from ._process import StartedSidecar
from ._sidecar import AttachedSidecar, Sidecar
from ._types import Arena, Event, Refused, StartError, Ticket

_CHANGE_SECONDS = 900  # The sidecar bounds a plugin's start. This only catches a sidecar that has frozen.


class Client:
    """An engine's connection to one sidecar. Make one with `start` or `attach`.

    No call waits for a peer or a transfer. A request either raises Refused or later has exactly
    one Event, also if the sidecar dies. The methods may be called from any thread, and `close`
    from a signal handler too. In a forked child, `close` does nothing and all other calls are refused.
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
        sidecar = StartedSidecar(config, os.fspath(program), timeout, log)
        with _released_on_failure(sidecar):
            return cls(sidecar, sidecar.connect(lambda: True), log)

    @classmethod
    def attach(
        cls, socket: str | os.PathLike[str], *, timeout: float = 10, log: logging.Logger | None = None
    ) -> Client:
        """Connects to a sidecar that something else runs, or raises StartError after `timeout` seconds.

        A sidecar has one client at a time. This waits for the last one to go, and then until none of
        that one's requests can read or write the arena.
        """
        sidecar = AttachedSidecar(API(check_socket(os.fspath(socket)), timeout))
        deadline = time.monotonic() + timeout
        with _released_on_failure(sidecar):
            while True:
                try:
                    return cls(sidecar, sidecar.connect(lambda: True), log or logging.getLogger("kvhaul"))
                except StartError as error:
                    if time.monotonic() >= deadline:
                        silent = isinstance(error.__cause__, Unreachable)
                        what = "no sidecar answered" if silent else "could not attach"
                        raise StartError(f"{what} within {timeout:g} s: {error}") from error
                time.sleep(0.02)

    def __init__(self, sidecar: Sidecar, arena: Arena, log: logging.Logger) -> None:
        self._sidecar, self._api, self._pid = sidecar, sidecar.api, os.getpid()
        self._keeper = keeper = Keeper(sidecar, arena, log)
        self._life, self._ledger, self._cancels = keeper.life, keeper.ledger, keeper.cancels

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def arena(self, timeout: float | None = 0) -> Arena:
        """Returns the running sidecar's arena. If none is up within `timeout` seconds, raises Refused."""
        self._refuse_in_fork()
        return self._life.arena(timeout)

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
        part_of: str | None = None,
        note: str | None = None,
    ) -> Ticket:
        """Lends `blocks` to a consumer until the event, and returns the ticket that it needs.

        `arena` is the one that the blocks were written to. If the sidecar has been replaced since,
        the call is refused as `restarted` instead of offering the new one's empty memory.

        `groups` takes the place of `blocks`, `tokens` and `skip_tokens`, and has those for each group.
        An `open` offer may start with no tokens, and grows through `extend`. The lease does not run out
        while the offer with the id `part_of` is live. The consumer's engine gets `note` in the pull's event.
        """
        body = {**request_fields(blocks, tokens, skip_tokens, groups), "key": key, "open": open or None}
        body.update(part_of=part_of, note=note)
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
        first_block: int = 0,
        groups: Groups | None = None,
        open: bool = False,
        note: str | None = None,
    ) -> None:
        """Gives an open offer all its tokens so far, and completes it unless it is to stay `open`.

        With `first_block`, `blocks` begins at that entry of the table, and leaves out what is offered
        already. If the offer has ended, as when its consumer gave up, this is refused as `conflict`.
        """
        body = {
            **request_fields(blocks, tokens, skip_tokens, groups, first_block),
            "open": open,
            "note": note,
        }
        self._call("PUT", f"/v1/offers/{segment(id)}", self._current(arena), body)

    def hold(
        self,
        id: str,
        tickets: Sequence[Ticket],
        *,
        timeout: float | None = None,
        offer_wait: float | None = None,
        part_of: str | None = None,
        note: str | None = None,
    ) -> None:
        """Keeps the producer's lease alive until a pull with the same id. The two share one event.

        A ticket that was written ahead of its offer waits up to `offer_wait` for that. The producer's
        engine gets `note` in the offer's event. A drain lets this in while the request `part_of` is live.
        """
        body = {**_consuming(tickets, timeout, offer_wait), "part_of": part_of, "note": note}
        self._submit("holds", None, body, Event(id, "pull", ok=False))

    def watch(self, id: str, hold: str) -> None:
        """Makes a request that ends ok once the offers of a live hold are all there and complete."""
        self._submit("watches", None, {"hold": hold}, Event(id, "watch", ok=False))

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
        part_of: str | None = None,
        note: str | None = None,
    ) -> None:
        """Starts to copy an offer into `blocks` of `arena`. `tickets` has one from each producer rank.

        `groups` is as in `offer`. Only the groups that it names are copied.
        """
        fields = request_fields(blocks, tokens, skip_tokens, groups)
        body = {**fields, **_consuming(tickets, timeout, offer_wait), "part_of": part_of, "note": note}
        self._submit("pulls", arena, body, lost_pull(id, fields, self._sidecar.block_sizes))

    def cancel(self, id: str) -> None:
        """Asks for a request to end, if it has not. Its blocks are free only at its event."""
        self._refuse_in_fork()
        if arena := self._life.running():
            self._cancels.add([id])
            self._send_cancels(arena)

    def events(self, timeout: float | None = 0) -> list[Event]:
        """Takes the events that have arrived, waiting up to `timeout` seconds for the first."""
        self._refuse_in_fork()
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
        self.arena()  # While there is none, this refuses at once instead of waiting for a start.
        with self._sidecar.reconfigured(config):
            self._operate("POST", "/v1/reload")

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
        self._refuse_in_fork()
        if not self._sidecar.is_ours:
            raise Refused("invalid", "only a sidecar that this client started can be restarted")
        if arena := self._life.running():
            self._lose(arena, "the engine asked for a restart")

    def close(self, *, drain: bool = False) -> None:
        """Ends all requests, and the sidecar if this client started it. Their events can still be taken.

        With `drain`, a started sidecar first serves its live requests for up to `timeouts.drain`,
        and an attached one for up to this client's `timeout`.
        """
        if os.getpid() == self._pid:
            self._keeper.close(Goal.DRAIN if drain else Goal.STOP)

    def _on_events(self, wake: Callable[[], None]) -> None:
        """Has `wake` called whenever there are events to take. It must neither wait nor call this client."""
        self._ledger.on_events = wake

    def _refuse_in_fork(self) -> None:
        """A forked child has copies of our connections and locks, but not the keeper's thread."""
        if os.getpid() != self._pid:
            raise Refused("invalid", f"this client belongs to process {self._pid}: make one of your own")

    def _current(self, expected: Arena | None) -> Arena:
        current = self.arena()
        if expected and expected.incarnation != current.incarnation:
            raise Refused("restarted", "this arena's sidecar has ended; take the new one from arena()")
        return current

    def _submit(self, route: str, arena: Arena | None, body: dict[str, Any], if_lost: Event) -> Any:
        """Makes a request, and records it so that it gets an event even if the sidecar is lost."""
        id, current = if_lost.id, self._current(arena)
        fields = {name: value for name, value in body.items() if value is not None}
        with self._ledger.turn([id]), self._watching(current):
            if self._ledger.has_ended(id):
                raise Refused("conflict", f"request {id!r} has ended, and its event has not been taken")
            self._cancels.send(current, id)
            self._keeper.free_id(id, current)
            try:
                answer = self._api.call("POST", f"/v1/{route}", current, {"id": id, **fields})
                with self._keeper.changed:
                    if self._life.running() is not current:
                        raise Unreachable("the sidecar was lost during the call")
                    self._ledger.open(if_lost)
            except Refused:
                raise
            except BaseException:  # No answer, or the likes of KeyboardInterrupt.
                self._cancels.add([id])  # The sidecar may have a request that the ledger does not.
                raise
        return answer

    def _send_cancels(self, arena: Arena) -> None:
        with contextlib.suppress(Refused), self._watching(arena):  # The keeper sends those that are left.
            self._cancels.send_all(arena)

    def _call(self, method: str, target: str, arena: Arena, body: object = None) -> Any:
        with self._watching(arena):
            return self._api.call(method, target, arena, body)

    def _operate(self, method: str, target: str) -> None:
        """These calls may take long, so it is left to the keeper's polls to find the sidecar lost."""
        try:
            self._api.call(method, target, self.arena(), wait=_CHANGE_SECONDS)
        except Unreachable as error:
            raise Refused("sidecar_lost", str(error)) from error

    @contextlib.contextmanager
    def _watching(self, arena: Arena) -> Iterator[None]:
        """If a call shows that its sidecar is lost, has that given up and raises what its requests got."""
        try:
            yield
        except (Unreachable, Refused) as error:
            if is_lost(error):
                raise self._lose(arena, str(error)) from error
            raise

    def _lose(self, arena: Arena, symptom: str) -> Refused:
        self._life.lose(arena, symptom)
        return self._life.await_loss(arena)


@contextlib.contextmanager
def _released_on_failure(sidecar: Sidecar) -> Iterator[None]:
    try:
        yield
    except BaseException:
        sidecar.release()
        raise


def _consuming(tickets: Sequence[Ticket], timeout: float | None, offer_wait: float | None) -> dict[str, Any]:
    waits = {"timeout_ms": _milliseconds(timeout), "offer_wait_ms": _milliseconds(offer_wait)}
    return {"tickets": list(tickets), **waits}


def _milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else max(1, math.ceil(seconds * 1000))
