"""Following int64's least and greatest values, the sentinels that exporters write for "no limit".

The device holds int64 as int32, so there they become int32's ends. That is right as long as they
are only moved and compared, and no true value equals one of int32's ends.
"""

import numpy as np

from lapilli.base.errors import LimitError
from lapilli.engine.dtypes import INT32_RANGE, Array
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.onnx.graph import Graph, Node, Tensor

CLASH = "a value at the end of int32's range, which holds int64 on the device, is ambiguous here"
_ENDS = np.array([-(2**63), 2**63 - 1])
# Operators that do arithmetic, besides those that are declared to overflow.
_ARITHMETIC = ("Mod", "Bitwise", "ReduceSum", "ReduceProd", "ReduceMean", "CumSum")


def mark(graph: Graph) -> None:
    """Set `may_hold_sentinel` on the constants that hold one, and on all that is made of those."""
    for tensor in {*graph.outputs.values(), *(t for node in graph.nodes for t in node.reads)}:
        tensor.may_hold_sentinel = _holds_any(tensor.constant)
    for node in graph.nodes:
        sources = () if node.operator.reads_shape else node.operands(on_host=False)
        fills = any(map(_holds_any, node.attributes.values()))
        if fills or any(tensor.may_hold_sentinel for tensor in sources):
            for tensor in filter(None, node.outputs):
                tensor.may_hold_sentinel = tensor.dtype == values.INT64


def _holds_any(data: object) -> bool:
    return isinstance(data, np.ndarray) and values.has_sentinel(values.compact(data))


def check_upload(tensor: Tensor, array: Array, what: str) -> None:
    """Refuse a huge value that the upload would take for a sentinel."""
    if _holds_any(array):
        numbers = values.compact(array)
        huge = numbers[(numbers < INT32_RANGE[0]) | (numbers > INT32_RANGE[-1])]
        wrong = huge[~np.isin(huge, _ENDS)] if tensor.may_hold_sentinel else huge
        if wrong.size:
            raise LimitError(f"{what}: the value {wrong[0]} does not fit int32")


def restored(tensor: Tensor, array: Array) -> Array:
    """Put the sentinels back into a downloaded int64 array."""
    if not tensor.may_hold_sentinel:
        return array
    return np.select([array == INT32_RANGE[0], array == INT32_RANGE[-1]], list(_ENDS), array)


def at_an_end(x: Matrix) -> Matrix:
    at_end: Matrix = (x == INT32_RANGE[0]) | (x == INT32_RANGE[-1])
    return at_end


def guarded_slots(node: Node) -> list[int]:
    """Return the inputs of a node in which int32's ends would give a wrong result.

    Arithmetic must not meet a sentinel, and an operator that mixes its inputs must not meet a true
    value that looks like one.
    """
    if not any(tensor and tensor.may_hold_sentinel for tensor in node.inputs):
        return []
    slots = {
        slot: tensor.may_hold_sentinel
        for slot, tensor in enumerate(node.inputs)
        if tensor and tensor.dtype == values.INT64 and not node.operator.needs_on_host(slot)
    }
    if not any(slots.values()):
        return []
    return [slot for slot, may_hold in slots.items() if not may_hold or _does_arithmetic(node)]


def _does_arithmetic(node: Node) -> bool:
    if node.operator.name.startswith("Scatter"):
        return node.attributes.get("reduction", "none") not in ("none", "min", "max")
    return node.operator.overflows or node.operator.name.startswith(_ARITHMETIC)
