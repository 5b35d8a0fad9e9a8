"""Reads `kv_connector_extra_config`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from .._engine import settings
from ._ranks import Ranks

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Settings(settings.Settings):
    def __init__(self, config: VllmConfig) -> None:
        keys = config.kv_transfer_config.kv_connector_extra_config or {}
        super().__init__(keys, "kv_connector_extra_config", listen="127.0.0.1:5600")
        self.cache_form = self._take_choice("cache_form", "plain", "opaque", "pages")
        self.pushes = self._take_choice("transfer_mode", "pull", "push") == "push"
        if self._take("pairing", 2, int) != 2:
            raise self._invalid("pairing", "can only be 2: remove it, here and on the other servers")
        self._first_worker: int = config.parallel_config.data_parallel_index * Ranks.of(config).in_all

    def sidecar_config(self, rank: int) -> dict[str, Any]:
        """Returns all but the `cache`. `rank` counts on through the stages, and so do ports and sockets."""
        return self.of_worker(self._first_worker + rank, os.environ.get("VLLM_HOST_IP", ""))
