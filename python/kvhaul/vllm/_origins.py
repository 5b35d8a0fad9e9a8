"""What a request's KV depends on that can change while vLLM runs: the weights, and its LoRA adapter."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from .._engine.model import digest, digest_of_settings, find_weights, fingerprint
from .._engine.origin import Origin
from .._engine.weights import NO_VERSION, Weights
from . import _hooks, _internals, _model
from ._settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request


class _Adapter(NamedTuple):
    """What the workers were told to load under one of vLLM's numbers for adapters."""

    path: str
    content: str = ""
    """Empty if its files cannot be read."""
    files: tuple[tuple[Path, object], ...] = ()
    """Each with its stamp at that time."""


class Origins:
    """Lives in the scheduler's process. The hooks of _hooks.py tell it of the engine's calls."""

    def __init__(self, config: VllmConfig, settings: Settings) -> None:
        self.engine: _hooks.Engine | None = None
        self.weights = Weights(self._read_weights, NO_VERSION, _model.is_named(config, settings))
        self._config = config
        self._media = _model.media_settings(config) if config.model_config.is_multimodal_model else ""
        self._origin = Origin(NO_VERSION)
        self._adapters: dict[int, _Adapter] = {}
        self._adapter_changed = False
        # For each adapter, under the key that vLLM's prefix cache uses for it: its last content, and how
        # often that has changed.
        self._histories: dict[object, tuple[str, int]] = {}

    def refresh(self) -> bool:
        """Comes before each step that may compute. Reports whether anything has changed since the last."""
        before, changed, self._adapter_changed = self._origin, self._adapter_changed, False
        if self.engine:
            self._origin = self.weights.origin(self.engine.weight_version)
        self.weights.cache_used()
        return changed or self._origin != before

    def of(self, request: Request) -> Origin:
        origin = self._origin
        if request.mm_features:
            origin = dataclasses.replace(origin, media=self._media)
        if lora := request.lora_request:
            origin = dataclasses.replace(origin, **self._adapter(lora))
        return origin

    def salt(self, request: Request) -> str:
        """Returns what to add to the request's cache salt, or "".

        A salt is needed if the prefix cache may hold KV of earlier weights, or of an earlier adapter with the
        same name.
        """
        lora = request.lora_request
        _, changes = self._histories.get(lora and _internals.cache_key_of_adapter(lora), ("", 0))
        return self.weights.salt + (f"kvhaul-adapter-{changes}" if changes else "")

    def adapter_loaded(self, lora: Any) -> None:
        """Goes by content, since paths differ between machines and a path's content can change."""
        self._adapter_changed, self._adapters[lora.lora_int_id] = True, _Adapter(lora.lora_path)
        with contextlib.suppress(OSError, ValueError, LookupError, RuntimeError):
            folder = _internals.adapter_folder(lora.lora_path)
            weights, described, served = (
                find_weights(folder),
                Path(folder, "adapter_config.json"),
                self._config.lora_config,
            )
            files = tuple((file, _stamp(file)) for file in (described, *weights))
            stated = json.loads(described.read_bytes())
            if isinstance(stated.get("target_modules"), list):  # PEFT writes a set, in any order.
                stated["target_modules"].sort()
            applied = (
                sorted(served.target_modules or ()),
                served.enable_tower_connector_lora,
                lora.is_3d_lora_weight,
            )
            content = digest([digest_of_settings(stated), fingerprint(weights), applied]) if weights else ""
            self._adapters[lora.lora_int_id] = _Adapter(lora.lora_path, content, files)
        key, content = _internals.cache_key_of_adapter(lora), self._adapters[lora.lora_int_id].content
        last, changes = self._histories.get(key, (content, 0))
        self._histories[key] = content, changes + (content != last)

    def has_adapter(self, number: int) -> bool:
        return number in self._adapters

    def adapter_removed(self, number: int) -> None:
        self._adapters.pop(number, None)

    def _adapter(self, lora: Any) -> dict[str, Any]:
        if not self.has_adapter(lora.lora_int_id) or (lora.load_inplace and self._doubt(lora)):
            self.adapter_loaded(lora)  # The workers will load it when they run the request.
        if doubt := self._doubt(lora):
            return {
                "doubt": f"it is not known which adapter the workers have under the request's name: {doubt}"
            }
        return {"adapter": self._adapters[lora.lora_int_id].content}

    def _doubt(self, lora: Any) -> str:
        """Says why we cannot be sure which adapter the workers will use, or returns "".

        A worker that has evicted an adapter reads it again from the request's path, whose files may have
        changed by then.
        """
        adapter = self._adapters[lora.lora_int_id]
        if not adapter.content:
            return "its files cannot be read"
        if adapter.path != lora.lora_path:
            return "it was replaced while the request waited"
        if any(_stamp(file) not in (stamp, None) for file, stamp in adapter.files):
            return "its files have changed since it was loaded"
        return ""

    def _read_weights(self) -> Any:
        assert self.engine
        return self.engine.read_weights()


def _stamp(file: Path) -> object:
    """Returns None for a file that is gone."""
    with contextlib.suppress(OSError):
        status = file.stat()
        return status.st_size, status.st_mtime_ns
    return None
