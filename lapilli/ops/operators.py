"""The ops behind `Matrix`'s operators and methods, as `engine.matrix.Operators` asks for them."""

from lapilli.ops.elementwise.copies import assign, copy, zeros
from lapilli.ops.elementwise.functions import elementwise
from lapilli.ops.linear.products import matmul

__all__ = ["assign", "copy", "elementwise", "matmul", "zeros"]
