"""What a server's KV depends on that is fixed at its start."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._engine.model import digest, digest_of_settings, find_weights, fingerprint
from . import _interface, _modules
from ._settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# vLLM's own code for a model may order a key's values otherwise than Transformers. For these it does not.
_SAME_ON_TRANSFORMERS = ("llama",)
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_MEDIA_SETTINGS = (
    "media_io_kwargs",
    "mm_encoder_attn_dtype",
    "mm_processor_kwargs",
    "video_pruning_method",
    "video_pruning_rate",
)


def is_named(config: VllmConfig, settings: Settings) -> bool:
    """Reports whether `identify` tells which weights the server has. It cannot if they were streamed."""
    return bool(settings.model or config.load_config.load_format == "dummy" or _files(config))


def identify(config: VllmConfig, settings: Settings) -> tuple[str, dict[str, object]]:
    """Returns the cache's model, and the traits of its format. Every stage must arrive at the same."""
    model, attention = config.model_config, config.attention_config
    overrides = model.hf_overrides
    if callable(overrides):  # Only its result tells what it does.
        overrides = model.hf_config.to_dict()
    traits = {
        "hf_overrides": overrides and digest_of_settings(overrides),
        "long_rope": _modules.uses_long_rope(model),
        "disable_sliding_window": model.disable_sliding_window,
        "use_non_causal": attention.use_non_causal,
        "model_impl": model.using_transformers_backend()
        and model.hf_config.model_type not in _SAME_ON_TRANSFORMERS
        and "transformers",
        "model_class_overrides": model.model_class_overrides and digest(model.model_class_overrides),
        "code_revision": model.code_revision,
        "quantization": model.quantization,
        "quantization_config": model.quantization_config and digest(model.quantization_config),
        "indexer_kv_dtype": _unless_auto(attention.indexer_kv_dtype),
        "window_dtype": _interface.since(0, 36)
        and _unless_auto(config.cache_config.sliding_window_cache_dtype),
        "format": settings.format,
    }
    if settings.model:
        return settings.model, traits
    found = fingerprint([] if config.load_config.load_format == "dummy" else _files(config))
    stated = {
        **_json(config, "params.json", model.config_format == "mistral"),
        **_json(config, "config.json"),
    }
    if quantized := _json(config, "hf_quant_config.json"):
        stated["hf_quant_config"] = quantized
    stated = stated or model.hf_config.to_dict()
    traits = {"config": digest_of_settings(stated), "cache_scales": found.cache_scales, **traits}
    return (
        f"{model.hf_config.model_type}@{found.weights if is_named(config, settings) else 'streamed'}",
        traits,
    )


def media_settings(config: VllmConfig) -> str:
    """Hashes the settings that decide how an image or the like becomes embeddings."""
    multimodal = config.model_config.multimodal_config
    given = [getattr(multimodal, name) for name in _MEDIA_SETTINGS] if multimodal else []
    return digest([given, [digest_of_settings(_json(config, name)) for name in _PROCESSOR_FILES]])


def _files(config: VllmConfig) -> list[Path]:
    model = config.model_config
    return find_weights(model.model_weights or model.model, model.revision, config.load_config.download_dir)


def _json(config: VllmConfig, name: str, wanted: bool = True) -> dict[str, Any]:
    from vllm.transformers_utils.config import get_hf_file_to_dict

    model = config.model_config
    source = model.hf_config_path or model.model
    return (wanted and not os.path.isfile(source) and get_hf_file_to_dict(name, source, model.revision)) or {}


def _unless_auto(dtype: str | None) -> str | None:
    return None if dtype == "auto" else dtype
