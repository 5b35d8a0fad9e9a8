"""Cuts a recurrent layer's state into parts, each of which the ranks share out by heads.

A convolution's state is the last few inputs of several projections, side by side. Each rank has its own
share of each projection, so a part cannot be more than one of them.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .._engine.lanes import Lane
from ._groups import Kind
from ._limits import Unsupported
from ._specs import in_all, stated

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_GROUPS = re.compile("n_?groups$")


class Part(NamedTuple):
    name: str
    heads: int
    """Those of all ranks together."""
    view: torch.Tensor
    """[block, head, row, value]"""


def split(config: VllmConfig, module: Any, spec: Any, lane: Lane) -> list[tuple[Kind, torch.Tensor]]:
    states = module.kv_cache
    if [tuple(state.shape[1:]) for state in states] != [tuple(shape) for shape in spec.shapes]:
        raise Unsupported(f"the state of {type(module).__name__}, which is not as its spec says")
    # A CPU's gated-delta kernels keep the transpose of a GPU's state, under the same shape.
    place = "cpu" if states[0].device.type == "cpu" else ""
    traits = (("backend", module.get_attn_backend().get_name()), ("on", place))
    parts = []
    for name, heads, view in _parts(config, module, spec):
        if view.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise Unsupported(f"states of the type {view.dtype}")
        dtype, size = str(view.dtype).removeprefix("torch."), math.prod(view.shape[2:])
        parts.append((Kind(name, lane, dtype, heads, 1, size, traits=traits), view[:, :, None, None]))
    return parts


def _parts(config: VllmConfig, module: Any, spec: Any) -> list[Part]:
    if spec.tp_replicated:
        order = "ds" if _channels_first() else "sd"  # Which of the states that affects is not known.
        return [
            Part(f"replicated.{order}{number}", 1, state.view(len(state), 1, 1, -1))
            for number, state in enumerate(module.kv_cache)
        ]
    ranks, settings = config.parallel_config.tensor_parallel_size, vars(config.model_config.hf_text_config)
    for kind in type(module).__mro__:
        if cut := _FAMILIES.get((kind.__name__, *map(len, spec.shapes))):
            with contextlib.suppress(RuntimeError):  # The sizes do not add up.
                return cut(ranks, settings, *module.kv_cache)
    raise Unsupported(f"the state of {type(module).__name__}, with the shapes {spec.shapes}")


def _mamba(ranks: int, settings: dict[str, Any], inputs: torch.Tensor, state: torch.Tensor) -> list[Part]:
    inputs, (_, heads, head_size, memory) = _by_row(inputs), state.shape
    shared = (inputs.shape[2] - heads * head_size) // 2
    x, b, c = inputs.split([heads * head_size, shared, shared], dim=2)
    groups = in_all(shared // memory, ranks, stated(_GROUPS, settings))  # All ranks have a model's only one.
    return [
        Part("mamba.x", heads * ranks, _by_head(x, head_size)),
        Part("mamba.b", groups, _by_head(b, memory)),
        Part("mamba.c", groups, _by_head(c, memory)),
        _recurrent("mamba.state", ranks, state),
    ]


def _delta(ranks: int, settings: dict[str, Any], inputs: torch.Tensor, state: torch.Tensor) -> list[Part]:
    inputs, (_, heads, value_size, key_size) = _by_row(inputs), state.shape
    keys = (inputs.shape[2] - heads * value_size) // 2
    q, k, v = inputs.split([keys, keys, heads * value_size], dim=2)
    return [
        Part("delta.q", keys // key_size * ranks, _by_head(q, key_size)),
        Part("delta.k", keys // key_size * ranks, _by_head(k, key_size)),
        Part("delta.v", heads * ranks, _by_head(v, value_size)),
        _recurrent("delta.state", ranks, state),
    ]


def _short_conv(ranks: int, settings: dict[str, Any], inputs: torch.Tensor) -> list[Part]:
    """It has no heads, so its channels are cut into a number of runs that any allowed `ranks` divides."""
    inputs = _by_row(inputs)
    channels = inputs.shape[2] * ranks
    runs = math.gcd(channels, settings.get("num_attention_heads", 0))
    return [Part("conv", runs, _by_head(inputs, channels // runs))]


def _linear(ranks: int, settings: dict[str, Any], state: torch.Tensor) -> list[Part]:
    return [_recurrent("linear", ranks, state)]


# A spec has the states' shapes but not their meaning, which differs even within one `mamba_type`. So this
# goes by the layer's base class, and by how many axes each state has, since some settings add states.
_FAMILIES: dict[tuple[object, ...], Callable[..., list[Part]]] = {
    ("MambaMixer2", 2, 3): _mamba,
    ("GatedDeltaNetAttention", 2, 3): _delta,
    ("ShortConv", 2): _short_conv,
    ("LinearAttention", 3): _linear,
}


def _recurrent(name: str, ranks: int, state: torch.Tensor) -> Part:
    return Part(name, state.shape[1] * ranks, state.view(*state.shape[:2], 1, -1))


def _by_row(inputs: torch.Tensor) -> torch.Tensor:
    """Views a convolution's state as [block, row, channel], so that both of vLLM's layouts pair."""
    return inputs.transpose(1, 2) if _channels_first() else inputs


def _by_head(inputs: torch.Tensor, head_size: int) -> torch.Tensor:
    return inputs.unflatten(2, (-1, head_size)).transpose(1, 2)


def _channels_first() -> bool:
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first  # Not in 0.10.2.

    return bool(is_conv_state_dim_first())
