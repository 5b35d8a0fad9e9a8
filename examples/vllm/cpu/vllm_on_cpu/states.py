"""The recurrences of Mamba2, gated-delta and short-convolution layers, one token at a time.

The arguments are those of vLLM's compiled CPU kernels. Speculative decoding is not served.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, silu, softplus


def supply_kernels() -> None:
    torch.ops._C.causal_conv1d_update_cpu_vec = _convolve
    torch.ops._C.selective_state_update_cpu = _decode_mamba
    torch.ops._C.fused_gdn_gating_cpu = _gates
    torch.ops._C.chunk_gated_delta_rule_cpu = _prefill_delta
    torch.ops._C.fused_sigmoid_gating_delta_rule_update_cpu = _decode_delta


def replace_layers() -> None:
    """vLLM's CPU code cannot checkpoint a Mamba2 prefill, and takes gated-delta layers in bfloat16 only."""
    from vllm.model_executor.layers.mamba.ops import ssd_combined
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    def attend(qkv: Tensor, b: Tensor, a: Tensor, output: Tensor, name: Any) -> None:
        context, name = gdn_attention.get_forward_context(), gdn_attention._resolve_layer_name(name)
        if context.attn_metadata and (step := context.attn_metadata[name]).num_actual_tokens:
            gdn_attention._cpu_gdn_attention_nonspec(context.no_compile_layers[name], step, qkv, b, a, output)

    ssd_combined._mamba_chunk_scan_combined_fwd = _prefill_mamba
    gdn_attention.register_cpu_gdn_attention_ops = lambda: None
    torch.ops.vllm.cpu_gdn_attention_core = attend


def _convolve(
    inputs: Tensor,
    states: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    activation: Any,
    blocks: Tensor,
    *_: Any,
) -> Tensor:
    outputs = torch.empty_like(inputs)
    for row, block in enumerate(blocks.flatten().tolist()):
        recent = torch.column_stack((states[block], inputs[row]))
        states[block] = recent[:, 1:]
        total = torch.linalg.vecdot(recent.float(), weights.float()) + (0 if bias is None else bias)
        outputs[row] = (silu(total) if activation else total).view_as(inputs[row])
    return outputs


def _for_each_head(shared: Tensor, heads: int) -> Tensor:
    """Repeats [..., group, value] for the heads of each group."""
    return shared.float().repeat_interleave(heads // shared.shape[-2], dim=-2)


def _advance_mamba(state: Tensor, x: Tensor, step: Tensor, rate: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Takes one token into a state of [head, value, memory]. `step` and `rate` are one number a head."""
    state *= torch.exp(step * rate)[:, None, None]
    state += torch.einsum("h,hv,hm->hvm", step, x.float(), _for_each_head(b, len(x)))
    return torch.einsum("hvm,hm->hv", state, _for_each_head(c, len(x)))


def _prefill_mamba(
    x: Tensor, dt: Tensor, rate: Tensor, b: Tensor, c: Tensor, _chunk: int, output: Tensor, **batch: Any
) -> Tensor:
    """Returns the state after each chunk, or after each request's last."""
    steps, skip = softplus(dt.float() + batch["dt_bias"]), batch["D"].view(len(rate), -1)
    states = batch["initial_states"]
    if states is None:
        states = torch.zeros(len(batch["last_chunk_indices"]), *x.shape[1:], b.shape[-1])
    states, after = states.float().clone(), []
    chunks = itertools.pairwise(batch["cu_chunk_seqlens"].tolist())
    for request, (start, end) in zip(batch["seq_idx"].tolist(), chunks):
        for n in range(start, end):
            output[n] = _advance_mamba(states[request], x[n], steps[n], rate, b[n], c[n]) + skip * x[n]
        after.append(states[request].clone())
    return (torch.stack(after) if batch["return_intermediate_states"] else states).to(batch["state_dtype"])


def _decode_mamba(
    states: Tensor, x: Tensor, dt: Tensor, rate: Tensor, b: Tensor, c: Tensor, *rest: Any
) -> None:
    skip, _gate, bias, _softplus, sources, targets, _null, output = rest[:8]
    steps = softplus(dt.float() + bias)[..., 0]
    for n, (source, target) in enumerate(
        zip(sources.flatten(), (sources if targets is None else targets).flatten())
    ):
        state = states[source].float().clone()
        output[n] = _advance_mamba(state, x[n], steps[n], rate[:, 0, 0], b[n], c[n]) + skip * x[n]
        states[target] = state


def _gates(log_rate: Tensor, a: Tensor, b: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the logarithm of each token's decay, and how strongly it writes."""
    return -(torch.exp(log_rate.float()) * softplus(a.float() + bias))[None], torch.sigmoid(b.float())[None]


def _run_delta(
    qkv: tuple[Tensor, ...], gates: tuple[Tensor, Tensor], states: Tensor, blocks: Tensor, starts: Tensor
) -> Tensor:
    """Each of `states` is [head, key, value], which is the transpose of what a GPU keeps."""
    values, decay, strength = qkv[2][0].float(), gates[0][0].exp(), gates[1][0]
    queries, keys = (normalize(_for_each_head(part[0], values.shape[1]), dim=2) for part in qkv[:2])
    output = torch.empty_like(values)
    for block, (start, end) in zip(blocks.tolist(), itertools.pairwise(starts.tolist())):
        state = states[block].float()
        for n in range(start, end):
            state = state * decay[n, :, None, None]
            error = values[n] - torch.einsum("hk,hkv->hv", keys[n], state)
            state = state + torch.einsum("h,hk,hv->hkv", strength[n], keys[n], error)
            output[n] = torch.einsum("hk,hkv->hv", queries[n], state)
        states[block] = state
    return (output / keys.shape[2] ** 0.5).to(qkv[2].dtype)


def _prefill_delta(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, strength: Tensor, *rest: Any
) -> tuple[Tensor, None]:
    states, _final, starts, _heads_first, _normalized, blocks = rest[:6]
    return _run_delta((q, k, v), (decay, strength), states, blocks, starts)[None], None


def _decode_delta(log_rate: Tensor, bias: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    a, b, states, blocks, starts = rest[:5]
    return _run_delta((q, k, v), _gates(log_rate, a, b, bias), states, blocks, starts)[:, None]
