"""Hazards as users read them: with the op, the GLSL lines and the invocations."""

from collections.abc import Sequence
from dataclasses import dataclass

from lapilli.base.errors import CheckError
from lapilli.engine.bindings.emulated.lanes import Action, Finding
from lapilli.engine.bindings.emulated.sources import SourceMap
from lapilli.engine.bindings.protocol import DispatchOrigin

_MOST_SHOWN = 3


@dataclass(frozen=True)
class Event:
    """What one invocation did. `lines` starts with its own, and goes on with those of callers."""

    lines: tuple[str, ...]
    glsl: str  # the text of the first line
    workgroup: int
    invocation: int
    action: str

    def __str__(self) -> str:
        who = f"invocation {self.invocation} of workgroup {self.workgroup}"
        return listing(self.lines, self.glsl, f"{who} {self.action}")


@dataclass(frozen=True)
class Hazard:
    """Something that a kernel did and that a card need not forgive. A race has two events."""

    kind: str
    op: str
    kernel: str
    events: tuple[Event, ...]
    caveat: str = ""  # why the lines are missing or approximate

    @property
    def lines(self) -> tuple[str, ...]:
        return tuple(line for event in self.events for line in event.lines)

    def __str__(self) -> str:
        parts = [f"{self.op}: {self.kind} in the kernel {self.kernel}", *map(str, self.events)]
        return "\n".join([*parts, f"  {self.caveat}"] if self.caveat else parts)


class HazardError(CheckError):
    """An emulated card met hazards. The message shows the first few, and `hazards` has all."""

    hazards: tuple[Hazard, ...] = ()


def hazard_of(finding: Finding, origin: DispatchOrigin, source: SourceMap) -> Hazard:
    def event(action: Action) -> Event:
        text = action.text
        if action.memory:
            text = text.replace("{memory}", source.name(action.memory))
        lines, glsl = source.lines(action.site), source.text(action.site)
        return Event(lines, glsl.strip(), action.workgroup, action.invocation, text)

    events = tuple(map(event, finding.actions))
    return Hazard(finding.kind, origin.op, origin.kernel, events, source.caveat)


def error_for(hazards: Sequence[Hazard], card: str) -> HazardError:
    parts = [str(hazard) for hazard in hazards[:_MOST_SHOWN]]
    more = len(hazards) - len(parts)
    parts.append(f"Found on {card}" + (f", with {more} more." if more else "."))
    error = HazardError("\n".join(parts))
    error.hazards = tuple(hazards)
    return error


def listing(lines: Sequence[str], glsl: str, remark: str) -> str:
    """A remark on a line of GLSL, in the manner of a compiler's message."""
    parts = [f"  {lines[0]}: {remark}"]
    if glsl:
        parts.append(f"      {glsl.strip()}")
    if lines[1:]:
        parts.append(f"      called from {', '.join(lines[1:])}")
    return "\n".join(parts)
