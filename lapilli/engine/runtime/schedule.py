"""Ordering dispatches by their hazards, and keeping submissions short."""

from collections.abc import Iterator, Sequence

from lapilli.engine.bindings.protocol import BoundDispatch, Buffer


def stages(dispatches: Sequence[BoundDispatch]) -> list[list[BoundDispatch]]:
    """Put each dispatch in the earliest stage after all that it conflicts with.

    Two dispatches conflict where their regions overlap and one of them writes.
    """
    result: list[list[BoundDispatch]] = []
    # For each buffer: (start, end, whether written) -> the last stage that used it so.
    uses: dict[Buffer, dict[tuple[int, int, bool], int]] = {}
    for dispatch in dispatches:
        level = 0
        accesses = list(zip(dispatch.regions, dispatch.writes, strict=True))
        for (buffer, start, size), writes in accesses:
            for (low, high, wrote), stage in uses.setdefault(buffer, {}).items():
                if stage >= level and (writes or wrote) and low < start + size and start < high:
                    level = stage + 1
        for (buffer, start, size), writes in accesses:
            key = (start, start + size, writes)
            uses[buffer][key] = max(level, uses[buffer].get(key, 0))
        if level == len(result):
            result.append([])
        result[level].append(dispatch)
    return result


def runs(costs: Sequence[float], budget: float) -> Iterator[slice]:
    """Consecutive items that together stay within the budget, or one alone that does not."""
    start, total = 0, 0.0
    for index, cost in enumerate(costs):
        if index > start and total + cost > budget:
            yield slice(start, index)
            start, total = index, 0.0
        total += cost
    if costs:
        yield slice(start, len(costs))
