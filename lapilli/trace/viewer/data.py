"""What the viewer's page is given. Ops that are alike share one description."""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from lapilli.engine.dtypes import Array
from lapilli.trace.analysis import export, flow, show, text
from lapilli.trace.analysis.axes import Arrays
from lapilli.trace.analysis.check import CheckReport, check
from lapilli.trace.analysis.judge import Verdict
from lapilli.trace.analysis.nonfinite import census, in_runs
from lapilli.trace.analysis.scopes import module_path
from lapilli.trace.format.records import Log, Operand, SemanticDispatch

_BINS = 32
_COARSE_MAP = (4, 16)
_MANY_OPS = 2000  # above this, only the failures get a fine heat map
_LEVELS_PER_DECADE, _BOUND_LEVEL, _FIRST_LEVEL = 8, 32, ord("0")  # as in details.js
_NON_FINITE_LEVEL = 2 * _BOUND_LEVEL + 1
_AT_ONCE = 2**20  # elements


class _Table:
    """Distinct things, numbered in the order that they come."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self._numbers: dict[Hashable, int] = {}

    def number(self, key: Hashable, make: Callable[[], Any] | None = None) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.items)
            self.items.append(make() if make else key)
        return self._numbers[key]


def page_data(log: Log, name: str, comparisons: dict[str, Any]) -> dict[str, Any]:
    pictures: dict[int, dict[str, Any]] = {}

    def draw(op: SemanticDispatch, verdict: Verdict, outputs: Arrays) -> None:
        pictures[op.index] = _pictures(verdict, outputs, coarse=len(log.ops) > _MANY_OPS)
        if found := census(outputs):
            pictures[op.index]["carries"] = {"text": str(found), "isMask": found.is_mask}

    report, every = check(log, draw), log.ops + log.in_flight
    forms, scopes, strings, ops = _Table(), _Table(), _Table(), []
    verdicts = _verdicts(log, report)
    for op, producers in zip(every, flow.producers(every), strict=True):
        ran = tuple(timing is not None for timing in op.timings)
        parts = ((part.source, repr(part.scalars)) for part in op.parts)
        key = (op.lowering, op.pushes, ran, repr(op.scalars), *parts)
        status, reason = verdicts[op.index]
        entry = {
            "form": forms.number(key, functools.partial(_form, op)),
            "scope": scopes.number(op.scope, functools.partial(_scope, op)),
            "source": strings.number(op.source),
            "status": status,
            "reason": strings.number(reason),
            "times": [_nanoseconds(t.start, t.end) for t in filter(None, op.timings)],
            "from": sorted({source.op for sources in producers for source in sources}),
        }
        entry |= {"firstUse": True} if op.first_use else {}
        entry |= {"partScopes": [strings.number(p.scope) for p in op.parts]} if op.parts else {}
        ops.append(entry | pictures.get(op.index, {}))
    return {
        "device": text.machines(log),
        "judged": report.judged,
        "name": name,
        "replayed": log.replayed,
        "remarks": text.remarks(log),
        "origins": [
            {
                "op": origin.op.index,
                "reaches": origin.reaches_result,
                "isMask": origin.beginning.is_mask,
                "facts": dict(origin.details()),
            }
            for origin in report.origins
        ],
        "held": [
            {
                "op": op.index,
                "text": f"Input {slot}, {op.inputs[slot]}, already holds {found}",
                "isMask": found.is_mask,
            }
            for op, slot, found in report.held
        ],
        "comparisons": comparisons,
        "firstUseNote": show.FIRST_USE_NOTE,
        "scopes": scopes.items,
        "forms": forms.items,
        "strings": strings.items,
        "ops": ops,
        "lanes": [
            {
                "name": f"{machine.device}, by {machine.timed_by}",
                "spans": [(span.start, span.end, span.op.index) for span in line],
            }
            for machine, line in export.spans(log).items()
        ],
    }


def _nanoseconds(start: int | None, end: int | None) -> int | None:
    return None if start is None or end is None else end - start


def _verdicts(log: Log, report: CheckReport) -> dict[int, tuple[str, str]]:
    verdicts = {op.index: ("passed", "") for op in report.passed}
    verdicts |= {op.index: ("failed", report.reasons[op.index]) for op in report.failures}
    verdicts |= {op.index: ("unchecked", report.reasons[op.index]) for op in report.unchecked}
    return verdicts | {op.index: ("in flight", "it never finished") for op in log.in_flight}


def _scope(op: SemanticDispatch) -> dict[str, Any]:
    return {"name": op.scope, "levels": show.scope_path(op), "module": module_path(op.scope)}


def _attributes(op: SemanticDispatch) -> str:
    """Those that are set. A fused op's parts are listed apart, each with its own."""
    attributes = op.attributes | op.arithmetic
    if op.parts:
        attributes.pop("parts", None)
    return text.pairs({name: value for name, value in attributes.items() if value is not None})


def _form(op: SemanticDispatch) -> dict[str, Any]:
    return {
        "contract": op.contract.name,
        "version": op.contract.version,
        "bound": op.contract.bound,
        "inputs": list(map(_operand, filter(None, op.inputs))),
        "outputs": list(map(_operand, filter(None, op.outputs))),
        "result": text.operands(op.outputs),
        "attributes": _attributes(op),
        "parts": [
            {"contract": p.contract.name, "attributes": _attributes(p), "source": p.source}
            for p in op.parts
        ],
        "kernels": text.kernels(op),
        "sliced": op.lowering.sliced,
        "flops": show.flops(op),
        "bytes": show.traffic(op),
        "dispatches": list(map(show.dispatch_document, op.dispatches)),
    }


def _operand(operand: Operand) -> str:
    layout = operand.layout
    return str(operand) if layout.is_contiguous else f"{operand} strides {list(layout.strides)}"


def _pictures(verdict: Verdict, outputs: Arrays, *, coarse: bool) -> dict[str, Any]:
    """Of the output that is farthest from its reference, or else of the first that has values."""
    worst = verdict.worst
    shown = outputs[worst.output] if worst else next((a for a in outputs if a is not None), None)
    if shown is None or not shown.size:
        return {}
    pictures: dict[str, Any] = {"histogram": _histogram(shown)}
    if worst:
        cells, width = verdict.cells[worst.output], shown.shape[-1] if shown.ndim else 1
        non_finite = np.zeros(cells.shape, bool)
        if pictures["histogram"]["nonfinite"]:
            _mark_non_finite(non_finite, shown, width)
        if coarse and not verdict.fault:
            cells, non_finite = _coarser(cells), _coarser(non_finite)
        pictures["heat"] = {"size": (shown.size // width, width), **_heat_map(cells, non_finite)}
        pictures["ratio"] = text.number(float(f"{worst.ratio:.3g}"))
    return pictures


def _histogram(values: Array) -> dict[str, Any]:
    def finite() -> Iterator[Array]:
        return (run[np.isfinite(run)].astype(np.float64) for run in in_runs(values))

    ends = [end for run in finite() if run.size for end in (run.min(), run.max())] or [0.0]
    low, high = float(min(ends)), float(max(ends))
    bins = (((run - low) * (_BINS / ((high - low) or 1.0))).astype(np.int64) for run in finite())
    counts = np.sum([np.bincount(np.minimum(run, _BINS - 1), minlength=_BINS) for run in bins], 0)
    return {
        "range": [float(f"{low:.5g}"), float(f"{high:.5g}")],
        "counts": counts.tolist(),
        "nonfinite": values.size - int(counts.sum()),
    }


def _coarser(cells: Array) -> Array:
    for axis, most in enumerate(_COARSE_MAP):
        size, count = cells.shape[axis], min(cells.shape[axis], most)
        cells = np.maximum.reduceat(cells, np.arange(count) * size // count, axis)
    return cells


def _mark_non_finite(grid: Array, values: Array, width: int) -> None:
    """Mark the cells of a grid over the values that hold a NaN or an infinity."""
    down, across = grid.shape
    for start in range(0, values.size, _AT_ONCE):
        places = start + np.flatnonzero(~np.isfinite(values.flat[start : start + _AT_ONCE]))
        rows, columns = np.divmod(places, width)
        grid[rows * down // (values.size // width), columns * across // width] = True


def _heat_map(cells: Array, non_finite: Array) -> dict[str, Any]:
    """Each cell's worst ratio as a character, on a log scale.

    A NaN that the reference has too is no error, but must not look exact, so it has its own level.
    """
    with np.errstate(divide="ignore"):
        levels = np.ceil(np.log10(cells) * _LEVELS_PER_DECADE) + _BOUND_LEVEL
    levels = np.clip(levels, 0, 2 * _BOUND_LEVEL)
    levels[non_finite & (levels <= _BOUND_LEVEL)] = _NON_FINITE_LEVEL
    codes = (levels + _FIRST_LEVEL).astype(np.uint8)
    return {"columns": cells.shape[1], "cells": codes.tobytes().decode()}
