"""A worker's half of a connector: carries out the scheduler's commands."""

from __future__ import annotations

import contextlib
import functools
import logging
import queue
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .. import Client
from .commands import Cancel, Claim, Command, Enquire, Lend, Reclaim
from .enquiry import Enquiry
from .groups import Group, Groups, offered_names
from .incoming import Incoming
from .leases import Leases
from .machine import RdmaWatch
from .outgoing import Outgoing
from .pool import Pool
from .results import Results
from .serial import Serial
from .transfer import Context, Transfer

if TYPE_CHECKING:
    from .copier import Copier


class Worker:
    """Keeps the sidecar's calls and the copies off the engine's thread, where `run` and `poll` only queue.

    Commands, events and finished copies all go to the transfers, one at a time, on a thread of their own.
    """

    def __init__(
        self, client: Client, groups: Sequence[Group], pool: Pool, copier: Copier, log: logging.Logger
    ) -> None:
        self.results = Results()
        status = client.status()
        self.address: str = status["address"]
        self.offered = offered_names(groups)
        self._client, self._copier = client, copier
        rdma = RdmaWatch(status, log)
        self._context = Context(client, Groups.of(groups, status), pool, copier, self._post, log, rdma)
        self._news: queue.SimpleQueue[Results | Exception] = queue.SimpleQueue()
        self._thread = Serial("kvhaul-transfers")
        client._on_events(functools.partial(self._post, self._take_events))
        slots = ", ".join(f"{size} of {lane.name}" for lane, size in pool.sizes.items())
        log.info("the staging pool takes %.0f MiB, in blocks: %s", status["arena_bytes"] / (1 << 20), slots)

    def run(self, commands: Sequence[Command]) -> None:
        if commands:
            self._post(functools.partial(self._run, commands))

    def mark(self) -> list[Any]:
        """Returns device events that follow the work that the engine has queued so far."""
        return self._copier.mark()

    def run_after(self, events: Sequence[Any], commands: Callable[[], Sequence[Command]]) -> None:
        """Queues the commands once the device events have happened. `commands` is called only then.

        They keep their order among themselves, and those given to `run` may pass them.
        """

        def step(error: Exception | None) -> None:
            if error:  # The device is broken, so the engine cannot go on either.
                raise error
            self._run(commands())

        self._copier.after(events, lambda error: self._post(functools.partial(step, error)))

    def cancel(self, id: str) -> None:
        """Runs a Cancel. Unlike the other methods, it may be called from any thread."""
        self._post(functools.partial(self._cancel, id))

    def fence(self, id: str) -> None:
        """Cancels a transfer, and returns once no copy can touch its blocks. It waits for no sidecar."""
        self._context.fenced.add(id)
        self.cancel(id)
        self._post(functools.partial(self._context.fenced.discard, id))
        self._copier.flush()

    def fence_all(self) -> None:
        """Cancels every transfer, and returns once no copy can touch the cache."""
        self._post(functools.partial(self._cancel_all, Transfer))
        self.flush()

    def poll(self, timeout: float = 0) -> None:
        """Brings `results` up to date, waiting up to `timeout` seconds if there is nothing new."""
        with contextlib.suppress(queue.Empty):
            while True:
                news, timeout = self._news.get(timeout > 0, timeout), 0
                if isinstance(news, Exception):
                    raise news
                self.results.add(news)

    def take_results(self) -> Results:
        taken, self.results = self.results, Results()
        return taken

    def flush(self) -> None:
        """Waits until the commands so far have been passed on, and the copies that they began are over."""
        self._copier.flush_waits()
        self._thread.flush()
        self._copier.flush()
        self._thread.flush()

    def close(self) -> None:
        """Gives up the pulls, and serves the unread offers for up to the sidecar's drain time."""
        self._post(functools.partial(self._cancel_all, Incoming, Enquiry))
        self.flush()
        self._client.close(drain=True)
        self._thread.close()
        self._copier.close()

    def _post(self, step: Callable[[], None]) -> None:
        self._thread.submit(functools.partial(self._step, step))

    def _step(self, step: Callable[[], None]) -> None:
        try:
            step()
            while waiting := self._context.pool.take_refused():
                for id in waiting:
                    if transfer := self._context.transfers.get(id):
                        transfer.advance()
        except Exception as error:  # A bug of ours, after which a request could wait for ever.
            self._news.put(error)
        if (results := self._context.results) != Results():
            self._context.results = Results()
            self._news.put(results)

    # The rest runs on the transfers' thread.

    def _run(self, commands: Sequence[Command]) -> None:
        transfers = self._context.transfers
        for command in commands:
            if isinstance(command, Lend):
                transfers[command.id] = Outgoing(self._context, command)
                continue
            if isinstance(command, Enquire):
                transfers[command.id] = Enquiry(self._context, command)
            elif isinstance(command, Claim) and command.id not in transfers:
                transfers[command.id] = Incoming(self._context, command)
            if isinstance(command, Cancel):
                self._cancel(command.id)
            elif transfer := transfers.get(command.id):
                transfer.run(command)
                transfer.advance()
            elif isinstance(command, Reclaim):
                self._context.results.sent.add(command.request_id)

    def _cancel(self, id: str) -> None:
        if transfer := self._context.transfers.get(id):
            transfer.cancel()
            transfer.advance()

    def _take_events(self) -> None:
        """Each transfer hears all its events before it acts, so that it stops once a lease has failed."""
        affected: dict[str, Transfer] = {}
        for event in self._client.events():
            if event.code == "unfenced":
                self._client.restart()  # Those slots can be trusted again only in a new arena.
            id, name = Leases.owner(event.id)
            if transfer := self._context.transfers.get(id):
                transfer.on_event(name, event)
                affected[id] = transfer
        for transfer in affected.values():
            transfer.advance()

    def _cancel_all(self, *kinds: type[Transfer]) -> None:
        for transfer in list(self._context.transfers.values()):
            if isinstance(transfer, kinds):
                self._cancel(transfer.id)
