"""The core instructions that only compute: they touch no memory and no other invocation."""

import functools
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from lapilli.engine.bindings.emulated.poison import Poison
from lapilli.engine.bindings.emulated.spirv import UnknownInstructionError
from lapilli.engine.bindings.emulated.values import (
    Array,
    Operation,
    Type,
    Value,
    as_signed,
    as_unsigned,
    bits_of,
    blend,
    construct,
    reinterpret,
    signed,
    stack,
    total,
    with_part,
)

_SHIFT_MASKS = {size: np.array([8 * size - 1], f"u{size}") for size in (1, 2, 4, 8)}


def _shift_count(value: Array, count: Array) -> Array:
    """Hardware takes the count modulo the width. SPIR-V leaves a larger one undefined."""
    result: Array = count.astype(value.dtype, copy=False) & _SHIFT_MASKS[value.itemsize]
    return result


def _select(condition: Array, a: Value, b: Value) -> Value:
    if condition.size == 1:
        return a if condition.item() else b
    return blend(condition, a, b)


def _multiply_extended(a: Array, b: Array) -> tuple[Array, Array]:
    """The low and the high word of the product."""
    product = a.astype(f"{a.dtype.kind}8") * b
    return product.astype(np.uint32), (product >> 32).astype(np.uint32)


def _field_mask(base: Array, count: Array) -> Array:
    one = np.ones(1, np.uint64)
    ones: Array = (one << count.astype(np.uint64)) - one
    return ones.astype(base.dtype)


def _extract_unsigned(base: Array, offset: Array, count: Array) -> Value:
    return (base >> _shift_count(base, offset)) & _field_mask(base, count)


def _extract_signed(base: Array, offset: Array, count: Array) -> Value:
    mask = _field_mask(base, count)
    sign = mask ^ (mask >> 1)
    return (_extract_unsigned(base, offset, count) ^ sign) - sign


def _insert_field(base: Array, field: Array, offset: Array, count: Array) -> Value:
    shift = _shift_count(base, offset)
    mask = _field_mask(base, count) << shift
    return (base & ~mask) | ((field << shift) & mask)


def _reverse_bits(value: Array) -> Value:
    bits = bits_of(value)
    places = np.arange(bits.shape[-1], dtype=value.dtype)
    return (bits[..., ::-1] << places).sum(-1, dtype=value.dtype)


def _insert_component(vector: Array, component: Array, index: Array) -> Array:
    return stack(np.where(index == i, component, old) for i, old in enumerate(vector))


def _matrix_times_vector(matrix: Sequence[Array], vector: Array) -> Array:
    return total(map(np.multiply, matrix, vector))


def _matrix_times_scalar(matrix: Value, scalar: Array) -> Value:
    if type(matrix) is tuple:
        return tuple(column * scalar for column in matrix)
    return matrix * scalar  # a cooperative one


def _negated(operation: Operation) -> Operation:
    return lambda a, b: ~operation(a, b)


def _comparisons() -> dict[str, Operation]:
    """An unordered comparison is also true where an operand is NaN."""
    table: dict[str, Operation] = {}
    for name, order, opposite in (
        ("LessThan", np.less, np.greater_equal),
        ("LessThanEqual", np.less_equal, np.greater),
        ("GreaterThan", np.greater, np.less_equal),
        ("GreaterThanEqual", np.greater_equal, np.less),
    ):
        table[f"U{name}"] = table[f"FOrd{name}"] = order
        table[f"S{name}"] = signed(order)
        table[f"FUnord{name}"] = _negated(opposite)
    table |= dict.fromkeys(("IEqual", "LogicalEqual", "FOrdEqual"), np.equal)
    table |= dict.fromkeys(("INotEqual", "LogicalNotEqual", "FUnordNotEqual"), np.not_equal)
    table["FOrdNotEqual"] = lambda a, b: (a < b) | (a > b)
    table["FUnordEqual"] = _negated(table["FOrdNotEqual"])
    return table


_OPERATIONS: dict[str, Operation] = {
    **_comparisons(),
    **dict.fromkeys(("IAdd", "FAdd"), np.add),
    **dict.fromkeys(("ISub", "FSub"), np.subtract),
    **dict.fromkeys(("IMul", "FMul", "VectorTimesScalar"), np.multiply),
    **dict.fromkeys(("SNegate", "FNegate"), np.negative),
    **dict.fromkeys(("LogicalOr", "BitwiseOr"), np.bitwise_or),
    **dict.fromkeys(("LogicalAnd", "BitwiseAnd"), np.bitwise_and),
    **dict.fromkeys(("LogicalNot", "Not"), np.invert),
    **dict.fromkeys(("CopyObject", "CopyLogical"), lambda a: a),
    "FDiv": np.divide,
    "UDiv": np.floor_divide,
    "SDiv": signed(lambda a, b: (a - np.fmod(a, b)) // b),
    "UMod": np.mod,
    "FMod": lambda a, b: a - b * np.floor(a / b),
    "FRem": lambda a, b: a - b * np.trunc(a / b),
    "IAddCarry": lambda a, b: (a + b, (a + b < a).astype(a.dtype)),
    "ISubBorrow": lambda a, b: (a - b, (a < b).astype(a.dtype)),
    "UMulExtended": _multiply_extended,
    "SMulExtended": lambda a, b: _multiply_extended(as_signed(a), as_signed(b)),
    "BitwiseXor": np.bitwise_xor,
    "ShiftLeftLogical": lambda a, b: a << _shift_count(a, b),
    "ShiftRightLogical": lambda a, b: a >> _shift_count(a, b),
    "ShiftRightArithmetic": lambda a, b: as_unsigned(as_signed(a) >> as_signed(_shift_count(a, b))),
    "BitFieldUExtract": _extract_unsigned,
    "BitFieldSExtract": _extract_signed,
    "BitFieldInsert": _insert_field,
    "BitReverse": _reverse_bits,
    "Select": _select,
    "Any": lambda a: a.any(0),
    "All": lambda a: a.all(0),
    "IsNan": np.isnan,
    "IsInf": np.isinf,
    "Dot": lambda a, b: total(a * b),
    "VectorInsertDynamic": _insert_component,
    "MatrixTimesScalar": _matrix_times_scalar,
    "MatrixTimesVector": _matrix_times_vector,
    "VectorTimesMatrix": lambda v, m: stack(total(v * column) for column in m),
    "MatrixTimesMatrix": lambda a, b: tuple(_matrix_times_vector(a, column) for column in b),
    "OuterProduct": lambda a, b: tuple(a * component for component in b),
    "Transpose": lambda m: tuple(map(stack, zip(*m, strict=True))),
}


def _bitcast(type: Type, value: Array) -> Array:
    if value.itemsize == type.dtype.itemsize:
        return value.view(type.dtype)
    vector = reinterpret(value, type.dtype)
    return vector[0] if type.kind == "scalar" else vector


def _to_integer(kind: str, undefined: Array, value: Array) -> Array:
    """The result is undefined for NaN, and for a number that the integer cannot hold."""
    dtype = np.dtype(f"{kind}{undefined.itemsize}")
    limits, whole = np.iinfo(dtype), np.trunc(value.astype(np.float64))
    fits = (whole >= float(limits.min)) & (whole < float(limits.max + 1))
    return np.where(fits, as_unsigned(whole.astype(dtype)), undefined)


def _signed_remainder(undefined: Array, a: Array, b: Array) -> Array:
    """Vulkan leaves the result undefined if either operand is negative."""
    return np.where(as_signed(a | b) < 0, undefined, a % b)


def _extract_component(undefined: Array, vector: Array, index: Array) -> Array:
    return np.where(index < len(vector), np.choose(index, vector, mode="clip"), undefined)


# These take the value of an undefined result before their operands.
_PARTIAL_OPERATIONS: dict[str, Operation] = {
    "ConvertFToU": partial(_to_integer, "u"),
    "ConvertFToS": partial(_to_integer, "i"),
    **dict.fromkeys(("SMod", "SRem"), _signed_remainder),
    "VectorExtractDynamic": _extract_component,
}


def _integer_dot(signs: str, type: Type, a: Array, b: Array, addend: Array | None = None) -> Array:
    """A scalar operand holds four bytes. With an addend, the sum saturates."""

    def components(sign: str, value: Array) -> Array:
        vector = reinterpret(value, np.uint8) if value.ndim == 1 else value
        return (as_signed(vector) if sign == "S" else vector).astype(np.int64)

    result = total(components(signs[0], a) * components(signs[-1], b))
    if addend is not None:
        addend = as_signed(addend) if signs[0] == "S" else addend
        limits = np.iinfo(addend.dtype)
        result = np.clip(result + addend, limits.min, limits.max)
    return result.astype(type.dtype)


# These take the type of their result before their operands.
_TYPED_OPERATIONS: dict[str, Operation] = {
    **dict.fromkeys(("ConvertUToF", "UConvert", "FConvert"), lambda t, a: a.astype(t.dtype)),
    **dict.fromkeys(("ConvertSToF", "SConvert"), lambda t, a: as_signed(a).astype(t.dtype)),
    "Bitcast": _bitcast,
    "BitCount": lambda t, a: bits_of(a).sum(-1, dtype=t.dtype),
    "CompositeConstruct": construct,
}


def _insert(path: Sequence[int], part: Value, whole: Value) -> Value:
    if not path:
        return part
    return with_part(whole, path[0], _insert(path[1:], part, whole[path[0]]))


def _extract(path: Sequence[int]) -> Callable[[Any], Value]:
    if len(path) == 1:
        return operator.itemgetter(path[0])
    return lambda whole: functools.reduce(operator.getitem, path, whole)


def operation_of(
    name: str, type: Type, words: Sequence[int], poison: Poison
) -> tuple[Operation, Sequence[int]]:
    """The function of an instruction whose result has `type`, and the ids of its arguments."""
    match name:
        case "CompositeExtract":
            return _extract(words[1:]), words[:1]
        case "CompositeInsert":
            return partial(_insert, words[2:]), words[:2]
        case "VectorShuffle":
            picks = np.array(words[2:])
            if words[0] == words[1]:
                return lambda a: a.take(picks, 0, mode="wrap"), words[:1]
            return lambda a, b: stack([*a, *b]).take(picks, 0, mode="wrap"), words[:2]
        case "SDot" | "UDot" | "SUDot":
            return partial(_integer_dot, name.partition("Dot")[0], type), words[:2]
        case "SDotAccSat" | "UDotAccSat" | "SUDotAccSat":
            return partial(_integer_dot, name.partition("Dot")[0], type), words[:3]
    if name in _PARTIAL_OPERATIONS:
        return partial(_PARTIAL_OPERATIONS[name], poison.scalar(type.dtype)), words
    if name in _TYPED_OPERATIONS:
        return partial(_TYPED_OPERATIONS[name], type), words
    if name in _OPERATIONS:
        return _OPERATIONS[name], words
    raise UnknownInstructionError(f"the instruction Op{name}")
