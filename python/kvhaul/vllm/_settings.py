"""Reads `kv_connector_extra_config`, and turns it into each worker's sidecar config."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_WILDCARDS = ("", "0.0.0.0", "[::]")


class Settings:
    """The connector's own keys. Any other is the sidecar's, which refuses by name those it does not know."""

    def __init__(self, config: VllmConfig, default_pairing: int = 2) -> None:
        self._sidecar = dict(config.kv_transfer_config.kv_connector_extra_config or {})
        if "cache" in self._sidecar:
            raise _invalid("cache", "cannot be set: it follows from the model")
        self.program: str = self._take("program", "kvhaul", str)
        self.model: str = self._take("model", "", str)
        self.pairing: int = self._take("pairing", default_pairing, int)
        """1 orders layers as text and knows a model by its name; 2, by number and by its files."""
        self.cache_form: str = self._take("cache_form", "", str).strip().lower()
        self.format: str = self._take("format", "", str)
        self.pool_tokens: int = self._take("pool_tokens", 65536, int)
        self.pool_wait_seconds: float = self._take("pool_wait_seconds", 10.0, int, float)
        if self.pairing not in (1, 2):
            raise _invalid("pairing", f"must be 1 or 2, not {self.pairing}")
        if self.cache_form not in ("", "plain", "opaque"):
            raise _invalid("cache_form", f'must be "plain" or "opaque", not {self.cache_form!r}')
        if self.pool_tokens < 1:
            raise _invalid("pool_tokens", "must be at least 1")
        if not self.pool_wait_seconds >= 0:
            raise _invalid("pool_wait_seconds", "cannot be negative")
        self._listen = self._take("listen", "127.0.0.1:5600", str)
        self._advertise = self._take("advertise", "", str)
        self._metrics = self._take("metrics", "", str)
        self._socket = self._take("socket", "", str)

        parallel = config.parallel_config
        engine = getattr(parallel, "data_parallel_index", parallel.data_parallel_rank)
        self._first_worker: int = engine * parallel.tensor_parallel_size

    def sidecar_config(self, rank: int) -> dict[str, Any]:
        """Returns all but the `cache`. Workers get consecutive ports, and numbered sockets."""
        worker = self._first_worker + rank
        config = dict(self._sidecar, listen=_shift("listen", self._listen, worker))
        host, _, port = config["listen"].rpartition(":")
        advertise = self._advertise or (os.environ.get("VLLM_HOST_IP", "") if host in _WILDCARDS else "")
        if _has_port(advertise):
            config["advertise"] = _shift("advertise", advertise, worker)
        elif advertise:
            bare = advertise.strip("[]")
            config["advertise"] = f"[{bare}]:{port}" if ":" in bare else f"{bare}:{port}"
        if self._metrics:
            config["metrics"] = _shift("metrics", self._metrics, worker)
        if self._socket:
            config["socket"] = f"{self._socket}.{worker}"
        if isinstance(config.get("transports"), list):
            config["transports"] = [_transport(entry, worker) for entry in config["transports"]]
        return config

    def _take(self, key: str, default: object, *kinds: type) -> Any:
        value = self._sidecar.pop(key, default)
        if type(value) not in kinds:
            raise _invalid(key, f"must be of type {kinds[-1].__name__}, not {value!r}")
        return value


def _transport(entry: object, worker: int) -> object:
    """Returns a worker's own entry of `transports`. What is malformed is for the sidecar to refuse."""
    if isinstance(entry, str):
        return {"name": entry}
    if isinstance(entry, dict) and str(entry.get("name")).lower() == "tcp":
        options = entry.get("options")
        if isinstance(options, dict) and (port := str(options.get("port"))).isdecimal() and int(port):
            return {**entry, "options": {**options, "port": int(port) + worker}}
    return entry


def _has_port(address: str) -> bool:
    return "]:" in address or address.count(":") == 1


def _shift(key: str, address: str, by: int) -> str:
    host, _, port = address.rpartition(":")
    if not (_has_port(address) and port.isdecimal()):
        raise _invalid(key, f"must be host:port, not {address!r}")
    return f"{host}:{int(port) + by}" if int(port) else address


def _invalid(key: str, problem: str) -> ValueError:
    return ValueError(f"kv_connector_extra_config: `{key}` {problem}")
