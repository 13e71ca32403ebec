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


# A function, an input that float32 is enough for, and one that it would spoil.
DELICATE = {
    "a difference of times": (lambda t: t - t[0], [3, 58], [int(EARLY), int(LATE)]),
    "an angle": (lambda t: t.sin(), [3, 58], [3, int(LATE)]),
    "an overflow": (lambda d: (d**5).log(), [3.0, 58.0], [3.0, 1e9]),
    "an underflow": (lambda d: d.softmax(0).log(), [3.0, 4.0], [0.0, 200.0]),
    "a tiny constant": (lambda d: d / (d + 1e-300), [3.0, 4.0], [0.0, 1.0]),
    "a constant near one": (lambda d: d.clamp(max=1 - 1e-12).logit(), [0.3, 0.4], [0.3, 1.0]),
    "one row's variance": (
        lambda d: (d * d).mean(1) - d.mean(1) ** 2,
        [[1.0, 3.0], [2.0, 2.0]],
        [[1.0, 3.0], [1e4, 1e4 + 0.25]],
    ),
    "a sum that cancels": (lambda d: d.sum(), [1.0, 0.2, -1.0], [1e8, 0.2, -1e8]),
    "a whole part": (lambda d: (d * 10).floor().long(), [2.0, 0.75], [2.0, 0.7]),
    "a constant's mean": (lambda d: (d - d.mean()).max(0).values, [1.0, 1.0], [3e7, 3e7 + 2]),
}


@pytest.mark.parametrize("name", DELICATE)
def test_a_double_in_passing_that_float32_would_spoil_is_an_error(compiled, name):
    formula, benign, spoilt = DELICATE[name]

    def function(x):
        return formula(x.double()).float()

    run = compiled(function)
    with pytest.raises(lp.LimitError, match="too coarse"):
        run(torch.tensor(spoilt))
    assert_alike(run(torch.tensor(benign)), function(torch.tensor(benign)))
