"""Costly cases take turns, so that a run stays short. LAPILLI_TEST_TURN says whose it is."""

import os
from collections import defaultdict

TURN = os.environ.get("LAPILLI_TEST_TURN", "0")


def in_turn(cases, every):
    """One case in so many, or with the turn `all`, each."""
    return cases if TURN == "all" else cases[int(TURN) % min(every, len(cases)) :: every]


def waiting(items):
    """The tests with the mark `turns(every)` whose turn it is not."""
    groups = defaultdict(list)
    for item in items:
        if mark := item.get_closest_marker("turns"):
            groups[item.function, *mark.args].append(item)
    return {
        item
        for (_, every), group in groups.items()
        for item in set(group) - set(in_turn(group, every))
    }
