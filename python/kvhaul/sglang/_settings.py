"""Reads the file that KVHAUL_CONFIG names."""

from __future__ import annotations

import os
from typing import Any

import yaml

from .._engine import settings

_VARIABLE = "KVHAUL_CONFIG"
_MAX_BYTES = 1 << 20


class Settings(settings.Settings):
    def __init__(self) -> None:
        path = os.environ.get(_VARIABLE, "")
        source = f"{_VARIABLE}={path}"
        super().__init__(_read(path, source) if path else {}, source)
        self.cache_form = self._take_choice("cache_form", "pages")

    def sidecar_config(self, worker: int, gpu: str, ib_devices: str | None) -> dict[str, Any]:
        """Returns all but the `cache`. `ib_devices` are this rank's of --disaggregation-ib-device."""
        config = self.of_worker(worker, lambda: os.environ.get("SGLANG_HOST_IP", ""), gpu)
        if names := [name.strip() for name in (ib_devices or "").split(",") if name.strip()]:
            devices = [name if ":" in name else f"{name}:1" for name in names]
            config["transport_defaults"].append({"name": "nixl", "options": {"devices": devices}})
            config.setdefault("transports", ["shm", {"name": "nixl", "optional": True}, "tcp"])
        return config


class _Loader(yaml.CSafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is repeated", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_scalar)


def _read(path: str, source: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise ValueError("it is larger than 1 MiB")
        keys = yaml.load(content, _Loader) or {}
        if not isinstance(keys, dict):
            raise ValueError("it must be a map of keys to values")
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ValueError(f"{source}: {error}") from error
    return {key: value for key, value in keys.items() if value is not None}
