"""A client for the kvhaul sidecar, which moves KV-cache blocks between engines.

It needs the standard library only. The engines' connectors are in `kvhaul.vllm` and `kvhaul.sglang`.
"""

from ._client import Client
from ._types import Arena, Error, Event, Refused, StartError, Ticket

__all__ = ["Arena", "Client", "Error", "Event", "Refused", "StartError", "Ticket"]
