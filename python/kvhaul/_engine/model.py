"""Names a model by its files, so that the name is the same wherever they are kept."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

# A repository may have its weights in several forms, of which an engine downloads only the first.
_WEIGHTS = (
    "consolidated*.safetensors",
    "model*.safetensors",
    "*.safetensors",
    "pytorch_model*.bin",
    "*.pt",
    "*.gguf",
)
_ABOUT_THE_COPY = ("_name_or_path", "transformers_version")
# 64 MiB in all. In a model of 140 GB that is one sample every 9 MB, less than a layer's K projection.
_SAMPLES = 16384
_SAMPLE_BYTES = 4096


def format_of(traits: Mapping[str, object]) -> str:
    """Writes what else two servers must agree on."""
    return " ".join(f"{name}={value}" for name, value in traits.items() if value)


def fingerprint(settings: Mapping[str, Any], weights: Sequence[Path]) -> str:
    """Hashes a model's config.json, and evenly spaced samples of its weights: all, if they are few."""
    essential = {key: value for key, value in settings.items() if key not in _ABOUT_THE_COPY}
    sizes = [path.stat().st_size for path in weights]
    digest = hashlib.sha256(json.dumps([essential, sizes], sort_keys=True, default=str).encode())
    spacing = max(_SAMPLE_BYTES, sum(sizes) // _SAMPLES)
    for path, size in zip(weights, sizes):
        with path.open("rb", buffering=0) as file:
            for offset in range(0, size, spacing):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()[:32]


def find_weights(model: str, revision: str | None, cache: str | None) -> list[Path]:
    """`model` is a path, or a name on the hub. This downloads nothing."""
    if os.path.isfile(model):
        return [Path(model)]
    for pattern in _WEIGHTS:
        with contextlib.suppress(OSError, ValueError):  # It is no name on the hub, or was not downloaded.
            folder = model if os.path.isdir(model) else _downloaded(model, revision, cache, pattern)
            if files := sorted(Path(folder).glob(pattern)):
                return files
    return []


def _downloaded(model: str, revision: str | None, cache: str | None, pattern: str) -> str:
    from huggingface_hub import snapshot_download

    return str(
        snapshot_download(
            model, revision=revision, cache_dir=cache, allow_patterns=pattern, local_files_only=True
        )
    )
