"""NixlPushConnector, with the `transfer_id` that it needs and that vllm-router 0.1.17 does not set."""

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import NixlPushConnector

from kvhaul.vllm._internals import external_id


class NixlPushBehindRouter(NixlPushConnector):
    def on_new_request(self, request):
        if request.kv_transfer_params:
            request.kv_transfer_params["transfer_id"] = external_id(request)
        super().on_new_request(request)
