"""ONNX's operators, one family to a module. Importing a family registers it."""

from lapilli.onnx.operators import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    block_quantized,
    convolution,
    indexing,
    norms,
    pooling,
    products,
    qlinear,
    quantization,
    recurrent,
    reductions,
    resize,
    selection,
    shapes,
)
from lapilli.onnx.operators.registry import OPERATORS

__all__ = ["OPERATORS"]
