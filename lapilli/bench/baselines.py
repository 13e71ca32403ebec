"""The kernels that ops are measured against. They have contracts, so tests hold them to account."""

import numpy as np

from lapilli import Matrix, Spec
from lapilli.base.integers import ceil_div
from lapilli.engine.call import apply
from lapilli.engine.contract import UNIT, Contract, Expected, Op
from lapilli.engine.dtypes import Array
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.lowering.target import Target
from lapilli.ops import bounds
from lapilli.ops.linear.cooperative import matrix_constants

MULTIPLY_ADD = Kernel("bench/multiply_add")
PLAIN_LINEAR = Kernel("bench/plain_linear")
MATRIX_UNITS = Kernel("bench/matrix_units")
LANES = 128
_CHAINS = 4
_VALUES, _STEPS = 12, 32
_NEIGHBOURS = [4, 5, 6, 7, 8, 9, 10, 11, 1, 2, 3, 0]


def multiply_add(x: Matrix, groups: int, rounds: int) -> Matrix:
    """Run rounds of multiply-adds, with each lane's factor from x `[LANES]`."""
    return apply(_MULTIPLY_ADD, (x,), {"groups": groups, "rounds": rounds})[0]


def multiply_add_flops(groups: int, rounds: int) -> float:
    return 2.0 * groups * LANES * rounds * _VALUES * _STEPS


def matrix_products(x: Matrix, groups: int, rounds: int) -> Matrix:
    """Run rounds of products on matrix hardware, from x: four first sums, and the two factors."""
    depth = matrix_constants(x.engine.core.runtime.target)["MATRIX_K"]
    attributes = {"groups": groups, "terms": rounds * depth}
    return apply(_MATRIX_PRODUCTS, (x,), attributes)[0]


def matrix_products_flops(target: Target, groups: int, rounds: int) -> float:
    matrix = matrix_constants(target)
    volume = matrix["MATRIX_M"] * matrix["MATRIX_N"] * matrix["MATRIX_K"]
    return 2.0 * groups * (LANES // target.lanes) * rounds * _CHAINS * volume


def plain_linear(x: Matrix, weight: Matrix) -> Matrix:
    """`x @ weight.T` with one invocation per output."""
    return apply(_PLAIN_LINEAR, (x, weight))[0]


def _reference_rounds(x: Array, *, groups: int, rounds: int) -> Expected:
    factor, steps = bounds.wide(x)[:, None], rounds * _STEPS
    values = magnitudes = np.arange(float(_VALUES))[None]
    for _ in range(steps):
        values = values * factor + values[:, _NEIGHBOURS]
        magnitudes = magnitudes * np.abs(factor) + magnitudes[:, _NEIGHBOURS]
    error = (2 * steps + _VALUES) * UNIT * magnitudes.sum(1)
    return Expected(np.tile(values.sum(1), (groups, 1)), error)


def _lower_rounds(b: Builder, x: Layout, y: Layout, *, groups: int, rounds: int) -> None:
    flops, constants = multiply_add_flops(groups, rounds), {"GROUP_SIZE": LANES}
    b.dispatch(MULTIPLY_ADD, groups, {"x": x, "y": y}, {"rounds": rounds}, constants, flops=flops)


def _reference_products(x: Array, *, groups: int, terms: int) -> Expected:
    value = bounds.wide(x)[:_CHAINS].sum() + _CHAINS * terms * bounds.wide(x)[_CHAINS:].prod()
    return Expected(np.full((groups, LANES), value), 2 * bounds.sum_error(terms, np.abs(value)))


def _lower_products(b: Builder, x: Layout, y: Layout, *, groups: int, terms: int) -> None:
    constants = {"GROUP_SIZE": LANES, **matrix_constants(b.target)}
    rounds = terms // constants["MATRIX_K"]
    flops, lanes = matrix_products_flops(b.target, groups, rounds), b.target.lanes
    b.dispatch(
        MATRIX_UNITS,
        groups,
        {"x": x, "y": y},
        {"rounds": rounds},
        constants,
        flops=flops,
        subgroup_size=lanes,
    )


def _lower_plain(b: Builder, x: Layout, weight: Layout, y: Layout) -> None:
    (n, k), size = weight.shape, b.group_size()
    buffers, push = {"x": x, "weight": weight, "y": y}, {"outputs": y.size, "n": n, "k": k}
    b.dispatch(PLAIN_LINEAR, ceil_div(y.size, size), buffers, push, {"GROUP_SIZE": size})


_MULTIPLY_ADD = Op(
    Contract("multiply_add", lambda x, groups, rounds: Spec((groups, LANES)), _reference_rounds),
    _lower_rounds,
)
_MATRIX_PRODUCTS = Op(
    Contract(
        "matrix_products", lambda x, groups, terms: Spec((groups, LANES)), _reference_products
    ),
    _lower_products,
)
_PLAIN_LINEAR = Op(
    Contract(
        "plain_linear",
        lambda x, weight: Spec((x.shape[0], weight.shape[0])),
        lambda x, weight: bounds.product(x, weight.T),
    ),
    _lower_plain,
)
