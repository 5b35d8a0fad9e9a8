"""The settings that all connectors take, and each worker's sidecar config."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .groups import Group, slot_bytes
from .pool import Pool
from .trust import Trust, overlay

_WILDCARDS = ("", "0.0.0.0", "[::]")
_TCP_PORT_DISTANCE = 1000
_UNITS = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3}


class Settings:
    """A connector's own keys. Any other is the sidecar's, which refuses by name those it does not know."""

    def __init__(self, keys: Mapping[str, Any], source: str) -> None:
        """`source` is what errors call the place of the keys."""
        self._sidecar, self._source = dict(keys), source
        if "cache" in self._sidecar:
            raise self._invalid("cache", "cannot be set: it follows from the model")
        if "port_offset" in self._sidecar:
            raise self._invalid("port_offset", "cannot be set: it is each worker's number")
        if "transport_defaults" in self._sidecar:
            raise self._invalid("transport_defaults", "cannot be set: put the options in `transports`")
        self.program: str = self._take("program", "kvhaul", str)
        self.model: str = self._take("model", "", str)
        self.format: str = self._take("format", "", str)
        self.pool_tokens, self._pool_requests = map(self._take_count, ("pool_tokens", "pool_requests"))
        self._take("pool_wait_seconds", 0, int, float)  # Config format 1 has it. It has no effect.
        self._listen = self._take("listen", "127.0.0.1:0", str)
        self._advertise = self._take("advertise", "", str)
        self._metrics = self._take("metrics", "", str)
        self._socket = self._take("socket", "", str)

    def pool(self, groups: Iterable[Group], cache_tokens: int) -> Pool:
        return Pool(slot_bytes(groups), self.pool_tokens, self._pool_requests, cache_tokens)

    def stall_seconds(self) -> float:
        """Returns `timeouts.stall`, which a sidecar must have accepted first."""
        timeouts = (self._sidecar.get("timeouts"), overlay(self._sidecar).get("timeouts"))
        given = [each["stall"] for each in timeouts if each and each.get("stall")]
        stall = "".join(str(given[-1] if given else "5s").lower().split())
        return sum(float(n) * _UNITS.get(unit, 0) for n, unit in re.findall(r"([\d.]+)(ms|\D)", stall))

    def trust(self) -> Trust:
        return Trust(self._sidecar)

    def of_worker(self, worker: int, host_ip: Callable[[], str], gpu: str) -> dict[str, Any]:
        """Returns all of a sidecar's config but the `cache`.

        `host_ip` gives the engine's own address. `gpu` is the PCI address of the worker's GPU, if it has one.
        """
        config = dict(self._sidecar, listen=self._shift("listen", self._listen, worker))
        host, _, port = config["listen"].rpartition(":")
        advertise = self._advertise or (host_ip() if host in _WILDCARDS else "")
        if _has_port(advertise):
            config["advertise"] = self._shift("advertise", advertise, worker)
        elif advertise:
            bare = advertise.strip("[]")
            config["advertise"] = f"[{bare}]:{port}" if ":" in bare else f"{bare}:{port}"
        if self._metrics:
            config["metrics"] = self._shift("metrics", self._metrics, worker)
        if self._socket:
            config["socket"] = f"{self._socket}.{worker}"
        if worker:
            config["port_offset"] = worker
        defaults = [("tcp", "port", _tcp_port(int(self._listen.rpartition(":")[2]))), ("nixl", "near", gpu)]
        config["transport_defaults"] = [
            {"name": name, "options": {option: value}} for name, option, value in defaults if value
        ]
        return config

    def _take(self, key: str, default: object, *kinds: type) -> Any:
        value = self._sidecar.pop(key, default)
        if type(value) not in kinds:
            raise self._invalid(key, f"must be of type {kinds[-1].__name__}, not {value!r}")
        return value

    def _take_choice(self, key: str, *choices: str) -> str:
        choice: str = self._take(key, "", str).strip().lower()
        if choice not in ("", *choices):
            raise self._invalid(key, f"must be {' or '.join(choices)}, not {choice!r}")
        return choice

    def _take_count(self, key: str) -> int | None:
        if key not in self._sidecar:
            return None
        if (count := int(self._take(key, 0, int))) < 1:
            raise self._invalid(key, "must be at least 1")
        return count

    def _shift(self, key: str, address: str, by: int) -> str:
        host, _, port = address.rpartition(":")
        if not (_has_port(address) and port.isdecimal()):
            raise self._invalid(key, f"must be host:port, not {address!r}")
        return f"{host}:{int(port) + by}" if int(port) else address

    def _invalid(self, key: str, problem: str) -> ValueError:
        return ValueError(f"{self._source}: `{key}` {problem}")


def _has_port(address: str) -> bool:
    return "]:" in address or address.count(":") == 1


def _tcp_port(listen: int) -> int:
    """Returns the first worker's. It is fixed if `listen`'s is, so that a firewall's rule can name both."""
    is_near_the_end = listen + 2 * _TCP_PORT_DISTANCE >= 1 << 16
    return listen and listen + (-_TCP_PORT_DISTANCE if is_near_the_end else _TCP_PORT_DISTANCE)
