"""Run ONNX models: `InferenceSession` as in ONNX Runtime, and `backend` as in `onnx.backend`."""

from lapilli.base.extras import needs

with needs("onnx"):
    from lapilli.onnx import backend
    from lapilli.onnx.session import InferenceSession

__all__ = ["InferenceSession", "backend"]
