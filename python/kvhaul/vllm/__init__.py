"""The kvhaul connector for vLLM.

Choose it with

    --kv-transfer-config '{"kv_connector": "KvhaulConnector",
                           "kv_connector_module_path": "kvhaul.vllm", "kv_role": "kv_both"}'

vLLM makes one instance in its scheduler and one in each worker. The scheduler's half decides what
moves, and owns the numbering of the staging pool. Each worker's half runs a sidecar whose arena is
that pool, and carries out the scheduler's commands in order.
"""

from . import _connector, _legacy

KvhaulConnector = _legacy.KvhaulConnector if _legacy.is_needed() else _connector.KvhaulConnector

__all__ = ["KvhaulConnector"]
