"""The cuts of a transfer, and the pool that its parts pass through."""

import itertools
import random
import unittest

from kvhaul._engine.cuts import PART_TOKENS, Cuts, part_size, reach_of
from kvhaul._engine.lanes import Extent, Lane
from kvhaul._engine.pool import Pool

FULL, STATE, MIB = Lane.full(16), Lane.state(16), 1 << 20


def total(slot_bytes, **options):
    sizes = Pool(slot_bytes, **{"tokens": None, "requests": None, "cache_tokens": 1 << 30, **options}).sizes
    return sum(slot_bytes[lane] * size for lane, size in sizes.items())


class Sizes(unittest.TestCase):
    def test_the_default_is_at_most_2_gib(self):
        models = {
            "Llama-3.1-8B": {FULL: 2 * MIB},
            "Llama-2-13B": {FULL: 25 * MIB // 2},
            "Qwen3.5-27B": {Lane.full(784): 49 * MIB, Lane.state(784): 147 * MIB},
            "Gemma-3-27B": {FULL: 5 * MIB // 4, Lane("window", 16, 1023): 13 * MIB // 2},
            "DeepSeek-V3.2": {Lane.full(64): 9 * MIB // 2, Lane.of_rows("dsa", row_tokens=64): MIB // 2},
        }
        for name, slot_bytes in models.items():
            self.assertIn(total(slot_bytes) // MIB, range(1900, 2048), name)

    def test_it_is_no_larger_than_the_engines_cache_unless_it_is_set(self):
        self.assertEqual(total({FULL: 1}, cache_tokens=4096), 256)
        self.assertEqual(total({FULL: 1}, cache_tokens=4096, tokens=8192), 512)
        self.assertEqual(Pool({FULL: 1, STATE: 1}, 1024, 5, 1).sizes, {FULL: 64, STATE: 5})


class Cutting(unittest.TestCase):
    def test_the_parts_have_each_token_once_and_each_fits_the_smallest_pool(self):
        dice = random.Random(0)
        for _ in range(500):
            size, tokens = dice.choice((1, 16, 48, 784)), dice.choice((dice.randint(1, 6000), 512, 513, 4096))
            pages = -(-tokens // size)
            lanes = [Lane.full(size), Lane.state(size), Lane("window", size, dice.randint(1, 3000))]
            extents = {lane: lane.extent(tokens, dice.randrange(tokens)) for lane in lanes}
            extents[Lane.of_rows("paged", row_tokens=size)] = Extent(0, dice.randint(0, pages + 1))
            extents[Lane.of_rows("ring", 5)] = Extent(0, 5)
            cuts = Cuts.of(tokens, part_size(extents, 1), max(itertools.starmap(reach_of, extents.items())))
            self.assertEqual(Cuts.parse(tokens, cuts.fields()), cuts)
            pool, moved = Pool(dict.fromkeys(extents, 1), 1, 1, 1), {lane: [] for lane in extents}
            pool.reserve("r")
            for number in range(cuts.first(extents), cuts.last + 1):
                spans = pool.take("r", cuts.part(number, extents), extents)
                for lane, span in spans.items():
                    self.assertEqual(span.place, (span.skip - extents[lane].skip) // lane.block_size)
                    moved[lane] += range(span.skip, span.tokens)
                pool.give_back("r", spans)
            self.assertEqual(moved, {lane: list(range(*extent)) for lane, extent in extents.items()})


class Room(unittest.TestCase):
    def take_all(self, pool, id, **options):
        part = {FULL: Extent(0, PART_TOKENS)}
        return list(iter(lambda: pool.take(id, part, part, **options), None))

    def test_each_urgency_leaves_room_for_the_next(self):
        pool = Pool({FULL: 1}, 32 * PART_TOKENS, 1, 1)
        self.assertEqual(len(self.take_all(pool, "queueing")), 24)
        for id in "abcde":
            pool.reserve(id)
        self.assertEqual([len(self.take_all(pool, id)) for id in "edcba"], [0, 3, 1, 1, 1])
        self.assertEqual(len(self.take_all(pool, "pull", is_ready=True)), 2)

    def test_slots_are_never_shared_and_are_one_run_again_in_the_end(self):
        pool, dice, taken = Pool({FULL: 1}, 1600, 1, 1), random.Random(0), []
        for _ in range(2000):
            part = {FULL: Extent(0, dice.randint(1, 500))}
            if spans := pool.take("r", part, part, is_ready=True):
                taken.append(spans)
            else:
                pool.give_back("r", taken.pop(dice.randrange(len(taken))))
            slots = [slot for spans in taken for slot in spans[FULL].slots]
            self.assertEqual(len(slots), len(set(slots) & set(range(100))))
        for spans in taken:
            pool.give_back("r", spans)
        whole = {FULL: Extent(0, 1600)}
        self.assertEqual(pool.take("r", whole, whole, is_ready=True)[FULL].slots, list(range(100)))
