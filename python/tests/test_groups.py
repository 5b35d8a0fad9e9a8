"""Caches with groups and stages, between real sidecars."""

import concurrent.futures
import itertools
import random

from kvhaul import Refused
from tests.support import TIMEOUT, frozen, kill, plugin_pid, sidecar_pid
from tests.test_client import ClientCase

VECTOR = 8  # Bytes.
# name: layers, heads, vectors, and the tokens that a request moves
MODEL = {
    "full": (3, 2, 2, range(11)),
    "window": (2, 2, 2, range(6, 11)),
    "state": (4, 2, 1, range(1)),
    "index": (1, 1, 1, range(11)),
}


class Integer:
    """Behaves as numpy's and torch's integers do: an index, but no int."""

    def __init__(self, value):
        self.value = value

    def __index__(self):
        return self.value


class Rank:
    """One rank of an engine, with the blocks of one request."""

    def __init__(self, case, tp, tp_rank, pp, pp_rank, block_size, **more):
        self.groups, self.tp, self.tp_rank = {}, tp, tp_rank
        for name, (layers, heads, vectors, _) in random.sample(sorted(MODEL.items()), len(MODEL)):
            self.groups[name] = {
                "name": name,
                "dtype": "uint8",
                "layers": layers,
                "layer_range": [layers * pp_rank // pp, layers * (pp_rank + 1) // pp],
                "kv_heads": heads,
                "vectors": vectors,
                "head_size": VECTOR,
                "blocks": 8,
                "block_size": 1 if name == "state" else block_size,
            }
        place = {"tp_size": tp, "tp_rank": tp_rank, "pp_size": pp, "pp_rank": pp_rank}
        self.client = case.start(cache={"model": "m", **place, "groups": list(self.groups.values())}, **more)
        self.arena = self.client.arena()
        self.offsets = {group["name"]: group["offset"] for group in self.client.status()["groups"]}
        self.blocks = {name: random.sample(range(8), 8) for name in MODEL}

    def extents(self, names=MODEL):
        return {
            name: {
                "blocks": self.blocks[name],
                "skip_tokens": MODEL[name][3].start,
                "tokens": MODEL[name][3].stop,
            }
            for name in names
        }

    def filled(self, names=MODEL):
        """Returns an arena that holds the request's tokens in those groups, and zeros elsewhere."""
        arena = bytearray(len(self.arena.buffer))
        for name in names:
            group, (_, all_heads, vectors, tokens) = self.groups[name], MODEL[name]
            size, heads = group["block_size"], max(all_heads // self.tp, 1)
            first, end = group["layer_range"]
            for layer, kv, token, head in itertools.product(
                range(first, end), range(vectors), tokens, range(heads)
            ):
                block = ((layer - first) * vectors + kv) * 8 + self.blocks[name][token // size]
                at = self.offsets[name] + ((block * size + token % size) * heads + head) * VECTOR
                place = [name, layer, kv, token, self.tp_rank * all_heads // self.tp + head]
                arena[at : at + VECTOR] = random.Random(str(place)).randbytes(VECTOR)
        return arena

    def offer(self, names=MODEL):
        self.arena.buffer[:] = self.filled()
        return self.client.offer("r", self.arena, groups=self.extents(names))


class Groups(ClientCase):
    def engine(self, tp, pp, block_size, **more):
        places = itertools.product(range(pp), range(tp))
        with concurrent.futures.ThreadPoolExecutor() as pool:
            return list(pool.map(lambda at: Rank(self, tp, at[1], pp, at[0], block_size, **more), places))

    def hand_over(self, producers, consumers, names=MODEL):
        tickets = [rank.offer() for rank in producers]
        for rank in consumers:
            rank.arena.buffer[:] = bytes(len(rank.arena.buffer))
            rank.client.pull(
                "r", random.sample(tickets, len(tickets)), rank.arena, groups=rank.extents(names)
            )
        for rank in consumers:
            self.assertEqual(self.outcomes(rank.client, 1), [("r", "pull", "ok")])
            self.assertEqual(rank.arena.buffer, rank.filled(names))
        for rank in producers:
            self.assertEqual(self.outcomes(rank.client, 1), [("r", "offer", "ok")])

    def test_any_ranks_and_stages_hand_over_to_any_others(self):
        engines = [self.engine(2, 1, 4, checksum=True), self.engine(1, 3, 3), self.engine(2, 2, 2)]
        for producers, consumers in itertools.permutations(engines, 2):
            self.hand_over(producers, consumers)
        self.hand_over(engines[0], engines[2], ["state", "window"])
        self.hand_over(engines[2], engines[1], [])

    def test_what_was_not_offered_is_incompatible_and_writes_nothing(self):
        (producer,), (consumer,) = self.engine(1, 1, 4), self.engine(1, 1, 2)
        wider = {**consumer.extents(["window"])["window"], "skip_tokens": 5}
        for groups, cause in [
            (consumer.extents(["full", "state"]), "the group state, which .* does not offer"),
            ({"window": wider}, "tokens 5 to 11, but .* offers 6 to 11 .in the group window"),
        ]:
            consumer.client.pull("r", [producer.offer(["full", "window"])], consumer.arena, groups=groups)
            (event,) = self.take(consumer.client, 1)
            self.assertRegex(f"{event.code}: {event.cause}", f"^incompatible: .*{cause}")
            self.assertEqual((set(event.invalid_groups), event.invalid_blocks), (set(groups), ()))
            self.assertFalse(any(consumer.arena.buffer))
            self.assertEqual(self.outcomes(producer.client, 1), [("r", "offer", "abandoned")])

    def test_a_failed_pull_lists_each_groups_blocks_also_if_its_sidecar_dies(self):
        (producer,), (consumer,) = self.engine(1, 1, 4), self.engine(1, 1, 2)
        blocks, groups = consumer.blocks, consumer.extents(["window", "state"])
        expected = {"window": tuple(blocks["window"][3:6]), "state": (blocks["state"][0],)}
        pid = sidecar_pid(consumer.client.status())
        with frozen(plugin_pid(producer.client.status())):
            tickets = [producer.offer()]
            consumer.client.hold("r", tickets)
            consumer.client.pull("r", tickets, consumer.arena, groups=groups)
            consumer.client.cancel("r")
            self.assertEqual(self.take(consumer.client, 1)[0].invalid_groups, expected)
            self.take(producer.client, 1)

            consumer.client.pull("r", [producer.offer()], consumer.arena, groups=groups)
            kill(pid)
            (event,) = self.take(consumer.client, 1)
        self.assertEqual((event.code, event.invalid_groups), ("sidecar_lost", expected))

    def test_a_request_that_does_not_fit_the_groups_is_refused(self):
        (rank,) = self.engine(1, 1, 4)
        full = rank.extents(["full"])
        for fields, message in [
            ({"blocks": [1], "tokens": 1}, "give blocks and tokens under groups"),
            ({"blocks": [1], "tokens": 1, "groups": full}, "cannot stand beside groups"),
            ({}, "blocks is required, or else groups"),
            ({"groups": {"full": {"blocks": [], "tokens": 0}}}, "an offer needs at least 1"),
            ({"groups": {"ful": full["full"]}}, 'no group "ful"'),
            ({"groups": {"full": {"blocks": [1]}}}, "tokens is required"),
            ({"groups": {"full": {"blocks": [8], "tokens": 1}}}, "has blocks 0 to 7 .in the group full"),
        ]:
            with self.assertRaisesRegex(Refused, f"^invalid: .*{message}"):
                rank.client.offer("r", rank.arena, **fields)
        self.assertEqual(rank.client.status()["live"]["offers"], 0)

    def test_any_kind_of_integer_will_do(self):
        client = self.start(attempts=Integer(2))
        arena, one = client.arena(TIMEOUT), Integer(1)
        ticket = client.offer("o", arena, [one], Integer(4), skip_tokens=one)
        extent = {"blocks": [Integer(2)], "tokens": Integer(3), "skip_tokens": one}
        client.pull("p", [{**ticket, "added": {"by": ["a later version"]}}], arena, groups={"kv": extent})
        self.assertEqual(self.outcomes(client, 2), [("o", "offer", "ok"), ("p", "pull", "ok")])
