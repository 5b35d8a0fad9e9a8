"""What two servers must agree on, beyond the shape of their caches."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from sglang.srt import runtime_context as options

from .._engine.model import digest, digest_of_settings, find_weights, fingerprint, format_of
from .._engine.release import Release
from ._pools import Pools
from ._settings import Settings

# The options that change the KV of the same tokens, by the part of SGLang's settings that has them.
_OF_MODEL = (
    "inkling2_loop_num_passes",
    "inkling2_loop_share_cache",
    "modelopt_quant",
    "rl_quant_profile",
    "training_free_loop",
)
_OF_FEATURES = ("enable_decoder_swa_bounded_replay", "enable_encoder_swa_bounded_replay", "enable_mis")


def is_named(settings: Settings) -> bool:
    """Reports whether `identify` tells which weights the server has. It cannot if they were streamed."""
    return bool(settings.model or options.get_model().load_format == "dummy" or _files())


def identify(model: Any, settings: Settings) -> tuple[str, str]:
    """Returns the cache's model and format."""
    given, running = options.get_model(), options.get_exec()
    overrides, media = json.loads(given.json_model_override_args), options.get_mm().mm_process_config
    name, traits = settings.model, dict[str, object](engine="sglang")
    if not name:
        found = fingerprint([] if given.load_format == "dummy" else _files())
        name = f"{model.hf_config.model_type}@{found.weights if is_named(settings) else 'streamed'}"
        traits.update(config=digest_of_settings(_stated(model)), cache_scales=found.cache_scales)
    traits.update(
        json_model_override_args=overrides and digest(overrides),
        model_impl=given.model_impl not in ("auto", "sglang") and given.model_impl,
        quantization=model.quantization,
        quantization_param_path=given.quantization_param_path
        and fingerprint([Path(given.quantization_param_path)]).weights,
        mm_process_config=media and digest(media),
        precise_interpolation=running.kernel.enable_precise_embedding_interpolation,
        dllm_algorithm=running.dllm.dllm_algorithm,
        **{option: getattr(given, option) for option in _OF_MODEL},
        **{option: getattr(running.features, option) for option in _OF_FEATURES},
        format=settings.format,
    )
    return name, format_of(traits)


def _files() -> list[Path]:
    given = options.get_model()
    return find_weights(given.model_path, given.revision, given.download_dir)


def _stated(model: Any) -> dict[str, Any]:
    """Returns the config as its file has it, since what transformers makes of it changes between versions."""
    given = options.get_model()
    if given.decrypted_config_file or os.path.isfile(given.model_path) or not _files():
        return dict(model.hf_config.to_dict())
    return dict(model.hf_config.get_config_dict(given.model_path, revision=given.revision)[0])


def likeness(release: Release, args: Any, pools: Pools) -> dict[str, object]:
    """Returns what two servers must have in common to move opaque pages.

    A tested release names every arrangement of its pages. In another, the attention backend may decide it.
    """
    kernels = options.get_exec().kernel
    backends = kernels.attention_backend, kernels.prefill_attention_backend, kernels.decode_attention_backend
    return {
        "sglang": release.version.partition("+")[0],
        "backend": not release.is_tested and ",".join(dict.fromkeys(filter(None, backends))),
        "cache_dtype": args.kv_cache_dtype_str,
        "layout": ",".join(filter(None, [args.kv_layout, pools.layouts()])),
        "page_size": args.page_size,
    }
