"""GLSL's built-in functions: the extended instructions of GLSL.std.450.

They are as exact as NumPy's, which a card's need not be. Where GLSL leaves the result undefined
and cards are known to give NaN, so do these.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from lapilli.engine.bindings.emulated.poison import DEFAULT_POISON, float_maximum, float_minimum
from lapilli.engine.bindings.emulated.values import (
    Array,
    Operation,
    Value,
    as_signed,
    as_unsigned,
    reinterpret,
    signed,
    stack,
    total,
)


def _clamp(value: Array, low: Any, high: Any) -> Value:
    return np.fmin(np.fmax(value, low), high)


def _smoothstep(low: Array, high: Array, value: Array) -> Value:
    t = _clamp((value - low) / (high - low), 0, 1)
    return t * t * (3 - 2 * t)


def _pack(dtype: Any, vector: Array) -> Value:
    return reinterpret(vector.astype(dtype), np.uint32)[0]


def _pack_normalized(dtype: Any, vector: Array) -> Value:
    limits = np.iinfo(dtype)
    return _pack(dtype, np.rint(_clamp(vector, -1 if limits.min else 0, 1) * limits.max))


def _unpack(dtype: Any, word: Array) -> Array:
    return reinterpret(word, dtype).astype(np.float32, order="C")


def _unpack_normalized(dtype: Any, word: Array) -> Value:
    return np.fmax(_unpack(dtype, word) / np.float32(np.iinfo(dtype).max), -1)


def _highest_bit(value: Array) -> Array:
    """The place of the highest bit that is set, or -1."""
    _, exponent = np.frexp(value.astype(np.float64))
    return as_unsigned((exponent - 1).astype(np.int32))


def _frexp(value: Array) -> tuple[Array, Array]:
    significand, exponent = np.frexp(value)
    return significand, as_unsigned(exponent.astype(np.int32))


def _dot(a: Array, b: Array) -> Array:
    return total(np.atleast_2d(a * b))


def _length(vector: Array) -> Value:
    return np.sqrt(_dot(vector, vector))


def _cross(a: Array, b: Array) -> Value:
    return a[[1, 2, 0]] * b[[2, 0, 1]] - a[[2, 0, 1]] * b[[1, 2, 0]]


def _refract(incident: Array, normal: Array, ratio: Array) -> Value:
    cosine = _dot(normal, incident)
    k = 1 - ratio * ratio * (1 - cosine * cosine)
    refracted = ratio * incident - (ratio * cosine + np.sqrt(k)) * normal
    return np.where(k < 0, np.zeros(1, incident.dtype), refracted)


def _cofactor(columns: Sequence[Array], column: int, row: int) -> Array:
    minor = [np.delete(kept, row, 0) for index, kept in enumerate(columns) if index != column]
    return -_determinant(minor) if (column + row) % 2 else _determinant(minor)


def _determinant(columns: Sequence[Array]) -> Array:
    if len(columns) == 1:
        return total(columns[0])
    return total(entry * _cofactor(columns, 0, row) for row, entry in enumerate(columns[0]))


def _inverse(columns: Sequence[Array]) -> tuple[Array, ...]:
    indices, determinant = range(len(columns)), _determinant(columns)
    return tuple(
        stack(_cofactor(columns, row, column) for row in indices) / determinant
        for column in indices
    )


# Modf and Frexp store their second result through a pointer. They are these with a store behind.
WITH_POINTER = {"Modf": "ModfStruct", "Frexp": "FrexpStruct"}
FUNCTIONS: dict[str, Operation] = {
    **dict.fromkeys(("Round", "RoundEven"), np.rint),
    "Trunc": np.trunc,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Fract": lambda a: a - np.floor(a),
    "FAbs": np.abs,
    "SAbs": signed(np.abs),
    "FSign": np.sign,
    "SSign": signed(np.sign),
    "Radians": np.radians,
    "Degrees": np.degrees,
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Atan2": np.arctan2,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Tanh": np.tanh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Pow": lambda a, b: np.where(a < 0, DEFAULT_POISON.scalar(a.dtype), a**b),
    "Exp": np.exp,
    "Log": np.log,
    "Exp2": np.exp2,
    "Log2": np.log2,
    "Sqrt": np.sqrt,
    "InverseSqrt": lambda a: np.reciprocal(np.sqrt(a)),
    "Determinant": _determinant,
    "MatrixInverse": _inverse,
    "ModfStruct": np.modf,
    "FrexpStruct": _frexp,
    "Ldexp": lambda a, exponent: np.ldexp(a, as_signed(exponent)),
    "FMin": float_minimum,
    "FMax": float_maximum,
    "FClamp": lambda value, low, high: float_minimum(float_maximum(value, low), high),
    **dict.fromkeys(("NMin", "UMin"), np.fmin),
    **dict.fromkeys(("NMax", "UMax"), np.fmax),
    **dict.fromkeys(("NClamp", "UClamp"), _clamp),
    "SMin": signed(np.fmin),
    "SMax": signed(np.fmax),
    "SClamp": signed(_clamp),
    "FMix": lambda a, b, t: a * (1 - t) + b * t,
    "Step": lambda edge, a: (~(a < edge)).astype(a.dtype),
    "SmoothStep": _smoothstep,
    "Fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(a.dtype),
    "PackSnorm4x8": partial(_pack_normalized, np.int8),
    "PackUnorm4x8": partial(_pack_normalized, np.uint8),
    "PackSnorm2x16": partial(_pack_normalized, np.int16),
    "PackUnorm2x16": partial(_pack_normalized, np.uint16),
    "PackHalf2x16": partial(_pack, np.float16),
    "PackDouble2x32": lambda words: reinterpret(words, np.float64)[0],
    "UnpackSnorm4x8": partial(_unpack_normalized, np.int8),
    "UnpackUnorm4x8": partial(_unpack_normalized, np.uint8),
    "UnpackSnorm2x16": partial(_unpack_normalized, np.int16),
    "UnpackUnorm2x16": partial(_unpack_normalized, np.uint16),
    "UnpackHalf2x16": partial(_unpack, np.float16),
    "UnpackDouble2x32": lambda a: reinterpret(a, np.uint32),
    "Length": _length,
    "Distance": lambda a, b: _length(a - b),
    "Cross": _cross,
    "Normalize": lambda a: a / _length(a),
    "FaceForward": lambda n, incident, reference: np.where(_dot(reference, incident) < 0, n, -n),
    "Reflect": lambda incident, normal: incident - 2 * _dot(normal, incident) * normal,
    "Refract": _refract,
    "FindILsb": lambda a: _highest_bit(a & -a),
    "FindUMsb": _highest_bit,
    "FindSMsb": lambda a: _highest_bit(np.where(as_signed(a) < 0, ~a, a)),
}
