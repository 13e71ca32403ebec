"""What PyTorch makes of each case. Each family's module has an `ORACLES`, by the case's op."""

import importlib
import pkgutil

import ml_dtypes
import numpy as np
import torch

_MODULES = [
    importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
]
ORACLES = {name: oracle for module in _MODULES for name, oracle in module.ORACLES.items()}
# Where autograd cannot follow an oracle, its module has another form of it in a `DIFFERENTIABLE`.
DIFFERENTIABLE = ORACLES | {
    name: oracle
    for module in _MODULES
    for name, oracle in getattr(module, "DIFFERENTIABLE", {}).items()
}


def tensor(array):
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(np.array(array))


def wide_tensor(array):
    """Floats as float64, so that PyTorch's own rounding takes none of the error bound."""
    found = tensor(array)
    return found.double() if found.is_floating_point() else found
