"""The scheduler's half of the connector: decides what moves, and when."""

from __future__ import annotations

import collections
import itertools
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ._commands import Cancel, Command, Hold, Offer, Pull, Release
from ._handoff import Handoff, is_transferable
from ._pool import Pool

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request

log = logging.getLogger("vllm.kvhaul")  # Under vLLM's logger, to share its handlers.


@dataclass
class Progress:
    """Where one unfinished request stands."""

    pull_id: str
    offer_id: str
    handoff: Handoff | None = None
    """What there is to pull, until it has been pulled or let go."""
    key: str = ""
    offer_tokens: int = 0
    offer_slots: list[int] = field(default_factory=list)
    cached: int = 0
    """The tokens that vLLM found in its own cache when it last asked."""
    waiting_since: float | None = None


class Scheduler:
    """Turns vLLM's scheduling decisions into commands, and does no I/O.

    A slot of the pool is taken here, and given back once every worker has reported that its
    transfer ended. An offered request gives up its engine blocks as soon as they are staged.
    """

    def __init__(self, config: VllmConfig, pool: Pool, pool_wait: float) -> None:
        self.addresses: list[str] = []
        self._produces = config.kv_transfer_config.is_kv_producer
        self._consumes = config.kv_transfer_config.is_kv_consumer
        self._workers = config.parallel_config.tensor_parallel_size
        self._pool = pool
        self._pool_wait = pool_wait
        self._numbers = itertools.count(1)
        self._requests: dict[str, Progress] = {}
        self._keys: set[str] = set()
        self._endings: collections.Counter[str] = collections.Counter()
        self._commands: list[Command] = []
        self._queue_for_pool = False

    def admit(self, request: Request) -> Progress | None:
        """Takes note of a request, however often it is told. Returns None for one that moves no KV."""
        if request.request_id in self._requests:
            return self._requests[request.request_id]
        params = request.kv_transfer_params
        if not isinstance(params, dict) or not is_transferable(request):
            return None
        number = next(self._numbers)
        progress = self._requests[request.request_id] = Progress(f"pull-{number}", f"offer-{number}")
        if self._produces and params.get("do_remote_decode"):
            # The decoder has to run the last token itself, to sample from it.
            progress.offer_tokens = min(request.num_prompt_tokens - 1, self._pool.capacity)
            self._warn_if_too_long(request, request.num_prompt_tokens - 1)
        if self._consumes and params.get("do_remote_prefill"):
            self._hold(request, progress)
        return progress

    def match(self, request: Request, cached: int) -> tuple[int | None, bool]:
        """Answers vLLM's question of how many tokens past `cached` will be loaded. None is "ask again"."""
        progress = self.admit(request)
        if not progress:
            return 0, False
        progress.cached = cached
        if tokens := self._loadable(request, progress, cached):
            if self._must_wait(progress, tokens):
                return None, False
            if self._pool.has_room(tokens):
                return tokens, True
            log.warning("recomputing %s: the staging pool stayed full; see pool_tokens", request.request_id)
            self._release(progress)
        if progress.offer_tokens and not progress.offer_slots:
            return (None if self._must_wait(progress, progress.offer_tokens) else 0), False
        return 0, False

    def allocated(self, request: Request, blocks: list[int], tokens: int) -> None:
        """Starts the load of `tokens` tokens, now that the request has its blocks."""
        progress = self._requests.get(request.request_id)
        if not progress:
            return
        if tokens and progress.handoff:
            self._pull(request, progress, tokens, self._uncached(progress, blocks, tokens))
        self._release(progress)
        self._reserve_for_offer(progress)

    def finished(self, request: Request, blocks: list[int], completed: bool) -> dict[str, Any] | None:
        """Forgets a request. If it is offered, returns its parameters, and its blocks must be kept."""
        progress = self.admit(request)
        if not progress:
            return None
        del self._requests[request.request_id]
        if progress.key:
            self._keys.remove(progress.key)
            self._commands.append(Cancel(progress.pull_id))
        tokens = progress.offer_tokens
        if completed and 0 < tokens <= request.num_computed_tokens:
            if slots := self._reserve_for_offer(progress):
                handoff = Handoff.create(request, tokens, self.addresses)
                self._commands.append(
                    Offer(
                        progress.offer_id,
                        request.request_id,
                        handoff.key,
                        tokens,
                        blocks[: len(slots)],
                        slots,
                    )
                )
                return handoff.params()
            log.warning("not offering %s: the staging pool stayed full; see pool_tokens", request.request_id)
        self._pool.give_back(progress.offer_id)
        return None

    def ended(self, counts: Mapping[str, int]) -> None:
        """Takes, for each transfer, the number of workers on which it has newly ended."""
        self._endings.update(counts)
        for id in counts:
            if self._endings[id] >= self._workers:
                del self._endings[id]
                self._pool.give_back(id)

    def end_step(self) -> list[Command]:
        commands, self._commands = self._commands, []
        self._queue_for_pool = False
        return commands

    def _hold(self, request: Request, progress: Progress) -> None:
        try:
            handoff = Handoff.parse(request)
        except ValueError as error:
            log.warning("recomputing %s: ignoring its kv_transfer_params: %s", request.request_id, error)
            return
        if handoff.key in self._keys:
            return  # A lease has one reader, and the samples of a request with n > 1 share theirs.
        self._keys.add(handoff.key)
        progress.handoff, progress.key = handoff, handoff.key
        self._commands.append(Hold(progress.pull_id, request.request_id, handoff.tickets))
        self._warn_if_too_long(request, handoff.tokens)

    def _loadable(self, request: Request, progress: Progress, cached: int) -> int:
        sampling = request.sampling_params
        if not progress.handoff or (sampling and sampling.prompt_logprobs is not None):
            return 0  # Log probabilities of the prompt come only from running it.
        last: int = request.num_prompt_tokens - 1
        end = min(progress.handoff.tokens, last, cached + self._pool.capacity)
        if end < last:
            end -= end % self._pool.block_size  # vLLM may count a loaded block as a full one.
        return max(0, end - cached)

    def _must_wait(self, progress: Progress, tokens: int) -> bool:
        # vLLM asks in the order of its queue. Those behind a request that waits must wait too,
        # or small ones would starve a large one.
        if self._pool.has_room(tokens) and not self._queue_for_pool:
            return False
        if progress.waiting_since is None:
            progress.waiting_since = time.monotonic()
        if time.monotonic() - progress.waiting_since >= self._pool_wait:
            return False
        self._queue_for_pool = True
        return True

    def _uncached(self, progress: Progress, blocks: list[int], tokens: int) -> list[int]:
        """Picks from a request's block table the blocks of its first `tokens` uncached tokens."""
        first = progress.cached // self._pool.block_size
        return blocks[first : first + self._pool.slots_for(tokens)]

    def _pull(self, request: Request, progress: Progress, tokens: int, blocks: list[int]) -> Pull:
        assert progress.handoff
        tickets, skip = progress.handoff.tickets, progress.cached
        progress.handoff = None
        slots = self._pool.take(progress.pull_id, tokens)
        pull = Pull(progress.pull_id, request.request_id, tickets, skip, skip + tokens, blocks, slots)
        self._commands.append(pull)
        return pull

    def _release(self, progress: Progress) -> None:
        if progress.handoff:
            self._commands.append(
                Release(progress.pull_id, progress.handoff.tickets, progress.handoff.tokens)
            )
            progress.handoff = None

    def _reserve_for_offer(self, progress: Progress) -> list[int]:
        if progress.offer_tokens and not progress.offer_slots and self._pool.has_room(progress.offer_tokens):
            progress.offer_slots = self._pool.take(progress.offer_id, progress.offer_tokens)
        return progress.offer_slots

    def _warn_if_too_long(self, request: Request, tokens: int) -> None:
        if tokens > self._pool.capacity:
            log.warning(
                "at most %d of the %d tokens of %s will be moved; see pool_tokens",
                self._pool.capacity,
                tokens,
                request.request_id,
            )
