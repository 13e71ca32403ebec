"""The element type of each op's results. Planning gives it without running anything."""

import itertools
import operator

import pytest
import torch

import lapilli as lp
from lapilli import ops
from tests.ops.calls import OPERATORS

FLOATS = ("float32", "float16", "bfloat16")
TYPES = (*FLOATS, "int32", "bool")
AS_PYTORCH = {
    **{name: (function, function, 2) for name, function in OPERATORS.items()},
    **{
        name: (getattr(ops, name), getattr(torch, name), 1)
        for name in (
            "relu",
            "tanh",
            "sigmoid",
            "exp",
            "log",
            "sqrt",
            "sum",
            "mean",
            "max",
            "argmax",
        )
    },
    "negative": (operator.neg, operator.neg, 1),
    "gelu": (ops.gelu, torch.nn.functional.gelu, 1),
    "silu": (ops.silu, torch.nn.functional.silu, 1),
    "softmax": (ops.softmax, lambda x: torch.softmax(x, -1), 1),
    "dropout": (lambda x: ops.dropout(x, 0.5), lambda x: torch.dropout(x, 0.5, True), 1),
    "max_pool2d": (lambda x: ops.max_pool2d(x, 2), lambda x: torch.max_pool2d(x, 2), 1),
    "avg_pool2d": (lambda x: ops.avg_pool2d(x, 2), torch.nn.AvgPool2d(2), 1),
    "concat": (lambda *xs: ops.concat(xs), lambda *xs: torch.cat(xs), 2),
    "times_float": (lambda x: x * 0.5, lambda x: x * 0.5, 1),
    "plus_int": (lambda x: x + 2, lambda x: x + 2, 1),
}


def types(engine, op, *arguments, **keywords):
    return [spec.dtype.name for spec in engine.plan(op, *arguments, **keywords).outputs]


@pytest.mark.parametrize("name", AS_PYTORCH)
def test_types_promote_and_are_refused_as_in_pytorch(one_engine, name):
    ours, theirs, arity = AS_PYTORCH[name]
    for dtypes in itertools.product(TYPES, repeat=arity):
        specs = [lp.Spec((1, 2, 2), dtype) for dtype in dtypes]
        try:
            result = theirs(*(torch.ones(1, 2, 2, dtype=getattr(torch, d)) for d in dtypes))
        except RuntimeError:
            with pytest.raises(lp.DTypeError):
                one_engine.plan(ours, *specs)
        else:
            expected = str(result.dtype).removeprefix("torch.").replace("int64", "int32")
            assert types(one_engine, ours, *specs) == [expected], dtypes


@pytest.mark.parametrize(("first", "other"), list(itertools.permutations(FLOATS, 2)))
def test_mixed_floats_give_the_first_inputs_type(one_engine, first, other):
    x, like_x = lp.Spec((2, 4, 4, 4), first), lp.Spec((2, 4, 4, 4), other)
    vector, square = lp.Spec((4,), other), lp.Spec((4, 4), other)
    for op, *rest in [
        (ops.linear, square, vector),
        (ops.conv2d, lp.Spec((4, 4, 1, 1), other), vector),
        (ops.attention, like_x, like_x, square),
        (ops.layer_norm, vector, vector),
        (ops.rms_norm, vector),
        (ops.group_norm, 2, vector, vector),
        (ops.instance_norm, vector, vector),
        (ops.batch_norm, vector, vector, vector, vector),
    ]:
        assert types(one_engine, op, x, *rest) == [first]
    assert types(one_engine, ops.matmul, x, square) == ["float32"]
    assert types(one_engine, ops.embedding, lp.Spec((3,), "int32"), square) == [other]


@pytest.mark.parametrize(("first", "weight"), list(itertools.permutations(FLOATS, 2)))
def test_statistics_and_bias_gradients_are_float32(one_engine, first, weight):
    x, grad, vector = lp.Spec((2, 4, 4), first), lp.Spec((2, 4, 4)), lp.Spec((4,), weight)
    gradients = [first, weight, "float32"]
    assert types(one_engine, ops.linear_backward, x, lp.Spec((4, 4), weight), grad) == gradients
    for norm, groups in [("layer", []), ("rms", []), ("group", [2]), ("instance", [])]:
        forward, backward = (
            getattr(ops, f"{norm}_norm_{end}") for end in ("with_stats", "backward")
        )
        y, *statistics = one_engine.plan(forward, x, *groups, vector).outputs
        assert y == x
        assert set(statistics) == {lp.Spec((2, *(groups or [4])), "float32")}
        found = types(one_engine, backward, x, *groups, vector, grad, *statistics)
        assert found == gradients[: len(statistics) + 1]
