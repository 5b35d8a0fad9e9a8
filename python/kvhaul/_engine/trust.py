"""Reads the sidecar's secrets and allowed networks, for messages that connectors exchange directly."""

from __future__ import annotations

import contextlib
import hmac
import ipaddress
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple


class Terms(NamedTuple):
    secrets: list[bytes]
    """Ours, and then the others that are accepted. With no secret, ours is empty."""
    networks: list[ipaddress.IPv4Network | ipaddress.IPv6Network]

    @property
    def has_secret(self) -> bool:
        return bool(self.secrets[0])

    def allows(self, ip: str) -> bool:
        address = unmapped(ip)
        return not self.networks or any(address in network for network in self.networks)


class Trust:
    """Reads its files at each use, since an operator may rotate the secret while the engine runs."""

    def __init__(self, keys: Mapping[str, Any]) -> None:
        """`keys` are those of the sidecar's config."""
        self._keys = keys
        self._terms = self._read()

    def terms(self) -> Terms:
        with contextlib.suppress(ValueError):  # A sidecar too would refuse the change, and keep what it had.
            self._terms = self._read()
        return self._terms

    def _read(self) -> Terms:
        try:
            keys = {**self._keys, **overlay(self._keys)}
            own = (
                Path(keys["secret_file"]).read_bytes()
                if keys.get("secret_file")
                else os.environb.get(b"KVHAUL_SECRET")
            )
            others = [Path(path).read_bytes() for path in _listed(keys.get("other_secret_files"))]
            networks = [
                ipaddress.ip_network(str(each), strict=False)
                for each in _listed(keys.get("allowed_networks"))
            ]
            given = [own, *others] if own or keys.get("secret_file") else []
            return Terms([_clean(secret or b"") for secret in given] or [b""], networks)
        except (OSError, TypeError, ValueError) as error:
            raise ValueError(f"kvhaul cannot read its secrets and allowed_networks: {error}") from error


def sign(secret: bytes, purpose: str, message: bytes) -> str:
    return hmac.digest(secret, f"kvhaul {purpose}\0".encode() + message, "sha256").hex()


def unmapped(ip: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(ip.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address


def overlay(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys of the config's `overlay_file`, which win over its own."""
    if not (path := config.get("overlay_file")):
        return {}
    import yaml

    try:
        keys = dict(yaml.safe_load(Path(path).read_bytes()) or {})
    except yaml.YAMLError as error:
        raise ValueError(error) from error
    return {key: value for key, value in keys.items() if value is not None}


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, str) else list(value or ())


def _clean(secret: bytes) -> bytes:
    """Drops what an editor adds to a file, as the sidecar does."""
    text = secret.decode("utf-8-sig", "surrogateescape").strip()
    if len(secret := text.encode("utf-8", "surrogateescape")) < 16:
        raise ValueError(f"a secret has {len(secret)} bytes, and the least is 16")
    return secret
