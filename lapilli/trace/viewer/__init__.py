"""`view`: a trace as one HTML file. Its policy lets it run its own script and load nothing."""

import base64
import hashlib
import json
from pathlib import Path
from string import Template

from lapilli.trace.analysis.compare.report import CompareReport
from lapilli.trace.analysis.drift import DriftReport
from lapilli.trace.format.records import Log
from lapilli.trace.viewer import comparisons
from lapilli.trace.viewer.data import page_data

_FOLDER = Path(__file__).parent
_SCRIPTS = (
    "dom.js",
    "nonfinite.js",
    "search.js",
    "tree.js",
    "timeline.js",
    "details.js",
    "table.js",
    "times.js",
    "comparison.js",
    "history.js",
    "main.js",
)


def page(log: Log, name: str, drift: DriftReport | None, compared: CompareReport | None) -> str:
    plots = {}
    if compared is not None:
        plots["compare"] = comparisons.of_compare(compared)
    if drift is not None:
        plots["drift"] = comparisons.of_drift(drift)
    style = _read("viewer.css")
    script = '"use strict";\n' + "\n".join(map(_read, _SCRIPTS))
    # With every "<" escaped, no text in the trace can close the element that holds it.
    data = json.dumps(page_data(log, name, plots), separators=(",", ":"), allow_nan=False)
    return Template(_read("viewer.html")).substitute(
        policy=f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}",
        style=style,
        script=script,
        data=data.replace("<", "\\u003c"),
    )


def _read(name: str) -> str:
    return (_FOLDER / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
