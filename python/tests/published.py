"""Writes the configs of published models, with no weights. transformers has them as its classes' defaults."""

import json

import transformers


def _write(path, config, architecture, **spelt):
    """`spelt` is what the published file says in other words than transformers."""
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(
        json.dumps({**config.to_dict(), "architectures": [architecture], **spelt})
    )
    return path.name


def glm_5(folder):
    return _write(folder / "glm-5", transformers.GlmMoeDsaConfig(), "GlmMoeDsaForCausalLM")


def glm_5_shared(folder):
    """A layer that shares an earlier one's choice of tokens has no buffer for an indexer."""
    config = transformers.GlmMoeDsaConfig(num_hidden_layers=8, indexer_types=["full", "shared"] * 4)
    return _write(folder / "glm-5-shared", config, "GlmMoeDsaForCausalLM", num_nextn_predict_layers=1)


def glm_5_next(folder):
    config, architecture = transformers.Glm5NextConfig(), "Glm5NextForConditionalGeneration"
    config.text_config.architectures, config.text_config.index_kpool_compress = [architecture], True
    return _write(folder / "glm-5-next", config, architecture)


def deepseek_v4(folder):
    config = transformers.DeepseekV4Config()
    ratios = [config.compress_rates.get(kind, 0) for kind in config.layer_types]
    return _write(folder / "deepseek-v4", config, "DeepseekV4ForCausalLM", compress_ratios=ratios)


def minimax_m3(folder):
    config = transformers.MiniMaxM3VLTextConfig()
    indexed = [int(layer >= 3) for layer in range(config.num_hidden_layers)]
    sparse = {
        "sparse_attention_freq": indexed,
        "sparse_disable_index_value": indexed,
        "sparse_index_dim": config.index_head_dim,
        "sparse_block_size": config.index_block_size,
    }
    spelt = {"sparse_attention_config": sparse, "model_type": "minimax_m2"}
    return _write(folder / "minimax-m3", config, "MiniMaxM3SparseForCausalLM", **spelt)
