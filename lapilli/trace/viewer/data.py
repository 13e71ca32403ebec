"""What the viewer's page is given. Ops that are alike share one description."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from lapilli.engine.dtypes import Array
from lapilli.trace.analysis import export, judge, show, text
from lapilli.trace.analysis.check import CheckReport, check
from lapilli.trace.format.records import Log, Operand, SemanticDispatch

_BINS = 32
_FINE_MAP, _COARSE_MAP = (24, 64), (4, 16)
_MANY_OPS = 2000  # above this, only the failures get a fine heat map
_LEVELS_PER_DECADE, _BOUND_LEVEL, _FIRST_LEVEL = 8, 32, ord("0")  # as in details.js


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


def page_data(log: Log) -> dict[str, Any]:
    pictures: dict[int, dict[str, Any]] = {}

    def draw(op: SemanticDispatch, comparisons: Sequence[judge.Comparison]) -> None:
        pictures[op.index] = _pictures(op, comparisons, coarse=len(log.ops) > _MANY_OPS)

    report = check(log, draw)
    forms, strings, ops = _Table(), _Table(), []
    writers: dict[int, int] = {}  # the op that last wrote each storage
    verdicts = _verdicts(log, report)
    for op in log.ops + log.in_flight:
        ran = tuple(timing is not None for timing in op.timings)
        key = (op.lowering, op.pushes, ran, repr(op.scalars), *(p.source for p in op.parts))
        status, reason = verdicts[op.index]
        touched = filter(None, op.inputs + op.outputs)
        entry = {
            "form": forms.number(key, functools.partial(_form, op)),
            "scope": strings.number(op.scope),
            "source": strings.number(op.source),
            "status": status,
            "reason": strings.number(reason),
            "times": [_nanoseconds(t.start, t.end) for t in filter(None, op.timings)],
            "from": sorted({writers[o.storage] for o in touched if o.storage in writers}),
        }
        ops.append(entry | pictures.get(op.index, {}))
        writers.update((output.storage, op.index) for output in filter(None, op.outputs))
    return {
        "device": text.machines(log),
        "judged": report.judged,
        "remarks": text.remarks(log),
        "nonfinite": report.first_nonfinite and report.first_nonfinite.index,
        "deepestScope": show.DEEPEST_SCOPE,
        "forms": forms.items,
        "strings": strings.items,
        "ops": ops,
        "lanes": [
            {
                "name": f"{machine.device}, by the {machine.clock}'s clock",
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


def _form(op: SemanticDispatch) -> dict[str, Any]:
    return {
        "contract": op.contract.name,
        "version": op.contract.version,
        "bound": op.contract.bound,
        "inputs": list(map(_operand, filter(None, op.inputs))),
        "outputs": list(map(_operand, filter(None, op.outputs))),
        "result": text.operands(op.outputs),
        "attributes": text.pairs(op.attributes | op.arithmetic),
        "parts": [f"{part.contract.name} at {part.source}" for part in op.parts],
        "kernels": text.kernels(op),
        "sliced": op.lowering.sliced,
        "flops": show.flops(op),
        "bytes": show.traffic(op),
        "dispatches": list(map(show.dispatch_document, op.dispatches)),
    }


def _operand(operand: Operand) -> str:
    layout = operand.layout
    return str(operand) if layout.is_contiguous else f"{operand} strides {list(layout.strides)}"


def _pictures(
    op: SemanticDispatch, comparisons: Sequence[judge.Comparison], *, coarse: bool
) -> dict[str, Any]:
    """Of the output that is farthest from its reference, or else of the first that has values."""
    farthest = judge.worst_of(comparisons)
    if farthest is None:
        valued = next((output for output in filter(None, op.outputs) if output.value), None)
        return {"histogram": _histogram(valued.numpy())} if valued else {}
    cells = _COARSE_MAP if coarse and not farthest.fails else _FINE_MAP
    return {
        "histogram": _histogram(farthest.actual),
        "heat": _heat_map(farthest.ratios, cells),
        "ratio": text.number(float(f"{farthest.ratios.max():.3g}")),
    }


def _histogram(values: Array) -> dict[str, Any]:
    wide = values.astype(np.float64).reshape(-1)
    finite = wide[np.isfinite(wide)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    bins = ((finite - low) * (_BINS / ((high - low) or 1.0))).astype(np.int64)
    counts = np.bincount(np.minimum(bins, _BINS - 1), minlength=_BINS)
    return {
        "range": [float(f"{low:.5g}"), float(f"{high:.5g}")],
        "counts": counts.tolist(),
        "nonfinite": wide.size - finite.size,
    }


def _heat_map(ratios: Array, most: tuple[int, int]) -> dict[str, Any]:
    """Each cell's worst ratio as a character, on a log scale. Columns are the last axis."""
    grid = ratios.reshape(-1, ratios.shape[-1] if ratios.ndim else 1)
    size = grid.shape
    for axis in (0, 1):
        cells = min(size[axis], most[axis])
        grid = np.maximum.reduceat(grid, np.arange(cells) * size[axis] // cells, axis)
    with np.errstate(divide="ignore"):
        levels = np.ceil(np.log10(grid) * _LEVELS_PER_DECADE) + _BOUND_LEVEL
    codes = (np.clip(levels, 0, 2 * _BOUND_LEVEL) + _FIRST_LEVEL).astype(np.uint8)
    return {"size": size, "columns": grid.shape[1], "cells": codes.tobytes().decode()}
