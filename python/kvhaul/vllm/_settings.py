"""Reads `kv_connector_extra_config`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from .._engine import settings
from ._internals import own_ip
from ._ranks import Ranks

if TYPE_CHECKING:
    from vllm.config import VllmConfig


_NIXL_HOST = "VLLM_NIXL_SIDE_CHANNEL_HOST"


class Settings(settings.Settings):
    def __init__(self, config: VllmConfig) -> None:
        keys = config.kv_transfer_config.kv_connector_extra_config or {}
        super().__init__(keys, "kv_connector_extra_config")
        self.cache_form = self._take_choice("cache_form", "plain", "opaque", "pages")
        self.pushes = self._take_choice("transfer_mode", "pull", "push") == "push"
        if self._take("pairing", 2, int) != 2:
            raise self._invalid("pairing", "can only be 2: remove it, here and on the other servers")
        self._first_worker: int = config.parallel_config.data_parallel_index * Ranks.of(config).in_all
        self.warning = ""
        if "listen" not in keys:
            self._listen_like_nixl(os.environ.get(_NIXL_HOST, "").strip("[]"))

    def _listen_like_nixl(self, host: str) -> None:
        """Platforms such as Dynamo, Ray and llm-d set that variable to the address that peers can reach."""
        if not host or host in ("localhost", "::1") or host.startswith("127."):
            return
        if self.trust().terms().has_secret:
            self._listen = f"[{host}]:0" if ":" in host else f"{host}:0"
        else:
            self.warning = (
                f"{_NIXL_HOST} is {host!r}, but kvhaul has no secret, so it listens on loopback and pairs "
                "only with servers on this machine. Set `secret_file` or KVHAUL_SECRET on all servers"
            )

    def sidecar_config(self, rank: int, gpu: str) -> dict[str, Any]:
        """Returns all but the `cache`. `rank` counts on through the stages, and so do ports and sockets."""
        return self.of_worker(self._first_worker + rank, own_ip, gpu)
