"""Hypothesis strategies that draw a call of each op: shapes, types, views and attributes.

Operands fit each other, but attributes stray a little past what is valid, and `spoilt` then breaks
one operand. Each strategy gives a `Case`.
"""

import math
import operator
from dataclasses import replace

from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from lapilli.ops.case import Case, Input

FLOATS = ("float32", "float32", "float16", "bfloat16")
ANY_TYPE = (*FLOATS, "int32", "bool")
OPERATORS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
}
sizes = st.sampled_from([3, 1, 2, 4, 5, 8])
batches = st.sampled_from([2, 3, 1, 5, 9, 0])
widths = st.sampled_from([7, 4, 1, 2, 12, 33, 64, 130])
activations = st.sampled_from([None, "relu", "gelu", "silu", "tanh"])


def shapes(least, most, size=sizes):
    return st.lists(size, min_size=least, max_size=most).map(tuple)


def pairs(least, most):
    return st.integers(least, most) | st.tuples(*[st.integers(least, most)] * 2)


def axes(shape):
    rank = max(len(shape), 1)
    return st.sampled_from([*range(-rank, rank)] * 4 + [rank, -rank - 1])


def masks(length):
    return st.none() | st.tuples(*[st.booleans()] * length)


def matrices(shape, dtypes=FLOATS, **span):
    views = ["", "", "offset", "sliced", "transposed"][: 3 + len(shape)]
    return st.builds(
        lambda dtype, view: Input(tuple(shape), dtype, view, **span),
        st.sampled_from(dtypes),
        st.sampled_from(views),
    )


def optional(shape):
    return matrices(shape) | st.none()


def broadcasting(count):
    return mutually_broadcastable_shapes(num_shapes=count, max_dims=5, min_side=0, max_side=5)


@st.composite
def spoilt(draw, case):
    """The case with one operand of another rank, size or kind of type."""
    arguments = list(case.arguments)
    holder = list(arguments[0]) if isinstance(arguments[0], list) else arguments
    place = draw(st.sampled_from([i for i, a in enumerate(holder) if isinstance(a, Input)]))
    shape = holder[place].shape
    changes = [{"shape": (2, *shape)}, {"shape": shape[1:]}, {"dtype": "int32"}, {"dtype": "bool"}]
    for axis, size in enumerate(shape):
        changes += [{"shape": (*shape[:axis], new, *shape[axis + 1 :])} for new in (size + 1, 0)]
    holder[place] = replace(holder[place], view="", **draw(st.sampled_from(changes)))
    if holder is not arguments:
        arguments[0] = holder
    return Case(case.op, *arguments, call=case.call, **case.keywords)


@st.composite
def binary(draw):
    name = draw(st.sampled_from(list(OPERATORS)))
    operands = [draw(matrices(shape, ANY_TYPE)) for shape in draw(broadcasting(2)).input_shapes]
    if draw(st.integers(0, 3)) == 3:
        operands[draw(st.integers(0, 1))] = draw(st.sampled_from([2, 0.5, -1.25, -3]))
    return Case(name, *operands, call=OPERATORS[name])


@st.composite
def unary(draw):
    name = draw(st.sampled_from(["gelu", "relu", "silu", "tanh", "sigmoid", "exp", "log", "sqrt"]))
    x = draw(matrices(draw(shapes(0, 4, batches)), ANY_TYPE, low=-6, high=6))
    if name == "gelu":
        return Case(name, x, approximate=draw(st.sampled_from(["none", "tanh", "erf"])))
    return Case(name, x)


@st.composite
def where(draw):
    condition, *branches = draw(broadcasting(3)).input_shapes
    operands = [draw(matrices(shape, ANY_TYPE)) for shape in branches]
    return Case("where", draw(matrices(condition, ["bool"])), *operands)


@st.composite
def concat(draw):
    shape = list(draw(shapes(1, 4)))
    axis, parts = draw(axes(shape)), []
    for length in draw(shapes(1, 4, batches)):
        shape[axis % len(shape)] = length
        parts.append(draw(matrices(shape, ANY_TYPE)))
    if shape == [0]:  # PyTorch skips a matrix of this very shape, and may never look at the axis
        axis = 0
    return Case("concat", parts, axis=axis)


@st.composite
def reduction(draw, name):
    shape = draw(st.permutations([*draw(shapes(0, 3, batches)), *draw(shapes(0, 1, widths))]))
    several = st.nothing() if name == "argmax" else st.lists(axes(shape), max_size=3).map(tuple)
    axis = draw(axes(shape) | several | st.none())
    return Case(name, draw(matrices(shape, ANY_TYPE)), axis=axis, keepdims=draw(st.booleans()))


@st.composite
def softmax(draw):
    shape = draw(st.permutations([*draw(shapes(0, 3, batches)), *draw(shapes(0, 1, widths))]))
    return Case("softmax", draw(matrices(shape, low=-20, high=20)), axis=draw(axes(shape)))


@st.composite
def embedding(draw):
    entries = draw(sizes)
    indices = draw(matrices(draw(shapes(0, 3, batches)), ["int32"], low=0, high=entries))
    return Case("embedding", indices, draw(matrices((entries, draw(widths)), ANY_TYPE)))


@st.composite
def dropout(draw):
    x = draw(matrices(draw(shapes(0, 3, batches))))
    p, seed = draw(st.sampled_from([0.5, 0.1, 0.9, 0, 1])), draw(st.integers(0, 2**64 - 1))
    return Case("dropout", x, p, training=draw(st.sampled_from([True, True, False])), seed=seed)


@st.composite
def _norm_geometry(draw, norm):
    """The shapes of x, of a parameter and of a statistic; the groups; the keywords."""
    if norm in ("layer_norm", "rms_norm"):
        outer, row = draw(shapes(0, 2, batches)), (*draw(shapes(0, 1)), draw(widths))
        return (
            outer + row,
            row,
            outer,
            [],
            {"begin_axis": draw(st.sampled_from([-len(row), len(outer)]))},
        )
    samples, groups = draw(batches), draw(sizes)
    if norm == "instance_norm":
        inner = (*draw(shapes(0, 2)), draw(widths))
        return (samples, groups, *inner), (groups,), (samples, groups), [], {}
    channels, inner = groups * draw(sizes), (*draw(shapes(0, 1)), *draw(shapes(0, 1, widths)))
    return (samples, channels, *inner), (channels,), (samples, groups), [groups], {}


@st.composite
def norm(draw, name):
    shape, parameter, _, groups, keywords = draw(_norm_geometry(name))
    centre = draw(st.sampled_from([0, 0, 1e4]))
    x = draw(matrices(shape, low=centre - 2, high=centre + 2))
    parameters = [draw(optional(parameter)) for _ in range(1 if name == "rms_norm" else 2)]
    name += draw(st.sampled_from(["", "_with_stats"]))
    return Case(name, x, *groups, *parameters, eps=draw(st.sampled_from([1e-5, 0.5])), **keywords)


@st.composite
def norm_backward(draw, name):
    shape, parameter, statistic, groups, keywords = draw(_norm_geometry(name))
    x, weight, grad = draw(matrices(shape)), draw(optional(parameter)), draw(matrices(shape))
    count = 1 if name == "rms_norm" else 2
    statistics = [draw(matrices(statistic, ["float32"], low=0.5)) for _ in range(count)]
    mask = draw(masks(count + 1))
    keywords["output_mask"] = mask and (mask[0], mask[1] and weight is not None, *mask[2:])
    return Case(f"{name}_backward", x, *groups, weight, grad, *statistics, **keywords)


@st.composite
def batch_norm(draw):
    channels = (draw(widths),)
    x = draw(matrices((draw(batches), *channels, *draw(shapes(0, 3)))))
    running = draw(matrices(channels)), draw(matrices(channels, low=0))
    return Case("batch_norm", x, *running, draw(optional(channels)), draw(optional(channels)))


@st.composite
def pool(draw, name):
    shape = (*draw(shapes(0, 1, batches)), draw(sizes), *draw(shapes(2, 2, st.integers(1, 19))))
    keywords = {
        "stride": draw(pairs(1, 4) | st.none()),
        "padding": draw(st.just(0) | pairs(0, 2)),
        "ceil_mode": draw(st.booleans()),
    }
    if name == "max_pool2d":
        keywords["dilation"] = draw(pairs(1, 3))
    else:
        keywords["count_include_pad"] = draw(st.booleans())
    return Case(name, draw(matrices(shape)), draw(pairs(2, 5) | pairs(1, 2)), **keywords)


@st.composite
def linear(draw, backward):
    outer, inputs, outputs = draw(shapes(1, 3, batches)), draw(widths), draw(widths)
    x, weight = draw(matrices((*outer, inputs))), draw(matrices((outputs, inputs)))
    if backward:
        grad, mask = draw(matrices((*outer, outputs))), draw(masks(3)) or (True,) * 3
        return Case("linear_backward", x, weight, grad, output_mask=mask)
    return Case("linear", x, weight, draw(optional((outputs,))), activation=draw(activations))


@st.composite
def matmul(draw):
    stacks = mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=3)
    left, right = draw(stacks).input_shapes
    rows, depth, columns = draw(batches | widths), draw(widths | batches), draw(widths)
    left = draw(st.sampled_from([(*left, rows, depth)] * 3 + [(depth,)]))
    right = draw(st.sampled_from([(*right, depth, columns)] * 3 + [(depth,)]))
    return Case("matmul", draw(matrices(left)), draw(matrices(right)))


@st.composite
def conv2d(draw):
    groups, inputs, outputs = draw(shapes(3, 3, st.sampled_from([1, 2, 3, 4])))
    x = draw(matrices((draw(batches), groups * inputs, *draw(shapes(2, 2, st.integers(3, 13))))))
    weight = draw(matrices((groups * outputs, inputs, *draw(shapes(2, 2, st.integers(1, 4))))))
    padding = pairs(0, 3) | shapes(4, 4, st.integers(0, 3)) | st.sampled_from(["same", "valid"])
    return Case(
        "conv2d",
        x,
        weight,
        draw(optional((groups * outputs,))),
        stride=draw(pairs(1, 3)),
        padding=draw(padding),
        dilation=draw(pairs(1, 2)),
        groups=groups,
        activation=draw(activations),
    )


@st.composite
def attention(draw):
    batch, (heads, sharing) = draw(shapes(0, 2, batches)), draw(shapes(2, 2, st.integers(1, 3)))
    queries, keys = draw(shapes(2, 2, st.sampled_from([5, 1, 8, 37])))
    width, values = draw(shapes(2, 2, st.sampled_from([8, 1, 5, 16])))
    q = draw(matrices((*batch, heads * sharing, queries, width)))
    k, v = (draw(matrices((*batch, heads, keys, last))) for last in (width, values))
    scores = [draw(st.sampled_from([size, 1])) for size in (*q.shape[:-1], keys)]
    mask = draw(matrices(scores[-draw(st.integers(2, 5)) :], (*FLOATS, "bool", "bool")) | st.none())
    scale = draw(st.sampled_from([None, 1.0, -math.pi / 10]))
    sinks = draw(st.none() | matrices((heads * sharing,)))
    return Case("attention", q, k, v, mask, causal=draw(st.booleans()), scale=scale, sinks=sinks)


_NORMS = ("layer_norm", "rms_norm", "group_norm", "instance_norm")
CALLS = {
    "operators": binary(),
    "activations": unary(),
    "where": where(),
    "concat": concat(),
    **{name: reduction(name) for name in ("sum", "mean", "max", "argmax")},
    "softmax": softmax(),
    "embedding": embedding(),
    "dropout": dropout(),
    **{name: norm(name) for name in _NORMS},
    **{f"{name}_backward": norm_backward(name) for name in _NORMS},
    "batch_norm": batch_norm(),
    "max_pool2d": pool("max_pool2d"),
    "avg_pool2d": pool("avg_pool2d"),
    "linear": linear(backward=False),
    "linear_backward": linear(backward=True),
    "matmul": matmul(),
    "conv2d": conv2d(),
    "attention": attention(),
}
