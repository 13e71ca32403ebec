"""The reports of `drift` and `compare`, in the one shape that the page plots."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from lapilli.trace.analysis import text
from lapilli.trace.analysis.compare.report import CompareReport
from lapilli.trace.analysis.drift import DriftReport, op_name


class _Layer(NamedTuple):
    label: str
    error: float
    blames: Sequence[float]  # for each of its rows


def of_drift(report: DriftReport) -> dict[str, Any]:
    layers = (
        _Layer(last.layer or f"op {last.op.index}", last.error, [row.effect for row in rows])
        for last, rows in zip(report.layers, report.rows_by_layer, strict=True)
    )
    titles = "The run's results", "No partner in the other run", "No partner in this run"
    lists = (list(map(op_name, ops)) for ops in (report.results, *report.unpaired))
    return _plotted(report.rows, layers, report.ranked[0] if report.worst else None) | {
        "notes": report.notes,
        "remarks": dict(zip(titles, lists, strict=True)),
    }


def of_compare(report: CompareReport) -> dict[str, Any]:
    groups = (rows for _, rows in groupby(report.rows, lambda row: row.layer))
    layers = (
        _Layer(shown.layer or shown.label, shown.error, [row.added for row in rows])
        for shown, rows in zip(report.layers, groups, strict=True)
    )
    remarks = {
        "No partner in the trace": report.unpaired,
        "No partner in the reference": report.unpaired_scopes,
        "Not compared, since they return their input": report.idle,
    }
    return _plotted(report.rows, layers, report.first_failure) | {
        "notes": report.notes,
        "remarks": remarks,
    }


def _plotted(rows: Sequence[Any], layers: Iterable[_Layer], worst: object) -> dict[str, Any]:
    """Each layer has a culprit, which is the worst row or else its row with the most blame."""
    worst_place = next((place for place, row in enumerate(rows) if row is worst), None)
    bars, start = [], 0
    for label, error, blames in layers:
        known = {at: -1.0 if math.isnan(one) else one for at, one in enumerate(blames, start)}
        culprit = worst_place if worst_place in known else max(known, key=known.__getitem__)
        bars.append({"label": label, "error": text.number(error), "culprit": culprit})
        start += len(blames)
    return {"rows": [row.document() for row in rows], "layers": bars, "worst": worst_place}
