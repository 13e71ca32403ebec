"""What the port's modules say that they returned, and whether that is in the reference's order."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from lapilli.trace.analysis.compare.dataflow import Returned, View
from lapilli.trace.analysis.compare.paths import Paths
from lapilli.trace.analysis.compare.reference import Call

_POSITION = re.compile(r"[0-9]{1,9}(\.[0-9]{1,9})*")


class Result(NamedTuple):
    view: View
    name: str  # its position or key, or "" if that says nothing
    end: int  # the place of the last op before its call returned


def returns_by_module(returns: Iterable[Returned], paths: Paths) -> dict[str, list[Returned]]:
    """Return the calls of each module for which the trace has the result of every call."""
    calls = defaultdict(list)
    for each in returns:
        if each.record.has_scope and (path := paths.module_at(each.record.scope)):
            calls[path].append(each)
    return {path: known for path, known in calls.items() if all(each.views for each in known)}


def results_of(returns: Iterable[Returned]) -> dict[Hashable, Result]:
    """Return the results by their views' keys.

    Only a module's results keep their names, because a compiler orders a graph's as it likes.
    """
    results: dict[Hashable, Result] = {}
    for each in returns:
        for name, view in each.views.items():
            is_module = each.record.children is not None
            results.setdefault(view.key, Result(view, name if is_module else "", each.end))
    return results


def misplaced(call: Call, names: Mapping[int, str]) -> dict[int, int]:
    """Find the results that ours returns in each other's places.

    `names` has our name for the partner of each slot. For each misplaced slot, this returns the
    slot whose partner we return in its place.
    """
    ours, theirs = _ranked(names), _ranked({slot: call.name(slot) for slot in names})
    slots_by_our_name = {name: slot for slot, name in ours.items() if name}
    moved = {slot: slots_by_our_name.get(theirs[slot], slot) for slot in names}
    while True:
        cycles = {slot: other for slot, other in moved.items() if other != slot and other in moved}
        if cycles == moved:
            return moved
        moved = cycles


def _ranked(names: Mapping[int, str]) -> dict[int, str]:
    """Replace positions by their ranks, since a port may leave results out or nest them anew."""
    positions = {
        slot: list(map(int, name.split(".")))
        for slot, name in names.items()
        if _POSITION.fullmatch(name)
    }
    ranks = enumerate(sorted(positions, key=positions.__getitem__))
    return dict(names) | {slot: str(rank) for rank, slot in ranks}
