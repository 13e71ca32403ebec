"""The modules that no public op imports. A trace names its ops by contract, so all register."""

from lapilli.ops.elementwise import mathematics
from lapilli.ops.fused import chains, norms, products
from lapilli.ops.reduce import cumsum

__all__ = ["chains", "cumsum", "mathematics", "norms", "products"]
