"""The decode scheduler's account of the requests that wait for their parameters. See _push.py."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .._engine.commands import Cancel, Enquire, transfer_id
from .._types import Event, Ticket
from ._envelope import unseal
from ._step import Step

if TYPE_CHECKING:
    from vllm.v1.request import Request


@dataclass
class _Enquiry:
    id: str
    tickets: list[Ticket]
    requests: set[str] = field(default_factory=set)
    """The samples of one prompt share an enquiry."""


class Enquiries:
    def __init__(self, patience: float, step: Callable[[], Step]) -> None:
        self._patience, self._step = patience, step
        self._numbers = itertools.count(1)
        self._by_key: dict[str, _Enquiry] = {}
        self._by_id: dict[str, _Enquiry] = {}
        self._by_request: dict[str, _Enquiry] = {}

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._by_request

    def join(self, request: Request, tickets: list[Ticket]) -> None:
        if not (enquiry := self._by_key.get(tickets[0]["key"])):
            enquiry = _Enquiry(transfer_id("enquiry", next(self._numbers), request.request_id), tickets)
            self._by_key[tickets[0]["key"]] = self._by_id[enquiry.id] = enquiry
            self._step().commands.append(Enquire(enquiry.id, request.request_id, tickets, self._patience))
        enquiry.requests.add(request.request_id)
        self._by_request[request.request_id] = enquiry

    def leave(self, request_id: str) -> None:
        """When the last sample leaves, the prefill server hears that its KV is not wanted."""
        if enquiry := self._by_request.pop(request_id, None):
            enquiry.requests.remove(request_id)
            if not enquiry.requests:
                self._forget(enquiry)
                self._step().commands.append(Cancel(enquiry.id))

    def answered(self, answers: Mapping[str, str | Event]) -> Iterator[tuple[str, dict[str, Any] | Event]]:
        """Yields the ids of requests, each with a Handoff's fields or a failure. The first worker decides."""
        for id, answer in answers.items():
            if enquiry := self._by_id.get(id):
                self._forget(enquiry)
                addresses = [ticket["address"] for ticket in enquiry.tickets]
                result = (
                    answer
                    if isinstance(answer, Event)
                    else {**(unseal(answer) or {}), "addresses": addresses}
                )
                for request_id in sorted(enquiry.requests):
                    del self._by_request[request_id]
                    yield request_id, result

    def _forget(self, enquiry: _Enquiry) -> None:
        del self._by_id[enquiry.id], self._by_key[enquiry.tickets[0]["key"]]
