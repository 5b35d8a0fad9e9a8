"""The prefill scheduler's account of its offers, from the first chunk that is computed to their end."""

from __future__ import annotations

import collections
import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._engine.commands import Cancel, Grow, Lend, Open, Reclaim, Reserve
from .._engine.cuts import Cuts, part_size, reach_of
from .._engine.origin import Origin
from ._handoff import Handoff, sample_of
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
    handoff: Handoff | None = None
    """Set once that transfer has been opened."""
    is_promised: bool = False
    """Whether its parameters have been returned, so that a decoder may come for it."""


@dataclass
class _Loan:
    """An unfinished request's blocks, which a transfer is reading."""

    id: str
    offering: Offering
    request: Request
    preemptions: int


class Offers:
    """A chunk is lent in the very step that computes it. Its copies then wait for that step and no other,
    however many vLLM has queued behind it by the time that it sees the result.
    """

    def __init__(self, tables: Sequence[Table], workers: int, step: Callable[[], Step]) -> None:
        self.addresses: list[str] = []
        self.groups: list[str] = []  # Those that the workers offer.
        self._tables, self._workers, self._step = tables, workers, step
        self._lanes = [table.lane for table in tables]
        self._numbers = itertools.count(1)
        self._families: dict[str, Offering] = {}
        self._live: dict[str, Offering] = {}
        self._loans: dict[str, _Loan] = {}  # By the request's id.
        self._endings: collections.Counter[str] = collections.Counter()
        self._last_made = 0.0

    def join(self, request: Request, tokens: int) -> Offering:
        name = sample_of(request) or f"request {next(self._numbers)}"
        reach = max(reach_of(lane, lane.extent(tokens)) for lane in self._lanes)
        cuts = Cuts.of(tokens, part_size(self._lanes), reach)
        offering = self._families.setdefault(name, Offering(name, cuts))
        offering.samples += 1
        return offering

    def grow(
        self, offering: Offering, request: Request, tokens: int, blocks: Sequence[list[int]], origin: Origin
    ) -> None:
        """Lends the first `tokens` tokens, which the step computes. With all of them, it opens the offer.

        Samples of one prompt have the same KV, so only one of them is staged.
        """
        if offering.handoff or (offering.id and not self._is_lender(offering, request)):
            return
        cuts = offering.cuts
        extents = {lane: lane.extent(cuts.tokens) for lane in self._lanes}
        step = self._step()
        if not offering.id:
            offering.id = f"offer-{next(self._numbers)}"
            self._live[offering.id] = offering
            self._loans[request.request_id] = _Loan(offering.id, offering, request, request.num_preemptions)
            step.commands.append(Lend(offering.id, request.request_id, cuts, extents))
        step.after.append(Grow(offering.id, blocks_of(self._tables, blocks, extents), tokens))
        if tokens >= cuts.tokens:
            starts: dict[str, int] = {}
            for lane, extent in extents.items():
                if extent.skip and not lane.is_state:
                    starts[lane.name] = max(extent.skip, starts.get(lane.name, 0))
            offering.handoff = Handoff.create(request, self.addresses, self.groups, starts, cuts, origin)
            step.after.append(Open(offering.id, offering.handoff.key))
            self._last_made = time.monotonic()

    def drop_preempted(self) -> None:
        """vLLM has taken back those requests' blocks, and the step may write to them."""
        for id in [
            id for id, loan in self._loans.items() if loan.preemptions != loan.request.num_preemptions
        ]:
            loan = self._loans.pop(id)
            self._step().fenced.append(loan.id)
            self._forget(loan.offering, loan.id)

    def take_over(self, offering: Offering, request: Request) -> None:
        """For a sample that has finished before the one that began the offer."""
        if not self._is_lender(offering, request):
            self._withdraw(offering)

    def withdraw_all(self) -> None:
        for offering in list(self._live.values()):
            self._withdraw(offering)

    def leave(self, offering: Offering, request: Request) -> bool:
        """Takes note that a sample has finished. Returns whether its blocks must be kept for now."""
        offering.samples -= 1
        is_cut_short = self._is_lender(offering, request) and not offering.handoff
        loan = self._loans.pop(request.request_id, None)
        if is_cut_short or not (offering.samples or offering.is_promised):
            self._withdraw(offering)
        self._drop_if_unused(offering)
        if loan:
            self._step().commands.append(Reclaim(loan.id, request.request_id))
        return bool(loan)

    def hear(self, endings: Mapping[str, int], called: Iterable[str]) -> None:
        """Takes on how many workers each transfer has newly ended, and which need a reservation."""
        self._step().commands += map(Reserve, sorted(called))
        self._endings.update(endings)
        for id in endings:
            if self._endings[id] >= self._workers:
                del self._endings[id]
                if offering := self._live.get(id):
                    self._forget(offering, id)

    def may_end_soon(self) -> bool:
        return bool(self._live) and time.monotonic() - self._last_made < _WATCH_SECONDS

    def _is_lender(self, offering: Offering, request: Request) -> bool:
        return (loan := self._loans.get(request.request_id)) is not None and loan.id == offering.id

    def _withdraw(self, offering: Offering) -> None:
        if offering.id:
            self._step().commands.append(Cancel(offering.id))
            self._forget(offering, offering.id)

    def _forget(self, offering: Offering, id: str) -> None:
        """A sample that is still to finish will offer anew."""
        if self._live.pop(id, None):
            offering.id, offering.handoff, offering.is_promised = "", None, False
            self._drop_if_unused(offering)

    def _drop_if_unused(self, offering: Offering) -> None:
        if not offering.samples and not offering.id:
            self._families.pop(offering.family, None)
