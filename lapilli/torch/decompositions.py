"""Which of PyTorch's own decompositions apply: Core ATen's and a few more, where we map nothing."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from lapilli.torch import whole
from lapilli.torch.aten import rule_for

_BEYOND_CORE = ("addmv", "dist", "linalg_vector_norm")


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    more = [getattr(torch.ops.aten, name) for name in _BEYOND_CORE]
    table = {**core_aten_decompositions(), **get_decompositions(more)}
    return {op: f for op, f in table.items() if not rule_for(op) and op not in whole.REPLACED}
