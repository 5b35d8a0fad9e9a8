"""Refuses at start what the connector would get wrong later."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Unsupported(ValueError):
    def __init__(self, what: str) -> None:
        super().__init__(f"KvhaulConnector does not support {what}")


def check_engine(config: VllmConfig) -> None:
    parallel, model = config.parallel_config, config.model_config
    for phase in ("prefill", "decode"):
        if getattr(parallel, f"{phase}_context_parallel_size") > 1:
            raise Unsupported(f"{phase} context parallelism")
    if model.is_encoder_decoder:
        raise Unsupported("encoder-decoder models")
