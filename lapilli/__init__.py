"""Lapilli: neural-network inference on any Vulkan GPU, with every dispatch on record."""

import importlib
from typing import Any

from lapilli import engine, nn, ops, optim, trace
from lapilli.base import spelling as _spelling
from lapilli.base.errors import (
    ArgumentError,
    CaptureError,
    CheckError,
    CompileError,
    DeviceError,
    DTypeError,
    EngineMismatchError,
    FormatError,
    GradientError,
    LapilliError,
    LimitError,
    OutOfMemoryError,
    OutOfRangeError,
    ShapeError,
    UnsupportedError,
)
from lapilli.base.version import __version__
from lapilli.engine import dtypes as _dtypes
from lapilli.engine.bindings.device import Device
from lapilli.engine.bindings.discovery import devices
from lapilli.engine.engine import Engine, default_engine, from_dlpack, matrix
from lapilli.engine.layout import Spec
from lapilli.engine.matrix import Matrix
from lapilli.engine.plan import Plan
from lapilli.engine.quantized import QuantizedMatrix
from lapilli.engine.upper_layers import op_names as _op_names
from lapilli.graph import capture, checkpoint, grad, stop_gradient, value_and_grad, vjp
from lapilli.io.tensors import load, save
from lapilli.ops import catalogue as _catalogue  # noqa: F401
from lapilli.ops.custom.definition import define_op
from lapilli.ops.quantized.weights import quantize
from lapilli.trace.trace import Trace

# `lp.engine()` and `lp.trace()` are natural guesses, which `__getattr__` answers with advice.
del engine, trace

float32, float16, bfloat16 = _dtypes.FLOATS
int32, bool_ = _dtypes.INT32, _dtypes.BOOL

__all__ = [
    "ArgumentError",
    "CaptureError",
    "CheckError",
    "CompileError",
    "DTypeError",
    "Device",
    "DeviceError",
    "Engine",
    "EngineMismatchError",
    "FormatError",
    "GradientError",
    "LapilliError",
    "LimitError",
    "Matrix",
    "OutOfMemoryError",
    "OutOfRangeError",
    "Plan",
    "QuantizedMatrix",
    "ShapeError",
    "Spec",
    "Trace",
    "UnsupportedError",
    "__version__",
    "bfloat16",
    "bool_",
    "capture",
    "checkpoint",
    "default_engine",
    "define_op",
    "devices",
    "float16",
    "float32",
    "from_dlpack",
    "grad",
    "int32",
    "load",
    "matrix",
    "nn",
    "ops",
    "optim",
    "quantize",
    "save",
    "stop_gradient",
    "value_and_grad",
    "vjp",
]


def __getattr__(name: str) -> Any:
    """`lapilli.models`, `lapilli.onnx` and `lapilli.ray` load when they are first named."""
    if name in ("models", "onnx", "ray"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in ("engine", "trace"):
        return _spelling.Subpackage(f"{__name__}.{name}")
    hint = "; use lp.bool_" if name == "bool" else _spelling.advice(name, __all__, _op_names())
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}{hint}")
