"""`torch.compile(model, backend="lapilli")`. PyTorch finds `backend` through its entry point."""

from lapilli.base.extras import needs

with needs("torch"):
    from lapilli.torch.compiler import backend
    from lapilli.torch.recording import activations

__all__ = ["activations", "backend"]
