"""The kvhaul connector for vLLM.

Choose it with

    --kv-transfer-config '{"kv_connector": "KvhaulConnector",
                           "kv_connector_module_path": "kvhaul.vllm", "kv_role": "kv_both"}'

`NixlConnector` in this module is the same class, for platforms that accept only names that they know.

vLLM makes one instance in its scheduler and one in each worker. The scheduler's half decides what
moves. Each worker's half runs a sidecar whose arena is the staging pool, and carries out the
scheduler's commands in order.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import _interface

if TYPE_CHECKING:
    from ._connector import KvhaulConnector

    NixlConnector = KvhaulConnector

__all__ = ["KvhaulConnector", "NixlConnector"]


def __getattr__(name: str) -> object:
    """Imports vLLM only when the connector is asked for, and only a version that it can serve."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _interface.release().interface():
        _interface.check_names()
        from ._connector import KvhaulConnector, register

        register()
        globals()[name] = KvhaulConnector  # MultiConnector asks again for every report of stats.
        return KvhaulConnector
