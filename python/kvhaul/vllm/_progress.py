"""What the scheduler's half of the connector remembers of each request."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._engine.origin import Origin
from ._handoff import Handoff, Media
from ._offers import Offering

if TYPE_CHECKING:
    from vllm.v1.request import Request


class Load(enum.Enum):
    NONE = enum.auto()
    """No load was begun, or the request has begun to run on what was loaded."""
    RUNNING = enum.auto()
    UNWANTED = enum.auto()
    """It is running, and the request must start over when it ends."""
    OVER = enum.auto()


@dataclass
class Progress:
    """Where one unfinished request stands."""

    request: Request
    pull_id: str
    offering: Offering | None = None
    handoff: Handoff | None = None
    """What there is to pull, until it has been pulled or let go."""
    key: str = ""
    reader: Progress | None = None
    """The request with the same parameters that came first, and so has the lease."""
    cached: int = 0
    """The tokens that vLLM found in its own cache when it last asked."""
    queued: bool = True
    salt: str = ""
    """What has been added to its cache salt."""
    load: Load = Load.NONE
    origin: Origin | None = None
    """The weights and adapter at the time when the request last got blocks, to load or to compute."""
    absent: Media | None = None
    """The media that the prefill server had, and this request lacks. It must not compute their tokens."""
    refused: bool = False
    is_doubted: bool = False
    """Whether another connector may have loaded some of its KV, and vLLM may yet find that this failed."""
    is_outdated: bool = False
    """Whether it has been logged that its KV will not be offered."""
