"""The ops behind the operators and methods of `Matrix` and `Engine`, which lie a layer below."""

from typing import Any

from lapilli import ops
from lapilli.ops.elementwise.copies import assign, convert, to_engine, zeros_of
from lapilli.ops.elementwise.functions import elementwise
from lapilli.ops.elementwise.in_place import store_result, update
from lapilli.ops.index.subscripts import get_item, set_item
from lapilli.ops.quantized.formats import block_bytes
from lapilli.ops.quantized.unpack import dequantize
from lapilli.ops.quantized.weights import from_blocks

__all__ = [
    "assign",
    "block_bytes",
    "convert",
    "dequantize",
    "elementwise",
    "from_blocks",
    "get_item",
    "set_item",
    "store_result",
    "to_engine",
    "update",
    "zeros_of",
]
NAMES = frozenset(ops.__all__)


def __getattr__(name: str) -> Any:
    return getattr(ops, name)
