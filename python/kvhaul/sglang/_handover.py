"""One request on one rank: SGLang's sender and receiver. They run on the scheduler's thread.

1. Once the prefill server has the request too, each decode rank gets pages, and says in the room
   how many tokens it has cached.
2. When all have, each prefill rank opens an offer and says its ticket. Only then is the prompt computed,
   so a prefill never fills its cache with what no decoder has room for.
3. The decode ranks pull each part as soon as it has been computed.

A ticket comes with the origin of the KV: the weights that the prefill server had then. If the decoder has
others, the request fails. But if either server's have changed on the way, as when a trainer pauses and
updates both, the decoder has the prefill server compute the request again, into the same pages.
"""

from __future__ import annotations

import array
import functools
import hashlib
import itertools
import json
import logging
import secrets
import time
from collections.abc import Sequence
from typing import Any

from sglang.srt.disaggregation.base.conn import BaseKVReceiver, BaseKVSender, KVPoll, KVTransferMetric
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.disaggregation.utils import ABORT_REASON_DECODE, ABORT_REASON_REQUEST, pre_alloc_fill_len
from sglang.srt.environ import envs

from .._engine import commands
from .._engine.cuts import Cuts, part_size, reach_of
from .._engine.lanes import Tables
from .._engine.origin import Origin
from .._engine.results import Outcome
from . import _prefills
from ._manager import Manager
from ._seats import Address, Seat

log = logging.getLogger("sglang.kvhaul")

_ABORTED = "the request was aborted"
# What another rank's failure is to this one. Any other is a fault of that rank's own, and so `peer_lost`.
_ABOUT_BOTH = ("bad_params", "busy", "incompatible", "not_offered", "other_weights", "timeout")
_CODES_OF_OTHERS = {"cancelled": "abandoned", **{code: code for code in _ABOUT_BOTH}}
_serials = itertools.count()


class Handover:
    op: str

    def __init__(self, mgr: Manager, bootstrap_room: int, **_: object) -> None:
        self.kv_mgr, self.bootstrap_room = mgr, bootstrap_room
        self.id = ""
        self.conclude_state: int | None = None
        self.tokens = self.cached = 0
        self.rows: dict[str, int] = {}
        self.staged = False
        self.code = self.cause = ""
        self._attempts, self._began = 0, time.monotonic()
        self._running = False  # Whether the worker has the transfer.
        self._deadline, self._overdue = float("inf"), ""

    def begin(self, request: Any, board: Address) -> None:
        """SGLang does not give a backend the request. A hook does, right after the constructor."""
        self._request, self.tokens = request, pre_alloc_fill_len(request)
        self.id = commands.transfer_id("request", next(_serials), str(request.rid))
        self.kv_mgr.unfinished.add(self.id)
        self._join(board)
        if request.positional_embed_overrides is not None:
            self.fail("not_offered", "a request with `positional_embed_overrides` cannot be handed over")

    def _join(self, board: Address) -> None:
        manager, self._attempts = self.kv_mgr, self._attempts + 1
        self._transfer = f"{self.id}:{self._attempts}"
        self._seat, self._origin = (
            Seat(board, functools.partial(manager.worker.cancel, self._transfer)),
            self._present_origin(),
        )
        self._wait(envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT, "the other server was not ready for it")
        if type(self.bootstrap_room) is not int or not 0 < self.bootstrap_room < 1 << 63:
            return self.fail("bad_params", "`bootstrap_room` must be a number above 0, of at most 63 bits")
        # The prompt's hash is salted with the room's number. That is kept from the wire too, so that
        # nobody who sees the hash can try guesses at the prompt.
        room, self._prompt = int(_hash(self.bootstrap_room)[:16], 16), _digest(self._request)
        manager.seats.join(self._seat, room, self._prompt, _hash(self._request.rid), manager.ranks.of_request)

    def _present_origin(self) -> Origin:
        return self.kv_mgr.adapters.added_to(self.kv_mgr.origin, self._request)

    def _key(self, nonce: str, origin: Origin) -> str:
        """A ticket is of use for only this prompt, and only with the origin that it came with."""
        return _hash(nonce, self._prompt, json.dumps(origin.fields(), sort_keys=True))

    def poll(self) -> int:
        self.kv_mgr.poll()
        if self.conclude_state is None:
            if self._seat.cause:
                self._fail_for_seat()
            elif time.monotonic() > self._deadline:
                self.fail("timeout", self._overdue)
            else:
                try:
                    self._advance()
                except (ArithmeticError, KeyError, TypeError, ValueError) as error:
                    self.fail("bad_params", f"the other server said what makes no sense: {error!r}")
        return self._phase() if self.conclude_state is None else self.conclude_state

    def fail(self, code: str, cause: str) -> None:
        """Afterwards no copy touches the request's pages, so the engine may free them."""
        if self.conclude_state != KVPoll.Failed:
            self.kv_mgr.seats.leave(self._seat, cause, code)
            cause = f"{code}: {cause}"
            self.conclude_state, self.code, self.cause = KVPoll.Failed, code, cause
            if self._running:
                self.kv_mgr.worker.fence(self._transfer)
            level = logging.INFO if code in ("abandoned", "cancelled") else logging.WARNING
            took = time.monotonic() - self._began
            stage = "in mid-transfer" if self._running else "with no transfer running"
            log.log(level, "the %s of %s failed after %.2f s, %s: %s", self.op, self.id, took, stage, cause)
            self.kv_mgr.count(Outcome(self.op, code))
            self._release()

    def abort(self) -> None:
        self.fail("cancelled", _ABORTED)

    def clear(self) -> None:
        if self.conclude_state is None:
            self.abort()

    def failure_exception(self) -> None:
        ours = self.conclude_state == KVPoll.Failed
        if self._seat.cause:
            self._fail_for_seat()
        else:
            self.fail("cancelled", "another rank has failed, and has logged the cause")
        raise KVTransferError(self.bootstrap_room, self._reason(), is_from_another_rank=not ours)

    def on_end(self, outcome: Outcome) -> None:
        self._running = False
        if not outcome.code:
            self.kv_mgr.count(outcome)
        elif self._seat.cause:
            self._fail_for_seat()
        else:
            self.fail(outcome.code, outcome.cause)
        self.kv_mgr.seats.leave(self._seat)

    def _fail_for_seat(self) -> None:
        """Another rank, of either server, has given up or is lost."""
        self.fail(_CODES_OF_OTHERS.get(self._seat.code, "peer_lost"), self._seat.cause)

    def _advance(self) -> None:
        raise NotImplementedError

    def _phase(self) -> int:
        raise NotImplementedError

    def _reason(self) -> str:
        return f"kvhaul: {self.cause}"

    def _heard(self) -> list[dict[str, Any]]:
        """Returns the notes of the other side's ranks, once all have spoken."""
        notes = self._seat.notes[:]
        return notes if notes and len(notes) == notes[0]["ranks"] else []

    def _say(self, **note: object) -> None:
        self.kv_mgr.seats.say(self._seat, {"ranks": self.kv_mgr.ranks.of_request, **note})

    def _wait(self, timeout: Any, what: str) -> None:
        self._deadline = time.monotonic() + timeout.get()
        self._overdue = f"{what} within {timeout.name}, {timeout.get()} s"

    def _start(self, *first: commands.Command) -> None:
        self._running, self.kv_mgr.handovers[self._transfer] = True, self
        self.kv_mgr.worker.run(first)

    def _release(self) -> None:
        """The request has concluded."""
        self.kv_mgr.unfinished.discard(self.id)


class Sender(Handover, BaseKVSender):
    """The prefill side. It reports success once all KV is in the pool, so that the engine can reuse its pages
    without waiting for the network.
    """

    op = "offer"
    _next_send_wait_event: Any = None  # SGLang sets this while a forward pass may still write the pages.
    # Page numbers then come in host memory that fills later, so the scheduler need not wait for its device.
    supports_host_tensor_indices = True
    _opened = False
    _computed = _row = 0

    def poll_pp_consensus(self) -> int:
        return self.kv_mgr.stages.slowest(self) if self.kv_mgr.stages else self.poll()

    poll_pp_release = poll_pp_consensus

    def pop_decode_prefix_len(self) -> int:
        return self.cached

    def init(self, num_kv_indices: int, aux_index: int) -> None:
        self._row = aux_index

    def send(
        self, kv_indices: Any, state_indices: Any = None, num_kv_tokens: int = 0, indices_event: Any = None
    ) -> None:
        """The copies wait for what SGLang's own backends do, and not for the steps that are queued since."""
        self.kv_mgr.weights.cache_used()
        if self.conclude_state is not None:
            return
        cache, id, pages = self.kv_mgr.cache, self._transfer, self._pages
        computed = self._computed = self._computed + num_kv_tokens

        def others() -> Tables:
            return cache.fit([[], *cache.other_tables(state_indices, self._row)], self.rows)[1:]

        def grow() -> list[commands.Command]:
            pages.extend(kv_indices.tolist())
            if computed < self.tokens:
                return [commands.Grow(id, [pages[:]], computed)]
            return [
                commands.Grow(id, [pages, *others()], computed),
                commands.Reserve(id),
                commands.Reclaim(id, id),
            ]

        if computed == self.tokens:
            cache.pack(self._row, outdated=self._present_origin() != self._origin)
            try:
                others()  # Their lengths are known already.
            except ValueError as error:
                return self.fail("incompatible", str(error))
        written, self._next_send_wait_event = self._next_send_wait_event, None
        self.kv_mgr.worker.run_after([event for event in (written, indices_event) if event is not None], grow)

    def get_transfer_metric(self) -> Any:
        return KVTransferMetric()

    def failed_by_requested_abort(self) -> bool:
        return self.cause.endswith(_ABORTED)

    def _reason(self) -> str:
        if self.failed_by_requested_abort():
            return str(ABORT_REASON_REQUEST if self.code == "cancelled" else ABORT_REASON_DECODE)
        return super()._reason()

    def _advance(self) -> None:
        if not self._opened and (decoders := self._heard()):
            lane = self.kv_mgr.cache.kv
            cached = min(max(0, int(decoders[0]["cached"])), self.tokens)
            self._computed = self.cached = cached - cached % lane.block_size
            self._pages: list[int] = []  # Only the worker's thread uses this.
            self.rows = {
                str(name): max(0, int(n)) for note in decoders for name, n in dict(note["rows"]).items()
            }
            extents = self.kv_mgr.cache.extents(self.tokens, self.cached, self.rows)
            size = part_size(extents, self.kv_mgr.settings.pool_tokens)
            cuts = Cuts.of(self.tokens, size, max(itertools.starmap(reach_of, extents.items())))
            self._opened, self._origin, nonce = True, self._present_origin(), secrets.token_hex(16)
            id = self._transfer
            self._start(
                commands.Lend(id, self.id, cuts, extents), commands.Open(id, self._key(nonce, self._origin))
            )
            worker = self.kv_mgr.worker
            self._say(
                address=worker.address,
                groups=worker.offered,
                nonce=nonce,
                cuts=cuts.fields(),
                origin=self._origin.fields(),
            )
            self._wait(envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT, "the prompt was not computed and staged")
        elif self._opened and self._computed == self.tokens and (self.staged or not self._running):
            self.conclude_state = KVPoll.Success
            self._release()

    def _release(self) -> None:
        super()._release()
        self._request = None  # It refers to us, so it would otherwise wait for the garbage collector.

    def _phase(self) -> int:
        return int(KVPoll.WaitingForInput if self._opened else KVPoll.Bootstrapping)


class Receiver(Handover, BaseKVReceiver):
    """The decode side. Until SGLang takes the request over, a change of weights can make it start again."""

    op = "pull"
    _theirs: Sequence[Origin] = ()  # Of each prefill rank. Those of different stages have different weights.
    _tables: Sequence[list[int]] = ()
    _landed = False
    _outdated = False  # Whether the prefill server's weights changed under what has landed.
    _asking = False  # Whether the prefill server is still to be asked for the request.

    def ask_for_prefill(self, reason: str, cause: str) -> None:
        """Has the prefill server asked to compute the request again, which the router will not do for us."""
        if obstacle := _prefills.obstacle(self._request):
            cause = f"the request must be prefilled again for new weights, and cannot be: {obstacle}"
            return self.fail("other_weights", cause)
        log.warning("recomputing %s: %s (%s, %d tokens)", self.id, cause, reason, self.tokens)
        if self.kv_mgr.prefills:  # Only one of the request's ranks has those.
            self.kv_mgr.count(Outcome("recompute", reason, tokens=self.tokens))
        self._asking = True

    def clear(self) -> None:
        if self._landed and self.conclude_state is None:
            self.conclude_state = KVPoll.Success
            self._release()
        super().clear()

    def init(self, prefill_dp_rank: int) -> None:
        pass

    def send_metadata(
        self,
        kv_indices: Any,
        aux_index: int,
        state_indices: Any = None,
        decode_prefix_len: int | None = None,
        destination: Any = None,
    ) -> None:
        """`destination` is always the device, since this backend does not offer another."""
        if self.conclude_state is None:
            self.cached = decode_prefix_len or 0
            self._tables = [kv_indices.tolist(), *self.kv_mgr.cache.other_tables(state_indices, aux_index)]
            self.rows = self.kv_mgr.cache.count_rows(self._tables)
            self._wait(envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT, "the KV did not arrive")
            self._say_ready()

    def on_end(self, outcome: Outcome) -> None:
        super().on_end(outcome)
        if self.conclude_state is None:
            self._landed, self._outdated = True, self.kv_mgr.cache.unpack(self._tables[-1][0])
            # What becomes of the prefill server no longer matters.
            self._seat, self._deadline = Seat(self._seat.board, lambda: None), float("inf")

    def _advance(self) -> None:
        if self._tables and not self.kv_mgr.weights.has_salted(self._request.extra_key):
            # Its prefix has the KV of earlier weights. So may whatever else the cache has under its key,
            # which SGLang would use in place of the pages that are pulled.
            self.fail("other_weights", "the weights have changed since it entered the decoder's prefix cache")
        elif self._landed:
            if self._outdated or self._difference():
                self._start_again()
        elif self._asking and (server := self._seat.server):
            self._asking, seat = False, self._seat
            if prefills := self.kv_mgr.prefills:
                timeout = envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get()
                body = _prefills.body_of(self._request, self.kv_mgr.adapters.name(self._request))
                prefills.ask(*server, body, timeout, seat.fail)
        elif self._tables and not self._running and (offers := self._heard()):
            self._theirs = [Origin.parse(offer["origin"]) for offer in offers]
            if self._present_origin() == self._origin and (difference := self._difference()):
                return self.fail("other_weights", difference)
            tickets = [
                {"address": str(offer["address"]), "key": self._key(str(offer["nonce"]), origin)}
                for offer, origin in zip(offers, self._theirs)
            ]
            groups = [ascii(name)[1:-1] for name in offers[0]["groups"]]  # Escaped, since they may be logged.
            cache, cuts = self.kv_mgr.cache, Cuts.parse(self.tokens, offers[0]["cuts"])
            extents = cache.needed(cache.extents(self.tokens, self.cached, self.rows))
            timeout = self._deadline - time.monotonic() + 1
            self._start(
                commands.Pull(
                    self._transfer, self.id, tickets, cuts, extents, list(self._tables), groups, timeout
                )
            )

    def _say_ready(self) -> None:
        self._say(cached=self.cached, rows=self.rows)

    def _difference(self) -> str:
        return next(filter(None, map(self._present_origin().difference, self._theirs)), "")

    def _start_again(self) -> None:
        self._landed = False
        self._join(self._seat.board)
        self._say_ready()
        self.ask_for_prefill("other_weights", "the weights have changed on its way")

    def _phase(self) -> int:
        if self._landed:
            return int(KVPoll.Success)
        ready = KVPoll.WaitingForInput if self._seat.met else KVPoll.Bootstrapping
        return int(KVPoll.Transferring if self._tables else ready)


def _hash(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()


def _digest(request: Any) -> str:
    """Hashes the prompt. That covers images too, since SGLang makes their placeholder tokens from their
    hashes.
    """
    tokens = [*request.origin_input_ids, *request.output_ids[:-1]]  # A retracted request has some output.
    rows = [tokens, request.token_type_ids or (), *(request.input_embeds or ())]
    digest = hashlib.sha256(
        ascii([request.bootstrap_room, request.bidir_prefix_len, *map(len, rows)]).encode()
    )
    for row in rows:
        digest.update(array.array("d", row))
    return digest.hexdigest()
