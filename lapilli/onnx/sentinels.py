"""Following int64's least and greatest values, which exporters write for "no limit".

The device holds int64 as int32, so there they become int32's ends. That is right as long as they
are only moved and compared, and no true value equals one of int32's ends.
"""

import numpy as np

from lapilli.base.errors import LimitError
from lapilli.engine.dtypes import INT32_RANGE, Array
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.frontend.wide import INT64
from lapilli.onnx.graph import Graph, Node, Tensor

CLASH = "a value at the end of int32's range, which holds int64 on the device, is ambiguous here"
_ENDS = (-(2**63), 2**63 - 1)


def carriers(graph: Graph) -> set[Tensor]:
    """Return the tensors that may hold one of int64's ends."""
    tensors = {*graph.outputs.values(), *(t for node in graph.nodes for t in node.reads)}
    found = {t for t in tensors if t.constant is not None and _has_any(t.constant)}
    for node in graph.nodes:
        fills = any(isinstance(a, np.ndarray) and _has_any(a) for a in node.attributes.values())
        sources = () if node.operator.reads_shape else node.operands(on_host=False)
        if fills or not found.isdisjoint(sources):
            found.update(t for t in filter(None, node.outputs) if t.dtype == INT64)
    return found


def _has_any(array: Array) -> bool:
    return values.has_sentinel(values.compact(array))


def check_upload(array: Array, what: str, *, is_carrier: bool) -> None:
    """Refuse a huge value that would be taken for one of the ends."""
    if _has_any(array):
        numbers = values.compact(array)
        huge = numbers[(numbers < INT32_RANGE[0]) | (numbers > INT32_RANGE[-1])]
        wrong = huge[~np.isin(huge, _ENDS)] if is_carrier else huge
        if wrong.size:
            raise LimitError(f"{what}: the value {wrong[0]} does not fit int32")


def at_an_end(x: Matrix) -> Matrix:
    at_end: Matrix = (x == INT32_RANGE[0]) | (x == INT32_RANGE[-1])
    return at_end


def guarded_slots(node: Node, holding: set[Tensor]) -> list[int]:
    """Return the inputs of a node in which int32's ends would give a wrong result.

    Arithmetic must not meet a stand-in, and an operator that mixes its inputs must not meet a true
    value that looks like one.
    """
    if holding.isdisjoint(node.inputs):
        return []
    slots = {
        slot: tensor in holding
        for slot, tensor in enumerate(node.inputs)
        if tensor and tensor.dtype == INT64 and not node.operator.needs_on_host(slot)
    }
    if not any(slots.values()):
        return []
    return list(slots) if _computes(node) else [slot for slot, holds in slots.items() if not holds]


def _computes(node: Node) -> bool:
    name = node.operator.name
    if name.startswith("Scatter"):
        return node.attributes.get("reduction", "none") not in ("none", "min", "max")
    return node.operator.overflows or name.startswith(("Mod", "Bitwise"))
