"""Fuzzes JSON values. The seed is fixed, and KVHAUL_FUZZ=N makes each test N times as long."""

import copy
import os

_ODD = [
    *(None, True, False, 0, 1, -1, 7, 1 << 31, 1 << 63, -(10**30), 0.5, 1e999, float("nan")),
    *("", "decode", "a:1", "kvhaul,", "0" * 64, "\ud800", "%s\n\0", "x" * 5000),
    *([], [[]], [1, 2], [1, 2, "\ud800", 4], {}, {"room": 1}),
]


def rounds(quick):
    return range(quick * int(os.environ.get("KVHAUL_FUZZ", "1")))


def mutated(dice, value):
    """Returns a copy of a list or a map in which up to three entries, at any depth, are changed or gone."""
    value = copy.deepcopy(value)
    for _ in range(dice.choice((1, 1, 2, 3))):
        if not (entries := list(_entries(value))):
            break
        (holder, key), (other, other_key) = dice.choice(entries), dice.choice(entries)
        old, way = holder[key], dice.randrange(8)
        if way == 0:
            del holder[key]
        elif way == 1:
            holder[key] = copy.deepcopy(other[other_key])
        elif way <= 3 and type(old) is int:
            holder[key] = old + dice.randint(-9, 9)
        elif way <= 3 and isinstance(old, (str, list)):
            holder[key] = old[: dice.randint(0, len(old))] * dice.randint(1, 2)
        else:
            holder[key] = copy.deepcopy(dice.choice(_ODD))
    return value


def _entries(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _entries(value[key])
