"""Run ONNX models: `InferenceSession` as in ONNX Runtime, and `backend` as in `onnx.backend`."""

from lapilli.base.extras import needs

with needs("onnx"):
    from lapilli.onnx import backend
    from lapilli.onnx.binding import IOBinding, OrtValue
    from lapilli.onnx.options import (
        ExecutionMode,
        ExecutionOrder,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
        get_available_providers,
        get_device,
        set_default_logger_severity,
    )
    from lapilli.onnx.session import InferenceSession

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "backend",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]
