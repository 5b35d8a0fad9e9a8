"""Asks a prefill server to compute a request again, in the router's place."""

from __future__ import annotations

import concurrent.futures
import contextlib
import http.client
import json
import secrets
from collections.abc import Callable
from typing import Any

_MAX_AT_ONCE = 64
_SAMPLING = ("ebnf", "json_schema", "logit_bias", "regex", "sampling_seed", "structural_tag")


def obstacle(request: Any) -> str:
    """Says why a decoder cannot write the request out again, if it cannot."""
    if request.multimodal_inputs or request.input_embeds is not None or request.token_type_ids:
        return "its prompt is more than tokens"
    extras = request.custom_logit_processor or request.return_hidden_states or request.return_sampling_mask
    return "its first token needs more than sampling" if extras and not request.output_ids else ""


def body_of(request: Any, adapter: str | None = None) -> dict[str, Any]:
    """Returns the body of a /generate call that prefills the request again.

    SGLang's own body is for a request that has its first token already. For any other, the prefill server
    must sample that token, so the user's sampling parameters are added.
    """
    body: dict[str, Any] = request.build_rebootstrap_payload()
    body["rid"] = secrets.token_hex(16)  # The prefill server may still have the first under its id.
    if adapter:
        body["lora_path"] = adapter
    if not request.output_ids:
        sampling = request.sampling_params
        body["sampling_params"].update({name: getattr(sampling, name) for name in _SAMPLING})
        body["sampling_params"]["min_new_tokens"] = min(1, sampling.min_new_tokens)
        if request.return_logprob:
            body.update(return_logprob=True, top_logprobs_num=request.logprob.top_logprobs_num)
    return body


class Prefills:
    def __init__(self, api_key: str | None) -> None:
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._threads = concurrent.futures.ThreadPoolExecutor(_MAX_AT_ONCE, "kvhaul-prefills")

    def ask(
        self, host: str, port: int, body: dict[str, Any], timeout: float, fail: Callable[[str], None]
    ) -> None:
        """`fail` may be called on another thread."""

        def post() -> None:
            try:
                with contextlib.closing(
                    http.client.HTTPConnection(host, port, timeout=timeout)
                ) as connection:
                    connection.request("POST", "/generate", json.dumps(body), self._headers)
                    if (answer := connection.getresponse()).status != 200:
                        raise http.client.HTTPException(f"it answered {answer.status}: {answer.read(500)!r}")
            except (OSError, http.client.HTTPException) as error:
                fail(f"the prefill server did not compute the request again: {error}")

        self._threads.submit(post)
