"""Ordering commands by their hazards, and keeping submissions short."""

from collections.abc import Iterator, Sequence

from lapilli.engine.bindings.device import Device
from lapilli.engine.bindings.protocol import Buffer, Command

# Operations that a modest device of each type does in about 100 ms. An operating system resets a
# GPU that is busy for about two seconds; on a software driver this only keeps Ctrl-C prompt.
_BUDGETS = {"discrete": 2e11, "cpu": 1e10}
_OTHER_BUDGET = 2e10


def submission_budget(device: Device) -> float:
    return _BUDGETS.get(device.type, _OTHER_BUDGET)


def stages(commands: Sequence[Command]) -> list[list[Command]]:
    """Put each command in the earliest stage after all that it conflicts with.

    Two commands conflict where their regions overlap and one of them writes.
    """
    result: list[list[Command]] = []
    # For each buffer: (start, end, whether written) -> the last stage that used it so.
    uses: dict[Buffer, dict[tuple[int, int, bool], int]] = {}
    for command in commands:
        level = 0
        accesses = list(zip(command.regions, command.writes, strict=True))
        for (buffer, start, size), writes in accesses:
            for (low, high, wrote), stage in uses.setdefault(buffer, {}).items():
                if stage >= level and (writes or wrote) and low < start + size and start < high:
                    level = stage + 1
        for (buffer, start, size), writes in accesses:
            key = (start, start + size, writes)
            uses[buffer][key] = max(level, uses[buffer].get(key, 0))
        if level == len(result):
            result.append([])
        result[level].append(command)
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
