"""Cuts a recurrent layer's state into parts, each of which the ranks share out by heads.

A convolution's state is the last few inputs of several projections, side by side. Each rank has its own
share of each projection, so a part cannot be more than one of them.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from .._engine.lanes import Lane
from . import _interface, _modules
from ._groups import Kind
from ._limits import NotUnderstood
from ._modules import Component, Module
from ._specs import in_all, stated

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_GROUPS = re.compile("n_?groups$")
# The names of the groups, by vLLM's names for a layer's components. Any others keep vLLM's.
_NAMES: dict[tuple[str, ...], tuple[str, ...]] = {
    ("conv/x", "conv/B", "conv/C", "temporal"): ("mamba.x", "mamba.b", "mamba.c", "mamba.state"),
    ("conv/q", "conv/k", "conv/v", "temporal"): ("delta.q", "delta.k", "delta.v", "delta.state"),
    ("conv/conv",): ("conv",),
    ("temporal",): ("linear",),
}


def split(
    config: VllmConfig, layer: str, module: Module, spec: Any, cache: torch.Tensor, lane: Lane
) -> list[tuple[Kind, torch.Tensor]]:
    if unknown := set(spec.dtypes) - {torch.float32, torch.float16, torch.bfloat16}:
        raise NotUnderstood(f"states of the type {unknown.pop()}")
    if not (components := _components(config, layer, spec, cache)):
        raise NotUnderstood(f"a state on {module.backend}, with the shapes {spec.shapes}")
    # A CPU's gated-delta kernels keep the transpose of a GPU's state, under the same shape.
    traits = (("backend", module.backend), ("on", "cpu" if cache.device.type == "cpu" else ""))
    parts, names = [], tuple(component.name for component in components)
    for name, component in zip(_NAMES.get(names) or (name.replace("/", ".") for name in names), components):
        heads, view = _by_head(config, component)
        if component.name.startswith(
            "conv/"
        ):  # Its last rows are for a draft's tokens, and a prefill has none.
            view = view[:, :, : view.shape[2] - module.speculative_rows]
        dtype, size = str(view.dtype).removeprefix("torch."), math.prod(view.shape[2:])
        parts.append((Kind(name, lane, dtype, heads, 1, size, traits=traits), view[:, :, None, None]))
    return parts


def _components(config: VllmConfig, layer: str, spec: Any, cache: torch.Tensor) -> list[Component]:
    if spec.tp_replicated:
        order = "ds" if _modules.has_channels_first() else "sd"  # It is not known which state that affects.
        return [
            Component(f"replicated.{order}", cache.view(torch.uint8)[..., : spec.state_content_size_bytes], 1)
        ]
    if _interface.since(0, 36):
        return list(_declared(spec, cache)) if spec.component_specs else []
    ranks = config.parallel_config.tensor_parallel_size
    counts = stated(_GROUPS, vars(config.model_config.hf_text_config))
    return _modules.components_before_0_36(config, layer, lambda own: in_all(own, ranks, counts))


def _declared(spec: Any, cache: torch.Tensor) -> Iterator[Component]:
    views = spec.slice_for_tp_transfer(cache.view(torch.uint8))
    for (state, whole), dtype in zip(spec.components.items(), spec.dtypes):
        for name, part in getattr(whole, "components", {"": whole}).items():  # Only some have parts.
            path = f"{state}/{name}".rstrip("/")
            yield Component(path, views.pop(path).view(dtype), part.max_tp_shards)
    if views:
        raise NotUnderstood(f"states with the parts {', '.join(views)}")


def _by_head(config: VllmConfig, component: Component) -> tuple[int, torch.Tensor]:
    """Returns how many heads all ranks have together, and this rank's as [block, head, row, value].

    Single channels would be slow to copy. So a head is a run of them, and there are as few as every
    tensor-parallel size that the model allows can share out.
    """
    ranks, (blocks, channels, rows, _) = config.parallel_config.tensor_parallel_size, component.view.shape
    if component.most_shards:
        heads, shards = component.most_shards, min(ranks, component.most_shards)
    else:
        divisible = getattr(config.model_config.hf_text_config, "num_attention_heads", None) or 0
        heads, shards = math.lcm(math.gcd(channels * ranks, divisible), ranks), ranks
    view = component.view.unflatten(1, (heads // shards, -1)).transpose(2, 3)
    return heads, view.view(blocks, heads // shards, rows, -1)
