"""The case table: calls of every op, at odd and tail sizes, in each type and through views.

The tests hold each lowering of each case to its contract and to PyTorch, and `lapilli doctor
--full` holds them to their contracts on the user's own card. Each family has a `cases.py`.
"""

import importlib
from pathlib import Path

from lapilli import ops
from lapilli.ops.case import Case


def all_cases() -> list[Case]:
    families = sorted(file.parent.name for file in Path(ops.__file__).parent.glob("*/cases.py"))
    modules = [importlib.import_module(f"{ops.__name__}.{family}.cases") for family in families]
    return [case for module in modules for case in module.CASES]
