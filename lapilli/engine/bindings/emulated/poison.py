"""The values that an emulated card gives wherever Vulkan leaves a value undefined.

A kernel may compute such a value and then discard it, so to make one is no hazard. Instead the
value is one that spoils the result if it is used.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lapilli.engine.bindings.emulated.values import Array, Type, Value, as_unsigned


@dataclass(frozen=True)
class Poison:
    """`byte` fills new buffers and undefined floats. `word` is an undefined integer or bool."""

    description: str
    byte: int
    word: int

    def scalar(self, dtype: "np.dtype[Any]") -> Array:
        return _filled(self, dtype, (1,))

    def value(self, type: Type) -> Value:
        if type.kind == "struct":
            return tuple(map(self.value, type.parts))
        if type.kind == "array":
            return (self.value(type.element),) * type.count
        if type.kind == "pointer":
            return None
        return _filled(self, type.dtype, (1,) if type.kind == "scalar" else (type.count, 1))


@functools.cache  # a kernel has hundreds of variables, and no value is changed in place
def _filled(poison: Poison, dtype: "np.dtype[Any]", shape: tuple[int, ...]) -> Array:
    if dtype.kind in "ub":
        return np.full(shape, poison.word, np.uint32).astype(dtype)
    return np.full(shape, np.frombuffer(bytes([poison.byte]) * dtype.itemsize, dtype))


DEFAULT_POISON = Poison("NaN or a wild integer", 0xFF, 0x7BADBEEF)
# A comparison can hide any one value, and a bool has none that is plainly wrong. Each of these
# bytes gives what its description says as a float of any width, and as a signed integer.
OTHER_POISONS = (
    Poison("zero", 0x00, 0x00000000),
    Poison("large and positive", 0x7B, 0x7B7B7B7B),
    Poison("large and negative", 0xFB, 0xFBFBFBFB),
)


def keeping_poison(choose: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    """Wrap a minimum or maximum of floats that drops NaNs, so that it keeps the default poison."""

    def choose_or_keep(a: Array, b: Array) -> Array:
        result = choose(a, b)
        for operand in (a, b):
            # The top 16 bits tell it from a NaN of arithmetic, and survive a change of width.
            is_poison = as_unsigned(operand) >= 0xFFFF << (8 * operand.itemsize - 16)
            if is_poison.any():
                result = np.where(is_poison, operand, result)
        return result

    return choose_or_keep


float_minimum, float_maximum = keeping_poison(np.fmin), keeping_poison(np.fmax)
