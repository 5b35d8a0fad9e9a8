"""What a connector makes of its engine's version and interface, with no engine."""

import dataclasses
import unittest

from kvhaul._engine.release import Release


def release(version="0.36.0"):
    return Release("Engine", version, ((0, 32), (0, 36)), ValueError)


@dataclasses.dataclass
class Base:
    declared: int

    def __post_init__(self):
        self.assigned = self.only_read

    def hook(self, request):
        pass


class Derived(Base):
    pass


class Versions(unittest.TestCase):
    def test_fixes_and_other_builds_of_a_tested_series_count_as_tested(self):
        for version in ("0.32.0", "0.34.0", "0.36.1", "0.35.0+cu130", "0.32.0.post1"):
            self.assertTrue(release(version).is_tested, version)

    def test_later_ones_and_nightlies_do_not_and_are_not_refused(self):
        for version in (
            "0.31.0",
            "0.37.0",
            "0.360.0",
            "1.35.0",
            "0.36.1rc1.dev7+g1234",
            "0.1.dev1+g12",
            "dev",
        ):
            self.assertFalse(release(version).is_tested, version)
            release(version).refuse_before((0, 31))

    def test_earlier_ones_are_refused(self):
        for version in ("0.10.2", "0.30.9", "0.4.0"):
            words = f"Engine {version}. It needs 0.31 or later"
            self.assertRaisesRegex(ValueError, words, release(version).refuse_before, (0, 31))


class Interfaces(unittest.TestCase):
    def test_every_name_that_is_gone_is_told(self):
        names = {
            f"{__name__}:Derived": "declared assigned hook only_read",
            __name__: "release other",
            "no.such": "",
        }
        with self.assertRaises(ValueError) as refusal:
            release().require(names)
        self.assertEqual(
            str(refusal.exception),
            f"the interface of Engine 0.36.0: Derived.only_read is gone; {__name__}.other is gone; "
            "no.such cannot be imported: No module named 'no'. It has been tested with 0.32 to 0.36",
        )

    def test_a_hook_must_take_what_the_engine_passes(self):
        class Ours:
            def hook(self, request, tokens):
                pass

        release().require_calls(Derived, Base, ["hook"])
        with self.assertRaisesRegex(ValueError, r"Base.hook takes \(self, request\); Base.other is gone"):
            release().require_calls(Ours, Base, ["hook", "other"])
