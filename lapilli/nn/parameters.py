"""The slot in which a module holds a parameter or a buffer, and how values get into one."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lapilli.base.errors import DTypeError, LimitError
from lapilli.engine import dtypes
from lapilli.engine.dtypes import Array, DType
from lapilli.engine.engine import Engine, default_engine
from lapilli.engine.matrix import Matrix
from lapilli.engine.quantized import QuantizedMatrix

Weight: TypeAlias = Matrix | QuantizedMatrix
Shape: TypeAlias = tuple[int, ...]
Initializer: TypeAlias = Callable[[Shape], ArrayLike]
_initializing = threading.RLock()


@dataclass(eq=False)
class Slot:
    """A parameter or a buffer.

    A layer's slots get their initial values only when they are first read. So a model that is
    built and then loaded never draws random weights, and never holds two sets.
    """

    shape: Shape
    dtype: DType  # of a dense value; a quantised one leaves it as it was
    engine: Engine | None = None  # None until it is placed or filled
    value: Weight | None = None
    initializer: Initializer = np.zeros
    is_buffer: bool = False
    is_persistent: bool = True  # whether it is in the state dict
    is_optional: bool = False  # whether a state dict may lack it
    is_frozen: bool = False
    is_initial: bool = True  # until it is filled with a matrix other than its initializer's

    @staticmethod
    def holding(value: Weight, *flags: bool) -> "Slot":
        slot = Slot(value.shape, dtypes.FLOAT32, None, None, np.zeros, *flags)
        slot.fill(value)
        return slot

    def read(self) -> Weight:
        if self.value is None:
            with _initializing:  # so that threads that start together get the same matrix
                if self.value is None:
                    engine = self.engine = self.engine or default_engine()
                    self.value = engine.matrix(self.initializer(self.shape), self.dtype)
        return self.value

    def fill(self, value: Weight) -> None:
        """Hold this very matrix from now on."""
        self.value, self.shape, self.engine = value, value.shape, value.engine
        self.is_initial = False
        if isinstance(value, Matrix):
            self.dtype = value.dtype

    def __reduce__(self) -> Any:
        """A copy has this slot's values, so those are drawn first. Its engine is its matrix's."""
        flags = self.is_buffer, self.is_persistent, self.is_optional, self.is_frozen
        return Slot.holding, (self.read(), *flags)


def parameter(
    shape: Shape, initializer: Initializer, device: Engine | None = None, dtype: DTypeLike = None
) -> Any:
    """An empty slot. Once it is a module's attribute, reading that attribute gives its matrix."""
    if device is not None and not isinstance(device, Engine):
        raise DTypeError(f"a layer's device must be an Engine or None, not {device!r}")
    return Slot(shape, floating(dtype, "a layer"), device, initializer=initializer)


def buffer(
    shape: Shape, initializer: Initializer, device: Engine | None = None, dtype: DTypeLike = None
) -> Any:
    """An empty slot for a matrix that is in the state dict, but is no parameter."""
    return replace(parameter(shape, initializer, device, dtype), is_buffer=True)


def constant(shape: Shape, initializer: Initializer, dtype: DType = dtypes.FLOAT32) -> Any:
    """An empty slot for a matrix that follows from a config, and is in no state dict."""
    return Slot(shape, dtype, initializer=initializer, is_buffer=True, is_persistent=False)


def floating(dtype: DTypeLike, op: str) -> DType:
    resolved = dtypes.resolve(dtype, op)
    if resolved not in dtypes.FLOATS:
        raise DTypeError(f"{op}: dtype must be float32, float16 or bfloat16, not {resolved}")
    return resolved


def fan_in_uniform(fan_in: int, shape: Shape) -> Array:
    """PyTorch's initial values for the weights and biases of linear and convolutional layers."""
    bound = max(fan_in, 1) ** -0.5
    return np.random.uniform(-bound, bound, shape)


def moved(weight: Weight, engine: Engine) -> Weight:
    """The weight itself if `engine` holds it, and else a copy there."""
    if isinstance(weight, Matrix):
        return weight.to(engine)
    if weight.engine is engine:
        return weight
    return QuantizedMatrix(weight.words.to(engine), weight.format, weight.shape[1])


def check_range(array: Array, dtype: DTypeLike, name: str) -> None:
    """Refuse finite values that would become infinite in float16."""
    if np.dtype(dtype) != np.float16 or array.dtype == np.float16 or not array.size:
        return
    limit = float(np.finfo(np.float16).max)
    if max(float(array.max()), -float(array.min())) <= limit:
        return
    peak = float(np.abs(array[np.isfinite(array)].astype(np.float64)).max(initial=0))
    if peak > limit:
        raise LimitError(
            f"{name} reaches {peak:g}, which float16 cannot hold; use dtype='bfloat16' or "
            "dtype='float32'"
        )
