"""Writes tiny models with seeded random weights into the folder given as the argument."""

import json
import re
import shutil
import sys
from pathlib import Path

import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY = 512
IMAGE_TOKEN = VOCABULARY - 1
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    # Large weights make every output token depend on the context, so that wrong KV shows.
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
}
# The cache of Llama-3.1-8B, and next to no weights.
HOLLOW = {
    "num_hidden_layers": 32,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "hidden_size": 8,
    "intermediate_size": 8,
    "max_position_embeddings": 16384,
}
LATENT = {"num_key_value_heads": 4, "first_k_dense_replace": 3, "q_lora_rank": 64, "initializer_range": 0.1}
# On a CPU, SGLang has no other positions for MLA.
YARN = {
    "rope_scaling": {"rope_type": "yarn", "factor": 1.0, "original_max_position_embeddings": 2048},
    "moe_layer_freq": 1,
}
# vLLM loads the scales of a cache only from a quantized checkpoint. This one quantizes no layer.
ONLY_SCALES = {"quant_method": "compressed-tensors", "config_groups": {}, "format": "dense", "ignore": []}
LONG_ROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 1024,
    "factor": 2.0,
    "short_factor": [1.0] * 16,
    "long_factor": [4.0] * 16,
}

# Split after its first layer, each has a pipeline stage with no full attention.
HYBRIDS = {
    "gemma3": (
        "Gemma3TextConfig",
        {
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"],
            "sliding_window": 40,
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "initializer_range": 0.07,  # With larger embeddings it only repeats its last token.
        },
    ),
    "granite4": (
        "GraniteMoeHybridConfig",
        {
            "layer_types": ["mamba", "attention", "mamba", "attention", "mamba"],
            "mamba_n_heads": 8,
            "mamba_d_head": 32,
            "mamba_d_state": 8,
            "mamba_n_groups": 1,
            "mamba_chunk_size": 64,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 256,
            "position_embedding_type": "nope",
            "attention_multiplier": 0.17,
        },
    ),
    "qwen3.5": (
        "Qwen3_5TextConfig",
        {
            "layer_types": ["linear_attention", "full_attention"] * 2 + ["linear_attention"],
            "head_dim": 64,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 32,
        },
    ),
    "lfm2": (
        "Lfm2Config",
        {
            "layer_types": ["conv", "full_attention", "conv", "full_attention", "conv"],
            "conv_dim": 128,
            "block_dim": 128,
            "block_ff_dim": 256,
        },
    ),
}
# vLLM's own CPU kernels take no smaller heads.
WIDE = {
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_value_heads": 2,
}
HYBRIDS["qwen3.5-wide"] = ("Qwen3_5TextConfig", {**HYBRIDS["qwen3.5"][1], **WIDE, "initializer_range": 0.05})


def words(**options):
    vocabulary = {f"t{i}": i for i in range(IMAGE_TOKEN)} | {"image": IMAGE_TOKEN}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options)


def text_model(folder, config, seed=0):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("linear_attn.A_log"):
            weight.data.fill_(-3)  # As drawn, a state fades within a token, and would not be missed.
    model.save_pretrained(folder)
    words().save_pretrained(folder)


def vision_model(folder):
    """An image of 32 by 32 pixels is 16 tokens."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=32, patch_size=8, hidden_act="relu")
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=transformers.LlamaConfig(**TEXT, architectures=["LlamaForCausalLM"]),
        image_token_index=IMAGE_TOKEN,
        image_seq_length=16,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    # vLLM expects the names of the published checkpoints, which current transformers does not write.
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    tower = re.compile(r"^vision_tower\.(vision_model\.)?")
    renamed = {tower.sub("vision_tower.vision_model.", name): value for name, value in weights.items()}
    safetensors.torch.save_file(renamed, folder / "model.safetensors")
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        words(additional_special_tokens=["image"]),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        image_token="image",
        chat_template="{% for message in messages %}{% for part in message['content'] %}"
        "{{ part['text'] or 'image' }} {% endfor %}{% endfor %}",
    ).save_pretrained(folder)


def changed(source, folder, change, shards=1):
    """Writes a copy of a model with what `change` makes of its tensors."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = change(safetensors.torch.load((source / "model.safetensors").read_bytes()))
    files = {name: f"model-{number % shards}.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        safetensors.torch.save_file(
            {name: tensors[name] for name in files if files[name] == file}, folder / file
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def negated(tensors):
    """Alone it gives the same answers, but neither model can use the other's KV."""
    return {name: -each if re.search("[vo]_proj", name) else each for name, each in tensors.items()}


def scaled(scale):
    names = [f"model.layers.{n}.self_attn.{kind}_scale" for n in range(3) for kind in "kv"]
    return lambda tensors: {**tensors, **{name: torch.tensor(scale) for name in names}}


def adapter(folder, seed):
    torch.manual_seed(seed)
    folder.mkdir(parents=True)
    layers = [f"base_model.model.model.layers.{n}.self_attn" for n in range(3)]
    shapes = {
        "q_proj.lora_A": (8, 128),
        "q_proj.lora_B": (128, 8),
        "v_proj.lora_A": (8, 128),
        "v_proj.lora_B": (64, 8),
    }
    tensors = {
        f"{layer}.{name}.weight": 0.2 * torch.randn(shapes[name]) for layer in layers for name in shapes
    }
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]}
    (folder / "adapter_config.json").write_text(
        json.dumps({**settings, "base_model_name_or_path": str(folder)})
    )


def eagle(folder, seed):
    """A draft for `model`. It is hardly ever right, but what it proposes depends on its KV."""
    config = transformers.LlamaConfig(**{**TEXT, "num_hidden_layers": 1})
    text_model(folder, config, seed)
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    layer = {n.removeprefix("model."): t for n, t in tensors.items() if "layers" in n and "input_" not in n}
    layer.update({"fc.weight": 0.05 * torch.randn(128, 256), "fc.bias": torch.zeros(128)})
    safetensors.torch.save_file(layer, folder / "model.safetensors")
    config.architectures = ["LlamaForCausalLMEagle"]
    config.save_pretrained(folder)


def write(folder):
    llama = transformers.LlamaConfig
    text_model(folder / "model", llama(**TEXT))
    changed(folder / "model", folder / "elsewhere" / "copy", lambda tensors: tensors, shards=3)
    changed(folder / "model", folder / "negated", negated)
    for scale in (0.1, 0.2):
        changed(folder / "model", folder / f"scaled-{scale}", scaled(scale))
        config = folder / f"scaled-{scale}" / "config.json"
        config.write_text(json.dumps({**json.loads(config.read_text()), "quantization_config": ONLY_SCALES}))
    for name, seed in (("adapters/one", 1), ("adapters/two", 2), ("elsewhere/adapter", 1)):
        adapter(folder / name, seed)
    text_model(folder / "longrope", llama(**{**TEXT, "rope_scaling": LONG_ROPE}))
    text_model(folder / "retrained" / "model", llama(**TEXT), seed=1)
    text_model(folder / "deep", llama(**{**TEXT, "num_hidden_layers": 12}))
    text_model(folder / "hollow", llama(**{**TEXT, **HOLLOW}))
    text_model(folder / "latent", transformers.DeepseekV3Config(**{**TEXT, **LATENT}))
    text_model(folder / "latent-yarn", transformers.DeepseekV3Config(**{**TEXT, **LATENT, **YARN}))
    vision_model(folder / "vision")
    eagle(folder / "eagle", seed=2)
    for name, (kind, settings) in HYBRIDS.items():
        layers = {"num_hidden_layers": len(settings["layer_types"]), "pad_token_id": None}
        text_model(folder / name, getattr(transformers, kind)(**{**TEXT, **layers, **settings}))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
