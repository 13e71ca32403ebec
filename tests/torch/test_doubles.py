"""float64, which the device lacks: the result is right, or there is an error."""

import numpy as np
import pytest
import torch
from torch import nn

import lapilli as lp
from tests.torch.comparing import assert_alike

LATE, EARLY = 1798563855.25, 1798563800.0


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_double_that_enters_is_refused_by_its_name(compiled, shape):
    times = [torch.full(shape, time, dtype=torch.float64) for time in (LATE, EARLY)]
    with pytest.raises(lp.UnsupportedError, match=r"enters .*\.float\(\).*'late', 'early'"):
        compiled(lambda late, early: (late - early).float())(*times)


def test_a_model_of_doubles_is_refused_or_falls_back(compiled):
    model, x = nn.Sequential(nn.Linear(2, 2)).double(), torch.randn(3, 2).double()
    with pytest.raises(lp.UnsupportedError, match=r"enters .*0\.weight"):
        compiled(model)(x)
    with pytest.warns(UserWarning, match="of float64"):
        assert_alike(compiled(model, fallback=True)(x), model(x), 1e-12)


@pytest.mark.parametrize(
    "function", [lambda x: x.double() / 3, lambda x: x.sum(dtype=torch.double)]
)
def test_a_double_that_leaves_is_refused(compiled, function):
    with pytest.raises(lp.UnsupportedError, match=r"leaves .*\.float\(\)"):
        compiled(function)(torch.ones(2))


@pytest.mark.parametrize("number", [float, np.float64])
def test_python_floats_keep_their_precision(compiled, number):
    run, x = compiled(lambda x, late, early: x * (late - early)), torch.ones(2, requires_grad=True)
    for step in range(4):
        y = run(x, number(LATE + 2 * step), number(EARLY + step))
        assert y.tolist() == torch.autograd.grad(y.sum(), x)[0].tolist() == [55.25 + step] * 2


def test_doubles_in_passing_give_eagers_values(compiled):
    def function(x):
        angles = torch.outer(torch.arange(4.0).double() * 1e6, 0.9 ** torch.arange(8).double())
        y = x.double()
        y = (y - y.mean(-1, keepdim=True)) * angles.cos()
        return y.softmax(-1).float()

    x = torch.randn(4, 8, requires_grad=True)
    results = (run(x) for run in (compiled(function), function))
    assert_alike(*((y, torch.autograd.grad(y.square().sum(), x)) for y in results), 1e-5)


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda t: t.double() - t[0].double(), "cancel"),
        (lambda t: (t.double() ** 5).log(), "too large"),
        (lambda t: t.double().sin(), "angle"),
        (lambda t: t.double() % 60, "quotient"),
        (lambda t: (t.double() / 2).long() % 7, "exact"),
    ],
)
def test_a_double_in_passing_that_float32_would_spoil_is_an_error(compiled, function, said):
    run, small = compiled(lambda t: function(t).float()), torch.tensor([3, 58])
    with pytest.raises(lp.LimitError, match=said):
        run(torch.tensor([int(EARLY), int(LATE)]))
    assert_alike(run(small), function(small).float())
