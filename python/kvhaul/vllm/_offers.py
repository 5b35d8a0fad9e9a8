"""The prefill scheduler's account of its offers, from the first chunk that is computed to their end."""

from __future__ import annotations

import collections
import itertools
import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._engine.commands import Cancel, Greet, Grow, Lend, Open, Reclaim, Reserve, transfer_id
from .._engine.cuts import Cuts, part_size, reach_of
from .._engine.lanes import Extents
from .._engine.origin import Origin
from . import _envelope, _push
from ._handoff import Handoff, Media, sample_of
from ._internals import position_delta
from ._settings import Settings
from ._step import Step
from ._tables import Table, blocks_of

if TYPE_CHECKING:
    from vllm.v1.request import Request

# An idle engine hears from its workers only if it keeps running empty steps. We have it do so for this long
# after each offer, since most offers end by then. A longer time would also delay a shutdown.
_WATCH_SECONDS = 2.0


@dataclass
class Offering:
    """One prompt's offer. vLLM returns the parameters of whichever sample ends last, so all share it."""

    family: str
    cuts: Cuts
    samples: int = 0
    """How many of its samples have not finished."""
    id: str = ""
    """Set while the workers have a transfer for it."""
    lender: str = ""
    """The sample whose blocks that transfer reads."""
    handoff: Handoff | None = None
    """Set once it has been opened."""
    is_complete: bool = False
    """Whether it has all the tokens, or there is no use in giving it more."""
    is_promised: bool = False
    """Whether its parameters have been returned, so that a decoder may come for it."""


@dataclass
class _Loan:
    """An unfinished request's blocks, which a transfer is reading."""

    id: str
    offering: Offering
    request: Request
    preemptions: int
    tokens: int

    @property
    def is_void(self) -> bool:
        """Whether vLLM has taken the blocks back, or found that another connector's load into them failed."""
        request = self.request
        return bool(self.preemptions != request.num_preemptions or request.num_computed_tokens < self.tokens)


class Offers:
    """A chunk is lent in the very step that computes it. Its copies then wait for that step and no other,
    however many vLLM has queued behind it by the time that it sees the result.
    """

    def __init__(
        self, tables: Sequence[Table], workers: int, settings: Settings, step: Callable[[], Step]
    ) -> None:
        self.addresses: list[str] = []
        self.groups: list[str] = []  # Those that the workers offer.
        self._tables, self._workers, self._step = tables, workers, step
        self._lanes = [table.lane for table in tables]
        self._pushes, self._trust = settings.pushes, settings.trust()
        self._part_size = part_size(self._lanes, settings.pool_tokens)
        self._numbers = itertools.count(1)
        self._families: dict[str, Offering] = {}
        self._live: dict[str, Offering] = {}
        self._loans: dict[str, _Loan] = {}  # By the request's id.
        self._unreturned: dict[str, str] = {}  # For finished requests that keep their blocks, the transfer.
        self._endings: collections.Counter[str] = collections.Counter()
        self._last_made = 0.0

    def join(self, request: Request, tokens: int) -> Offering:
        name = sample_of(request) or f"request {next(self._numbers)}"
        reach = max(reach_of(lane, lane.extent(tokens)) for lane in self._lanes)
        cuts = Cuts.of(tokens, self._part_size, reach)
        offering = self._families.setdefault(name, Offering(name, cuts))
        offering.samples += 1
        if self._pushes and not (offering.id or offering.is_complete):
            self._begin(offering, request)
            self._step().commands.append(Greet(offering.id, _push.greeting_key(request)))
        return offering

    def grow(
        self, offering: Offering, request: Request, tokens: int, blocks: Sequence[list[int]], origin: Origin
    ) -> None:
        """Lends the first `tokens` tokens, which the next step computes unless the request has finished.

        Samples of one prompt have the same KV, so only one of them is staged.
        """
        if offering.is_complete or offering.lender not in ("", request.request_id):
            return
        if not offering.id:
            self._begin(offering, request)
        offering.lender, offering.is_complete = request.request_id, tokens >= offering.cuts.tokens
        self._loans[request.request_id] = _Loan(
            offering.id, offering, request, request.num_preemptions, tokens
        )
        step = self._step()
        when_computed = step.commands if request.is_finished() else step.after
        when_computed.append(
            Grow(offering.id, blocks_of(self._tables, blocks, self._extents(offering)), tokens)
        )
        if offering.handoff:
            return
        if self._pushes:  # Its decoder is waiting already, and gets its blocks while this step runs.
            step.commands.append(self._open(offering, request, origin))
        elif offering.is_complete:  # Its lease begins only now, however long the steps take.
            when_computed.append(self._open(offering, request, origin))

    def params(self, offering: Offering | None, request: Request, otherwise: str) -> dict[str, Any]:
        """Returns the `kv_transfer_params` of a finished request. `otherwise` is why it may have no offer."""
        terms = self._trust.terms()
        if offering and offering.handoff and offering.is_complete:
            offering.is_promised, self._last_made = True, time.monotonic()
            params = _envelope.seal(offering.handoff.fields(terms, position_delta(request)))
        else:
            params = _envelope.seal({"no_offer": otherwise, "media": Media.of(request).fields()})
        if self._pushes and otherwise != "wrong_role":
            params.update(_push.identity(self.addresses, terms))
        return params

    def drop_void_loans(self) -> None:
        """The next step may write to the blocks of those."""
        for id in [id for id, loan in self._loans.items() if loan.is_void]:
            loan = self._loans.pop(id)
            self._step().fenced.append(loan.id)
            self._forget(loan.offering, loan.id)

    def take_over(self, offering: Offering, request: Request) -> None:
        """For a sample that has finished before the one that began the offer."""
        if offering.lender not in ("", request.request_id):
            self._withdraw(offering)

    def free_blocks(self) -> list[str]:
        """Withdraws the offers that keep the blocks of finished requests. Returns those requests' ids."""
        kept = {request_id: self._live[id] for request_id, id in self._unreturned.items() if id in self._live}
        for offering in kept.values():
            self._withdraw(offering)
        return list(kept)

    def withdraw_all(self) -> None:
        for offering in list(self._live.values()):
            self._withdraw(offering)

    def leave(self, offering: Offering, request: Request) -> bool:
        """Takes note that a sample has finished. Returns whether its blocks must be kept for now."""
        offering.samples -= 1
        is_cut_short = offering.lender == request.request_id and not offering.is_complete
        loan = self._loans.pop(request.request_id, None)
        if is_cut_short or not (offering.samples or offering.is_promised):
            self._withdraw(offering)
        self._drop_if_unused(offering)
        if loan:
            self._unreturned[request.request_id] = loan.id
            self._step().commands.append(Reclaim(loan.id, request.request_id))
        return bool(loan)

    def hear(self, endings: Mapping[str, int], called: Iterable[str], sent: Iterable[str]) -> None:
        """Takes on how many workers each transfer has newly ended, and which need a reservation."""
        self._step().commands += map(Reserve, sorted(called))
        for request_id in sent:
            self._unreturned.pop(request_id, None)
        self._endings.update(endings)
        for id in endings:
            if self._endings[id] >= self._workers:
                del self._endings[id]
                if offering := self._live.get(id):
                    self._forget(offering, id)
                    offering.is_complete = self._pushes  # Its decoder will not ask again.

    def may_end_soon(self) -> bool:
        return bool(self._live) and time.monotonic() - self._last_made < _WATCH_SECONDS

    def _extents(self, offering: Offering) -> Extents:
        return {lane: lane.extent(offering.cuts.tokens) for lane in self._lanes}

    def _begin(self, offering: Offering, request: Request) -> None:
        offering.id = transfer_id("offer", next(self._numbers), request.request_id)
        self._live[offering.id] = offering
        self._step().commands.append(
            Lend(offering.id, request.request_id, offering.cuts, self._extents(offering))
        )

    def _open(self, offering: Offering, request: Request, origin: Origin) -> Open:
        starts: dict[str, int] = {}
        for lane, extent in self._extents(offering).items():
            if extent.skip and not lane.is_state:
                starts[lane.name] = max(extent.skip, starts.get(lane.name, 0))
        handoff = Handoff.create(request, self.addresses, self.groups, starts, offering.cuts, origin)
        offering.handoff = handoff
        if not self._pushes:
            return Open(offering.id, handoff.key)
        fields = handoff.fields(self._trust.terms())
        del fields["addresses"]  # The decoder has them, and they could make the note too long.
        return Open(offering.id, handoff.key, json.dumps(fields))

    def _withdraw(self, offering: Offering) -> None:
        if offering.id:
            self._step().commands.append(Cancel(offering.id))
            self._forget(offering, offering.id)

    def _forget(self, offering: Offering, id: str) -> None:
        """A sample that is still to finish will offer anew."""
        if self._live.pop(id, None):
            offering.id, offering.lender, offering.handoff = "", "", None
            offering.is_complete = offering.is_promised = False
            self._drop_if_unused(offering)

    def _drop_if_unused(self, offering: Offering) -> None:
        if not offering.samples and not offering.id:
            self._families.pop(offering.family, None)
