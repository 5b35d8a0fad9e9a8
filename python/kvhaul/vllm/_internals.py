"""What the connector does to vLLM's requests and settings, past vLLM's interface for connectors.

This, _hooks.py and _modules.py are what a new release is most likely to break. _interface.py checks their
names at start.
"""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Any

from ._interface import since

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request


# vLLM splits a call with several samples or prompts into separate requests, and only their ids show that they
# belong together. A sample's id begins with its number. A prompt's id ends with its number, followed by 8
# random digits unless those are turned off.
SAMPLE_ID = re.compile(r"\d{1,9}_(?P<parent>.*)", re.DOTALL)
LATER_PROMPT_ID = re.compile(r"(\d+_)?cmpl-.*-[1-9]\d{0,6}(-[0-9a-f]{8})?", re.DOTALL)


def external_id(request: Request) -> str:
    """Returns the id without what this server has added. A router gives both servers the same."""
    sample = SAMPLE_ID.fullmatch(request.request_id)
    return re.sub(r"-[0-9a-f]{8}$", "", sample["parent"] if sample else request.request_id)


def shorten(request: Request, tokens: int, config: VllmConfig, cache: Any) -> None:
    """Makes a request that has not begun end when it has run its first `tokens` tokens."""
    prompt = request.prompt_token_ids  # It is replaced, since its fellow samples may share it.
    request.prompt_token_ids = type(prompt)(prompt[:tokens])
    del request._all_token_ids[tokens:]
    request.num_prompt_tokens, request.max_tokens = tokens, 1
    if since(0, 34):
        request.truncate_block_hashes(cache.hash_block_size, config.num_hash_lookahead_tokens)
    else:
        request.block_hashes.clear()
        request.update_block_hashes()


def set_cache_salt(request: Request, salt: str | None) -> None:
    """For a request that has no blocks."""
    request.cache_salt = salt
    request.block_hashes.clear()
    request.update_block_hashes()


def position_delta(request: Request) -> int:
    """With M-RoPE, the tokens after an image have positions that differ by this from their numbers."""
    return (since(0, 35) and request.mrope_position_delta) or 0


def has_positions(config: VllmConfig, request: Request, delta: int) -> bool:
    """Reports whether vLLM will give a request that lacks its images the positions that it had with them."""
    if not config.model_config.uses_mrope:
        return True
    if not (since(0, 36) or (since(0, 35) and config.use_v2_model_runner)):  # 0.36 has no other runner.
        return False
    from vllm.distributed.kv_transfer.kv_connector.utils import get_transferred_mrope_position_delta

    return bool(get_transferred_mrope_position_delta(config, request.sampling_params) == delta)


def ignores_connector(request: Request) -> bool:
    """Reports whether vLLM will run the request whatever a connector says, as it does after a failed load."""
    return bool(request.skip_reading_external_kv if since(0, 34) else request.skip_reading_prefix_cache)


def cache_key_of_adapter(lora: Any) -> object:
    return (lora.lora_name, lora.lora_path) if since(0, 36) else lora.lora_name


def start_over(manager: Any, request: Request) -> None:
    """Does what vLLM does after a failed load if its policy is to recompute."""
    request.num_computed_tokens = 0
    manager.free(request)


def keep_out_of_prefix_cache(manager: Any, request: Request, table: int, blocks: int) -> None:
    """Has vLLM pass over the request's first blocks in one table when it fills its prefix cache."""
    manager.coordinator.single_type_managers[table].num_cached_block[request.request_id] = blocks


def own_ip() -> str:
    """Returns VLLM_HOST_IP, or else the address of the default route."""
    from vllm.utils.network_utils import get_ip

    return str(get_ip())


def adapter_folder(path: str) -> str:
    from vllm.lora.utils import get_adapter_absolute_path

    return str(get_adapter_absolute_path(path))


def let_workers_drain(config: VllmConfig) -> None:
    """Gives workers all of --shutdown-timeout. vLLM would stop them after 5 s of it."""
    if config.shutdown_timeout > 5:
        os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", str(config.shutdown_timeout))
