"""All that the backend does with SGLang that its interface for backends does not provide for.

This is what a new release is most likely to break. _interface.py checks these names at start.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.disaggregation import decode, prefill, utils
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.runtime_context import get_exec, get_parallel, get_serving

from .._engine.origin import Origin
from .._engine.weights import Shard, Weights, read_shard
from ._handover import Receiver, Sender

log = logging.getLogger("sglang.kvhaul")

_IDLE_SECONDS = 0.001
# Updates from tensors and over the network come between a begin and an end. Memory that is released and
# resumed is empty unless SGLang kept a copy, and a check may reset the weights.
_CHANGING_WEIGHTS = (
    "begin_weight_update",
    "check_weights",
    "end_weight_update",
    "plugin_weight_update",
    "release_memory_occupation",
    "resume_memory_occupation",
    "update_weights_from_disk",
    "update_weights_from_ipc",
)

# The scheduler.


def set_hooks() -> None:
    _after(prefill.PrefillBootstrapQueue, "create_sender", _begin_sender)
    _after(prefill.PrefillBootstrapQueue, "init_sender", _salt)
    _after(prefill.PrefillBootstrapQueue, "move_bootstrapped", _advance_stages)
    _after(decode.DecodePreallocQueue, "_create_receiver_and_enqueue", _begin_receiver)
    _before(decode.DecodePreallocQueue, "_match_prefix_and_lock", _salt_before_match)
    _after(Scheduler, "resolve_waiting_queue_bootstrap", _stop_failed_chunks)
    _after(Scheduler, "on_idle", _wait_for_transfers)
    _after(Scheduler, "init_weight_updater", _follow_weights)
    _after(Scheduler, "record_weight_version_change", _note_weights)
    _after(Scheduler, "flush_cache", _note_flush)
    for call in _CHANGING_WEIGHTS:
        _around_change(call)


def _after(owner: Any, name: str, hook: Callable[..., None]) -> None:
    """Unlike SGLang's registry of hooks, which only logs, this raises if the name has gone."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(*arguments: Any, **options: Any) -> Any:
        result = original(*arguments, **options)
        hook(result, *arguments)
        return result

    setattr(owner, name, hooked)


def _before(owner: Any, name: str, hook: Callable[..., None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(*arguments: Any, **options: Any) -> Any:
        hook(*arguments)
        return original(*arguments, **options)

    setattr(owner, name, hooked)


def _begin_sender(_: None, queue: Any, request: Any, *__: Any) -> None:
    if isinstance(request.disagg_kv_sender, Sender):
        request.disagg_kv_sender.begin(request, queue.kv_manager.board)
        if stages := queue.kv_manager.stages:
            stages.add(request.disagg_kv_sender)


def _salt(_: None, queue: Any, request: Any, *__: Any) -> None:
    """Keeps a request from what the prefix cache has of earlier weights. All ranks come here in one step."""
    if isinstance(request.disagg_kv_sender, Sender) and _add_salt(queue, request):
        # HiCache may have begun to fetch a prefix under the old key.
        queue.scheduler.tree_cache.finish(request.cache_request_handle, prefill.CacheRequestOutcome.ABORT)
        request.advance_cache_request_handle()
        queue.scheduler._prefetch_kvcache(request)


def _salt_before_match(queue: Any, request: Any, *_: Any) -> None:
    queue.kv_manager.weights.cache_used()
    _add_salt(queue, request)


def _add_salt(queue: Any, request: Any) -> bool:
    """Reports whether the salt was missing. At a decoder, a request may come here again and again."""
    weights = queue.kv_manager.weights
    if is_missing := not weights.has_salted(request.extra_key):
        request.extra_key = (request.extra_key or "") + weights.salt
    return is_missing


def _advance_stages(_: Any, queue: Any, *__: Any) -> None:
    if stages := queue.kv_manager.stages:
        stages.advance()


def _begin_receiver(entry: Any, queue: Any, *_: Any) -> None:
    if isinstance(entry.kv_receiver, Receiver):
        host = str(entry.req.bootstrap_host).strip("[]")
        entry.kv_receiver.begin(entry.req, (host, entry.req.bootstrap_port))
        if entry.is_rebootstrap:
            _add_salt(queue, entry.req)  # SGLang matches no prefix for it.
            entry.kv_receiver.ask_for_prefill("preempted", "SGLang has retracted it")


def _stop_failed_chunks(_: None, scheduler: Any) -> None:
    """Aborts a chunked prefill whose handover has failed.

    SGLang does not poll between chunks, and would compute the whole of a prompt that nobody wants.
    """
    request = scheduler.chunked_req
    # The stages of a pipeline would have to agree on the step, so they compute all of it.
    if request and isinstance(sender := request.disagg_kv_sender, Sender) and get_parallel().pp_size == 1:
        groups = scheduler.attn_cp_cpu_group, scheduler.attn_tp_cpu_group
        if utils.poll_and_all_reduce_attn_cp_tp_group([sender], *groups) == [KVPoll.Failed]:
            cause = f"kvhaul: {sender.cause or 'another rank has failed'}"
            log.info("the prefill of %s stops: %s", sender.id, cause)
            reason = prefill.FINISH_ABORT(cause, HTTPStatus.INTERNAL_SERVER_ERROR)
            scheduler._pending_chunked_abort_req, scheduler._pending_chunked_abort_reason = request, reason
            scheduler.process_pending_chunked_abort()


def _wait_for_transfers(_: None, scheduler: Any) -> None:
    """Sleeps briefly while the scheduler's requests only wait. It would otherwise spin, and hold the
    interpreter's lock that the copies need.
    """
    if (manager := _manager(scheduler)).unfinished or manager.handovers:
        manager.poll(_IDLE_SECONDS)


def _manager(scheduler: Any) -> Any:
    return (scheduler.disagg_prefill_bootstrap_queue or scheduler.disagg_decode_prealloc_queue).kv_manager


# The weights. All ranks make these calls in the same step, so they can read them together.


def _follow_weights(_: None, scheduler: Any) -> None:
    def read() -> list[Shard]:
        parallel, model = get_parallel(), scheduler.tp_worker.model_runner.model
        shard = read_shard(model, f"{parallel.tp_rank}/{parallel.tp_size}", get_exec().moe.enable_eplb)
        return list(control_request_all_gather_object(shard))

    manager = _manager(scheduler)
    manager.weights = Weights(read, str(get_serving().weight_version), manager.weights_are_named)
    _note_weights(None, scheduler)


def _around_change(name: str) -> None:
    original = getattr(SchedulerWeightUpdaterManager, name)

    @functools.wraps(original)
    def hooked(updater: Any, *arguments: Any, **options: Any) -> Any:
        weights = _manager(updater.scheduler).weights
        weights.before_change()
        weights.after_change()  # The call may set a version, which must be noted with the new weights.
        try:
            return original(updater, *arguments, **options)
        finally:
            weights.after_change()
            _note_weights(None, updater.scheduler)

    setattr(SchedulerWeightUpdaterManager, name, hooked)


def _note_weights(_: None, scheduler: Any, *__: Any) -> None:
    manager, updater = _manager(scheduler), scheduler.weight_updater
    if updater._session or GPU_MEMORY_TYPE_WEIGHTS in updater.offload_tags:
        manager.origin = Origin(doubt="the weights are being replaced")
    else:
        manager.origin = manager.weights.origin(str(get_serving().weight_version))


def _note_flush(flushed: bool, scheduler: Any, *_: Any) -> None:
    if flushed:
        _manager(scheduler).weights.cache_emptied()
