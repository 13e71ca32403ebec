"""The invocations that run side by side, which of them are active, and what they did wrong."""

from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lapilli.engine.bindings.emulated.values import Array

Site: TypeAlias = tuple[int, ...]  # the places of the calls that led to an instruction, and its own


class MemoryName(NamedTuple):
    """A buffer by its binding, or shared memory by its rank among the module's variables."""

    is_shared: bool
    number: int


class Action(NamedTuple):
    """What one invocation did. "{memory}" in the text stands for the name of the memory."""

    site: Site
    workgroup: int
    invocation: int
    text: str
    memory: MemoryName | None = None


class Finding(NamedTuple):
    """A hazard as the interpreter sees it, before it has GLSL lines. A race has two actions."""

    kind: str
    actions: tuple[Action, ...]


class Mask:
    """A set of lanes."""

    def __init__(self, on: Array) -> None:
        self.on = on
        self.count = np.count_nonzero(on)

    @cached_property
    def lanes(self) -> Array:
        return np.flatnonzero(self.on)

    def compress(self, value: Array) -> Array:
        """A value's entries for these lanes alone."""
        if value.shape[-1] != len(self.on):
            return value.repeat(self.count, -1)
        return value if self.count == len(self.on) else value[..., self.lanes]

    def expand(self, entries: Array) -> Array:
        """The reverse of `compress`, with zero in all other lanes."""
        if self.count == len(self.on):
            return entries
        value = np.zeros((*entries.shape[:-1], len(self.on)), entries.dtype)
        value[..., self.lanes] = entries
        return value


class Lanes:
    """A batch of workgroups side by side, each padded with idle lanes to whole subgroups.

    `findings` keeps the first hazard of each kind at each site.
    """

    def __init__(self, workgroup_size: int, subgroup_size: int) -> None:
        self.workgroup_size, self.subgroup_size = workgroup_size, subgroup_size
        self.padded_size = workgroup_size + -workgroup_size % subgroup_size
        self.findings: dict[tuple[Any, ...], Finding] = {}
        self.start(0, 0)

    def start(self, first_workgroup: int, workgroups: int) -> None:
        self.workgroups = workgroups
        self.first = first_workgroup * self.padded_size  # lane 0's number in the whole dispatch
        self.index = np.arange(workgroups * self.padded_size)
        self.everyone = self.active = Mask(self.index % self.padded_size < self.workgroup_size)
        self.calls: Site = ()

    def action(self, site: Site, number: Any, text: str, memory: MemoryName | None) -> Action:
        """Describe what the lane with this number in the whole dispatch did."""
        return Action(site, *divmod(int(number), self.padded_size), text, memory)

    def report(self, kind: str, *actions: Action) -> None:
        key = (kind, *sorted(action.site for action in actions))
        self.findings.setdefault(key, Finding(kind, actions))

    def flag(
        self, kind: str, place: int, lane: Any, text: str, memory: MemoryName | None = None
    ) -> None:
        """Report a hazard of one lane of this batch, at the instruction that is running."""
        self.report(kind, self.action((*self.calls, place), self.first + lane, text, memory))

    def require_all(self, size: int, kind: str, place: int) -> None:
        """Flag a subgroup or workgroup of `size` lanes, of which only some are active."""
        if self.active.count == self.everyone.count:
            return
        active = self.active.on.reshape(-1, size)
        missing = active.any(1, keepdims=True) & self.everyone.on.reshape(-1, size) & ~active
        if missing.any():
            group, absent = divmod(int(missing.argmax()), size)
            absent = (group * size + absent) % self.padded_size
            present = group * size + active[group].argmax()
            self.flag(kind, place, present, f"gets here without invocation {absent}")
