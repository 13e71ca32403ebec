"""What PyTorch makes of each case. Each family's module has an `ORACLES`, by the case's op."""

import importlib
import pkgutil

import ml_dtypes
import numpy as np
import torch

ORACLES = {
    name: oracle
    for module in pkgutil.iter_modules(__path__)
    for name, oracle in importlib.import_module(f"{__name__}.{module.name}").ORACLES.items()
}


def tensor(array):
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(np.array(array))


def wide_tensor(array):
    """Floats as float64, so that PyTorch's own rounding takes none of the error bound."""
    found = tensor(array)
    return found.double() if found.is_floating_point() else found
