"""The results of a profile, which each process saves, and the command adds up."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct, field, structs


class Recapture(Struct):
    """How often a captured function was recorded again for one reason."""

    function: str
    reason: str
    count: int = 0
    seconds: float = 0.0


class Line(Struct):
    """What one line of source has cost. The times are None where the device has no clock."""

    file: str
    line: int
    device_seconds: float | None = None
    first_run_seconds: float | None = None  # of kernels that a software driver compiles then
    build_seconds: float = 0.0  # of pipelines that Kompute builds just before they run
    dispatches: int = 0
    uploads: int = 0
    uploaded_bytes: int = 0
    reads: int = 0
    read_bytes: int = 0
    waits: int = 0
    waited_seconds: float = 0.0
    captures: int = 0
    kernels_built: int = 0
    peak_bytes: int = 0  # the most device memory that was live when the line ran
    recaptures: list[Recapture] = field(default_factory=list)

    def recapture(self, function: str, reason: str) -> Recapture:
        """Return the entry for a function and a reason, which is added if it is new."""
        for known in self.recaptures:
            if (known.function, known.reason) == (function, reason):
                return known
        self.recaptures.append(Recapture(function, reason))
        return self.recaptures[-1]


class DeviceUse(Struct):
    """The engines of one device and binding. The peaks are those of the one that took most."""

    device: str
    type: str
    binding: str
    clock: str  # "device", "host", "none", or "emulated", which has none either
    engines: int = 0
    unclosed_engines: int = 0  # in a process that died, or that outlived the script
    peak_bytes: int = 0
    peak_host_bytes: int = 0


class Advice(Struct):
    """A trap that a line has fallen into. `text` goes on from the line's name, if there is one."""

    trap: str
    text: str
    file: str | None = None
    line: int | None = None


class Profile(Struct):
    devices: list[DeviceUse]
    lines: list[Line]
    advice: list[Advice]


def merged(profiles: Iterable[Profile]) -> Profile:
    """Add up the profiles of several processes. The costliest lines come first.

    Advice is not added up, so these may hold only such advice as has no figures in it.
    """
    devices: dict[tuple[str, str], DeviceUse] = {}
    lines: dict[tuple[str, int], Line] = {}
    advice: dict[str, Advice] = {}
    for profile in profiles:
        for use in profile.devices:
            empty = DeviceUse(use.device, use.type, use.binding, use.clock)
            add_fields(devices.setdefault((use.device, use.binding), empty), use)
        for line in profile.lines:
            add_line(lines.setdefault((line.file, line.line), Line(line.file, line.line)), line)
        for each in profile.advice:
            advice.setdefault(each.trap, each)
    ranked = sorted(lines.values(), key=_cost, reverse=True)
    return Profile(list(devices.values()), ranked, list(advice.values()))


def add_line(total: Line, line: Line) -> None:
    add_fields(total, line)
    for each in line.recaptures:
        add_fields(total.recapture(each.function, each.reason), each)


def add_fields(total: Struct, part: Struct) -> None:
    """Add up two structs' counts, at any depth. Of a field named `peak_...`, the larger stays."""
    for name, value in structs.asdict(part).items():
        old = getattr(total, name)
        if isinstance(value, Struct):
            add_fields(old, value)
        elif isinstance(value, dict):
            add_counts(old, value)
        elif name != "line" and isinstance(value, int | float):
            old = old or 0
            setattr(total, name, max(old, value) if name.startswith("peak_") else old + value)


def add_counts(total: dict[str, Any], part: Mapping[str, Any]) -> None:
    """Add up two mappings, whose values are numbers, structs of counts, or such mappings."""
    for key, value in part.items():
        if isinstance(value, Struct):
            add_fields(total.setdefault(key, type(value)()), value)
        elif isinstance(value, dict):
            add_counts(total.setdefault(key, {}), value)
        else:
            total[key] = total.get(key, 0) + value


def _cost(line: Line) -> tuple[float, int, int]:
    return line.device_seconds or 0.0, line.dispatches, line.uploaded_bytes + line.read_bytes
