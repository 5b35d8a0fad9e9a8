"""The scheduler's half of the connector: decides what moves, and when."""

from __future__ import annotations

import itertools
import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .._engine.commands import Cancel, Pull, Release, transfer_id
from .._engine.results import Outcome
from .._types import Event
from . import _envelope, _interface, _internals
from ._enquiries import Enquiries
from ._handoff import (
    can_stop_after,
    is_transferable,
    reaches_router,
    wants_prompt_logprobs,
)
from ._intake import Intake
from ._limits import Unsupported
from ._offers import Offers
from ._origins import Origins
from ._progress import Load, Progress
from ._ranks import Ranks
from ._recomputes import Recomputes
from ._settings import Settings
from ._step import Step
from ._tables import Table, blocks_of

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request

log = logging.getLogger("vllm.kvhaul")  # Under vLLM's logger, to share its handlers.


class Scheduler:
    """Turns vLLM's scheduling decisions into commands, and waits for no worker or peer.

    A window or a state is of use only after exactly the tokens that made it. So with those, the
    prefill stops where the offer ends, and the decoder takes all of the offer or none.
    """

    def __init__(
        self, config: VllmConfig, cache: KVCacheConfig, tables: Sequence[Table], settings: Settings
    ) -> None:
        self.offers = Offers(tables, Ranks.of(config).in_all, settings, lambda: self._step)
        self._patience = 2 * settings.stall_seconds()  # For the other server, which may be in a long step.
        self._stuck_since: float | None = None
        self._enquiries = Enquiries(self._patience, lambda: self._step)
        self.outcomes: list[Outcome] = []  # Transfers that were asked for and never begun.
        self.checksummed: bool = _interface.since(0, 36) and config.kv_transfer_config.enable_kv_checksum
        if self.checksummed and settings.pushes:
            raise Unsupported(
                '`enable_kv_checksum` with "transfer_mode": "push", whose routers drop the checksums'
            )
        self.origins = Origins(config, settings)
        self._config, self._cache = config, cache
        self._produces = config.kv_transfer_config.is_kv_producer
        self._tables, self._lanes = tables, [table.lane for table in tables]
        self._exact = any(table.exact for table in tables)
        # A draft of several modules reads this far past a token to make its KV. Near the prompt's end that
        # would be the prefill server's own guesses, so the decoder must run those tokens.
        unsettled: int = max(0, config.num_prefill_lookahead_tokens - 1)
        self._stops_early = self._exact or unsettled > 0
        # The decoder has to run the prompt's last token, to sample from it, so that need not move. But vLLM
        # compares the checksums of a block only if both servers have the same tokens in it.
        self._left_out = max(1, unsettled) if self._stops_early or not self.checksummed else 0
        self.recomputes = Recomputes(self._left_out, max(lane.block_size for lane in self._lanes))
        self._intake = Intake(
            config, tables, settings, self._enquiries, self.recomputes, self.outcomes, lambda: self._step
        )
        self._numbers = itertools.count(1)
        self._requests: dict[str, Progress] = {}
        self._step = Step()

    def admit(self, request: Request) -> Progress | None:
        """Takes note of a request, however often it is told. Returns None for one that moves no KV."""
        if request.request_id in self._requests:
            return self._requests[request.request_id]
        id, params = request.request_id, request.kv_transfer_params
        _envelope.restore_flag(params)
        params = params if isinstance(params, dict) else {}
        if params.get("do_remote_prefill"):
            self.recomputes.expect(request)
        elif not (self._produces or params.get("do_remote_decode")):
            self.recomputes.expect(request)
            self.recomputes.explain(id, "no_params", "the router has sent it with no kv_transfer_params")
        if not is_transferable(request):
            self.recomputes.explain(id, "not_offered", "a prompt with embeddings cannot be handed over")
        if not (params and is_transferable(request)):
            return None
        progress = self._requests[id] = Progress(request, transfer_id("pull", next(self._numbers), id))
        if self._produces and params.get("do_remote_decode") and reaches_router(request):
            self._join(progress)
        if params.get("do_remote_prefill"):
            self._intake.read(progress, params, is_offered=self._offered_tokens(request) > 0)
        return progress

    def match(self, request: Request, cached: int) -> tuple[int | None, bool]:
        """Answers vLLM's question of how many tokens past `cached` will be loaded. None is "ask again"."""
        progress = self.admit(request)
        if not progress:
            return 0, False
        if progress.refused or (progress.reader and progress.reader.queued):
            return None, False  # What the reader loads will be in the prefix cache.
        progress.cached = cached
        if request.request_id in self._enquiries:
            if cached < request.num_prompt_tokens - self._left_out and not wants_prompt_logprobs(request):
                return None, False
            self._enquiries.leave(request.request_id)
        if wants_prompt_logprobs(request):
            self.recomputes.explain(request.request_id, "unusable", "it asks for prompt_logprobs")
        if self._loadable(progress):
            self._check_origin(progress)
        if tokens := self._loadable(progress):
            return tokens, True
        if progress.absent and cached < progress.absent.end:
            self._intake.refuse(progress, "their KV cannot be loaded")
            return None, False
        return 0, False

    def allocated(self, request: Request, blocks: Sequence[list[int]], tokens: int) -> Pull | None:
        """Starts the load of `tokens` tokens, now that the request has its blocks. With none, it runs."""
        progress = self._requests.get(request.request_id)
        if not progress:
            return None
        self._enquiries.leave(request.request_id)
        progress.queued, progress.load = tokens > 0, Load.RUNNING if tokens else Load.NONE
        progress.origin = self.origins.of(request)
        if progress.handoff and not tokens:
            self.recomputes.suspect(request.request_id, "unusable", "the offer ends where no block does here")
        elif progress.reader and not tokens:
            self.recomputes.suspect(request.request_id, "other_sample", "another sample has read the offer")
        pull = self._pull(progress, tokens, blocks) if tokens and progress.handoff else None
        self._release(progress)
        return pull

    def finished(
        self, request: Request, blocks: Sequence[list[int]], completed: bool
    ) -> tuple[bool, dict[str, Any] | None]:
        """Forgets a request. Returns whether its blocks must be kept for staging, and its parameters."""
        progress = self.admit(request)
        self.recomputes.forget(request.request_id)
        if not progress:
            return False, self._answer(request, None)
        del self._requests[request.request_id]
        progress.queued = False
        self._intake.leave(progress)
        if offering := progress.offering:
            self.offers.drop_void_loans()
            further = request.num_computed_tokens - offering.cuts.tokens
            if completed and not offering.is_complete and (further == 0 if self._exact else further >= 0):
                self.offers.take_over(offering, request)
                self._lend(progress, offering.cuts.tokens, blocks)
        params = self._answer(request, progress, completed)
        return bool(offering and self.offers.leave(offering, request)), params

    def take_answers(self, answers: Mapping[str, str | Event]) -> None:
        for id, answer in self._enquiries.answered(answers):
            if isinstance(answer, Event):
                self._intake.fail(id, answer.code, f"its prefill did not begin: {answer.cause}")
            else:
                self._intake.hold(self._requests[id], answer)

    def stop_loads(self, spoiled: set[str]) -> None:
        """Cancels the loads that have failed on some worker.

        The others might wait in vain: the producer may have no room for a part until all have read the last.
        """
        for id in sorted(spoiled & self._requests.keys()):
            self._step.commands.append(Cancel(self._requests[id].pull_id))

    def unloaded(self, missed: set[str], received: set[str]) -> list[Request]:
        """Returns the requests that finished loading but must be recomputed.

        `missed` has the requests for which some worker found no offer, and `received` those whose load has
        now ended on all workers.
        """
        for id in missed & self._requests.keys():
            self._requests[id].load = Load.UNWANTED
        ended = [self._requests[id] for id in received & self._requests.keys()]
        unwanted = [progress.request for progress in ended if progress.load is Load.UNWANTED]
        for progress in ended:
            progress.load = Load.NONE if progress.load is Load.UNWANTED else Load.OVER
        return unwanted

    def refresh(self) -> list[Request]:
        """Gives up the loads that new weights or adapters have outdated. Returns requests to start over."""
        asleep = self.origins.engine and self.origins.engine.is_asleep
        if asleep or not self.origins.refresh():
            return []
        loading = [each for each in self._requests.values() if each.load in (Load.RUNNING, Load.OVER)]
        outdated = [each for each in loading if self.origins.of(each.request) != each.origin]
        return self._give_up(outdated, "other_weights", "the weights or its adapter changed during its load")

    def keep_off_outdated_prefixes(self) -> None:
        """Salts the requests that have not begun, so that they do not hit KV that earlier weights left in the
        prefix cache. That KV would be offered as if the present weights had made it.
        """
        for progress in self._requests.values():
            request = progress.request
            if not request.num_computed_tokens and (salt := self.origins.salt(request)) not in (
                "",
                progress.salt,
            ):
                progress.salt = salt
                _internals.set_cache_salt(request, (request.cache_salt or "") + salt)

    def refuse_placeholders(self) -> None:
        """Fails the requests that lack their media, and that vLLM would compute without asking `match`."""
        for progress in self._requests.values():
            if progress.absent and not progress.refused and _internals.ignores_connector(progress.request):
                self._intake.refuse(progress, "their KV cannot be loaded")

    def void(self) -> list[Request]:
        """Ends every offer, hold and load. Returns the requests to start over."""
        self.offers.withdraw_all()
        begun = [
            each for each in self._requests.values() if each.handoff or each.load in (Load.RUNNING, Load.OVER)
        ]
        return self._give_up(begun, "cache_reset", "vLLM has reset its cache")

    def needs_steps(self) -> bool:
        """Reports whether vLLM should keep running empty steps, without which we would not hear from the
        workers. A pause of the engine waits until this is false.
        """
        if self.origins.engine and self.origins.engine.is_asleep:
            return False
        loading = any(each.load in (Load.RUNNING, Load.UNWANTED) for each in self._requests.values())
        return self._step.has_work or loading or self.offers.may_end_soon()

    def doubt(self, scheduled: Iterable[str]) -> None:
        """Has these requests offered only once they have finished."""
        for id in self._requests.keys() & scheduled:
            self._requests[id].is_doubted = True

    def end_step(self, scheduled: Mapping[str, int], blocks: Callable[[str], Sequence[list[int]]]) -> Step:
        """`scheduled` has the number of tokens that the step computes for each request."""
        self.offers.drop_void_loans()
        for id, count in scheduled.items():
            progress = self._requests.get(id)
            if progress and (offering := progress.offering) and not offering.is_complete:
                request, wanted = progress.request, offering.cuts.tokens
                # A request that goes on to generate is offered only when it ends, lest its lease run out.
                most = wanted if request.max_tokens == 1 else wanted - 1
                if request.num_computed_tokens < request.num_prompt_tokens and not progress.is_doubted:
                    self._lend(progress, min(request.num_computed_tokens + count, most), blocks(id))
        self.outcomes += self.recomputes.among(scheduled)
        self._break_standstill(is_computing=bool(scheduled))
        step, self._step = self._step, Step()
        step.computes = bool(scheduled)
        return step

    def _break_standstill(self, is_computing: bool) -> None:
        """Gives up the transfers that a pause waits for, or whose blocks a load does, if that takes long.

        The other server may be waiting in the same way, for this one.
        """
        is_paused = bool(self.origins.engine and self.origins.engine.is_paused)
        idle = [] if is_computing else self._requests.values()
        loading = [each for each in idle if each.load is Load.RUNNING]
        lacks_blocks = not loading and any(each.handoff for each in idle)
        if is_computing or not (is_paused or lacks_blocks):
            self._stuck_since = None
        elif self._stuck_since is None:
            self._stuck_since = time.monotonic()
        elif time.monotonic() - self._stuck_since > self._patience:
            self._stuck_since = None
            cause = "vLLM is pausing" if is_paused else "this server's loads need its blocks"
            for id in self.offers.free_blocks():
                log.warning("withdrawing the offer of %s, which its decoder has not read: %s", id, cause)
            self._give_up(loading, "cancelled", cause)

    def _lend(self, progress: Progress, tokens: int, blocks: Sequence[list[int]]) -> None:
        assert progress.offering
        request, origin = progress.request, self.origins.of(progress.request)
        if not origin.doubt and origin == progress.origin:
            self.offers.grow(progress.offering, request, tokens, blocks, origin)
        elif not progress.is_outdated:
            progress.is_outdated = True
            cause = origin.doubt or "the weights or its adapter changed while it was computed"
            log.warning("not offering %s: %s", request.request_id, cause)
            self.outcomes.append(Outcome("offer", "other_weights"))

    def _check_origin(self, progress: Progress) -> None:
        assert progress.handoff
        ours, theirs = self.origins.of(progress.request), progress.handoff.origin
        if difference := (replace(ours, media=theirs.media) if progress.absent else ours).difference(theirs):
            self._give_up([progress], "other_weights", difference)

    def _give_up(self, requests: Iterable[Progress], code: str, cause: str) -> list[Request]:
        """Makes vLLM compute these requests. Returns those that have loaded KV, and must start over."""
        loaded = []
        for progress in requests:
            # The workers count a load that has begun.
            note = self._intake.fail if progress.load is Load.NONE else self.recomputes.explain
            note(progress.request.request_id, code, cause)
            self._release(progress)
            if progress.load is Load.OVER:
                loaded.append(progress.request)
            elif progress.load is Load.RUNNING:
                self._step.commands.append(Cancel(progress.pull_id))
            progress.load = Load.UNWANTED if progress.load is Load.RUNNING else Load.NONE
        return loaded

    def _answer(
        self, request: Request, progress: Progress | None, completed: bool = False
    ) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` of a finished request, if a router has asked for any."""
        params = request.kv_transfer_params
        if not (isinstance(params, dict) and params.get("do_remote_decode")):
            return None
        offering, why = progress.offering if progress else None, "not_offered"
        if not self._produces:
            why = "wrong_role"
            log.warning("not offering %s: %s", request.request_id, _envelope.NO_OFFER[why])
            self.outcomes.append(Outcome("offer", why))
        elif progress and offering:
            why = "other_weights" if progress.is_outdated else "cancelled"
        answer = self.offers.params(offering if completed else None, request, why)
        # vLLM adds this only to parameters with `do_remote_prefill`. Its decoder reports it to the client.
        return {**answer, "remote_prefill_cached_tokens": progress.cached if progress else 0}

    def _offered_tokens(self, request: Request) -> int:
        """Returns how many of the prompt's tokens a prefill server like this one offers."""
        tokens: int = request.num_prompt_tokens - self._left_out
        return 0 if tokens <= 0 or (self._stops_early and not can_stop_after(request, tokens)) else tokens

    def _join(self, progress: Progress) -> None:
        request = progress.request
        if not (tokens := self._offered_tokens(request)):
            return
        progress.offering = self.offers.join(request, tokens)
        if self._stops_early:
            _internals.shorten(request, tokens, self._config, self._cache)

    def _loadable(self, progress: Progress) -> int:
        if not progress.handoff or wants_prompt_logprobs(progress.request):
            return 0
        last: int = progress.request.num_prompt_tokens - self._left_out
        end = min(progress.handoff.tokens, last)
        if self._exact and end < progress.handoff.tokens:
            return 0
        if not self._exact and end < last:  # vLLM may count a loaded block as a full one.
            end -= end % math.lcm(*(lane.block_size for lane in self._lanes))
        if progress.absent and end < progress.absent.end:
            return 0
        return max(0, end - progress.cached)

    def _pull(self, progress: Progress, tokens: int, blocks: Sequence[list[int]]) -> Pull:
        assert progress.handoff
        handoff, progress.handoff, end = progress.handoff, None, progress.cached + tokens
        extents = {
            lane: lane.extent(end, progress.cached).within(handoff.starts.get(lane.name, 0), end)
            for lane in self._lanes
        }
        ids, tables = (
            (progress.pull_id, progress.request.request_id),
            blocks_of(self._tables, blocks, extents),
        )
        pull = Pull(*ids, handoff.tickets, handoff.cuts, extents, tables, handoff.groups)
        self._step.commands.append(pull)
        return pull

    def _release(self, progress: Progress) -> None:
        if handoff := progress.handoff:
            self._step.commands.append(
                Release(progress.pull_id, progress.request.request_id, handoff.tickets)
            )
            progress.handoff = None
