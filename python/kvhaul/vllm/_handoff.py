"""The `kv_transfer_params` that a router carries from the prefill server to the decode server.

They may have passed through an end user's hands. Were a user able to pair one prompt with the
tickets of another, the wrong KV would enter the decoder's prefix cache and reach other users. So
the lease's key is a hash of a random nonce and the prompt, and the decoder works the key out from
its own prompt: with any other prompt, there is no such lease.
"""

from __future__ import annotations

import hashlib
import ipaddress
import json
import re
import secrets
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._types import Ticket

if TYPE_CHECKING:
    from vllm.v1.request import Request

_MAX_RANKS = 128
_MAX_TEXT = 300
_KEY = re.compile(r"[0-9a-f]{64}")
_ADDRESS = re.compile(r"(?:[\w.-]{1,253}|\[(?P<ipv6>[\w:.%-]+)\]):(?P<port>\d{1,5})", re.ASCII)


@dataclass(frozen=True)
class Handoff:
    """An offer of a prompt's first `tokens` tokens, made by the sidecars at `addresses`."""

    addresses: list[str]
    tokens: int
    nonce: str
    key: str

    @classmethod
    def create(cls, request: Request, tokens: int, addresses: list[str]) -> Handoff:
        nonce = secrets.token_hex(16)
        return cls(addresses, tokens, nonce, _key(request, tokens, nonce))

    @classmethod
    def parse(cls, request: Request) -> Handoff:
        """Reads a decode request's parameters, or raises ValueError saying what is wrong with them."""
        fields = request.kv_transfer_params.get("kvhaul")
        if not isinstance(fields, dict):
            raise ValueError("they were not written by KvhaulConnector")
        addresses, tokens, nonce = fields.get("addresses"), fields.get("tokens"), fields.get("nonce")
        if not (isinstance(addresses, list) and 0 < len(addresses) <= _MAX_RANKS):
            raise ValueError("`addresses` is not a list with an entry for each rank")
        if not all(map(_is_address, addresses)):
            raise ValueError("an address is not host:port")
        if not (isinstance(nonce, str) and 0 < len(nonce) <= _MAX_TEXT and nonce.isascii()):
            raise ValueError("`nonce` is not a short string")
        if is_rejected(request):  # There is no prompt to check the key by, and so nothing may be pulled.
            key = fields.get("key")
            if not (isinstance(key, str) and _KEY.fullmatch(key)):
                raise ValueError("`key` is not a hash")
            return cls(addresses, 0, nonce, key)
        if type(tokens) is not int or not 0 < tokens <= len(request.prompt_token_ids or ()):
            raise ValueError("`tokens` is not a number of tokens within the prompt")
        key = _key(request, tokens, nonce)
        if fields.get("key") != key:
            raise ValueError("they were made for another prompt, LoRA adapter or multimodal input")
        return cls(addresses, tokens, nonce, key)

    def params(self) -> dict[str, Any]:
        ours = {"addresses": self.addresses, "tokens": self.tokens, "nonce": self.nonce, "key": self.key}
        return {"do_remote_prefill": True, "do_remote_decode": False, "kvhaul": ours}

    @property
    def tickets(self) -> list[Ticket]:
        return [{"address": address, "key": self.key} for address in self.addresses]


def is_transferable(request: Request) -> bool:
    """Reports whether the key covers all that the request's KV depends on."""
    return request.prompt_token_ids is not None and getattr(request, "prompt_embeds", None) is None


def is_rejected(request: Request) -> bool:
    """Reports whether this only stands for a request that the API server turned away.

    vLLM gives such a placeholder the parameters but not the prompt, and aborts it at once.
    """
    return bool(getattr(request, "abort_immediately", False))


def _key(request: Request, tokens: int, nonce: str) -> str:
    adapter = request.lora_request.lora_name if request.lora_request else None
    media = [feature.identifier for feature in request.mm_features or ()]
    text = json.dumps([nonce, adapter, media, list(request.prompt_token_ids[:tokens])])
    return hashlib.sha256(text.encode()).hexdigest()


def _is_address(value: object) -> bool:
    match = _ADDRESS.fullmatch(value) if isinstance(value, str) and len(value) <= _MAX_TEXT else None
    if not match:
        return False
    if match["ipv6"]:
        try:
            ipaddress.IPv6Address(match["ipv6"])
        except ValueError:
            return False
    return 0 < int(match["port"]) < 1 << 16
