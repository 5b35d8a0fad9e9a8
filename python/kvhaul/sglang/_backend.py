"""The backend's classes, and the hooks that give them what SGLang's interface for backends does not."""

from __future__ import annotations

import functools
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from sglang.srt.disaggregation import decode, prefill, utils
from sglang.srt.disaggregation.base.conn import KVArgs, KVPoll
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.runtime_context import get_parallel

from ._board import Board
from ._handover import Handover, Receiver, Sender
from ._manager import Manager, log

_IDLE_SECONDS = 0.001


class _Board(Board):
    def __init__(self, host: str, port: int) -> None:
        super().__init__(host, port, get_parallel().dp_size * get_parallel().tp_size)


@functools.cache
def classes() -> dict[str, type]:
    """Sets the hooks, on the first call. A server with another backend never has them."""
    for module in (prefill, decode):
        _after(module, "setup_state_kv_args", _keep_storage)
    _after(prefill.PrefillBootstrapQueue, "create_sender", _begin_sender)
    _after(decode.DecodePreallocQueue, "_create_receiver_and_enqueue", _begin_receiver)
    _after(Scheduler, "resolve_waiting_queue_bootstrap", _stop_failed_chunks)
    _after(Scheduler, "on_idle", _wait_for_transfers)
    return {
        "kvargs": KVArgs,
        "manager": Manager,
        "sender": Sender,
        "receiver": Receiver,
        "bootstrap_server": _Board,
    }


def _after(owner: Any, name: str, hook: Callable[..., None]) -> None:
    """Unlike SGLang's registry of hooks, which only logs, this raises if the name has gone."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(*arguments: Any, **options: Any) -> Any:
        result = original(*arguments, **options)
        hook(result, *arguments)
        return result

    setattr(owner, name, hooked)


def _keep_storage(_: None, args: Any, storage: Any, *__: Any) -> None:
    """KVArgs has only addresses, which do not tell where heads lie."""
    args.kvhaul_storage = storage


def _begin_sender(_: None, queue: Any, request: Any, *__: Any) -> None:
    if isinstance(request.disagg_kv_sender, Handover):
        request.disagg_kv_sender.begin(request, queue.kv_manager.board)


def _begin_receiver(entry: Any, *_: Any) -> None:
    if isinstance(entry.kv_receiver, Handover):
        host = str(entry.req.bootstrap_host).strip("[]")
        entry.kv_receiver.begin(entry.req, (host, entry.req.bootstrap_port))
        if entry.is_rebootstrap:
            entry.kv_receiver.fail("a request that was retracted for new weights cannot be prefilled again")


def _stop_failed_chunks(_: None, scheduler: Any) -> None:
    """SGLang does not poll between chunks, and would compute the whole of a prompt that nobody wants."""
    request = scheduler.chunked_req
    if request and isinstance(sender := request.disagg_kv_sender, Sender):
        groups = scheduler.attn_cp_cpu_group, scheduler.attn_tp_cpu_group
        if utils.poll_and_all_reduce_attn_cp_tp_group([sender], *groups) == [KVPoll.Failed]:
            cause = f"kvhaul: {sender.cause or 'another rank has failed'}"
            log.info("the prefill of %s stops: %s", sender.id, cause)
            reason = prefill.FINISH_ABORT(cause, HTTPStatus.INTERNAL_SERVER_ERROR)
            scheduler._pending_chunked_abort_req, scheduler._pending_chunked_abort_reason = request, reason
            scheduler.process_pending_chunked_abort()


def _wait_for_transfers(_: None, scheduler: Any) -> None:
    """While its requests only wait, the scheduler would spin, and keep the interpreter from the copies."""
    queue = scheduler.disagg_prefill_bootstrap_queue or scheduler.disagg_decode_prealloc_queue
    if queue.kv_manager.handovers:
        queue.kv_manager.poll(_IDLE_SECONDS)
