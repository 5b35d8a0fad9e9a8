"""Reads from the model's own layers what the specs of vLLM's cache do not say."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from ._interface import since

if TYPE_CHECKING:
    import torch
    from vllm.config import ModelConfig, VllmConfig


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
