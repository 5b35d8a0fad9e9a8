"""Knows LoRA adapters by their content, since each server has its own ids and paths for them."""

from __future__ import annotations

import dataclasses
import hashlib
import weakref
from typing import Any

import torch

from .._engine.origin import Origin

_SAMPLES = 4096  # Of each tensor.


class Adapters:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._hashes: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def added_to(self, origin: Origin, request: Any) -> Origin:
        if not request.lora_id:
            return origin
        if (adapter := self._runner.lora_manager.loras.get(request.lora_id)) is None:
            return dataclasses.replace(origin, doubt="the request's LoRA adapter has been unloaded")
        if adapter not in self._hashes:
            self._hashes[adapter] = _hash(adapter)
        return dataclasses.replace(origin, adapter=self._hashes[adapter])

    def name(self, request: Any) -> str | None:
        known = self._runner.lora_manager.lora_refs.get(request.lora_id) if request.lora_id else None
        return known.lora_name if known else None


def _hash(adapter: Any) -> str:
    """Reads the copy in host memory, which is the same however the ranks share it out."""
    hashed = hashlib.sha256(repr(adapter.scaling).encode())
    for weights in (
        adapter.embedding_layers,
        adapter.added_tokens_embeddings,
        *(layer.weights for layer in adapter.layers),
    ):
        for name, tensor in sorted(weights.items()):
            values = tensor.flatten()[
                :: max(1, tensor.numel() // _SAMPLES) | 1
            ]  # An odd step meets every column.
            hashed.update(f"{name}{list(tensor.shape)}".encode())
            hashed.update(values.to("cpu", torch.float32).contiguous().numpy().tobytes())
    return hashed.hexdigest()[:32]
