"""Fails a queued request, for which vLLM gives a connector no call.

A failed load would not do: `kv_load_failure_policy` may turn that into running the request.
"""

from __future__ import annotations

import functools
from typing import Any

from . import _versions

_causes: dict[str, str] = {}


def refuse(request_id: str, cause: str) -> None:
    """Ends the request after this step. The caller keeps it from being scheduled until then."""
    _causes[request_id] = cause
    _extend_scheduler()


def forget(request_id: str) -> None:
    _causes.pop(request_id, None)


@functools.cache
def _extend_scheduler() -> None:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine import EngineCoreOutputs

    update_from_output = Scheduler.update_from_output

    def update_and_refuse(self: Any, *arguments: Any, **options: Any) -> Any:
        outputs = update_from_output(self, *arguments, **options)
        for id in [id for id in _causes if id in self.requests]:
            status, output = _versions.refusal(id, _causes.pop(id))
            outputs.setdefault(self.requests[id].client_index, EngineCoreOutputs()).outputs.append(output)
            self.finish_requests(id, status)
        return outputs

    Scheduler.update_from_output = update_and_refuse
