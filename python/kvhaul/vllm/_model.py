"""Finds the files by which a model is named."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from .._engine.model import find_weights, fingerprint

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def identify(config: VllmConfig) -> str | None:
    """Returns None if the weights are not files here, as when they are streamed from an object store."""
    from vllm.transformers_utils.config import get_hf_file_to_dict

    model = config.model_config
    generated = config.load_config.load_format == "dummy"
    weights = [] if generated else find_weights(model.model, model.revision, config.load_config.download_dir)
    if not (weights or generated):
        return None
    source = model.hf_config_path or model.model
    settings = None if os.path.isfile(source) else get_hf_file_to_dict("config.json", source, model.revision)
    overrides = model.hf_overrides
    if callable(overrides):  # Only its name is the same in two processes.
        overrides = {"hf_overrides": getattr(overrides, "__qualname__", type(overrides).__qualname__)}
    return f"{model.hf_config.model_type}@{fingerprint({**(settings or {}), **(overrides or {})}, weights)}"
