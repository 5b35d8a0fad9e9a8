"""What two servers must agree on, beyond the shape of their caches."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from sglang.srt import runtime_context as options

from .._engine.model import find_weights, fingerprint, format_of
from .._engine.release import Release


def identify(model: Any) -> str:
    """Names a model by its files. Only one that has none here goes by its name."""
    given = options.get_model()
    generated = given.load_format == "dummy"
    weights = [] if generated else find_weights(given.model_path, given.revision, given.download_dir)
    if not (weights or generated):
        return str(options.get_serving().served_model_name)
    config = {}
    if not os.path.isfile(given.model_path):
        config, _ = model.hf_config.get_config_dict(given.model_path, revision=given.revision)
    config.pop("_commit_hash", None)
    overrides = json.loads(given.json_model_override_args)
    return f"{model.hf_config.model_type}@{fingerprint({**config, **overrides}, weights)}"


def describe_format(model: Any, given: str, release: Release, args: Any) -> str:
    path = options.get_model().quantization_param_path
    scales = path and fingerprint({}, [Path(path)])
    traits = {"engine": "sglang", "quantization": model.quantization, "scales": scales, "format": given}
    return format_of(traits if release.is_tested else {**traits, **_likeness(release, args)})


def _likeness(release: Release, args: Any) -> dict[str, object]:
    """What a peer must have in common with an untested release."""
    kernels = options.get_exec().kernel
    backends = kernels.attention_backend, kernels.prefill_attention_backend, kernels.decode_attention_backend
    return {
        "sglang": release.version,
        "backend": ",".join(dict.fromkeys(filter(None, backends))),
        "layout": args.kv_layout,
        "page_size": args.page_size,
        "tp_size": options.get_parallel().attn_tp_size,
    }
