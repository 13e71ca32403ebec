"""ATen's ops as public ops of ours, one family to a module. Importing a family registers it."""

from lapilli.torch.aten import (  # noqa: F401
    elementwise,
    indexing,
    making,
    norms,
    products,
    reductions,
    resizing,
    shapes,
    windows,
)
from lapilli.torch.aten.rules import RULES, rule_for

__all__ = ["RULES", "rule_for"]
