"""All that the connector does with vLLM that its interface for connectors does not provide for.

This is what a new release is most likely to break. _interface.py checks these names at start.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from .._engine.weights import Shard, read_shard
from ._envelope import restore_flag
from ._interface import since

if TYPE_CHECKING:
    import torch
    from vllm.config import ModelConfig, VllmConfig
    from vllm.v1.request import Request

    from ._origins import Origins

# Requests.

# vLLM splits a call with several samples or prompts into separate requests, and only their ids show that they
# belong together. A sample's id begins with its number. A prompt's id ends with its number, followed by 8
# random digits unless those are turned off.
SAMPLE_ID = re.compile(r"\d{1,9}_(?P<parent>.*)", re.DOTALL)
LATER_PROMPT_ID = re.compile(r"(\d+_)?cmpl-.*-[1-9]\d{0,6}(-[0-9a-f]{8})?", re.DOTALL)


def external_id(request: Request) -> str:
    """Returns the id without what this server has added. A router gives both servers the same."""
    sample = SAMPLE_ID.fullmatch(request.request_id)
    return re.sub(r"-[0-9a-f]{8}$", "", sample["parent"] if sample else request.request_id)


def shorten(request: Request, tokens: int, config: VllmConfig, cache: Any) -> None:
    """Makes a request that has not begun end when it has run its first `tokens` tokens."""
    prompt = request.prompt_token_ids  # It is replaced, since its fellow samples may share it.
    request.prompt_token_ids = type(prompt)(prompt[:tokens])
    del request._all_token_ids[tokens:]
    request.num_prompt_tokens, request.max_tokens = tokens, 1
    if since(0, 34):
        request.truncate_block_hashes(cache.hash_block_size, config.num_hash_lookahead_tokens)
    else:
        request.block_hashes.clear()
        request.update_block_hashes()


def set_cache_salt(request: Request, salt: str | None) -> None:
    """For a request that has no blocks."""
    request.cache_salt = salt
    request.block_hashes.clear()
    request.update_block_hashes()


def position_delta(request: Request) -> int:
    """With M-RoPE, the tokens after an image have positions that differ by this from their numbers."""
    return (since(0, 35) and request.mrope_position_delta) or 0


def has_positions(config: VllmConfig, request: Request, delta: int) -> bool:
    """Reports whether vLLM will give a request that lacks its images the positions that it had with them."""
    if not config.model_config.uses_mrope:
        return True
    if not (since(0, 35) and config.use_v2_model_runner):
        return False
    from vllm.distributed.kv_transfer.kv_connector.utils import get_transferred_mrope_position_delta

    return bool(get_transferred_mrope_position_delta(config, request.sampling_params) == delta)


def ignores_connector(request: Request) -> bool:
    """Reports whether vLLM will run the request whatever a connector says, as it does after a failed load."""
    return bool(request.skip_reading_external_kv if since(0, 34) else request.skip_reading_prefix_cache)


def cache_key_of_adapter(lora: Any) -> object:
    return (lora.lora_name, lora.lora_path) if since(0, 36) else lora.lora_name


def start_over(manager: Any, request: Request) -> None:
    """Does what vLLM does after a failed load if its policy is to recompute."""
    request.num_computed_tokens = 0
    manager.free(request)


def keep_out_of_prefix_cache(manager: Any, request: Request, table: int, blocks: int) -> None:
    """Has vLLM pass over the request's first blocks in one table when it fills its prefix cache."""
    manager.coordinator.single_type_managers[table].num_cached_block[request.request_id] = blocks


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


def own_ip() -> str:
    """Returns VLLM_HOST_IP, or else the address of the default route."""
    from vllm.utils.network_utils import get_ip

    return str(get_ip())


# The engine and its scheduler, which tell a connector nothing of weights, adapters and pauses.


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


def adapter_folder(path: str) -> str:
    from vllm.lora.utils import get_adapter_absolute_path

    return str(get_adapter_absolute_path(path))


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


def let_workers_drain(config: VllmConfig) -> None:
    """Gives workers all of --shutdown-timeout. vLLM would stop them after 5 s of it."""
    if config.shutdown_timeout > 5:
        os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", str(config.shutdown_timeout))


# The model's layers.


class Module(NamedTuple):
    """What a layer knows of its cache that the cache's spec does not say."""

    backend: str = ""
    instruction_set: str = ""
    """CPU_ATTN arranges a block in another way for each."""
    is_draft: bool = False
    is_borrower: bool = False
    """Whether it has no cache of its own, and reads another layer's."""
    speculative_rows: int = 0
    """By how many rows speculative decoding has lengthened the state of its convolution."""


def modules(config: VllmConfig) -> dict[str, Module]:
    layers = config.compilation_config.static_forward_context
    layers = {name: layer for name, layer in layers.items() if hasattr(layer, "get_attn_backend")}
    if since(0, 36):
        from vllm.distributed.kv_transfer.kv_connector.utils import draft_layer_names

        drafts = draft_layer_names(config)
    else:
        drafts = {name for name, layer in layers.items() if layer.is_draft_layer}
    return {
        name: Module(
            layer.get_attn_backend().get_name(),
            getattr(layer, "isa", ""),  # Only some kinds of layer have these.
            name in drafts,
            bool(getattr(layer, "kv_sharing_target_layer_name", None)),
            getattr(layer, "num_spec", 0),
        )
        for name, layer in layers.items()
    }


def uses_long_rope(model: ModelConfig) -> bool:
    """A LongRoPE model takes one of two sets of factors for every token, by its length when it was built."""
    from vllm.transformers_utils.config import is_rope_parameters_nested

    given = getattr(model.hf_text_config, "rope_parameters", None) or {}
    ropes = given.values() if is_rope_parameters_nested(given) else [given]
    # With -1, vLLM builds the model at its full length, and only then fits the length to the memory.
    length = model.get_and_verify_max_len(-1) if model.original_max_model_len == -1 else model.max_model_len
    return any(
        rope and rope.get("rope_type") == "longrope" and length > rope["original_max_position_embeddings"]
        for rope in ropes
    )


def has_channels_first() -> bool:
    """Reports whether a convolution's state is [channel, row], and not [row, channel]."""
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    return bool(is_conv_state_dim_first())


class Component(NamedTuple):
    """A part of a recurrent layer's state that the ranks share out by its channels."""

    name: str
    view: torch.Tensor
    """[block, channel, row, value]"""
    most_shards: int | None = None
    """With more ranks than this, neighbours have copies of the same channels."""


def components_before_0_36(config: VllmConfig, layer: str, in_all: Callable[[int], int]) -> list[Component]:
    """Finds the components of a layer's state on vLLM before 0.36. Returns none for an unknown layer.

    The specs of those releases have the states' shapes but not their meaning, so this goes by the layer's
    base class. `in_all` is given the number of a Mamba2 layer's B and C projections on this rank, and returns
    the number on all ranks together.
    """
    module = config.compilation_config.static_forward_context[layer]
    states = list(module.kv_cache)
    kinds = {(kind.__name__, *(state.ndim - 1 for state in states)) for kind in type(module).__mro__}
    with contextlib.suppress(RuntimeError):  # The sizes do not add up.
        if ("MambaMixer2", 2, 3) in kinds:
            inputs = states[1].shape[1] * states[1].shape[2]
            x, b, c = _projections(states[0], inputs, None, None)
            groups = in_all(b.shape[1] // states[1].shape[3])
            shared = Component("conv/B", b, groups), Component("conv/C", c, groups)
            return [Component("conv/x", x), *shared, _temporal(states[1])]
        if ("GatedDeltaNetAttention", 2, 3) in kinds:
            views = _projections(states[0], None, None, states[1].shape[1] * states[1].shape[2])
            return [*map(Component, ("conv/q", "conv/k", "conv/v"), views), _temporal(states[1])]
        if ("ShortConv", 2) in kinds:
            return [Component("conv/conv", *_projections(states[0], None))]
        if ("LinearAttention", 3) in kinds:
            return [_temporal(states[0])]
    return []


def _projections(state: torch.Tensor, *sizes: int | None) -> Iterator[torch.Tensor]:
    """Cuts a convolution's state by its channels. Those with no size share equally what is left."""
    state = state if has_channels_first() else state.transpose(1, 2)
    each = (state.shape[1] - sum(filter(None, sizes))) // sizes.count(None)
    return (part[..., None] for part in state.split([size or each for size in sizes], dim=1))


def _temporal(state: torch.Tensor) -> Component:
    return Component("temporal", state.view(*state.shape[:2], 1, -1))
