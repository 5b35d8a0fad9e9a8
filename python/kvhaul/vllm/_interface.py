"""Which releases of vLLM the connector serves, and all that it relies on in them.

Where releases differ, the connector goes by the version and never by whether a name exists. Else it would
take a name that a new release has changed for one that an old release never had.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from .._engine.release import Release, Series
from ._limits import Unsupported

_OLDEST = (0, 31)
# To add a series, raise the second and run `make test-vllm` on it.
_TESTED = ((0, 32), (0, 36))

_CONNECTORS = "vllm.distributed.kv_transfer.kv_connector"
_CACHES = "vllm.v1.kv_cache_interface"
_MANAGERS = "vllm.v1.core.single_type_kv_cache_manager"

# By the first series that has them.
_NAMES: dict[Series, dict[str, str]] = {
    _OLDEST: {
        f"{_CONNECTORS}.v1.base:KVConnectorBase_V1": "_kv_cache_manager",
        f"{_CONNECTORS}.v1.base:KVConnectorTransferResults": "failed_recving",
        f"{_CONNECTORS}.v1.metrics:KVConnectorPromMetrics": "observe per_engine_labelvalues",
        f"{_CONNECTORS}.v1.metrics:KVConnectorStats": "data aggregate reduce reset is_empty",
        f"{_CACHES}:AttentionSpec": "num_kv_heads head_size head_size_v dtype kv_quant_mode max_tp_shards "
        "num_head_slots state_content_bytes state_content_size_bytes tokens_per_state",
        f"{_CACHES}:KVCacheConfig": "kv_cache_groups kv_cache_layout num_blocks",
        f"{_CACHES}:KVCacheSpec": "block_size dcp_sharded page_size_bytes",
        f"{_CACHES}:KVQuantMode": "NONE FP8_PER_TENSOR is_per_token_head",
        f"{_CACHES}:MLAAttentionSpec": "cache_role",
        f"{_CACHES}:MambaSpec": "shapes dtypes tp_replicated",
        f"{_MANAGERS}:SingleTypeKVCacheManager": "num_cached_block",
        "vllm.config:ModelConfig": "get_and_verify_max_len is_encoder_decoder is_moe original_max_model_len "
        "uses_mrope",
        "vllm.config:LoRAConfig": "enable_tower_connector_lora target_modules",
        "vllm.config:ParallelConfig": "data_parallel_index decode_context_parallel_size "
        "cp_kv_cache_interleave_size enable_eplb prefill_context_parallel_size",
        "vllm.config:VllmConfig": "num_prefill_lookahead_tokens shutdown_timeout",
        "vllm.lora.request:LoRARequest": "is_3d_lora_weight load_inplace lora_int_id lora_name lora_path",
        "vllm.lora.utils": "get_adapter_absolute_path",
        "vllm.model_executor.layers.attention:Attention": "kv_sharing_target_layer_name get_attn_backend",
        "vllm.model_executor.layers.attention_layer_base:AttentionLayerBase": "is_draft_layer",
        "vllm.multimodal.inputs:MultiModalFeatureSpec": "data identifier mm_position",
        "vllm.multimodal.inputs:PlaceholderRange": "offset length",
        "vllm.sampling_params:RequestOutputKind": "FINAL_ONLY",
        "vllm.sampling_params:SamplingParams": "output_kind prompt_logprobs prompt_logprob_token_ids",
        "vllm.transformers_utils.config": "is_rope_parameters_nested",
        "vllm.utils.network_utils": "get_ip",
        "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator": "single_type_managers",
        "vllm.v1.core.kv_cache_manager:KVCacheBlocks": "get_block_ids",
        "vllm.v1.core.kv_cache_manager:KVCacheManager": "coordinator free",
        "vllm.v1.core.sched.output:SchedulerOutput": "kv_connector_block_state num_scheduled_tokens "
        "has_sync_kv_loads",
        "vllm.v1.core.sched.output:KVConnectorBlockState": "get_block_ids",
        "vllm.v1.core.sched.scheduler:Scheduler": "finish_requests has_unfinished_requests kv_cache_manager "
        "requests reset_prefix_cache schedule update_from_output",
        "vllm.v1.engine.core:EngineCore": "add_lora add_request collective_rpc get_weight_version "
        "is_scheduler_paused model_executor release_kv_cache_memory remove_lora scheduler "
        "set_weight_version sleep",
        "vllm.v1.executor.abstract:Executor": "collective_rpc is_sleeping",
        "vllm.v1.worker.worker_base:WorkerBase": "get_model model_config rank vllm_config",
        "vllm.v1.engine:EngineCoreOutput": "finish_reason stop_reason",
        "vllm.v1.outputs:KVConnectorOutput": "finished_recving finished_sending kv_connector_worker_meta",
        "vllm.v1.request:Request": "_all_token_ids abort_immediately cache_salt client_index "
        "is_finished kv_transfer_params "
        "lora_request max_tokens mm_features num_computed_tokens num_preemptions num_prompt_tokens "
        "prompt_embeds prompt_token_ids sampling_params block_hashes update_block_hashes",
        "vllm.v1.request:RequestStatus": "FINISHED_ERROR FINISHED_LENGTH_CAPPED FINISHED_STOPPED "
        "get_finished_reason",
    },
    (0, 32): {f"{_CONNECTORS}.v1.base:KVConnectorBase_V1": "_cache_hit_source"},
    (0, 34): {
        f"{_CACHES}:KVCacheConfig": "hash_block_size",
        "vllm.config:VllmConfig": "num_hash_lookahead_tokens",
        "vllm.v1.request:Request": "skip_reading_external_kv truncate_block_hashes",
    },
    (0, 35): {
        f"{_CACHES}:KVCacheGroup": "block_size enable_kv_transfer host_resident kv_cache_specs "
        "dcp_sharded manager_config max_num_blocks_per_req prefix_cacheable",
        f"{_CONNECTORS}.utils": "get_transferred_mrope_position_delta",
        "vllm.v1.request:Request": "mrope_position_delta",
        "vllm.v1.engine:EngineCoreOutput": "error",
        "vllm.outputs": "RequestError",
    },
    (0, 36): {
        f"{_CACHES}:KVCacheConfig": "global_kv_cache_groups",
        f"{_CACHES}:MambaSpec": "component_specs components slice_for_tp_transfer",
        f"{_CONNECTORS}.utils": "draft_layer_names",
        "vllm.config:KVTransferConfig": "enable_kv_checksum",
        "vllm.distributed.kv_transfer.kv_checksum.scheduler:KVChecksumScheduler": "_recvs update_from_output",
    },
}

# The connector's methods that vLLM calls only since some series.
_LATER_HOOKS = {
    "get_loaded_kv_cache_group_ids": (0, 32),
    "unregister_kv_caches": (0, 33),
    "supports_transfer_polling": (0, 35),
}

# The fields of cache groups, of their specs and of their managers' parameters whose meaning is known.
_FIELDS = """
alignment attention_chunk_size block_size block_stride_alignment bounded_replay cache_dtype_str cache_role
component_specs dcp_sharded dtype dtypes enable_kv_transfer enable_prefix_caching extra_retained_tokens
head_size head_size_v host_resident is_draft is_eagle_group is_index_group_leader kv_cache_spec
kv_cache_specs kv_head_major_slots kv_quant_mode layer_names mamba_cache_mode mamba_type manager_config
max_tp_shards model_version non_causal non_causal_multi_token_decode num_head_slots num_heads num_kv_heads
num_prefill_checkpoint_blocks num_speculative_blocks page_size_padded prefill_checkpoint_alignment
prefill_chunk_alignment rebuilt_by_replay role same_step_hits shapes sliding_window state_alignment
state_content_bytes storage_block_size tokens_per_state topk_buffer_width tp_replicated unprojected_specs
max_in_flight_steps num_lookahead_tokens num_speculative_tokens rswa_window sink_len
"""
_KNOWN_FIELDS = frozenset(_FIELDS.split())
_FAMILIAR_SPECS = (
    "Attention",
    "ChunkedLocalAttention",
    "FullAttention",
    "MLAAttention",
    "Mamba",
    "SlidingWindow",
    "SlidingWindowMLA",
)


def release() -> Release:
    import vllm

    return Release("vLLM", str(vllm.__version__), _TESTED, Unsupported)


def since(major: int, minor: int) -> bool:
    return release().series >= (major, minor)


def check_names() -> None:
    installed = release()
    installed.refuse_before(_OLDEST)
    for first, names in _NAMES.items():
        if since(*first):
            installed.require(names)


def check_hooks(connector: type) -> None:
    """Every public method of the connector is a hook. vLLM would never call one that it has renamed."""
    for base in connector.__bases__:
        hooks = [name for name in vars(connector) if not name.startswith("_")]
        hooks = [name for name in hooks if since(*_LATER_HOOKS.get(name, _OLDEST))]
        of_hma = base.__name__ == "SupportsHMA"
        release().require_calls(connector, base, [h for h in hooks if h.endswith("_all_groups") == of_hma])


def check_fields(*described: Any) -> None:
    for each in described:
        release().require_known(type(each).__qualname__, _in_use(each), _KNOWN_FIELDS)


def is_familiar(spec: Any) -> bool:
    """Reports whether we know what all of a spec means. A subclass or a new field may mean anything."""
    return type(spec).__name__.removesuffix("Spec") in _FAMILIAR_SPECS and set(_in_use(spec)) <= _KNOWN_FIELDS


def _in_use(described: Any) -> list[str]:
    """A new field that is left at its default is taken to mean what its absence did."""
    return [f.name for f in dataclasses.fields(described) if getattr(described, f.name) != _default(f)]


def _default(field: dataclasses.Field[Any]) -> object:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
