"""An op's results by its contract: as they are, or with errors of the size that rounding has."""

import math

import numpy as np

from lapilli.engine.dtypes import FLOAT32, FLOATS, INT32, Array, DType
from lapilli.ops.quantized.formats import FORMATS
from lapilli.trace.analysis import judge
from lapilli.trace.analysis.axes import Piece, blanks, specs_of
from lapilli.trace.analysis.compare.reference import ROUNDING
from lapilli.trace.format.records import SemanticDispatch

Inputs = list[Array | None]
_SUMS = ("sum", "mean", "var", "std", "avg_pool2d")
_LARGEST = float(np.finfo(np.float32).max)
_SMALLEST_FLOAT16_STEP = 2.0**-25


def quantization_noise(format: str) -> float:
    """A block format's error on normally distributed weights, relative to their size.

    Each bit halves it. From Q2_K to Q8_0 this is within a quarter of what ggml's quantisers leave.
    """
    return float(2 * 2 ** (-8 * FORMATS[format].nbytes / FORMATS[format].weights))


class Noise:
    """Random errors of the sizes that rounding has, in our types and in the reference's."""

    def __init__(self, rounding: float, seed: int) -> None:
        self._rounding, self._random = rounding, np.random.default_rng(seed)

    def shaken(self, values: Array, amounts: Array | float) -> Array:
        if values.dtype != FLOAT32:
            return values
        moved = np.clip(values + self._signs(values) * amounts, -_LARGEST, _LARGEST)
        return np.where(np.isfinite(values), moved, values).astype(FLOAT32)

    def rounded(self, values: Array, dtype: DType, float32_roundings: float = 1.0) -> Array:
        """Whole numbers are left alone, since they may be flags or positions."""
        if dtype not in FLOATS or np.array_equal(values, np.rint(values)):
            return values
        share = max(self._rounding, ROUNDING[dtype.name], float32_roundings * ROUNDING["float32"])
        least = _SMALLEST_FLOAT16_STEP if dtype == np.float16 else 0.0
        return self.shaken(values, share * np.abs(values) + least * (values != 0))

    def run(self, op: SemanticDispatch, inputs: Inputs) -> Inputs:
        if op.contract.name == "round" and inputs[0] is not None:  # as in ONNX's QuantizeLinear
            inputs = [self.shaken(inputs[0], 0.5 * self._random.random(inputs[0].shape))]
        outputs, roundings = exact_results(op, inputs), _float32_roundings(op, inputs)
        outputs = [
            y if y is None or operand is None else self.rounded(y, operand.dtype, roundings)
            for y, operand in zip(outputs, op.outputs, strict=True)
        ]
        if "DequantizeLinear" in op.scope and _is_cast_to_float(op) and outputs[0] is not None:
            outputs[0] = self.shaken(outputs[0], 12**-0.5)  # ONNX's weights were rounded to these.
        if (share := _weights_noise(op)) and (y := outputs[0]) is not None:
            outputs[0] = self.shaken(y, share * np.maximum(row_sizes(y), self._spread(op, inputs)))
        return outputs

    def _spread(self, op: SemanticDispatch, inputs: Inputs) -> Array | float:
        """A product's size if x were unrelated to the weights, as it is to their errors."""
        x, *others = inputs
        if x is None or x.dtype != FLOAT32:
            return 0.0
        y = exact_results(op, [self._random.permuted(x, axis=-1) * self._signs(x), *others])[0]
        return 0.0 if y is None else row_sizes(y)

    def _signs(self, like: Array) -> Array:
        return 2 * self._random.integers(0, 2, like.shape, np.int8) - np.float32(1)


def _is_cast_to_float(op: SemanticDispatch) -> bool:
    x = op.inputs[0] if op.contract.name == "copy" else None
    return x is not None and x.dtype == INT32 and x.layout.size > 1


def _weights_noise(op: SemanticDispatch) -> float:
    """The relative error of an op's quantised operands, or 0 if it has none."""
    names = [value for value in op.attributes.values() if isinstance(value, str | tuple)]
    formats = [n for each in names for n in ([each] if isinstance(each, str) else each)]
    cache = op.inputs[1] if op.contract.name == "paged_attention" else None
    if cache and cache.dtype == INT32:
        formats.append("q8_0")
    return math.hypot(*(quantization_noise(name) for name in formats if name in FORMATS))


def _float32_roundings(op: SemanticDispatch, inputs: Inputs) -> float:
    """How many roundings' worth of error the reference may have had in this op."""
    if op.contract.name == "rope" and inputs[1] is not None:
        return float(np.abs(inputs[1]).max(initial=1))  # Its angles were float32.
    name, known, result = op.contract.name, op.lowering.op, op.outputs[0]
    shapes = [array.shape for array in inputs[:2] if array is not None and array.ndim]
    if not shapes or known is None or result is None:
        return 1.0
    if name.startswith("conv"):
        terms = math.prod(shapes[-1][1:])
    elif known.contract.multiplies or known.contract.arithmetics:
        terms = shapes[0][-1]
    elif name.startswith(("group_norm", "instance_norm")):
        # With the channels last, PyTorch subtracts the squared mean from the mean of the squares.
        x = np.asarray(inputs[0], np.float64)
        return math.sqrt(math.prod(x.shape[2:])) / 4 * float(np.mean(x * x) / (x.var() or np.inf))
    else:
        terms = math.prod(shapes[0]) // max(result.layout.size, 1) if name in _SUMS else 1
    return math.sqrt(terms) / 4  # The errors of a sum's additions add up at random.


def exact_results(op: SemanticDispatch, inputs: Inputs) -> Inputs:
    piece = Piece(judge.contract_of(op), op.attributes, {}, inputs, blanks(specs_of(op.outputs)))
    return [
        widened(expected.value if expected else np.zeros(operand.shape), operand.dtype)
        if operand
        else None
        for expected, operand in zip(piece.expect(), op.outputs, strict=True)
    ]


def widened(values: Array, dtype: DType) -> Array:
    return np.asarray(values, FLOAT32 if dtype in FLOATS else dtype)


def row_sizes(values: Array) -> Array:
    """The root mean square of each row."""
    squares = np.square(np.nan_to_num(values, posinf=0, neginf=0), dtype=np.float64)
    return np.asarray(np.sqrt(squares.mean(-1, keepdims=True) if values.ndim else squares))
