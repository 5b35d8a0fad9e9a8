"""Runs the tests that need no real vLLM, and says why any were skipped."""

import collections
import sys
import unittest

from tests.support import PROGRAM

if not PROGRAM.exists():
    sys.exit(f"{PROGRAM} is missing: run `make build`")
result = unittest.main(
    module=None, argv=["tests", *(sys.argv[1:] or ["discover", "-s", "tests", "-t", "."])], exit=False
).result
for reason, count in collections.Counter(reason for _, reason in result.skipped).items():
    print(f"SKIP {count} tests: {reason}")
sys.exit(not result.wasSuccessful())
