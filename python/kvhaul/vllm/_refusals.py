"""Fails a queued request, for which vLLM gives a connector no call.

A failed load would not do: `kv_load_failure_policy` may turn that into running the request.
"""

from __future__ import annotations

import functools
from typing import Any

from . import _versions

_causes: dict[str, str] = {}


def refuse(request_id: str, cause: str) -> None:
    """Ends the request before the next step is scheduled."""
    _causes[request_id] = cause
    _extend_scheduler()


def forget(request_id: str) -> None:
    _causes.pop(request_id, None)


@functools.cache
def _extend_scheduler() -> None:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine import EngineCoreOutputs

    schedule, update_from_output = Scheduler.schedule, Scheduler.update_from_output
    untold: list[tuple[int, Any]] = []  # Each output, with the number of the API server that awaits it.

    def refuse_and_schedule(self: Any, *arguments: Any, **options: Any) -> Any:
        for id in [id for id in _causes if id in self.requests]:
            status, output = _versions.refusal(id, _causes.pop(id))
            untold.append((self.requests[id].client_index, output))
            self.finish_requests(id, status)
        return schedule(self, *arguments, **options)

    def update_and_tell(self: Any, *arguments: Any, **options: Any) -> Any:
        outputs = update_from_output(self, *arguments, **options)
        for client, output in untold:
            outputs.setdefault(client, EngineCoreOutputs()).outputs.append(output)
        untold.clear()
        return outputs

    Scheduler.schedule, Scheduler.update_from_output = refuse_and_schedule, update_and_tell
