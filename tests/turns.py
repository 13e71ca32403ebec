"""Which of the costly tests a run takes. A thorough run, such as CI's, takes more of them."""

import os
from collections import defaultdict

TURN = os.environ.get("LAPILLI_TEST_TURN", "0")
THOROUGH = TURN == "all" or os.environ.get("LAPILLI_TEST_THOROUGH") == "1"


def in_turn(cases, every):
    """Return one case in `every`, or a third of those if the run is not thorough."""
    if TURN == "all":
        return cases
    stride = every if THOROUGH else 3 * every
    return cases[int(TURN) % min(stride, len(cases)) :: stride]


def is_only_for_thorough_runs(item):
    """Return whether a test has the mark `thorough`, and any parameters that the mark names."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return any(mark.kwargs.items() <= parameters.items() for mark in item.iter_markers("thorough"))


def left_out(items):
    """Return the tests that the marks `thorough` and `turns(every)` keep out of this run."""
    omitted, groups = set(), defaultdict(list)
    for item in items:
        if not THOROUGH and is_only_for_thorough_runs(item):
            omitted.add(item)
        elif mark := item.get_closest_marker("turns"):
            groups[item.function, *mark.args].append(item)
    for (_, every), group in groups.items():
        omitted |= set(group) - set(in_turn(group, every))
    return omitted
