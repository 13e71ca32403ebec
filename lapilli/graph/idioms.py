"""Rules that recognise norms, activations and attention where they are spelled out in smaller ops.

Each rule starts at the last op of its formula and looks back. Constants count only as Python
numbers, since a matrix may have other values at the next replay. A mask's fill may also be a matrix
that the graph itself fills with one number.
"""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from lapilli import ops
from lapilli.engine.call import apply
from lapilli.engine.dtypes import FLOAT32, FLOATS
from lapilli.engine.layout import Shape
from lapilli.engine.matrix import Matrix
from lapilli.graph.graph import Node, Value
from lapilli.graph.rewriter import Rewriter
from lapilli.ops.attention.attention import ATTENTION, HIGHEST_FILL
from lapilli.ops.elementwise.strided import OPERANDS
from lapilli.ops.reduce.reductions import reduced_axes, reduced_shape

_MOST_STEPS = 8  # back from any one node, so that matching takes linear time
Operand = Value | float | None  # None, which stands for no match, passes through every function
_NONE = (None, None, None)
Axes = tuple[int, ...]


def norm(graph: Rewriter, node: Node) -> None:
    """Find `d / sqrt(mean(d * d) + eps) * weight + bias`, in which d is x or `x - mean(x)`."""
    for d, other in _either_way(node):
        spread, eps = _plus_number(graph, _under_root(graph, node, other))
        if not _is_like(d, node.result) or not 0 <= eps < 1e38:
            continue
        squares, axes = _reduced(graph, spread, "mean")
        if axes:
            coefficient, powers = _product(graph, squares)
            factors = list(Counter(powers).elements())
            is_square = coefficient == 1 and len(factors) == sum(powers.values()) == 2
            base = factors[0] if is_square and _is_same(graph, *factors) else None
            x = _less_reduction(graph, base, "mean", axes)
        else:
            base, (x, axes) = None, _reduced(graph, spread, "var")
        centred = _is_same(graph, x, _less_reduction(graph, d, "mean", axes))
        if centred or _is_same(graph, d, base):
            _recompute_norm(graph, node, x if centred else d, axes, eps, centred=centred)
            return


def _recompute_norm(
    graph: Rewriter, node: Node, x: Operand, axes: Axes, eps: float, *, centred: bool
) -> None:
    assert isinstance(x, Value)
    order = [axis for axis in range(x.layout.ndim) if axis not in axes] + list(axes)
    row_shape = tuple([x.layout.shape[axis] for axis in axes])
    weight = bias = None
    if order == sorted(order):
        node, weight = _with_parameter(graph, node, "multiply", row_shape)
        if centred:
            node, bias = _with_parameter(graph, node, "add", row_shape)

    def normalize(x: Matrix, weight: Matrix | None, bias: Matrix | None) -> Matrix:
        if centred:
            y = ops.layer_norm(x.transpose(order), weight, bias, eps=eps, begin_axis=-len(axes))
        else:
            y = ops.rms_norm(x.transpose(order), weight, eps=eps, begin_axis=-len(axes))
        return y.transpose([order.index(axis) for axis in range(x.ndim)])

    graph.recompute(node, normalize, x, weight, bias)


def _with_parameter(
    graph: Rewriter, node: Node, op: str, row_shape: Shape
) -> tuple[Node, Value | None]:
    """Go on to an `op` of the node's result and a parameter that all rows share, if one follows."""
    reader = graph.sole_reader(node.result)
    if reader is None or graph.producer(reader.result, op) is None:
        return node, None
    for y, parameter in _either_way(reader):
        is_float = isinstance(parameter, Value) and parameter.layout.dtype in FLOATS
        if is_float and y == node.result and _is_like(y, reader.result):
            assert isinstance(parameter, Value)
            if _fits(_shape(parameter), row_shape):
                view = parameter.layout.view(*_shape(parameter)[-len(row_shape) :])
                return reader, Value(parameter.block, view.broadcast_to(row_shape))
    return node, None


def _under_root(graph: Rewriter, node: Node, operand: Operand) -> Operand:
    """Return s, if this operand of a product or a quotient divides by sqrt(s)."""
    if node.name == "divide":
        return _operands(graph, operand, "sqrt")[0] if operand == node.inputs[1] else None
    base, exponent = _operands(graph, operand, "power")[:2]
    numerator, root = _operands(graph, operand, "divide")[:2]
    if exponent == -0.5:
        return base
    if numerator == 1:
        return _operands(graph, root, "sqrt")[0]
    return _operands(graph, operand, "rsqrt")[0]


def log_softmax(graph: Rewriter, node: Node) -> None:
    """Find `d - log(sum(exp(d)))`, in which d is `x - max(x)`."""
    d, logarithm = _operands_of(node)
    exponentials, axes = _reduced(graph, _operands(graph, logarithm, "log")[0], "sum")
    if len(axes) == 1 and _operands(graph, exponentials, "exp")[0] == d:
        x = _less_reduction(graph, d, "max", axes)
        if x and _is_like(x, node.result):
            graph.recompute(node, lambda x: log_softmax_with_relative_error(x, axes[0]), x)


def log_softmax_with_relative_error(x: Matrix, axis: int) -> Matrix:
    """Compute `log_softmax` so that results near 0 have a small relative error too.

    The op's error is absolute, which swamps the logarithm of a probability near 1. That one is
    computed again as `log1p(-s)`, where s is the sum of the other probabilities.
    """
    y = ops.log_softmax(x if x.dtype == FLOAT32 else x.astype(FLOAT32), axis)
    dominant = y > math.log(0.75)
    others = ops.sum(ops.where(dominant, 0, ops.exp(y)), axis, keepdims=True)
    y = ops.where(dominant, ops.log1p(-others), y)
    return y if x.dtype == FLOAT32 else y.astype(x.dtype)


def activation(graph: Rewriter, node: Node) -> None:
    """Find SiLU or GELU: x times a gate that is a function of x, with the factors in any order."""
    coefficient, powers = _product(graph, node.result)
    if list(powers.values()) != [1, 1]:
        return
    for x, gate in (powers, reversed(powers)):
        curve, shift = _plus_number(graph, gate)
        if coefficient == 1 and _operands(graph, gate, "sigmoid")[0] == x:
            function = ops.silu
        elif (coefficient, shift) != (0.5, 1):
            continue
        elif _is_multiple(graph, _operands(graph, curve, "erf")[0], math.sqrt(0.5), x):
            function = ops.gelu
        elif _is_gelu_cubic(graph, _operands(graph, curve, "tanh")[0], x):
            function = _gelu_tanh
        else:
            continue
        if _is_like(x, node.result):
            graph.recompute(node, function, x)
        return


def silu_quotient(graph: Rewriter, node: Node) -> None:
    """Find SiLU as `x / (1 + exp(-x))`."""
    x, denominator = _operands_of(node)
    exponential, shift = _plus_number(graph, denominator)
    exponent = _operands(graph, exponential, "exp")[0]
    if isinstance(x, Value) and shift == 1 and _is_like(x, node.result):
        is_negated = _operands(graph, exponent, "negative")[0] == x
        if is_negated or _product(graph, exponent) == (-1, {x: 1}):
            graph.recompute(node, ops.silu, x)


def _gelu_tanh(x: Matrix) -> Matrix:
    return ops.gelu(x, "tanh")


def _is_gelu_cubic(graph: Rewriter, value: Operand, x: Value) -> bool:
    """Whether it is `sqrt(2 / pi) * (x + 0.044715 * x**3)`, perhaps with x outside the bracket."""
    coefficient, powers = _product(graph, value)
    outside = powers.pop(x, 0)
    if list(powers.values()) != [1] or outside not in (0, 1):
        return False
    return _is_close(coefficient, math.sqrt(2 / math.pi), x) and any(
        low == (1 if outside else x) and _is_multiple(graph, high, 0.044715, x, 3 - outside)
        for low, high in _either_way(_producer(graph, next(iter(powers)), "add"))
    )


def _is_multiple(graph: Rewriter, value: Operand, factor: float, x: Value, power: int = 1) -> bool:
    coefficient, powers = _product(graph, value)
    return powers == {x: power} and _is_close(coefficient, factor, x)


def _is_close(number: float, exact: float, x: Value) -> bool:
    """Whether a constant is exact but for rounding, which keeps GELU within its error bound."""
    tolerance = {"float32": 2e-6, "float16": 2**-10}.get(x.layout.dtype.name, 2**-7)
    return math.isclose(number, exact, rel_tol=tolerance)


def attention(graph: Rewriter, node: Node) -> None:
    """Find `softmax(where(condition, q @ k.T * scale, fill) + added) @ v`. Masks are optional.

    Exporters often follow the softmax by `where(is_empty, 0, weights)`, which gives zeros and not
    NaN to a query that sees no key. That is recognised too, also with `isnan(weights)` as the test.
    """
    weights, v = _uncast(graph, node.inputs[0]), node.inputs[1]
    is_empty, zero, uncleared = (*_operands_of(_whole_producer(graph, weights, "where")), *_NONE)[
        :3
    ]
    clears_rows = zero == 0
    probabilities = _uncast(graph, uncleared) if clears_rows else weights
    softmax = _whole_producer(graph, probabilities, "softmax")
    if not (softmax and weights and v and graph.sole_reader(weights)):
        return  # where the weights are needed anyway, the fused kernel would save nothing
    shape = softmax.result.layout.shape
    along_keys = softmax.attributes["axis"] in (-1, len(shape) - 1)
    if not (along_keys and _has_rows(weights, shape) and 1 < v.layout.ndim <= weights.layout.ndim):
        return
    scores = _parsed_scores(graph, softmax.inputs[0], shape)
    if scores is None:
        return
    clears_nan = clears_rows and _operands(graph, is_empty, "not_equal")[:2] == (uncleared,) * 2
    if clears_rows and (
        scores.condition
        or _shape(uncleared) != shape
        or not (clears_nan or _finds_empty_rows(graph, is_empty, scores.added))
    ):
        return  # this `where` may clear other weights too
    formula = _Attention(shape, scores.scale, scores.fills, clears_rows, clears_nan)
    graph.recompute(node, formula.compute, scores.q, scores.k_t, v, scores.condition, scores.added)


class _Scores(NamedTuple):
    """The parts of `where(condition, q @ k_t * scale, fill) + added`."""

    q: Value | None
    k_t: Value | None
    scale: float
    condition: Value | None
    fills: tuple[float, float]  # the mask's elements where the condition is true, and false
    added: Value | None


def _parsed_scores(graph: Rewriter, value: Operand, shape: Shape) -> _Scores | None:
    """Take apart the input of a softmax, from the outside in: casts, the masks, then the scales."""
    *casts, scores = _cast_chain(graph, value)
    # The fused op would not round its mask, though -1e30 becomes -inf in float16.
    rounds = any(cast.layout.dtype not in (FLOAT32, scores.layout.dtype) for cast in casts)
    # There may be no added mask, or it may be either operand of a sum.
    for masked, added in [(scores, None), *_either_way(_producer(graph, scores, "add"))]:
        if added is not None and not (isinstance(added, Value) and added.layout.dtype in FLOATS):
            continue
        condition, fills, unmasked = _before_fill(graph, masked)
        scaled, scale = _unscaled(graph, unmasked)
        product = _whole_producer(graph, scaled, "matmul")
        if not (product and _has_rows(product.result, shape) and _shape(unmasked) == shape):
            continue  # it is no product, or a mask broadcasts it to more scores
        (q, q_scale), (k_t, k_scale) = (_unscaled(graph, each) for each in product.inputs)
        if min(len(_shape(q)), len(_shape(k_t))) < 2 or (rounds and (condition or added)):
            return None
        return _Scores(q, k_t, scale * q_scale * k_scale, condition, fills, added)
    return None


class _Attention(NamedTuple):
    """What `attention` found besides its matrices."""

    scores_shape: Shape
    scale: float
    fills: tuple[float, float]  # as in `_Scores`
    clears_rows: bool  # whether the formula itself gives zeros to a query that sees no key
    clears_nan: bool  # whether it also gives zeros to any other query whose weights are NaN

    def compute(
        self, q: Matrix, k_t: Matrix, v: Matrix, condition: Matrix | None, added: Matrix | None
    ) -> Matrix:
        mask = added
        if condition is not None:
            filled = ops.where(condition, *self.fills)
            mask = filled if added is None else filled + added
        k = k_t.transpose(*range(k_t.ndim - 2), -1, -2)
        attributes = {"causal": False, "scale": self.scale}
        if condition is not None and math.isfinite(min(self.fills)):
            attributes["mask_fills"] = True
        if mask is not None and not self.clears_rows:
            attributes["empty_is_nan"] = True
        q, k, v = map(self._batched, (q, k, v))
        y: Matrix = apply(ATTENTION, (q, k, v, mask), attributes)[0]
        if self.clears_nan:
            # A NaN comes from the weights, unless its column of v is not finite. Such a column
            # gives NaN in the formula too, even with weights of zero.
            is_finite = ops.isfinite(ops.mean(v, -2, keepdims=True))
            y = ops.where(ops.isnan(y) & is_finite, 0, y)
        return y

    def _batched(self, x: Matrix) -> Matrix:
        """Give an operand the scores' batch axes again, which PyTorch's `bmm` has flattened."""
        batch = self.scores_shape[:-2]
        return x.reshape(*batch, *x.shape[-2:]) if x.shape[:-2] == (math.prod(batch),) else x


def _has_rows(value: Operand, shape: Shape) -> bool:
    """Whether a value has scores of this shape, though its batch axes may be flattened."""
    return _shape(value) in (shape, (math.prod(shape[:-2]), *shape[-2:]))


def _finds_empty_rows(graph: Rewriter, test: Operand, mask: Operand) -> bool:
    """Whether `test` is `max(mask) == -inf` along the keys."""
    return isinstance(mask, Value) and any(
        floor == -math.inf and _reduced(graph, top, "max") == (mask, (mask.layout.ndim - 1,))
        for top, floor in _either_way(_producer(graph, test, "equal"))
    )


def _before_fill(
    graph: Rewriter, scores: Operand
) -> tuple[Value | None, tuple[float, float], Operand]:
    """Return the condition of a `where` that hides scores, its `fills`, and the scores before."""
    condition, if_true, if_false = _operands(graph, scores, "where")
    if isinstance(condition, Value) and isinstance(scores, Value):
        if (fill := _fill(graph, if_true, scores)) is not None:
            return condition, (fill, 0.0), if_false
        if (fill := _fill(graph, if_false, scores)) is not None:
            return condition, (0.0, fill), if_true
    return None, (0.0, 0.0), scores


def _fill(graph: Rewriter, operand: Operand, scores: Value) -> float | None:
    """Return the number that an operand of `where` puts among the scores, if it hides a key."""
    types = [scores.layout.dtype]
    if isinstance(operand, Value) and (full := graph.producer(operand, "full")):
        types.append(operand.layout.dtype)
        operand = full.scalars["value"]
    if not (isinstance(operand, float) and operand <= HIGHEST_FILL):
        return None
    with np.errstate(over="ignore"):
        overflows = any(np.isinf(np.array(operand).astype(dtype)) for dtype in types)
    return -math.inf if overflows else operand


def _unscaled(graph: Rewriter, value: Operand) -> tuple[Value | None, float]:
    """Return a value as it was before numbers scaled it, and the product of those numbers."""
    if not isinstance(value, Value):
        return None, 1.0
    scale = 1.0
    for _ in range(_MOST_STEPS):
        node = graph.producer(value, "multiply", "divide")
        if node is None or not node.scalars or (node.name == "divide" and "a" in node.scalars):
            break
        (number,), source = node.scalars.values(), _same_view(node, value)
        if source is None or not _is_like(source, value) or not 1e-6 < abs(number) < 1e6:
            break
        value, scale = source, scale * number if node.name == "multiply" else scale / number
    return value, scale


def _uncast(graph: Rewriter, value: Operand) -> Value | None:
    """Return a value as it was before copies and casts between floats, which can only round it."""
    return _cast_chain(graph, value)[-1] if isinstance(value, Value) else None


def _cast_chain(graph: Rewriter, value: Operand) -> list[Value]:
    """List a value, and then what it was before each copy or cast between floats."""
    assert isinstance(value, Value)
    chain = [value]
    for _ in range(_MOST_STEPS):
        node = graph.producer(value, "copy")
        source = _same_view(node, value) if node else None
        if source is None or source.layout.dtype not in FLOATS or value.layout.dtype not in FLOATS:
            break
        chain.append(value := source)
    return chain


def _same_view(node: Node, view: Value) -> Value | None:
    """Move a view from the result of an elementwise node to the node's one matrix operand.

    For `(x * 2).T` this gives `x.T`. A whole x is laid out as the result is, so the view's strides
    apply to it as they are. Of any other x, only a reshape can be taken, and else this gives None.
    """
    source = next(filter(None, node.inputs))
    if source.is_whole:
        return Value(source.block, view.layout._replace(dtype=source.layout.dtype))
    layout = source.layout.reshape(view.layout.shape) if view.is_whole else None
    return layout and Value(source.block, layout)


def _whole_producer(graph: Rewriter, value: Operand, *names: str) -> Node | None:
    """Return the node whose result this is, in any shape."""
    node = graph.producer(value, *names) if isinstance(value, Value) else None
    if node is None or not isinstance(value, Value):
        return None
    return node if value == node.result or value.is_whole else None


def _producer(graph: Rewriter, value: Operand, *names: str) -> Node | None:
    """Return the node whose result this is, in its own shape."""
    node = _whole_producer(graph, value, *names)
    return node if node and _shape(value) == node.result.layout.shape else None


def _operands(graph: Rewriter, value: Operand, op: str) -> tuple[Operand, ...]:
    """Return the operands of the elementwise `op` that made a value, padded with None to three."""
    return (*_operands_of(_producer(graph, value, op)), *_NONE)[:3]


def _operands_of(node: Node | None) -> list[Operand]:
    pairs = zip(OPERANDS, node.inputs, strict=False) if node else ()
    return [node.scalars.get(key, value) for key, value in pairs if node]


def _either_way(node: Node | None) -> list[tuple[Operand, Operand]]:
    """Return the two operands of a node in both orders."""
    if node is None:
        return []
    a, b = _operands_of(node)
    return [(a, b), (b, a)]


def _plus_number(graph: Rewriter, value: Operand) -> tuple[Operand, float]:
    """Return x and c if the value is `x + c`, and else None and NaN."""
    for term, number in _either_way(_producer(graph, value, "add")):
        if isinstance(number, float | int):
            return term, number
    return None, math.nan


def _reduced(graph: Rewriter, value: Operand, op: str) -> tuple[Value | None, Axes]:
    """Return x and the axes if the value is `op(x, axes, keepdims=True)`, and else no axes."""
    node = _whole_producer(graph, value, op)
    x = node.inputs[0] if node else None
    if node is None or x is None or node.attributes.get("ddof") or not isinstance(value, Value):
        return None, ()
    axes = reduced_axes(op, x.layout.shape, node.attributes["axis"])
    kept = reduced_shape(x.layout.shape, axes, keepdims=True)
    return (x, axes) if _fits(value.layout.shape, kept) else (None, ())


def _less_reduction(graph: Rewriter, value: Operand, op: str, axes: Axes) -> Value | None:
    """Return x if the value is `x - op(x, axes, keepdims=True)`."""
    minuend, subtrahend = _operands(graph, value, "subtract")[:2]
    x, its_axes = _reduced(graph, subtrahend, op)
    return x if its_axes == axes and _is_same(graph, x, minuend) and _is_like(x, value) else None


def _is_same(graph: Rewriter, a: Operand, b: Operand) -> bool:
    """Whether both are one matrix, or the same cast of one, as with `x.float()` written twice."""
    if not (isinstance(a, Value) and isinstance(b, Value) and a.layout == b.layout):
        return False
    first, second = graph.producer(a, "copy"), graph.producer(b, "copy")
    return a == b or bool(first and second and first.inputs == second.inputs)


def _product(graph: Rewriter, value: Operand) -> tuple[float, dict[Value, int]]:
    """Multiply out what leads only to this value. Return its coefficient and factors' powers."""
    coefficient, steps, powers = 1.0, 0, Counter[Value]()
    pending = [(value, 1)]
    while pending:
        factor, power = pending.pop()
        if not isinstance(factor, Value):
            if factor is None or not 1e-6 < abs(factor) < 1e6 or abs(power) > 3:
                return math.nan, {}
            coefficient *= factor**power
            continue
        inner = _factors(_producer(graph, factor, "multiply", "divide", "power"))
        is_single = factor is value or len(graph.readers(factor)) == 1
        if inner and is_single and steps < _MOST_STEPS:
            pending += [(each, exponent * power) for each, exponent in inner]
            steps += 1
        else:
            powers[factor] += power
    return coefficient, dict(powers)


def _factors(node: Node | None) -> list[tuple[Operand, int]]:
    """Return the operands of a product, a quotient, a square or a cube of floats, with powers."""
    if node is None or node.result.layout.dtype not in FLOATS:
        return []
    a, b = _operands_of(node)
    if node.name == "power":
        return [(a, int(b))] if isinstance(b, float | int) and b in (2, 3) else []
    return [(a, 1), (b, 1 if node.name == "multiply" else -1)]


def _shape(value: Operand) -> Shape:
    return value.layout.shape if isinstance(value, Value) else ()


def _is_like(value: Operand, other: Operand) -> bool:
    """Whether both are matrices of one shape and type."""
    if not isinstance(value, Value) or not isinstance(other, Value):
        return False
    return (value.layout.shape, value.layout.dtype) == (other.layout.shape, other.layout.dtype)


def _fits(shape: Shape, target: Shape) -> bool:
    """Whether a shape broadcasts to `target`, once any leading sizes of 1 are set aside."""
    pairs = zip(reversed(shape), reversed((1,) * len(shape) + target), strict=False)
    return all(size in (1, wanted) for size, wanted in pairs)
