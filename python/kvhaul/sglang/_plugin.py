"""Adds the backend to SGLang, which runs `register` in all its processes whichever backend is chosen."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

from . import _limits

_NAME = "kvhaul"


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


def _get_class(original: Callable[[Any, Any], Any], backend: Any, kind: Any) -> Any:
    if backend.value != _NAME:
        return original(backend, kind)
    _limits.check_version()
    with _limits.interface():
        from . import _backend

        return _backend.classes()[kind.value]
