"""The case table: calls of every op, at odd and tail sizes, in each type and through views.

The tests hold each lowering of each case to its contract and to PyTorch, and `lapilli doctor
--full` holds them to their contracts on the user's own card. Each family's module has a `CASES`.
"""

import importlib
import pkgutil

from lapilli.cases.case import Case


def all_cases() -> list[Case]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names]
    return [case for module in modules for case in getattr(module, "CASES", ())]
