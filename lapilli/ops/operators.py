"""The ops behind `Matrix`'s operators and methods, as `engine.hooks.Operators` asks for them."""

from lapilli.ops.copies import assign, copy, zeros
from lapilli.ops.elementwise import elementwise
from lapilli.ops.products import matmul

__all__ = ["assign", "copy", "elementwise", "matmul", "zeros"]
