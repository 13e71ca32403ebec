"""First and second derivatives of convolutions, pools and norms, against PyTorch's autograd."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional

import lapilli as lp
from lapilli import ops
from tests.ops.lowerings import MAIN_CARDS
from tests.ops.oracles import ORACLES


@pytest.fixture
def card(emulated):
    return emulated(MAIN_CARDS[0])


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_derivatives_agree(engine, ours, theirs, *arrays, order=2):
    """Compare the gradients, and then the gradients of a weighted sum of those."""
    leaves = [torch.tensor(array).double().requires_grad_() for array in arrays]
    y = theirs(*leaves)
    grad, weights = np.cos(normal(*y.shape) * 5), [np.sin(normal(*a.shape) * 5) for a in arrays]
    seed = torch.tensor(grad).double().requires_grad_()
    expected = torch.autograd.grad(y, leaves, seed, create_graph=True, materialize_grads=True)

    def gradients(grad, *inputs):
        return lp.vjp(ours, *inputs)[1](grad)

    found, pullback = lp.vjp(gradients, *map(engine.matrix, (grad, *arrays)))
    if order == 2:
        total = sum((g * torch.tensor(w)).sum() for g, w in zip(expected, weights, strict=True))
        expected += torch.autograd.grad(total, [seed, *leaves], materialize_grads=True)
        found += pullback(tuple(weights))
    for one, other in zip(found, expected, strict=True):
        exact = other.detach().numpy()
        np.testing.assert_allclose(one.numpy(), exact, atol=2e-5 * max(np.abs(exact).max(), 1))


def check(engine, op, *arrays, order=2, **keywords):
    def bound(function):
        return lambda *inputs: function(*inputs, **keywords)

    ours, theirs = bound(getattr(ops, op)), bound(ORACLES[op])
    assert_derivatives_agree(engine, ours, theirs, *arrays, order=order)


def drawing(seed):
    draw = random.Random(seed)
    return draw, lambda low, high, count=2: tuple(draw.randint(low, high) for _ in range(count))


SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(1, 6))]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_convolution_and_its_transpose(card, seed):
    draw, numbers = drawing(seed)
    groups, channels, filters = draw.randint(1, 2), draw.choice([1, 2, 11]), draw.choice([1, 5])
    x, bias = normal(2, groups * channels, *numbers(7, 9)), normal(groups * filters)
    geometry = {"stride": numbers(1, 3), "dilation": numbers(1, 2), "groups": groups}
    weight = normal(groups * filters, channels, *numbers(1, 4))
    check(card, "conv2d", x, weight, bias, padding=numbers(0, 3, 4), **geometry)
    weight = normal(groups * channels, filters, *numbers(1, 4))
    check(card, "conv_transpose2d", x, weight, bias, padding=numbers(-2, 2, 4), **geometry)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_pool_of_ties_nan_and_infinity(card, seed):
    draw, numbers = drawing(seed)
    window = numbers(2, 4)
    x = np.random.default_rng(seed).choice(np.float32([0, 0, 1, 1, -np.inf, np.nan]), (2, 9, 11))
    geometry = {"stride": numbers(1, 3), "padding": numbers(0, 1), "ceil_mode": bool(seed % 2)}
    check(card, "max_pool2d", x, kernel_size=window, dilation=(1, draw.randint(1, 2)), **geometry)
    check(card, "avg_pool2d", x, kernel_size=window, count_include_pad=seed > 2, **geometry)


@pytest.mark.parametrize("op", ["max_pool2d", "avg_pool2d"])
def test_a_pool_of_many_overlaps_goes_by_axis_with_the_same_ties(card, op):
    x = np.random.default_rng(0).integers(-40, 2, (1, 17, 18)).astype(np.float32)
    with card.record(values="none") as trace:
        check(card, op, x, kernel_size=9, stride=1, padding=(1, 2), order=1)
    assert [each.contract.name for each in trace.ops].count(f"{op}_backward") == 2


@pytest.mark.parametrize("shape", [(6, 3), (3, 2, 4, 5)])
def test_batch_norm_by_the_batchs_own_statistics(card, shape):
    axes = (0, *range(2, len(shape)))
    assert_derivatives_agree(
        card,
        lambda x, *parameters: ops.batch_norm(x, x.mean(axes), x.var(axes), *parameters),
        lambda x, *parameters: functional.batch_norm(x, None, None, *parameters, training=True),
        *(normal(*shape), normal(shape[1]), normal(shape[1])),
    )


def test_a_norms_second_derivative_goes_through_its_statistics(card):
    assert_derivatives_agree(
        card,
        lambda x, *parameters: ops.group_norm(x, 2, *parameters),
        lambda x, *parameters: functional.group_norm(x, 2, *parameters),
        *(normal(3, 4, 5), normal(4), normal(4)),
    )


@pytest.mark.parametrize("padding", ["border", "reflection"])
def test_grid_sample_on_pixels_and_edges(card, padding):
    grid = np.linspace(-1.5, 1.375, 24, dtype=np.float32).reshape(1, 3, 4, 2)
    for corners in (False, True):
        assert_derivatives_agree(
            card,
            lambda *inputs, c=corners: ops.grid_sample(*inputs, "bilinear", padding, c),
            lambda *inputs, c=corners: functional.grid_sample(*inputs, "bilinear", padding, c),
            *(normal(1, 2, 4, 5), grid),
            order=1,
        )


def test_a_weight_that_batches_share_gets_no_gradient_for_each(card):
    a, weight = card.matrix(normal(6, 2, 3, 4)), card.matrix(normal(2, 4, 5))
    with card.record(values="none") as trace:
        lp.grad(lambda weight: (a @ weight).sum())(weight)
    products = [op.outputs[0].shape for op in trace.ops if op.contract.name == "matmul"]
    assert products == [(6, 2, 3, 5), (2, 4, 5)]
