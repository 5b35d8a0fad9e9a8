"""Which versions of vLLM the connector serves, and what differs between them.

0.10.2 lacks so much of today's interface that it has a path of its own, in _legacy.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from ._limits import Unsupported

TESTED = ("0.10.2", "0.32.0", "0.35.0")
OVERRIDE = "KVHAUL_ALLOW_UNTESTED_VLLM"
# The interface changes with each minor version. Fixes, and builds for other devices, keep it.
# To add one, run the tests on it with OVERRIDE set: tests/real_vllm/run.sh takes any environment.
_ACCEPTED = re.compile(r"0\.(10\.2|3[2-5]\.\d+)(?!\d)")
_TESTED_WITH = f"It has been tested with vLLM {', '.join(TESTED[:-1])} and {TESTED[-1]}"


def installed() -> str:
    import vllm

    return str(vllm.__version__)


def check(version: str) -> None:
    if not _ACCEPTED.match(version) and os.environ.get(OVERRIDE) != "1":
        raise Unsupported(f"vLLM {version}. {_TESTED_WITH}; set {OVERRIDE}=1 to try this one all the same")


@contextlib.contextmanager
def interface() -> Iterator[None]:
    """Turns the symptoms of a changed interface, at start, into a refusal."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        raise Unsupported(f"the interface of vLLM {installed()} ({error}). {_TESTED_WITH}") from error


def is_legacy() -> bool:
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

    hooks = ("bind_kv_cache_manager", "build_connector_worker_meta", "on_new_request")
    return not all(hasattr(KVConnectorBase_V1, hook) for hook in hooks)


def shorten(request: Any, tokens: int) -> None:
    """Makes a request that has not begun end when it has run its first `tokens` tokens."""
    prompt = request.prompt_token_ids  # It is replaced, since its fellow samples may share it.
    request.prompt_token_ids = type(prompt)(prompt[:tokens])
    del request._all_token_ids[tokens:]
    request.num_prompt_tokens, request.max_tokens = tokens, 1
    request.block_hashes.clear()
    request.update_block_hashes()


def let_workers_drain(config: Any) -> None:
    """Gives workers all of --shutdown-timeout, which 0.10.2 lacks. vLLM would stop them after 5 s of it."""
    if (seconds := getattr(config, "shutdown_timeout", 0)) > 5:
        os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", str(seconds))


def refusal(request_id: str, cause: str) -> tuple[Any, Any]:
    """Returns the status of a request that must not run, and the output that best tells its client why."""
    from vllm import outputs
    from vllm.v1.engine import EngineCoreOutput
    from vllm.v1.request import RequestStatus

    status = getattr(RequestStatus, "FINISHED_ERROR", RequestStatus.FINISHED_ABORTED)  # Not in 0.10.2.
    reason = RequestStatus.get_finished_reason(status)
    output = EngineCoreOutput(request_id, [], finish_reason=reason, stop_reason=cause)
    if hasattr(output, "error"):  # 0.35
        output.error = outputs.RequestError("validation_error", cause)
    return status, output
