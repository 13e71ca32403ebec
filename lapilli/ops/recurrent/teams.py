"""How the delta rule's kernels share out a head's state, as `recurrent/teams.glsl` does it."""

from typing import NamedTuple

from lapilli.base.integers import ceil_div, power_of_two
from lapilli.engine.lowering.builder import Builder

_TEAM = 8  # invocations that share a row of a head's state, and so move 128 bytes of it at a time
_MOST_QUADS = 4  # vec4s of a row in each invocation; twice as many spill on Intel's cards


class Teams(NamedTuple):
    size: int  # the invocations that hold one row
    quads: int  # the vec4s of it in each
    per_group: int  # the teams in a workgroup
    lanes: int  # of a subgroup if a team adds up by shuffles, and else 0

    @classmethod
    def choose(cls, b: Builder, key_dim: int) -> "Teams":
        target, key_quads = b.target, power_of_two(key_dim // 4)
        size = max(min(_TEAM, key_quads), key_quads // _MOST_QUADS)
        # A subgroup wider than the target's best would have too few registers for each lane.
        shuffles = "subgroup_shuffle" in target.features and target.lanes >= size
        if shuffles and b.choose("delta-sums", ["shuffles", "shared"]) == "shared":
            shuffles = False
        teams = cls(size, ceil_div(key_dim // 4, size), 0, target.lanes if shuffles else 0)
        return teams.at_most(min(16, b.group_size(128) // size))

    def at_most(self, count: int) -> "Teams":
        """Return so many teams, or as many more as make a workgroup of whole subgroups."""
        return self._replace(per_group=max(count, self.lanes // self.size))

    @property
    def constants(self) -> dict[str, int]:
        return {
            "GROUP_SIZE": self.per_group * self.size,
            "TEAM": self.size,
            "KEY_QUADS": self.quads,
        }

    @property
    def defines(self) -> dict[str, str]:
        return {"SUBGROUP_SHUFFLE": "1"} if self.lanes else {}
