"""Which releases of SGLang the backend serves, and all that it relies on in them."""

from __future__ import annotations

from typing import Any

from .._engine.release import Release
from ._limits import Unsupported

_OLDEST = (1, 0)
# To add a series, raise the second and run `make test-sglang` on it.
_TESTED = ((1, 0), (1, 0))

_PACKAGE = "sglang.srt.disaggregation"
# What only the start uses is left out, since a change in that shows at once.
_NAMES = {
    f"{_PACKAGE}.base.conn:KVPoll": "Failed Bootstrapping WaitingForInput Transferring Success",
    f"{_PACKAGE}.common.conn:CommonKVSender": "poll_pp_consensus poll_pp_release",
    f"{_PACKAGE}.common.conn:KVTransferError": "is_from_another_rank",
    f"{_PACKAGE}.decode:DecodePreallocQueue": "_create_receiver_and_enqueue _init_kv_manager kv_manager "
    "_match_prefix_and_lock",
    f"{_PACKAGE}.decode:DecodeRequest": "is_rebootstrap kv_receiver req",
    f"{_PACKAGE}.pp_consensus_store:PPConsensusStore": "collect get pop",
    f"{_PACKAGE}.prefill": "CacheRequestOutcome FINISH_ABORT",
    f"{_PACKAGE}.prefill:PrefillBootstrapQueue": "_init_kv_manager create_sender kv_manager "
    "init_sender move_bootstrapped scheduler",
    # Were that set under another name, pages would be copied while they are being written.
    f"{_PACKAGE}.prefill:SchedulerDisaggregationPrefillMixin": "_next_send_wait_event",
    f"{_PACKAGE}.utils": "ABORT_REASON_DECODE ABORT_REASON_REQUEST poll_and_all_reduce_attn_cp_tp_group "
    "dsa_tail_slot_rows pre_alloc_fill_len",
    "sglang.srt.environ:Envs": "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT "
    "SGLANG_DISAGGREGATION_WAITING_TIMEOUT",
    "sglang.srt.lora.lora:LoRAAdapter": "added_tokens_embeddings embedding_layers layers scaling",
    "sglang.srt.lora.lora_manager:LoRAManager": "lora_refs loras",
    "sglang.srt.managers.req:Req": "extra_key bidir_prefix_len bootstrap_host bootstrap_port bootstrap_room "
    "advance_cache_request_handle cache_request_handle "
    "build_rebootstrap_payload custom_logit_processor disagg_kv_sender input_embeds logprob lora_id "
    "multimodal_inputs origin_input_ids output_ids positional_embed_overrides return_hidden_states "
    "return_logprob return_sampling_mask rid sampling_params token_type_ids",
    "sglang.srt.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager": "_session "
    "offload_tags scheduler",
    "sglang.srt.sampling.sampling_params:SamplingParams": "ebnf json_schema logit_bias min_new_tokens regex "
    "sampling_seed structural_tag",
    "sglang.srt.managers.scheduler:Scheduler": "_pending_chunked_abort_reason _pending_chunked_abort_req "
    "attn_cp_cpu_group attn_tp_cpu_group chunked_req disagg_decode_prealloc_queue "
    "disagg_prefill_bootstrap_queue on_idle process_pending_chunked_abort resolve_waiting_queue_bootstrap "
    "_prefetch_kvcache tp_worker tree_cache weight_updater",
}

_SENDER_HOOKS = "abort clear failed_by_requested_abort failure_exception get_transfer_metric init poll "
_SENDER_HOOKS += "pop_decode_prefix_len send"
_RECEIVER_HOOKS = "abort clear failure_exception init poll send_metadata"

# The fields of KVArgs, SGLang's account of its cache for backends, whose meaning is known.
_KNOWN_FIELDS = """
aux_data_lens aux_data_ptrs aux_item_lens draft_kv_head_num draft_kv_layers draft_kv_ring_paged
draft_rows_dcp_collapsed draft_window_pages dsa_index_k_replicated_on_decode dsa_index_k_token_bytes
engine_rank gpu_id hidden_full_kv_layers hidden_kv_layers hidden_swa_kv_layers host_kv_data_lens
host_kv_data_ptrs host_kv_item_lens host_state_data_lens host_state_data_ptrs host_state_item_lens ib_device
is_hybrid_mla_backend kv_buf_groups kv_cache_dtype_str kv_data_lens kv_data_mem_kinds kv_data_ptrs
kv_head_num kv_item_lens kv_layer_ids kv_layout kv_packable main_kv_head_dim main_kv_page_row
mla_compression_ratios num_draft_entries page_size pp_rank prefill_end_layer prefill_start_layer
prefill_swa_start_layer rust_http_port state_conv_shard_groups state_data_lens state_data_ptrs
state_dim_per_tensor state_item_lens state_layer_ids state_slice_outer_counts state_sub_pools state_types
state_window_tails state_wire_keys swa_kv_cache_layout system_dp_rank total_kv_head_num
"""


def release() -> Release:
    import sglang

    return Release("SGLang", str(sglang.__version__), _TESTED, Unsupported)


def check_names() -> None:
    release().refuse_before(_OLDEST)
    release().require(_NAMES)


def check_hooks(sender: type, receiver: type) -> None:
    from sglang.srt.disaggregation.base.conn import BaseKVReceiver, BaseKVSender

    release().require_calls(sender, BaseKVSender, _SENDER_HOOKS.split())
    release().require_calls(receiver, BaseKVReceiver, _RECEIVER_HOOKS.split())


def check_fields(args: Any) -> None:
    """A new field that is empty is taken to mean what its absence did."""
    release().require_known(
        "KVArgs", [name for name, value in vars(args).items() if value], _KNOWN_FIELDS.split()
    )
