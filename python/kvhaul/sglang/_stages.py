"""Lets the first stage of a prefill server's pipeline answer for all.

SGLang polls only that stage's senders, and every stage then does as it says.
"""

from __future__ import annotations

import collections
import weakref
from typing import Protocol

from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.pp_consensus_store import PPConsensusStore
from sglang.srt.runtime_context import get_parallel


class _Sender(Protocol):
    id: str
    """The same on all stages, since they get the same requests in the same order."""

    def poll(self) -> int: ...


class Stages:
    def __init__(self) -> None:
        parallel = get_parallel()
        self._phases = PPConsensusStore(parallel.pp_size, parallel.pp_rank, parallel.pp_group)
        self._unfinished: list[_Sender] = []
        self._forgotten: collections.deque[str] = collections.deque()

    def add(self, sender: _Sender) -> None:
        """Its phase is kept for as long as SGLang keeps the sender, which it may drop without a word."""
        self._unfinished.append(sender)
        weakref.finalize(sender, self._forgotten.append, sender.id)

    def advance(self) -> None:
        """Polls this stage's senders, and tells the first stage what has changed."""
        ended = KVPoll.Success, KVPoll.Failed
        self._unfinished = [sender for sender in self._unfinished if self._publish(sender) not in ended]
        while self._forgotten:
            self._phases.pop(self._forgotten.popleft())

    def slowest(self, sender: _Sender) -> int:
        """A failure need not wait for other stages: each stops its copies when SGLang fails the request."""
        self._publish(sender)
        return int(
            min(KVPoll.Bootstrapping if each is None else each for each in self._phases.collect(sender.id))
        )

    def _publish(self, sender: _Sender) -> int:
        if (phase := int(sender.poll())) != self._phases.get(sender.id):
            self._phases[sender.id] = phase
        return phase
