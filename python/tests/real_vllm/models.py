"""Writes tiny models with seeded random weights into the folder given as the argument."""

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
LATENT = {"num_key_value_heads": 4, "first_k_dense_replace": 3, "q_lora_rank": 64, "initializer_range": 0.1}


def words(**options):
    vocabulary = {f"t{i}": i for i in range(IMAGE_TOKEN)} | {"image": IMAGE_TOKEN}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options)


def text_model(folder, config, seed=0):
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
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


def write(folder):
    llama = transformers.LlamaConfig
    text_model(folder / "model", llama(**TEXT))
    shutil.copytree(folder / "model", folder / "elsewhere" / "copy")
    text_model(folder / "retrained" / "model", llama(**TEXT), seed=1)
    text_model(folder / "deep", llama(**{**TEXT, "num_hidden_layers": 12}))
    text_model(folder / "latent", transformers.DeepseekV3Config(**{**TEXT, **LATENT}))
    vision_model(folder / "vision")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
