"""Adds the backend to SGLang, which runs `register` in all its processes whichever backend is chosen."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import Any

from . import _interface

_NAME = "kvhaul"
_QUEUES = ("prefill.PrefillBootstrapQueue", "decode.DecodePreallocQueue")

starting: list[Any] = []
"""The scheduler's queue that is making its backend. SGLang itself gives a backend only KVArgs."""


def register() -> None:
    from sglang.srt.arg_groups.choices import add_disagg_transfer_backend_choices
    from sglang.srt.disaggregation import utils
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    add_disagg_transfer_backend_choices([_NAME])
    names = {**{backend.name: backend.value for backend in utils.TransferBackend}, _NAME.upper(): _NAME}
    HookRegistry.register(
        f"{utils.__name__}.TransferBackend", enum.Enum("TransferBackend", names), HookType.REPLACE
    )
    HookRegistry.register(f"{utils.__name__}.get_kv_class", _get_class, HookType.AROUND)
    for queue in _QUEUES:
        HookRegistry.register(
            f"{utils.__package__}.{queue}._init_kv_manager", starting.append, HookType.BEFORE
        )


def _get_class(original: Callable[[Any, Any], Any], backend: Any, kind: Any) -> Any:
    if backend.value != _NAME:
        return original(backend, kind)
    return _classes()[kind.value]


@functools.cache
def _classes() -> dict[str, type]:
    with _interface.release().interface():
        _interface.check_names()
        from . import _backend

        return _backend.classes()
