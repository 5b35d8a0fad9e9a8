"""What SGLang lacks on a CPU without its compiled kernels, for the models and options of the tests."""

import itertools
import types

import torch
from sglang.srt.layers.attention.mamba import causal_conv1d
from sglang.srt.layers.attention.torch_native_backend import IdSpaceKind, TorchNativeAttnBackend
from sglang.srt.lora import layers
from sglang.srt.lora.backend import torch_backend
from sglang.srt.models.deepseek_common import attention_backend_handler as mla


def _convolve(inputs, state, weights):
    """`inputs` is [channel, token], and `state` has the tokens before them."""
    recent = torch.column_stack((state.to(inputs.dtype), inputs))
    state.copy_(recent[:, -state.shape[1] :])
    return torch.einsum("ctw,cw->ct", recent.unfold(1, weights.shape[1], 1), weights)


def _prefill(inputs, weights, _bias, *, query_start_loc, cache_indices, has_initial_state, conv_states, **_):
    outputs = []
    for n, (start, end) in enumerate(itertools.pairwise(query_start_loc.tolist())):
        state = conv_states[int(cache_indices[n])]
        if not has_initial_state[n]:
            state.zero_()
        outputs.append(_convolve(inputs[:, start:end], state, weights))
    return torch.column_stack(outputs)


def _decode(inputs, states, weights, _bias, *, conv_state_indices, **_):
    rows = zip(inputs, conv_state_indices.tolist())
    return torch.stack([_convolve(row[:, None], states[slot], weights)[:, 0] for row, slot in rows])


def _reading_windows(attend):
    """torch_native writes a window's pool by that pool's numbers, but reads it by those of the full pool."""

    def translated(backend, query, output, keys, values, tables, *rest, **options):
        if backend.use_sliding_window_kv_pool and options["sliding_window_size"]:
            tables = backend.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, tables.flatten().long()).view_as(
                tables
            )
        return attend(backend, query, output, keys, values, tables, *rest, **options)

    return translated


def _unpinned(make):
    return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)


def supply():
    # LoRA pins memory, which takes a GPU's driver.
    torch.Tensor.pin_memory = lambda tensor: tensor
    for module in (layers, torch_backend):
        module.torch = types.SimpleNamespace(**vars(torch))
        module.torch.tensor, module.torch.zeros = _unpinned(torch.tensor), _unpinned(torch.zeros)
    causal_conv1d.causal_conv1d_fn, causal_conv1d.causal_conv1d_update = _prefill, _decode
    # Every hybrid model imports these, and only gated-delta layers call them.
    torch.ops.sgl_kernel.fused_sigmoid_gating_delta_rule_update_cpu = None
    torch.ops.sgl_kernel.fused_gdn_gating_cpu = None
    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1
    for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
        setattr(TorchNativeAttnBackend, name, _reading_windows(getattr(TorchNativeAttnBackend, name)))
    # Otherwise it would expand a prefill's latent vectors, and torch_native would still read the cache's.
    mla.AttentionBackendRegistry.register("torch_native", lambda *_: mla.AttnForwardMethod.MLA)
