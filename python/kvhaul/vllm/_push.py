"""What lets a router send a request to both servers at once: `"transfer_mode": "push"`.

Such a router remembers a few fields of a prefill server's answers, its identity, and gives the decoder only
those. So the decoder asks the prefill server for the usual parameters, under a key that both work out from
the request's id and its tokens. The answer comes when the prefill begins, and is checked like any other.
Until then the decoder takes no blocks, so two prefills never wait for each other's decoders.
The KV is still pulled.
"""

from __future__ import annotations

import hashlib
import json
from typing import TYPE_CHECKING, Any

from .._engine.trust import Terms
from .._types import Ticket
from ._handoff import checked_addresses, is_signed, signature_of
from ._internals import external_id

if TYPE_CHECKING:
    from vllm.v1.request import Request

_PREFIX = "kvhaul,"
_SIGNED_AS = "identity"


def identity(addresses: list[str], terms: Terms) -> dict[str, Any]:
    """Routers pass on no field of our own, so the engine's id has every rank's address."""
    signature = signature_of(terms.secrets[0], addresses, _SIGNED_AS) if terms.has_secret else ""
    host, _, port = addresses[0].rpartition(":")
    return {
        "transfer_mode": "push",
        "remote_engine_id": _PREFIX + ",".join([signature, *addresses]),
        "remote_host": host.strip("[]"),
        "remote_port": int(port),
    }


def has_only_identity(params: dict[str, Any]) -> bool:
    return "kvhaul" not in params and str(params.get("remote_engine_id")).startswith(_PREFIX)


def greeting_key(request: Request) -> str:
    name = request.kv_transfer_params.get("transfer_id") or external_id(request)
    return hashlib.sha256(json.dumps([str(name), list(request.prompt_token_ids)]).encode()).hexdigest()


def greeting_tickets(request: Request, terms: Terms) -> list[Ticket]:
    """Reads the identity in a decode request's parameters, or raises ValueError."""
    signature, *listed = str(request.kv_transfer_params["remote_engine_id"]).removeprefix(_PREFIX).split(",")
    addresses, key = checked_addresses(listed), greeting_key(request)
    if terms.has_secret and not is_signed(signature, addresses, _SIGNED_AS, terms):
        raise ValueError("they were not signed with this server's secret")
    return [{"address": address, "key": key} for address in addresses]
