"""Which of the costly tests a run takes, so that `scripts/test` stays short."""

import os
from collections import defaultdict

TURN = os.environ.get("LAPILLI_TEST_TURN", "0")
THOROUGH = TURN == "all" or os.environ.get("LAPILLI_TEST_THOROUGH") == "1"


def in_turn(cases, every):
    """Return one case in so many or, if the turn is `all`, every case."""
    return cases if TURN == "all" else cases[int(TURN) % min(every, len(cases)) :: every]


def left_out(items):
    """Return the tests that the marks `thorough` and `turns(every)` keep out of this run."""
    omitted, groups = set(), defaultdict(list)
    for item in items:
        if item.get_closest_marker("thorough") and not THOROUGH:
            omitted.add(item)
        elif mark := item.get_closest_marker("turns"):
            groups[item.function, *mark.args].append(item)
    for (_, every), group in groups.items():
        omitted |= set(group) - set(in_turn(group, every))
    return omitted
