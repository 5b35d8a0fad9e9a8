"""Extends vLLM's engine and scheduler, which tell a connector nothing of weights, adapters and pauses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from .._engine.weights import Shard, read_shard
from ._envelope import restore_flag
from ._interface import since

if TYPE_CHECKING:
    import torch

    from ._origins import Origins


class Listener(NamedTuple):
    origins: Origins
    before_step: Callable[[], None]
    """Called before a step that may compute."""
    on_void: Callable[[], object]
    """Called when vLLM is about to take back the blocks of all its requests."""


def listen(manager: Any, listener: Listener) -> None:
    """The hooks find the connector through the cache's manager, which it shares with the engine."""
    manager.kvhaul_listener = listener
    _extend_scheduler()
    _extend_engine()


def _listener(scheduler: Any) -> Listener | None:
    return getattr(getattr(scheduler, "kv_cache_manager", None), "kvhaul_listener", None)


class Engine:
    def __init__(self, core: Any) -> None:
        self._core = core

    @property
    def weight_version(self) -> str:
        return str(self._core.get_weight_version())

    @property
    def is_asleep(self) -> bool:
        """Its weights and its cache may then be unmapped."""
        return bool(self._core.model_executor.is_sleeping)

    @property
    def is_paused(self) -> bool:
        return bool(self._core.is_scheduler_paused())

    def read_weights(self) -> list[Shard]:
        return list(self._core.model_executor.collective_rpc(_read_shard))


def _read_shard(worker: Any) -> Shard:
    """Runs in each worker. Data-parallel engines share out a model's experts, and each has all the rest."""
    parallel = worker.vllm_config.parallel_config
    engine = (
        f"{parallel.data_parallel_rank}/{parallel.data_parallel_size}" if worker.model_config.is_moe else ""
    )
    place = f"{engine} {worker.rank}/{parallel.tensor_parallel_size}"
    model = worker.get_model()
    return read_shard(model, place, parallel.enable_eplb, _packed_weights(model))


def _packed_weights(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields samples of the weights that vLLM's CPU kernels have packed away, where torch cannot see them.

    It recovers every 64th column by running the layer on one-hot inputs.
    """
    import torch

    for name, layer in model.named_modules():
        if hasattr(layer, "cpu_linear") and not layer.weight.numel():
            width = layer.input_size_per_partition
            picks = torch.nn.functional.one_hot(torch.arange(0, width, 64), width).to(layer.weight.dtype)
            yield f"{name}.weight", layer.cpu_linear(picks, layer.weight, None)


@functools.cache
def _extend_engine() -> None:
    from vllm.v1.engine.core import EngineCore

    def around(name: str, hook: Callable[..., Any]) -> None:
        original = getattr(EngineCore, name)

        @functools.wraps(original)
        def hooked(core: Any, *arguments: Any, **options: Any) -> Any:
            call = functools.partial(original, core, *arguments, **options)
            if not (listener := _listener(getattr(core, "scheduler", None))):  # It may still be starting.
                return call()
            engine = listener.origins.engine = listener.origins.engine or Engine(core)
            return hook(call, listener, engine, *arguments, *options.values())

        setattr(EngineCore, name, hooked)

    def may_change_weights(call: Callable[[], Any], listener: Listener, engine: Engine, *_: Any) -> Any:
        if not engine.is_asleep:
            listener.origins.weights.before_change()
        listener.origins.weights.after_change()  # They are read later, so this also covers a call that fails.
        return call()

    def sleep(call: Callable[[], Any], listener: Listener, engine: Engine, *_: Any) -> Any:
        listener.on_void()
        return may_change_weights(call, listener, engine)

    def set_version(call: Callable[[], Any], listener: Listener, engine: Engine, *_: Any) -> None:
        call()
        if engine.is_asleep:
            listener.origins.weights.version_came_unread()
        else:
            listener.origins.weights.origin(
                engine.weight_version
            )  # This ties it to the weights that are there.

    def add_lora(call: Callable[[], Any], listener: Listener, _: Engine, lora: Any) -> Any:
        is_new = lora.load_inplace or not listener.origins.has_adapter(lora.lora_int_id)
        if (added := call()) and is_new:
            listener.origins.adapter_loaded(lora)
        return added

    def remove_lora(call: Callable[[], Any], listener: Listener, _: Engine, number: int) -> Any:
        listener.origins.adapter_removed(number)
        return call()

    around("add_request", lambda call, *_: call())  # Only so that the engine is known before its first step.
    around("set_weight_version", set_version)
    around("release_kv_cache_memory", sleep)
    around("collective_rpc", may_change_weights)  # Every route that replaces weights goes through it.
    around("sleep", sleep)
    around("add_lora", add_lora)
    around("remove_lora", remove_lora)


_refusals: dict[str, str] = {}  # The cause, by the request's id.


def refuse(request_id: str, cause: str) -> None:
    """Fails a queued request before the next step is scheduled.

    A failed load would not do: `kv_load_failure_policy` may turn that into running the request.
    """
    _refusals[request_id] = cause


def forget_refusal(request_id: str) -> None:
    _refusals.pop(request_id, None)


@functools.cache
def _extend_scheduler() -> None:
    from vllm import outputs
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
    from vllm.v1.request import RequestStatus

    schedule, update_from_output = Scheduler.schedule, Scheduler.update_from_output
    reset, status = Scheduler.reset_prefix_cache, RequestStatus.FINISHED_ERROR
    untold: list[tuple[int, Any]] = []  # Each output, with the number of the API server that awaits it.

    def refuse_and_schedule(self: Any, *arguments: Any, **options: Any) -> Any:
        if (listener := _listener(self)) and self.has_unfinished_requests():
            listener.before_step()
        for id in [id for id in _refusals if id in self.requests]:
            reason, cause = RequestStatus.get_finished_reason(status), _refusals.pop(id)
            output = EngineCoreOutput(id, [], finish_reason=reason, stop_reason=cause)
            if since(0, 35):
                output.error = outputs.RequestError("validation_error", cause)
            untold.append((self.requests[id].client_index, output))
            self.finish_requests(id, status)
        return schedule(self, *arguments, **options)

    def void_and_reset(
        self: Any, reset_running_requests: bool = False, *arguments: Any, **options: Any
    ) -> Any:
        """Gives up our loads first. vLLM's reset frees the blocks of running requests, and then fails if a
        request that has only finished loading still has some.
        """
        if (listener := _listener(self)) and reset_running_requests:
            listener.on_void()
        if (emptied := reset(self, reset_running_requests, *arguments, **options)) and listener:
            listener.origins.weights.cache_emptied()
        return emptied

    def update_and_tell(self: Any, *arguments: Any, **options: Any) -> Any:
        told = update_from_output(self, *arguments, **options)
        for client, output in untold:
            told.setdefault(client, EngineCoreOutputs()).outputs.append(output)
        untold.clear()
        return told

    Scheduler.schedule, Scheduler.update_from_output = refuse_and_schedule, update_and_tell
    Scheduler.reset_prefix_cache = void_and_reset


@functools.cache
def skip_checksums_of_missed_loads(report: type[Any]) -> None:
    """Keeps vLLM from checking the checksums of a load whose offer was gone.

    That load wrote nothing, so the check would fail the request. It should be computed instead.
    """
    from vllm.distributed.kv_transfer.kv_checksum.scheduler import KVChecksumScheduler

    verify = KVChecksumScheduler.update_from_output

    def skip_and_verify(self: Any, output: Any) -> None:
        meta = output.kv_connector_worker_meta
        for each in getattr(meta, "metadata", [meta]):  # MultiConnector has one for each connector.
            for id in each.missed if isinstance(each, report) else ():
                self._recvs.pop(id, None)
        verify(self, output)

    KVChecksumScheduler.update_from_output = skip_and_verify


@functools.cache
def restore_flag_in_bodies() -> None:
    """Sets `do_remote_prefill` again before the API server looks at a request. See _envelope.py.

    Only with it does that server tell the connector of a request that it rejects, report the prefill server's
    cached tokens, and accept media of which it has only the metadata.
    """
    from starlette.requests import Request as HttpRequest

    read = HttpRequest.json

    @functools.wraps(read)
    async def read_and_restore(request: Any) -> Any:
        if isinstance(body := await read(request), dict):
            restore_flag(body.get("kv_transfer_params"))
        return body

    HttpRequest.json = read_and_restore
