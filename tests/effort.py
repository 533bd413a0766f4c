"""How hard the seeded tests try, and a count of what they did. `make test-long` sets NESTSAVE_TEST_LONG=1."""

import collections
import os

LONG = os.environ.get("NESTSAVE_TEST_LONG", "0") not in ("", "0")

tally = collections.Counter()  # printed at the end of the run


def scaled(quick, long):
    return long if LONG else quick
