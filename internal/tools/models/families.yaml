# What each family's code knows and its config.json does not say. families.go explains the fields.
# A row's names are model_types less "_text", or the class where a family's files have no model_type.
# A multimodal model that changes the defaults of its language model is named outer/inner.

# Every layer attends alike. Heads that the file leaves out follow from num_attention_heads and hidden_size.
? apertus apertus1p5 aria baichuan biogpt bloom codegen cohere ctrl dbrx diffllama flex_olmo gpt2 gpt_neox
  gpt_neox_japanese gptj granite granite4_vision granitemoe granitemoeshared hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl
  hyperclovax internlm2 jais2 llava mpt nanochat nemotron olmo olmo2 olmoe opt persimmon phi phi3 phi3_v qwen xverse
: {}
llama: {defaults: {num_hidden_layers: 32, num_attention_heads: 32, hidden_size: 4096}}
mistral: {defaults: {num_hidden_layers: 32, num_attention_heads: 32, hidden_size: 4096, num_key_value_heads: 8}}
gemma: {defaults: {num_key_value_heads: 16, head_dim: 256}}
falcon gpt_bigcode: {defaults: {multi_query: true}}
chatglm: {needs: [kv_channels]}
? bailing_moe bitnet chameleon emu3_text_model ernie4_5_moe ernie4_5_vl_moe exaone glm4_moe glm4v glm4v_moe glm_ocr
  granite_docling mimo ministral mixtral phi4_multimodal phimoe qwen3_moe qwen3_omni_moe qwen3_vl_moe smollm3 stablelm
  starcoder2
: {needs: [num_key_value_heads]}
? cosmos3_edge ernie4_5 glm glm4 helium hy_v3 internlm3 ministral3 molmo2 param2moe qwen3_vl seed_oss solar_open
: {needs: [num_key_value_heads, head_dim]}
voxtral/llama glmasr/llama: {needs: [num_key_value_heads, head_dim]}
nemotron-nas: {blocks: true}

# Latent attention.
axk1 deepseek_v2 deepseek_v3 glm4_moe_lite kimi_k2 mistral4 sarvam_mla youtu: {needs: [kv_lora_rank]}
minicpm3: {needs: [kv_lora_rank], note: "this is the latent that transformers keeps; vLLM keeps whole keys and values for this family"}
longcat_flash LongcatFlashForCausalLM LongcatFlashNgramForCausalLM: {needs: [kv_lora_rank, num_layers], attentions: 2}
deepseek_v32 glm_moe_dsa:
  needs: [kv_lora_rank]
  index: true
  defaults: {index_topk_freq: 1, index_skip_topk_offset: 2}
  ignores: &index [index_n_heads, index_topk]
hy_v4 hy_v4_vl: {needs: [kv_lora_rank, indexer_types], index: true, ignores: *index}

# Some layers keep only a window.
cohere_compass dots1 ergo exaone4 exaone_moe granite_swa granitemoe_swa:
  needs: [layer_types, num_key_value_heads]
  ignores: &patterns [sliding_window_pattern, global_attention_every_n_layers, use_sliding_window]
beam cohere2_moe cwm kolibri1 laguna mellum muse_glimmer step3p5:
  needs: [layer_types, num_key_value_heads, head_dim]
  ignores: *patterns
qwen2 qwen2_vl qwen2_5_vl qwen2_5_omni: {placement: max_window_layers, needs: [num_key_value_heads], ignores: *patterns}
qwen3: {placement: max_window_layers, needs: [num_key_value_heads], defaults: {head_dim: 128}, ignores: *patterns}
qwen2_moe: {needs: [num_key_value_heads]}
afmoe: {placement: global_attn_every_n_layers, needs: [head_dim]}
cohere2 olmo3: {placement: sliding_window_pattern, defaults: {sliding_window_pattern: 4, sliding_window: 4096}}
gpt_oss: {placement: sliding_window_pattern, needs: [num_key_value_heads, head_dim], defaults: {sliding_window_pattern: 2}}
llama4:
  placement: no_rope_layers
  needs: [num_key_value_heads, head_dim]
  defaults: {no_rope_layer_interval: 4, attention_chunk_size: 8192}
gemma2 vaultgemma:
  placement: sliding_window_pattern
  defaults: &gemma {sliding_window_pattern: 2, sliding_window: 4096, num_attention_heads: 8, num_key_value_heads: 4, head_dim: 256}
  ignores: [sliding_window_size]
gemma3:
  placement: sliding_window_pattern
  defaults: {<<: *gemma, sliding_window_pattern: 6, num_hidden_layers: 26}
gemma3n:
  placement: sliding_window_pattern
  shares_kv: true
  defaults: {sliding_window_pattern: 5, sliding_window: 512, num_key_value_heads: 2, head_dim: 256, num_kv_shared_layers: 15}
gemma4 gemma4_unified diffusion_gemma:
  needs: [layer_types]
  shares_kv: true
  defaults: {num_key_value_heads: 4, head_dim: 256, global_head_dim: 512}
  overrides: {full: {head_dim: global_head_dim, num_key_value_heads: num_global_key_value_heads}}
  ignores: [global_head_dim, num_global_key_value_heads]
mimo_v2_flash: # without swa_num_key_value_heads, transformers doubles the heads of sliding layers
  placement: hybrid_layer_pattern
  needs: [num_key_value_heads, head_dim, v_head_dim, swa_num_key_value_heads, swa_head_dim, swa_v_head_dim]
  ignores: [swa_num_attention_heads, sliding_window_size]
  overrides: {sliding: {num_key_value_heads: swa_num_key_value_heads, head_dim: swa_head_dim, v_head_dim: swa_v_head_dim}}

# Some layers keep a state.
mamba falcon_mamba: {state: mamba, placement: recurrent}
mamba2: {state: mamba2, placement: recurrent, ignores: [head_dim]}
jamba: {state: mamba, placement: attn_layer_period, needs: [num_key_value_heads], ignores: [mamba_dt_rank, attn_layer_offset]}
zamba:
  state: mamba
  needs: [layer_types, num_key_value_heads, head_dim]
  ignores: [attn_layer_offset, attn_layer_period, mamba_dt_rank, n_mamba_heads]
zamba2: {state: mamba2, needs: [layer_types, attention_head_dim], ignores: [hybrid_layer_ids]}
bamba: {state: mamba2, placement: attn_layer_indices, needs: [num_key_value_heads], ignores: [mamba_chunk_size]}
falcon_h1: {state: mamba2, placement: hybrid, needs: [num_key_value_heads], defaults: {mamba_d_ssm: 1024}, ignores: [mamba_chunk_size]}
granitemoehybrid: {state: mamba2, placement: recurrent, ignores: [mamba_chunk_size]}
nemotron_h:
  state: mamba2
  needs: [layer_types, num_key_value_heads, mamba_d_head]
  defaults: {head_dim: 128, mamba_ssm_cache_dtype: float32}
lfm2_moe: {state: short_conv, needs: [layer_types, num_key_value_heads]}
lfm3: {state: short_conv, needs: [layer_types, num_key_value_heads, head_dim]}
lfm2: {state: short_conv, placement: full_attn_idxs, needs: [num_key_value_heads]}
qwen3_next qwen3_5 qwen3_5_moe:
  state: gated_delta
  placement: full_attention_interval
  needs: [num_key_value_heads]
  defaults: {full_attention_interval: 4, head_dim: 256}
lara_mini: {state: gated_delta, needs: [layer_types, num_key_value_heads, head_dim]}
olmo_hybrid:
  state: gated_delta
  needs: [layer_types]
  ignores: [linear_a_log_max, linear_a_log_min, linear_allow_neg_eigval, linear_dt_max, linear_dt_min]
kimi_linear: {state: kda, placement: linear_attn_config, needs: [kv_lora_rank], defaults: {mamba_ssm_cache_dtype: float32}}
bailing_hybrid:
  state: kda
  needs: [layer_types, kv_lora_rank]
  defaults: {mamba_ssm_cache_dtype: float32}
  ignores: [kda_lower_bound, kda_safe_gate]
minimax: {state: lightning, needs: [layer_types, num_key_value_heads]}
minimax_m1 minimax_text_01: {state: lightning, placement: attn_type_list, needs: [num_key_value_heads, head_dim]}
minimax_m2: {needs: [num_key_value_heads, head_dim]}

mllama_text_model: {refusal: 'init does not describe the cache of "cross_attention_layers"'}
