"""Makes a model note when each forward pass ends, write its cache, and compute next to nothing."""

import os
import time

from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.models.llama import LlamaModel


def only_cache(model, _tokens, positions, batch, *_, **__):
    layers, dtype = [layer.self_attn.attn for layer in model.layers], model.norm.weight.dtype
    rows = positions.to(dtype)[:, None].expand(-1, layers[0].tp_k_head_num * layers[0].head_dim).contiguous()
    for layer in layers:
        layer(rows, rows, rows, batch)
    with open(os.environ["KVHAUL_TEST_STEPS"] + ".ends", "a") as ends:
        print(time.monotonic(), file=ends)
    return rows.new_zeros(len(rows), model.config.hidden_size)


LlamaModel.forward = only_cache
TorchNativeAttnBackend._run_sdpa_forward_extend = lambda *_, **__: None
TorchNativeAttnBackend._run_sdpa_forward_decode = lambda *_, **__: None
