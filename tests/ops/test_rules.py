"""The case table holds every gradient rule to PyTorch's autograd."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

import lapilli as lp
from lapilli import ops
from lapilli.conformance.table import all_cases
from lapilli.engine.contract import REGISTRY
from lapilli.ops.case import Case, Input
from lapilli.ops.differentiation import RULES
from lapilli.ops.elementwise.functions import FUNCTIONS
from tests.ops.autograd import check_gradients, our_gradients, signature, tolerance
from tests.ops.lowerings import MAIN_CARDS

# The rewriter makes the fused ops after a gradient is taken, and the scheduler the others.
INTERNAL = ("fused_", "paged_attention", "cache_write", "sample_tokens")
# As in PyTorch, an optimizer's step is no part of what is differentiated.
STEPS = ("sgd_step", "adamw_step")
WITHOUT_CASES = {"assign": True, "zeros": False}  # and whether each has a floating input


def name_of(case):
    return signature(case)[0].contract.name


def size_of(case):
    _, inputs, outputs = signature(case)
    return sum(spec.size for spec in inputs + outputs)


def has_gradient(case):
    _, inputs, outputs = signature(case)
    return bool(inputs and outputs) and not name_of(case).startswith(INTERNAL + STEPS)


def inputs_of(case):
    inputs = []
    case.substitute(inputs.append)
    return inputs


def with_pairs_apart(case):
    """Give each pair of special values its own elements, or one NaN would fill all the sums."""
    inputs = inputs_of(case)
    if name_of(case) not in FUNCTIONS or any(given.values is None for given in inputs):
        return case
    shape = np.broadcast_shapes(*(given.shape for given in inputs))

    def spread(given):
        values = np.broadcast_to(np.reshape(given.values, given.shape), shape)
        return replace(given, shape=shape, values=values.tolist())

    arguments, keywords = case.substitute(spread)
    return Case(case.op, *arguments, call=case.call, **keywords)


def smallest_of_each_op(cases):
    """Prefer a small case that has elements, a tight tolerance, and the most operands."""

    def drawbacks(case):
        _, inputs, outputs = signature(case)
        is_trivial = min(outputs[0].size, inputs[0].size) < 3
        is_special = name_of(case) not in FUNCTIONS and any(i.values for i in inputs_of(case))
        is_large = size_of(case) > 20_000
        return is_trivial, is_large, tolerance(case), is_special, -len(inputs), size_of(case)

    return list({name_of(c): c for c in sorted(cases, key=drawbacks, reverse=True)}.values())


CASES = [with_pairs_apart(case) for case in all_cases() if has_gradient(case)]
CASES_BY_OP = defaultdict(list)
for _case in all_cases():
    CASES_BY_OP[name_of(_case)].append(_case)
SMALLEST = smallest_of_each_op(CASES)
OTHERS = [case for case in CASES if case not in SMALLEST]


@pytest.fixture
def card(emulated):
    """An emulated card builds no pipelines, and so takes half the time of a software driver."""
    return emulated(MAIN_CARDS[0])


@pytest.mark.parametrize("case", SMALLEST, ids=str)
def test_each_rule_gives_autograds_gradient(card, case):
    check_gradients(card, case)


@pytest.mark.thorough
@pytest.mark.turns(3)
@pytest.mark.parametrize("case", OTHERS, ids=str)
def test_the_other_cases_give_autograds_gradient(card, case):
    check_gradients(card, case)


def is_built_in(op):
    """Other tests define custom ops, and the benchmarks have ops of their own."""
    module = getattr(op.lower, "func", op.lower).__module__
    return module.startswith("lapilli.ops.") and ".custom." not in module


BUILT_IN = [name for name, op in REGISTRY.items() if is_built_in(op)]


@pytest.mark.parametrize("name", [name for name in BUILT_IN if not name.startswith(INTERNAL)])
def test_an_op_from_floats_to_floats_has_a_rule_and_a_case(name):
    cases = CASES_BY_OP[name]
    if name in WITHOUT_CASES:
        assert not cases
        assert (REGISTRY[name] in RULES) == WITHOUT_CASES[name]
    else:
        assert cases, "it has no case"
        assert REGISTRY[name] in RULES or not any(map(has_gradient, cases)), "it has no rule"


def ties(*shape):
    """Zeros, ones and twos, of which every row repeats some."""
    return Input(shape, values=np.random.default_rng(1).integers(0, 3, shape).tolist())


# Where rules part ways, and the table has no case, since the ops themselves do not.
KINKS = [
    Case("prod", Input((4, 3), values=[2, 3, 4, 0, 5, 6, 0, 0, 7, 1e-30, 1e-30, 1e10]), axis=1),
    Case("prod", ties(2, 3, 2), axis=(0, 2), keepdims=True),
    Case("max", ties(3, 4, 2), axis=(0, 1)),
    Case("std", Input((2, 3), values=[5, 5, 5, 1, 2, 4]), axis=1, ddof=1),
    Case("logsumexp", Input((2, 2), values=[1e8, 1e8, -1e9, -1e9]), axis=1),
    Case("clip", ties(9), 1, None),
    Case("clip", ties(9), None, Input((9,), values=[1] * 9)),
    Case("clip", *(Input((27,), values=axis.tolist()) for axis in np.indices((3, 3, 3)))),
    Case("sort", ties(2, 9), descending=True),
    Case("topk", ties(2, 9), 4),
    Case("pad", Input((2, 3)), ((0, 3), (19, 1)), "edge"),
]


@pytest.mark.parametrize("case", KINKS, ids=str)
def test_zeros_ties_and_limits_give_autograds_gradient(card, case):
    check_gradients(card, case)


def test_the_second_derivative_of_a_product_is_right_at_zeros(card):
    x = card.matrix([0.0, 0.0, 3.0, 5.0])
    assert lp.grad(lambda x: lp.grad(ops.prod)(x)[0])(x).tolist() == [0, 15, 0, 0]


ACTIVATIONS = {
    "gelu": ops.gelu,
    "gelu_tanh": lambda x: ops.gelu(x, "tanh"),
    "silu": ops.silu,
    "softplus": ops.softplus,
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activations_gradient_is_one_dispatch_and_right_far_from_zero(card, name, dtype):
    @lp.capture
    def backward(x, grad):
        return lp.vjp(ACTIVATIONS[name], x)[1](grad)[0]

    x = card.matrix([-3e38, -1e19, -200, -100, 100, 200, 1e19, 3e38], dtype)
    grad = ops.full_like(x, 3)
    with card.record(values="none") as trace:
        assert backward(x, grad).tolist() == [0, 0, 0, 0, 3, 3, 3, 3]
    # `vjp` itself copies its argument.
    assert [len(op.dispatches) for op in trace.ops if op.contract.name != "copy"] == [1]


def test_a_gradient_passes_through_a_captured_function_that_fuses(card):
    """The fused ops need no rules, since the gradient is taken before they are made."""
    x, weight = card.matrix([[1.0, -2.0]]), card.matrix([[3.0, 1.0], [1.0, 1.0]])
    layer = lp.capture(lambda x: ops.relu(ops.linear(x, weight) + x))
    with card.record(values="none") as trace:
        layer(x)
    assert [op.contract.name for op in trace.ops] == ["fused_linear"]
    assert lp.grad(lambda x: layer(x).sum())(x).tolist() == [[4, 1]]


@pytest.mark.parametrize(
    "read",
    [
        lambda x, at: ops.embedding(at - 4, x),
        lambda x, at: x[at],
        lambda x, at: x[at - 2, at],
        lambda x, at: ops.cross_entropy(x[:1], at),
    ],
    ids=["embedding", "take", "index", "cross_entropy"],
)
def test_a_bad_index_is_reported_by_the_gradient_alone(card, read):
    gradient = lp.grad(lambda x, at: read(x, at).sum())(card.ones((3, 3)), card.matrix([3]))
    with pytest.raises(IndexError, match="out of range"):
        gradient.numpy()


@pytest.mark.parametrize("name", STEPS)
def test_a_gradient_through_an_optimizers_step_is_an_error_that_names_it(card, name):
    with pytest.raises(lp.GradientError, match=f"{name} has no gradient rule"):
        our_gradients(card, CASES_BY_OP[name][0])
