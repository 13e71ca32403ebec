"""Write the importer's operators into docs/onnx.md: `python scripts/onnx_operators.py`."""

import re
from collections import defaultdict
from pathlib import Path

from lapilli.onnx.operators import OPERATORS

PAGE = Path(__file__).parent.parent / "docs" / "onnx.md"


def table() -> str:
    families, notes = defaultdict(list), defaultdict(list)
    for name, operator in sorted(OPERATORS.items()):
        function = getattr(operator.lower, "func", operator.lower)
        families[function.__module__.rpartition(".")[2]].append(name)
        if operator.note:
            notes[operator.note].append(name)
    lines = ["| Family | Operators |", "|---|---|"]
    lines += [f"| {family} | {', '.join(names)} |" for family, names in sorted(families.items())]
    lines += ["", "| Operators | Note |", "|---|---|"]
    lines += [f"| {', '.join(names)} | {note} |" for note, names in notes.items()]
    return "\n".join(lines)


def page() -> str:
    between = r"(?s)(?<=<!-- operators -->\n).*(?=<!-- end -->)"
    return re.sub(between, lambda _: f"{table()}\n", PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
