"""The case table holds every gradient rule to PyTorch's autograd."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from lapilli.conformance.table import all_cases
from lapilli.engine.contract import REGISTRY
from lapilli.ops.case import Case
from lapilli.ops.differentiation import RULES
from lapilli.ops.elementwise.functions import FUNCTIONS
from tests.ops.autograd import check_gradients, signature, tolerance
from tests.ops.lowerings import MAIN_CARDS

# The rewriter makes the fused ops after a gradient is taken, and the scheduler the others.
INTERNAL = ("fused_", "paged_attention", "cache_write", "sample_tokens")
WITHOUT_CASES = {"assign": True, "zeros": False}  # and whether each has a floating input


def name_of(case):
    return signature(case)[0].contract.name


def size_of(case):
    _, inputs, outputs = signature(case)
    return sum(spec.size for spec in inputs + outputs)


def has_gradient(case):
    _, inputs, outputs = signature(case)
    return bool(inputs and outputs) and not name_of(case).startswith(INTERNAL)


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


@pytest.mark.parametrize("name", [name for name in REGISTRY if not name.startswith(INTERNAL)])
def test_an_op_from_floats_to_floats_has_a_rule_and_a_case(name):
    cases = CASES_BY_OP[name]
    if name in WITHOUT_CASES:
        assert not cases
        assert (REGISTRY[name] in RULES) == WITHOUT_CASES[name]
    else:
        assert cases, "it has no case"
        assert REGISTRY[name] in RULES or not any(map(has_gradient, cases)), "it has no rule"
