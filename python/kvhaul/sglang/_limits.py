"""Refuses at start what the backend would get wrong later."""

from __future__ import annotations


class Unsupported(ValueError):
    def __init__(self, what: str) -> None:
        super().__init__(f"the kvhaul backend does not support {what}")


def check_options() -> None:
    from sglang.srt import runtime_context as options
    from sglang.srt.environ import envs
    from sglang.srt.layers.cp.base import is_cp_sharded_padded

    parallel, memory, disagg = options.get_parallel(), options.get_memory(), options.get_disagg()
    refused = {
        # SGLang allows these only with backends that it knows by name.
        "decode context parallelism": parallel.attn_dcp_size > 1,
        "--enable-cp-tp-group-sharing": parallel.enable_cp_tp_group_sharing,
        "--enable-dsa-cache-layer-split": parallel.enable_dsa_cache_layer_split,
        "--enable-kv-cache-sharding": parallel.enable_kv_cache_sharding,
        # With these, rows move while a transfer has their numbers, or lie elsewhere than KVArgs says.
        "a --cp-strategy that shards the cache": is_cp_sharded_padded(),
        "--enable-unified-memory": memory.enable_unified_memory,
        "--enable-hisparse": memory.enable_hisparse,
        "--enable-pd-role-switch": disagg.enable_pd_role_switch,
        "--optimistic-prefill-attempts": disagg.optimistic_prefill_attempts,
        "--disaggregation-enable-kv-checksum": disagg.disaggregation_enable_kv_checksum,
        # With these, what tells two prompts apart is not the same on both servers.
        "--language-only": disagg.language_only,
        "SGLANG_MM_SKIP_COMPUTE_HASH": envs.SGLANG_MM_SKIP_COMPUTE_HASH.get(),
    }
    if names := [name for name, is_on in refused.items() if is_on]:
        raise Unsupported(", ".join(names))
