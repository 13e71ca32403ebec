"""A profile as text."""

import textwrap
from collections.abc import Callable, Iterator, Sequence

from lapilli.base.tables import table
from lapilli.profiling.counts import Advice, DeviceUse, Line, Profile, add_line
from lapilli.profiling.sites import Place
from lapilli.profiling.units import duration, size

_WIDTH = 100
_MOST_LINES = 8  # for each column
_COLUMNS: dict[str, tuple[Callable[[Line], float | None], Callable[[float], str]]] = {
    "device": (lambda line: line.device_seconds, duration),
    "first runs": (lambda line: line.first_run_seconds, duration),
    "building": (lambda line: line.build_seconds, duration),
    "dispatches": (lambda line: line.dispatches, "{:,}".format),
    "uploaded": (lambda line: line.uploaded_bytes, size),
    "read back": (lambda line: line.read_bytes, size),
    "waits": (lambda line: line.waits, "{:,}".format),
    "waited": (lambda line: line.waited_seconds, duration),
    "recaptures": (lambda line: sum(each.count for each in line.recaptures), "{:,}".format),
    "kernels": (lambda line: line.kernels_built, "{:,}".format),
    "memory": (lambda line: line.peak_bytes, size),
}
_CLOCKS = {
    "host": "has no timestamps, so each dispatch was submitted alone and timed by the host's "
    "clock. Device time includes the cost of that, and overstates small ops.",
    "none": "has no timestamps, so there is no device time. The time waited shows where the host "
    "stood still for the device.",
    "emulated": "is an emulated card, so there is no device time, and the time waited is the "
    "interpreter's. The counts and sizes are those that the card would have.",
}


def text(profile: Profile, seconds: float) -> str:
    """Return the report of a run that took so many seconds."""
    if not profile.devices:
        return f"The script ran for {duration(seconds)}, and opened no engine."
    summary = [f"The script ran for {duration(seconds)}.", *map(_device, profile.devices)]
    sections = [
        "\n".join(summary),
        _table(profile.lines),
        _recaptures(profile.lines),
        _listed("Notes", notes(profile)),
        _listed("Advice", [sentence(each) for each in profile.advice]) or "There is no advice.",
    ]
    return "\n\n".join(filter(None, sections))


def sentence(advice: Advice) -> str:
    if advice.file is None or advice.line is None:
        return f"{advice.text}."
    return f"{Place(advice.file, advice.line)} {advice.text}."


def notes(profile: Profile) -> list[str]:
    """Say what the figures are worth on the devices that were used."""
    return [note for use in profile.devices for note in _notes_on(use)]


def _notes_on(use: DeviceUse) -> Iterator[str]:
    if use.type == "cpu":
        yield (
            f"{use.device} is a software driver, so its times are the processor's and say nothing "
            "of a GPU. It compiles a kernel when that first runs, so first runs stand apart."
        )
    if use.clock in _CLOCKS:
        name = use.device if use.clock == "emulated" else f"Here the binding {use.binding!r}"
        yield f"{name} {_CLOCKS[use.clock]}"
    if use.binding == "kompute":
        yield (
            "Kompute builds a pipeline for each kernel and set of buffers, when some line waits. "
            'That time is under "building" for the line of the op, and is not counted as waited.'
        )
    if use.unclosed_engines:
        yield (
            "A process was killed, as `with Pool()` does to its workers, or still ran when the "
            f"script ended. Up to a second of its last work on {use.device} may be missing."
        )


def _device(use: DeviceUse) -> str:
    engines = f"{use.engines:,} engines, the largest with" if use.engines > 1 else "with"
    host = f", and {size(use.peak_host_bytes)} in host memory" if use.peak_host_bytes else ""
    peak = f"a peak of {size(use.peak_bytes)}{host}"
    return f"It used {use.device} through the {use.binding} binding, {engines} {peak}."


def _table(lines: Sequence[Line]) -> str:
    """List the lines that lead in some column. Columns that are empty are left out."""
    columns = {name: pair for name, pair in _COLUMNS.items() if any(map(pair[0], lines))}
    if not columns:
        return ""
    leaders: set[int] = set()
    for value, _ in columns.values():
        ranked = sorted(filter(value, lines), key=value, reverse=True)  # type: ignore[arg-type]
        leaders.update(map(id, ranked[:_MOST_LINES]))
    shown = [line for line in lines if id(line) in leaders or len(lines) <= 3 * _MOST_LINES]
    if others := [line for line in lines if line not in shown]:
        shown.append(_total(f"({len(others):,} more lines)", others))
    rows = [
        [
            Place(line.file, line.line),
            *(spelled(v) if (v := value(line)) else "" for value, spelled in columns.values()),
        ]
        for line in (*shown, _total("total", lines))
    ]
    return table(("line", *columns), rows, right=range(1, len(columns) + 1))


def _total(name: str, lines: Sequence[Line]) -> Line:
    total = Line(name, 0)
    for line in lines:
        add_line(total, line)
    return total


def _recaptures(lines: Sequence[Line]) -> str:
    rows = [
        (
            Place(line.file, line.line),
            each.function,
            each.count,
            duration(each.seconds),
            each.reason,
        )
        for line in lines
        for each in line.recaptures
    ]
    header = ("line", "function", "recaptures", "host time", "because")
    return table(header, rows, right=(2, 3)) if rows else ""


def _listed(title: str, items: Sequence[str]) -> str:
    wrapper = textwrap.TextWrapper(
        _WIDTH, "- ", "  ", break_long_words=False, break_on_hyphens=False
    )
    return "\n".join([f"{title}:", *map(wrapper.fill, items)]) if items else ""
