"""A worker's account of its staging pool, which bounds the bytes in flight and nothing else.

KV for which there is no room stays in the engine's blocks. Waiting for room cannot deadlock, because each
user leaves some of the pool to those that are more urgent:

- A part that is known to be on offer may take any slot. Its pull ends whatever the engines do.
- An offer that holds a reservation may take all but the room of one such part, and of one part for each
  other reservation. Only offers that are computed and that a decoder waits for get one, and all ranks give
  them in the same order. So the first of those offers can always go on, on every rank.
- All else is done ahead of need, and may wait for long: an offer whose decoder still queues, or a pull whose
  part may not be computed yet. It leaves the room of the reservations and of a pull, and at least a quarter.
"""

from __future__ import annotations

import bisect
import collections
import enum
import itertools
from collections.abc import Callable, Iterator, Mapping

from . import cuts
from .lanes import Extents, Lane, Span, Spans

_DEFAULT_BYTES = (2 << 30) - (32 << 20)  # The arena aligns each group, and must still fit in 2 GiB.
_DEFAULT_TOKENS = 65536
_DEFAULT_REQUESTS = 64
_MAX_RESERVATIONS = 4


class Urgency(enum.IntEnum):
    READY = 0
    RESERVED = 1
    AHEAD = 2


def _sizes_for(
    slot_bytes: Mapping[Lane, int], tokens: int | None, requests: int | None, cache_tokens: int, part: int
) -> dict[Lane, int]:
    """Returns each lane's slots, for `tokens` tokens and the windows and states of `requests` requests.

    Either may be None, and is then the most that fits the default size. More tokens than the engine's own
    cache has would be of no use.
    """

    def sizes(tokens: int, requests: int) -> dict[Lane, int]:
        wanted = {lane: requests * lane.most_blocks for lane in slot_bytes}
        wanted.update({lane: min(n, lane.blocks_for(tokens)) for lane, n in wanted.items() if lane.grows})
        return {lane: max(n, sum(_rooms(lane, part))) for lane, n in wanted.items()}

    def most(limit: int, sizes_with: Callable[[int], dict[Lane, int]], budget: int) -> int:
        low, high = 1, limit
        while low < high:
            middle = (low + high + 1) // 2
            fits = sum(n * slot_bytes[lane] for lane, n in sizes_with(middle).items()) <= budget
            low, high = (middle, high) if fits else (low, middle - 1)
        return low

    count = requests or most(_DEFAULT_REQUESTS, lambda n: sizes(1, n), _DEFAULT_BYTES // 2)
    limit = min(_DEFAULT_TOKENS, max(cache_tokens, 8 * part))
    return sizes(tokens or most(limit, lambda n: sizes(n, count), _DEFAULT_BYTES), count)


def _rooms(lane: Lane, size: int) -> tuple[int, int]:
    """Returns the slots for a part that we offer, and for one that we pull, which may begin in mid-block."""
    if not lane.grows:
        return lane.most_blocks, lane.most_blocks
    ours, theirs = lane.blocks_for(size), lane.blocks_for(max(size, cuts.PART_TOKENS)) + 1
    return min(ours + (lane.reach is not None), lane.most_blocks), min(theirs, lane.most_blocks)


class Pool:
    def __init__(
        self, slot_bytes: Mapping[Lane, int], tokens: int | None, requests: int | None, cache_tokens: int
    ) -> None:
        part = cuts.part_size(slot_bytes, tokens)
        self.sizes = sizes = _sizes_for(slot_bytes, tokens, requests, cache_tokens, part)
        self.refused: dict[str, Urgency] = {}
        """The transfers that have found no room since `take_refused` was last called."""
        self._rooms = {lane: _rooms(lane, part) for lane in sizes}
        parts = [(sizes[lane] - pull) // offer for lane, (offer, pull) in self._rooms.items()]
        self._reservations = max(1, min([_MAX_RESERVATIONS, *(n // 4 for n in parts)]))
        self._free = {lane: _Slots(size) for lane, size in sizes.items()}
        self._queue: dict[str, None] = {}  # The first of these offers have the reservations.
        self._held: dict[str, collections.Counter[Lane]] = {}
        self._has_changed = False

    @property
    def is_unused(self) -> bool:
        return not (self._held or self._queue)

    def reserve(self, id: str) -> None:
        self._queue[id] = None

    def is_queued(self, id: str) -> bool:
        return id in self._queue

    def take(self, id: str, part: Extents, whole: Extents, is_ready: bool = False) -> Spans | None:
        """Takes slots for a part of a transfer, if there is room. Raises ValueError if it can never fit."""
        holders = list(itertools.islice(self._queue, self._reservations))
        urgency = Urgency.READY if is_ready else Urgency.RESERVED if id in holders else Urgency.AHEAD
        blocks = {lane: lane.blocks_of(extent) for lane, extent in part.items()}
        for lane, needed in blocks.items():
            if len(needed) > self.sizes[lane]:
                raise ValueError(
                    f"a part has {len(needed)} blocks of {lane.name}, and the pool {self.sizes[lane]}"
                )
            if len(needed) > self._free[lane].count - self._left_to_others(lane, urgency, holders, id):
                self.refused[id] = urgency
                return None
        self._held.setdefault(id, collections.Counter()).update({lane: len(n) for lane, n in blocks.items()})
        return {
            lane: Span(
                *part[lane], self._free[lane].take(len(n)), n.start - lane.blocks_of(whole[lane]).start
            )
            for lane, n in blocks.items()
        }

    def give_back(self, id: str, spans: Spans) -> None:
        for lane, span in spans.items():
            self._free[lane].give_back(span.slots)
            self._held[id][lane] -= len(span.slots)
            self._has_changed = True

    def forget(self, id: str) -> None:
        """For a transfer that has ended, and given back all its slots."""
        self._has_changed |= id in self._queue
        for account in (self._queue, self._held, self.refused):
            account.pop(id, None)

    def take_refused(self) -> list[str]:
        """Returns the transfers that should ask again, the most urgent first."""
        if not self._has_changed:
            return []
        refused, self.refused, self._has_changed = self.refused, {}, False
        return sorted(refused, key=refused.__getitem__)

    def _left_to_others(self, lane: Lane, urgency: Urgency, holders: list[str], id: str) -> int:
        offer, pull = self._rooms[lane]
        if urgency is Urgency.AHEAD:
            return max(pull + self._reservations * offer, self.sizes[lane] // 4)
        if urgency is Urgency.READY:
            return 0
        held = [self._held[other][lane] for other in holders if other != id and other in self._held]
        return pull + (self._reservations - 1) * offer - sum(min(offer, count) for count in held)


class _Slots:
    """Hands out neighbours where it can, since those are copied and sent in one piece."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._runs = [(0, count)]  # The start and the end of each, in order.

    def take(self, count: int) -> list[int]:
        self.count -= count
        slots: list[int] = []
        while missing := count - len(slots):
            lengths = [min(missing, end - start) for start, end in self._runs]
            start, end = self._runs[place := lengths.index(length := max(lengths))]
            self._runs[place : place + 1] = [(start + length, end)] if start + length < end else []
            slots += range(start, start + length)
        return slots

    def give_back(self, slots: list[int]) -> None:
        self.count += len(slots)
        for _, run in runs(slots):
            start, end = run.start, run.stop
            first = last = bisect.bisect(self._runs, (start, end))
            if first and self._runs[first - 1][1] == start:
                first, start = first - 1, self._runs[first - 1][0]
            if last < len(self._runs) and self._runs[last][0] == end:
                last, end = last + 1, self._runs[last][1]
            self._runs[first:last] = [(start, end)]


def runs(numbers: list[int]) -> Iterator[tuple[slice, slice]]:
    """Yields the positions and the values of each run of consecutive numbers."""
    start = 0
    for end in range(1, len(numbers) + 1):
        if end == len(numbers) or numbers[end] != numbers[end - 1] + 1:
            yield slice(start, end), slice(numbers[start], numbers[end - 1] + 1)
            start = end
