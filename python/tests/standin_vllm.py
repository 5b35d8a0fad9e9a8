"""A STAND-IN for the parts of current vLLM that the connector imports. No real vLLM runs here.

Importing this module puts it in sys.modules as `vllm`. It was written from a reading of vLLM's
source, for the paths that 0.10.2, the version that the tests can install, does not take.
"""

import enum
import sys
import types

RequestStatus = enum.Enum(
    "RequestStatus",
    "WAITING WAITING_FOR_REMOTE_KVS RUNNING "
    "FINISHED_STOPPED FINISHED_LENGTH_CAPPED FINISHED_ABORTED FINISHED_ERROR",
)
KVConnectorRole = enum.Enum("KVConnectorRole", "SCHEDULER WORKER")

current = types.SimpleNamespace(rank=0)  # Whose turn it is, as all ranks share this process.


class KVConnectorMetadata:
    pass


class KVConnectorBase_V1:
    def __init__(self, vllm_config, role, kv_cache_config):
        self._connector_metadata = None

    def bind_connector_metadata(self, metadata):
        self._connector_metadata = metadata

    def _get_connector_metadata(self):
        return self._connector_metadata

    def on_new_request(self, request):
        pass

    def get_block_ids_with_load_errors(self):
        return set()

    def build_connector_worker_meta(self):
        return None


def _install(name, **members):
    parts = name.split(".")
    for end in range(1, len(parts) + 1):
        prefix = ".".join(parts[:end])
        sys.modules.setdefault(prefix, types.ModuleType(prefix))
    vars(sys.modules[name]).update(members)


assert "vllm" not in sys.modules, "the stand-in must not be mixed with a real vLLM"
_install("vllm.distributed", get_tensor_model_parallel_rank=lambda: current.rank)
_install("vllm.v1.request", RequestStatus=RequestStatus)
_install(
    "vllm.distributed.kv_transfer.kv_connector.v1.base",
    KVConnectorBase_V1=KVConnectorBase_V1,
    KVConnectorMetadata=KVConnectorMetadata,
    KVConnectorRole=KVConnectorRole,
)
