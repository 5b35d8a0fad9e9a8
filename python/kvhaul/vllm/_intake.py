"""Takes in a decode request: reads its `kv_transfer_params`, and holds the offer that they name."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .._engine.commands import Cancel, Hold
from .._engine.results import Outcome
from . import _envelope, _hooks, _internals, _push
from ._enquiries import Enquiries
from ._handoff import Handoff, Media, is_rejected, reaches_router
from ._progress import Progress
from ._recomputes import Recomputes
from ._settings import Settings
from ._step import Step
from ._tables import Table

if TYPE_CHECKING:
    from vllm.config import VllmConfig

log = logging.getLogger("vllm.kvhaul")


class Intake:
    """A request with nothing to pull is computed, or fails if it lacks its media."""

    def __init__(
        self,
        config: VllmConfig,
        tables: Sequence[Table],
        settings: Settings,
        enquiries: Enquiries,
        recomputes: Recomputes,
        outcomes: list[Outcome],
        step: Callable[[], Step],
    ) -> None:
        self._config, self._lanes, self._trust = config, [table.lane for table in tables], settings.trust()
        self._consumes = config.kv_transfer_config.is_kv_consumer
        self._enquiries, self._recomputes, self._outcomes, self._step = enquiries, recomputes, outcomes, step
        self._readers: dict[str, Progress] = {}  # By the key of their lease.

    def read(self, progress: Progress, params: dict[str, Any], is_offered: bool) -> None:
        """`is_offered` is whether a prefill server like this one would offer any of the prompt."""
        id, fields = progress.request.request_id, _envelope.unseal(params.get("kvhaul"))
        if not self._consumes:
            cause = "this server's kv_role is kv_producer: a decoder's must be kv_consumer or kv_both"
            self._forgo(progress, fields, "wrong_role", cause)
        elif _push.has_only_identity(params):
            self._enquire(progress, is_offered)
        elif "kvhaul" not in params and params.get("remote_engine_id"):
            self.fail(id, "other_connector", "its prefill server runs another connector than kvhaul")
        elif fields and (why := str(fields.get("no_offer"))) in _envelope.NO_OFFER:
            self._forgo(progress, fields, why, _envelope.NO_OFFER[why])
        else:
            self.hold(progress, fields)

    def _enquire(self, progress: Progress, is_offered: bool) -> None:
        request = progress.request
        if is_rejected(request) or not reaches_router(request) or not is_offered:
            self._recomputes.explain(
                request.request_id, "not_offered", "no prefill server offers such a prompt"
            )
            return
        try:
            self._enquiries.join(request, _push.greeting_tickets(request, self._trust.terms()))
        except ValueError as error:
            self._forgo(progress, None, "bad_params", f"ignoring its kv_transfer_params: {error}")

    def _forgo(self, progress: Progress, fields: dict[str, Any] | None, code: str, cause: str) -> None:
        """Has a request computed for which there is nothing to pull, or fails it if it lacks its media."""
        request, media = progress.request, Media()
        if request.num_prompt_tokens > 1 or code == "bad_params":
            self.fail(request.request_id, code, cause)
        with contextlib.suppress(ValueError):
            media = Media.parse((fields or {}).get("media"))
        # Bad parameters may be another prompt's, and then its media say nothing about this one.
        if media.has_stand_ins(request) if code == "bad_params" else media.are_absent_from(request):
            progress.absent = media
            self.refuse(progress, f"their KV cannot be loaded ({cause})")

    def hold(self, progress: Progress, fields: dict[str, Any] | None) -> None:
        """Checks a prefill server's parameters, and keeps their lease alive."""
        request = progress.request
        try:
            handoff = Handoff.parse(request, fields, self._trust.terms())
            for lane in self._lanes:
                if handoff.starts.get(lane.name, 0) > lane.first_needed(handoff.tokens):
                    raise ValueError(f"they offer too little of {lane.name}")
        except ValueError as error:
            self._forgo(progress, fields, "bad_params", f"ignoring its kv_transfer_params: {error}")
            return
        if handoff.media.are_absent_from(request):
            self._do_without(progress, handoff.media)
        # A lease has one reader, and the samples of a request with n > 1 share theirs.
        progress.reader = self._readers.get(handoff.key)
        if not progress.reader:
            self._readers[handoff.key] = progress
            progress.handoff, progress.key = handoff, handoff.key
            self._step().commands.append(Hold(progress.pull_id, request.request_id, handoff.tickets))

    def _do_without(self, progress: Progress, media: Media) -> None:
        """Lets a request that has only its media's placeholder tokens, or stand-ins, run on their KV."""
        request, progress.absent = progress.request, media
        if request.mm_features and not media.has_stand_ins(request):
            self.refuse(progress, "it has only some of them")
        elif not (
            request.mm_features or _internals.has_positions(self._config, request, media.position_delta)
        ):
            self.refuse(progress, "the positions of its tokens depend on them")
        else:  # Its tokens alone do not tell one image from another, so the prefix cache must go by this too.
            _internals.set_cache_salt(
                request, f"{request.cache_salt or ''}kvhaul-{media.digest}-{media.position_delta}"
            )

    def refuse(self, progress: Progress, why: str) -> None:
        """Fails a request that lacks its media."""
        assert progress.absent
        request, progress.refused = progress.request, True
        cause = (
            f"the prompt had {progress.absent.count} multimodal item(s) at the prefill server, and {why}. "
            "KvhaulConnector needs the decode request to have them too"
        )
        log.warning("failing %s: %s", request.request_id, cause)
        self._outcomes.append(Outcome("pull", "missing_media"))
        _hooks.refuse(request.request_id, cause)

    def fail(self, id: str, code: str, cause: str) -> None:
        """Counts a pull that is not made, or not finished."""
        self._outcomes.append(Outcome("pull", code))
        self._recomputes.explain(id, code, cause)

    def leave(self, progress: Progress) -> None:
        """Ends whatever a finished request still waits for, holds or pulls."""
        _hooks.forget_refusal(progress.request.request_id)
        self._enquiries.leave(progress.request.request_id)
        if progress.key:
            del self._readers[progress.key]
            self._step().commands.append(Cancel(progress.pull_id))
