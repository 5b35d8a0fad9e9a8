"""Names a checkpoint by what it holds, so that the name is the same however its files are cut up and kept."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

# A repository may have its weights in several forms, of which an engine downloads only the first.
_WEIGHTS = (
    "consolidated*.safetensors",
    "model*.safetensors",
    "*.safetensors",
    "pytorch_model*.bin",
    "adapter_model.bin",
    "*.pt",
    "*.gguf",
)
_ABOUT_THE_COPY = ("_name_or_path", "_commit_hash", "base_model_name_or_path", "transformers_version")
_CACHE_SCALE = re.compile(r"\.((k|v|kv)_(scale|zero_point)|[kv]_proj\.output_scale)$")
# The tensors share 64 MiB of samples equally, and each has at least one.
_SAMPLES = 16384
_SAMPLE_BYTES = 4096


class Fingerprint(NamedTuple):
    weights: str
    cache_scales: str
    """Those by which a quantized cache is written and read. It is empty if the checkpoint has none."""


class _Tensor(NamedTuple):
    name: str
    shape: list[int]
    size: int
    read: Callable[[int, int, int], bytes]
    """Returns some of its bytes, given its file's descriptor, an offset in the tensor and a length."""


def format_of(traits: Mapping[str, object]) -> str:
    """Returns a cache's `format`: the traits, beyond its shape, on which two servers must agree."""
    return " ".join(f"{name}={value}" for name, value in traits.items() if value)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def digest_of_settings(settings: Mapping[str, Any]) -> str:
    """Hashes the like of a config.json, apart from what only says where this copy came from."""
    return digest({key: value for key, value in settings.items() if key not in _ABOUT_THE_COPY})


def fingerprint(files: Sequence[Path]) -> Fingerprint:
    """Hashes each tensor under its name: a small one whole, and evenly spaced samples of a large one."""
    weights: list[tuple[object, ...]] = []
    scales: list[tuple[object, ...]] = []
    tensors = [(path, list(_tensors(path))) for path in files]
    samples = max(1, _SAMPLES // max(1, sum(len(each) for _, each in tensors)))
    for path, each in tensors:
        with path.open("rb", buffering=0) as file:
            for tensor in each:
                content = _sample(functools.partial(tensor.read, file.fileno()), tensor.size, samples)
                (scales if _CACHE_SCALE.search(tensor.name) else weights).append(
                    (tensor.name, tensor.shape, content)
                )
    return Fingerprint(digest(sorted(weights)), digest(sorted(scales)) if scales else "")


def _sample(read: Callable[[int, int], bytes], size: int, samples: int) -> str:
    spacing = max(_SAMPLE_BYTES, -(-size // samples))
    hashed = hashlib.sha256()
    for offset in range(0, size, spacing):
        hashed.update(read(offset, min(_SAMPLE_BYTES, size - offset)))
    return hashed.hexdigest()


def _tensors(path: Path) -> Iterator[_Tensor]:
    def at(start: int) -> Callable[[int, int, int], bytes]:
        return lambda descriptor, offset, length: os.pread(descriptor, length, start + offset)

    if path.suffix == ".safetensors":
        with path.open("rb") as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), path.stat().st_size)))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                start, end = entry["data_offsets"]
                yield _Tensor(name, entry["shape"], end - start, at(file.tell() + start))
    elif path.suffix in (".bin", ".pt"):
        import torch

        for name, tensor in torch.load(path, "cpu", mmap=zipfile.is_zipfile(path), weights_only=True).items():
            data = tensor.reshape(-1).view(torch.uint8).numpy()
            yield _Tensor(name, list(tensor.shape), len(data), functools.partial(_slice, data))
    else:
        yield _Tensor("", [], path.stat().st_size, at(0))


def _slice(data: Any, _descriptor: int, offset: int, length: int) -> bytes:
    return bytes(data[offset : offset + length])


def find_weights(model: str, revision: str | None = None, cache: str | None = None) -> list[Path]:
    """`model` is a path, or a name on the hub. This downloads nothing."""
    if os.path.isfile(model):
        return [Path(model)]
    for pattern in _WEIGHTS:
        with contextlib.suppress(OSError, ValueError):  # It is no name on the hub, or was not downloaded.
            folder = Path(model if os.path.isdir(model) else _downloaded(model, revision, cache, pattern))
            if files := sorted(folder.glob(pattern)):
                return _indexed(folder, files)
    return []


def _indexed(folder: Path, files: list[Path]) -> list[Path]:
    """Leaves out, as the engines do, the files that an index does not list: shards of an earlier save."""
    listed = {
        name
        for index in folder.glob("*.index.json")
        for name in json.loads(index.read_bytes()).get("weight_map", {}).values()
    }
    return [file for file in files if file.name in listed] or files


def _downloaded(model: str, revision: str | None, cache: str | None, pattern: str) -> str:
    from huggingface_hub import snapshot_download

    return str(
        snapshot_download(
            model, revision=revision, cache_dir=cache, allow_patterns=pattern, local_files_only=True
        )
    )
