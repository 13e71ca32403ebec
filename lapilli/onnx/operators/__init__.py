"""ONNX's operators, one family to a module. Importing a family registers it."""

from lapilli.onnx.operators import (
    activations,
    arithmetic,
    attention,
    convolution,
    indexing,
    norms,
    pooling,
    products,
    reductions,
    resize,
    shapes,
)
from lapilli.onnx.operators.registry import OPERATORS

__all__ = [
    "OPERATORS",
    "activations",
    "arithmetic",
    "attention",
    "convolution",
    "indexing",
    "norms",
    "pooling",
    "products",
    "reductions",
    "resize",
    "shapes",
]
