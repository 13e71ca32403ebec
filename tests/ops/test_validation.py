"""A bad call raises an error that names the op and the cause, and leaves no trace."""

from math import inf, nan

import numpy as np
import pytest

import lapilli as lp
from lapilli import ops
from lapilli.conformance import runner
from lapilli.conformance.table import all_cases
from lapilli.engine.contract import REGISTRY
from lapilli.ops.case import Case, Input
from lapilli.ops.elementwise.functions import FUNCTIONS


def f(*shape):
    return Input(shape)


def ints(*shape):
    return Input(shape, "int32", low=0, high=1)


def bools(*shape):
    return Input(shape, "bool")


X, IMAGE, HEADS, STAT = f(2, 6), f(2, 6, 4, 4), f(4, 5, 8), f(2)
SHAPES = [
    (Case("linear", X, f(3, 5)), "6 features but weight expects 5"),
    (Case("linear", f(6), f(3, 6)), "rank 2"),
    (Case("linear", X, f(3, 6), f(6)), r"bias has shape \[6\], but must be \[3\]"),
    (Case("linear", f(2, 0), f(3, 0)), "at least one"),
    (Case("linear_backward", X, f(3, 6), f(2, 4)), r"grad has shape \[2, 4\]"),
    (Case("matmul", X, X), "6 columns but b has 2 rows"),
    (Case("matmul", f(2, 1, 6), f(3, 6, 1)), "do not broadcast"),
    (Case("attention", HEADS, f(3, 5, 8), f(3, 5, 8)), "must divide"),
    (Case("attention", HEADS, HEADS, f(4, 6, 8)), "differ in length"),
    (Case("attention", HEADS, HEADS, HEADS, bools(5, 6)), r"mask \[5, 6\]"),
    (Case("attention", HEADS, HEADS, HEADS, sinks=f(5)), r"sinks is \[5\], but must be \[4\]"),
    (Case("conv2d", IMAGE, f(2, 5, 1, 1)), "6 channels but weight expects 5"),
    (Case("conv2d", IMAGE, f(2, 6, 5, 5)), "exceeds"),
    (Case("conv2d", IMAGE, f(4, 2, 1, 1), groups=3), "do not divide"),
    (Case("layer_norm", X, f(2)), r"weight has shape \[2\], but must be \[6\]"),
    (Case("layer_norm", X, None, f(6), begin_axis=0), r"bias .* must be \[2, 6\]"),
    (Case("layer_norm", f(2, 0)), "no elements"),
    (Case("layer_norm", f()), "axis -1 is out of range for rank 0"),
    (Case("rms_norm_with_stats", X, begin_axis=2), "axis 2 is out of range"),
    (Case("group_norm", IMAGE, 4), "6 channels .* 4 groups"),
    (Case("group_norm", IMAGE, 2, f(2)), r"must be \[6\]"),
    (Case("group_norm", f(6), 2), r"must be \[N, C, ...\]"),
    (Case("group_norm", f(2, 0, 3), 1), "C at least 1"),
    (Case("group_norm", f(2, 6, 0), 2), "no elements"),
    (Case("instance_norm", X), r"must be \[N, C, length"),
    (Case("batch_norm", f(6), f(6), f(6)), r"must be \[N, C"),
    (Case("batch_norm", IMAGE, f(6), f(4)), r"running_var has shape \[4\]"),
    (Case("layer_norm_backward", X, None, f(6, 2), STAT, STAT), "grad has shape"),
    (Case("layer_norm_backward", X, None, X, f(2, 1), STAT), r"mean .* must be \[2\]"),
    (Case("rms_norm_backward", X, f(2), X, STAT), "weight has shape"),
    (Case("group_norm_backward", X, 3, None, X, f(2, 3), f(2, 2)), r"rstd .* must be \[2, 3\]"),
    (Case("instance_norm_backward", IMAGE, None, IMAGE, f(6), X), r"mean .* must be \[2, 6\]"),
    (Case("max_pool2d", X, 2), r"must be \[N, C, H, W\]"),
    (Case("max_pool2d", IMAGE, 3, dilation=2), "spans 5 leaves no output"),
    (Case("avg_pool2d", f(1, 0, 4, 4), 2), "only N may be 0"),
    (Case("softmax", X, axis=2), "axis 2 is out of range"),
    (Case("sum", X, axis=(1, -1)), "twice"),
    (Case("max", f(2, 0), axis=1), "no elements"),
    (Case("argmax", f(0)), "no elements"),
    (Case("embedding", ints(2), f(6)), r"must be \[entries, width\]"),
    (Case("embedding", ints(2), f(6, 0)), "width of at least 1"),
    (Case("take", X, ints(2), 2), "axis 2 is out of range"),
    (Case("take_along_axis", X, ints(3, 6), 1), "do not broadcast"),
    (Case("concat", [X, f(2, 5)]), "differ only along axis 0"),
    (Case("concat", []), "at least one"),
    (Case("where", bools(5), X, X), "do not broadcast"),
]
TYPES = [
    (Case("linear", ints(2, 6), f(3, 6)), r"x is int32\[2, 6\]"),
    (Case("matmul", X, bools(6)), "b is bool"),
    (Case("attention", HEADS, HEADS, HEADS, ints(5, 5)), "mask is int32"),
    (Case("attention", HEADS, HEADS, HEADS, sinks=ints(4)), "sinks is int32"),
    (Case("attention", HEADS, HEADS, HEADS, causal="yes"), "causal must be True or False"),
    (Case("conv2d", IMAGE, f(2, 6, 1, 1), stride=1.5), "stride must be an integer"),
    (Case("layer_norm", X, ints(6)), "weight is int32"),
    (Case("layer_norm", X, (6,)), "expected a Matrix, got tuple"),
    (Case("layer_norm", X, eps="small"), "eps must be a number"),
    (Case("layer_norm", X, begin_axis=None), "begin_axis must be an integer"),
    (Case("group_norm", IMAGE, 2.0), "groups must be an integer"),
    (Case("group_norm", IMAGE, None), "groups must be an integer"),
    (Case("batch_norm", IMAGE, None, f(6)), "running_mean must be a Matrix"),
    (Case("layer_norm_backward", X, None, X, None, STAT), "mean must be a Matrix"),
    (Case("layer_norm_backward", X, None, ints(2, 6), STAT, STAT), "grad is int32"),
    (Case("rms_norm_backward", X, None, X, Input((2,), "float16")), "rstd .* must be float32"),
    (Case("max_pool2d", bools(1, 2, 2), 2), "bool"),
    (Case("avg_pool2d", ints(1, 2, 2), 2), "x is int32"),
    (Case("avg_pool2d", IMAGE, 2, count_include_pad=None), "count_include_pad must be True"),
    (Case("dropout", ints(3), 0.5), "x is int32"),
    (Case("dropout", X, 0.5, seed=1.5), "seed must be an integer"),
    (Case("softmax", ints(3)), "x is int32"),
    (Case("mean", ints(3)), "x is int32"),
    (Case("argmax", bools(3)), "bool"),
    (Case("argmax", X, axis=(0, 1)), "axis must be an integer"),
    (Case("embedding", f(2), X), "must be int32"),
    (Case("where", X, X, X), "must be bool"),
]
ARGUMENTS = [
    (Case("linear", X, f(3, 6), activation="swish"), "'swish'"),
    (Case("linear_backward", X, f(3, 6), f(2, 3), output_mask=(True,)), "one bool for each"),
    (Case("attention", HEADS, HEADS, HEADS, scale=nan), "scale must be a finite"),
    (Case("conv2d", IMAGE, f(2, 6, 1, 1), padding="same", stride=2), "needs stride 1"),
    (Case("gelu", X, approximate="erf"), "'erf'"),
    *((Case("layer_norm", X, eps=eps), "eps must be a finite") for eps in (-1e-5, nan, inf)),
    (Case("batch_norm", IMAGE, f(6), f(6), eps=-1), "eps must be a finite"),
    (Case("group_norm", IMAGE, 0), "groups must be at least 1"),
    (Case("rms_norm_backward", X, None, X, STAT, output_mask=(True, True)), "there is no weight"),
    (Case("rms_norm_backward", X, f(6), X, STAT, output_mask=(True,) * 3), "one bool for each"),
    (Case("max_pool2d", IMAGE, 0), "kernel_size must be at least 1"),
    (Case("max_pool2d", IMAGE, (2, 2, 2)), "an integer or a pair"),
    (Case("max_pool2d", IMAGE, 3, padding=(0, 0, 2, 0)), "at most half"),
    (Case("avg_pool2d", IMAGE, 2, stride=0), "stride must be at least 1"),
    *((Case("dropout", X, p), "p must be a finite number from 0 to 1") for p in (-0.1, 1.1, nan)),
    *((Case("dropout", X, 0.5, seed=seed), "seed must be") for seed in (-1, 2**64)),
]
REFUSALS = [
    *((case, lp.ShapeError, cause) for case, cause in SHAPES),
    *((case, lp.DTypeError, cause) for case, cause in TYPES),
    *((case, lp.ArgumentError, cause) for case, cause in ARGUMENTS),
    (Case("embedding", ints(2), f(0, 4)), lp.OutOfRangeError, "0 entries"),
    (Case("max_pool2d", IMAGE, 2, stride=2**40), lp.LimitError, "must be below"),
    (Case("avg_pool2d", f(1, 1, 2**20 + 1), (1, 2**20 + 1)), lp.LimitError, "may read 1048576"),
]
ONE_OF_EACH = {
    case.op: case
    for case in reversed(all_cases())
    if case.op in ops.__all__ and case.call is getattr(ops, case.op)
}


def uploaded(engine, case):
    return case.fill(lambda _, array: engine.matrix(array))


@pytest.mark.parametrize(("case", "error", "cause"), REFUSALS, ids=[str(r[0]) for r in REFUSALS])
def test_a_bad_call_is_refused_with_its_cause(one_engine, case, error, cause):
    arguments, keywords = uploaded(one_engine, case)
    with one_engine.record(values="none") as trace, pytest.raises(error, match=cause) as raised:
        case.call(*arguments, **keywords)
    assert str(raised.value).startswith(case.op)
    assert not trace.ops


def test_every_contract_has_cases():
    covered = {runner.request_of(None, case).op.contract.name for case in all_cases()}
    own = {name for name, op in REGISTRY.items() if op.lower.__module__.startswith("lapilli.ops.")}
    custom = {name for name in own if ".custom." in REGISTRY[name].lower.__module__}
    assert own - custom - covered == {"assign", "zeros"}  # tests/engine/test_matrix.py has those


TAKE_ARRAYS = {*FUNCTIONS, "concat", "matmul", "rope", "scatter_add"}


@pytest.fixture(scope="module")
def other_engine():
    with lp.Engine(binding="direct") as engine:
        yield engine


@pytest.mark.parametrize("case", ONE_OF_EACH.values(), ids=ONE_OF_EACH)
def test_only_matrices_of_one_engine_are_operands(one_engine, other_engine, case):
    arguments, keywords = uploaded(one_engine, case)
    operands = arguments[0] if case.op == "concat" else arguments
    places = [place for place, item in enumerate(operands) if isinstance(item, lp.Matrix)]
    for place in places:
        matrix = operands[place]
        takes_array = case.op in TAKE_ARRAYS and len(places) > 1
        intruders = [("1" if takes_array else np.zeros(matrix.shape), lp.DTypeError)]
        intruders += [(None, lp.DTypeError)] * (place == 0)
        if len(places) > 1:
            intruders.append(
                (other_engine.empty(matrix.shape, matrix.dtype), lp.EngineMismatchError)
            )
        for operands[place], error in intruders:
            with pytest.raises(error, match=case.op):
                case.call(*arguments, **keywords)
        operands[place] = matrix
