"""The outside of the `kv_transfer_params` that a prefill server answers with. _handoff.py has the inside.

It is shaped by what others do with it:

- All of ours is one string, under `kvhaul`. Routers pass the parameters through other encodings, which turn
  integers into floats, or drop what is empty.
- `do_remote_prefill` is false. NixlConnector's decoder would otherwise wait for blocks that it has not been
  told of, and die. Our decoder sets it again, since vLLM itself goes by it in several places.
- There are parameters even if there is no offer. Some routers fail a request without them, and the decoder
  can then say why it computes the prompt.
"""

from __future__ import annotations

import json
from typing import Any

NO_OFFER = {
    "wrong_role": "the prefill server's kv_role is kv_consumer: set it to kv_producer or kv_both",
    "not_offered": "the prefill server cannot offer such a prompt: it has embeddings or, with this model, "
    "asks for prompt_logprobs or ends in an image",
    "other_weights": "the prefill server's weights or adapter changed while it computed the prompt",
    "cancelled": "the prefill server withdrew its offer, and has logged why",
}
"""What a prefill server may give as its reason, and what that means."""


def seal(fields: dict[str, Any]) -> dict[str, Any]:
    return {"do_remote_prefill": False, "do_remote_decode": False, "kvhaul": json.dumps(fields)}


def unseal(text: object) -> dict[str, Any] | None:
    """Returns None for anything that `seal` did not write."""
    try:
        fields = json.loads(text) if isinstance(text, str) else None
    except (ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) else None


def restore_flag(params: object) -> None:
    if isinstance(params, dict) and "kvhaul" in params and not params.get("do_remote_decode"):
        params["do_remote_prefill"] = True
