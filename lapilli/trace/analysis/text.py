"""Pieces of text that the verbs share. What comes from a file never reaches a terminal raw."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from lapilli.trace.format.container import Ending
from lapilli.trace.format.records import Log, Operand, SemanticDispatch

Details = Sequence[tuple[str, object]]


def printable(value: object) -> str:
    """One line, with control characters spelled out."""
    line = str(value)
    return (
        line
        if line.isprintable()
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
    )


def block(title: str, details: Details) -> str:
    lines = [f"  {label:<8} {printable(value)}" for label, value in details if value]
    return "\n".join([printable(title), *lines])


def count(number: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith("ch") else "s")
    return f"{number:,} {noun if number == 1 else plural}"


def duration(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:,.3f} ms"


def size(nbytes: int) -> str:
    return f"{nbytes / 1e3:,.1f} KB" if nbytes < 1e6 else f"{nbytes / 1e6:,.1f} MB"


def operands(items: Iterable[Operand | None]) -> str:
    return ", ".join(str(item) for item in items if item is not None)


def signature(op: SemanticDispatch) -> str:
    return f"{operands(op.inputs)} -> {operands(op.outputs)}".lstrip()


def pairs(items: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in items.items())


def kernel_names(op: SemanticDispatch) -> str:
    ran = zip(op.lowering.dispatches, op.timings, strict=True)
    return " + ".join(dict.fromkeys(dispatch.kernel for dispatch, timing in ran if timing))


def kernels(op: SemanticDispatch) -> str:
    """The kernels that ran, and the lowering's choices."""
    choices = ", ".join(f"{key}={option}" for key, option in op.lowering.choices.items())
    return kernel_names(op) + (f" ({choices})" if choices else "")


def identify(op: SemanticDispatch) -> Details:
    return [
        ("source", op.source),
        ("call", signature(op)),
        ("with", pairs(op.attributes)),
        ("fuses", " + ".join(part.contract.name for part in op.parts)),
        ("kernel", kernels(op)),
        ("declares", pairs(op.arithmetic)),
    ]


def machines(log: Log) -> str:
    return "; ".join(dict.fromkeys(map(printable, log.machines))) or "no device"


def remarks(log: Log) -> list[str]:
    """What a reader must know of a trace before trusting it to be the whole run."""
    lines = []
    if log.ending == Ending.UNFINISHED:
        lines.append("The program did not finish: it crashed, was killed, or is still running.")
    elif log.ending == Ending.STOPPED and not log.notes:
        lines.append("The recording stopped early.")
    lines += map(printable, log.notes)
    return lines + [block(f"In flight: {op.title}", identify(op)) for op in log.in_flight]


def number(value: float) -> float | str:
    """For JSON, which has no NaN and no infinity."""
    return value if math.isfinite(value) else str(value)


def reference(op: SemanticDispatch) -> dict[str, Any]:
    """How a report's JSON names an op."""
    names = {"index": op.index, "contract": op.contract.name, "scope": op.scope}
    return {**names, "source": op.source, "kernel": kernels(op)}
