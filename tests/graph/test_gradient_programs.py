"""Random programs with views and writes have the gradients that PyTorch's autograd finds.

They compute on small integers and round nothing, so any difference is a fault.
"""

import itertools
import operator
import os
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import lapilli as lp
from lapilli import ops

SIDE = 4  # every matrix is square, so that any may follow any other
PROGRAMS = int(os.environ.get("LAPILLI_TEST_PROGRAMS", 40))
LARGEST = 2**20  # of a program's results, so that float32 holds its sums exactly
ROWS, MASK = [2, 0, 2, 3], np.tri(SIDE, dtype=bool)

# PyTorch refuses to overwrite what a rule needs, and to copy between overlapping views. So it
# works on clones there, where Lapilli must manage without.
THEIRS = SimpleNamespace(
    safe=torch.clone,
    flip=lambda a: a.flip(0),
    flipped_copy=lambda a: a.flip(0),
    spread=lambda row: row.expand(SIDE, SIDE),
    zeros=lambda a: a.new_zeros(a.shape),
    stop=lambda a: a.detach().clone(),
    checkpoint=lambda function: function,
    diagonal=torch.diagonal,
    relu=lambda a: torch.relu(a).clone(),
    mask=torch.tensor(MASK),
)
OURS = SimpleNamespace(
    safe=lambda a: a,
    flip=lambda a: a[::-1],
    flipped_copy=lambda a: ops.copy(a[::-1]),
    spread=lambda row: ops.broadcast_to(row, (SIDE, SIDE)),
    zeros=ops.zeros_like,
    stop=lp.stop_gradient,
    checkpoint=lp.checkpoint,
    diagonal=lambda a: ops.einsum("ii->i", a),
    relu=ops.relu,
    mask=MASK,
)


def written(target, key, value):
    target[key] = value
    return target


def updated(update, target, key, value):
    update(target[key], value)
    return target


STEPS = {
    "add": lambda k, a, b: a + b,
    "multiply": lambda k, a, b: k.safe(a) * k.safe(b),
    "matmul": lambda k, a, b: k.safe(a) @ k.safe(b),
    "relu": lambda k, a, b: k.relu(a),
    "transpose": lambda k, a, b: a.T,
    "flip": lambda k, a, b: k.flip(a.T) - b,
    "reshape": lambda k, a, b: a.reshape(2, -1).T.reshape(SIDE, SIDE) + 0,
    "row": lambda k, a, b: a + b[1],
    "spread": lambda k, a, b: k.safe(k.spread(a[:, 2])) * k.safe(b),
    "sum": lambda k, a, b: a - b.sum(0),
    "diagonal": lambda k, a, b: a + k.diagonal(b),
    "repeats": lambda k, a, b: a[ROWS],
    "stop": lambda k, a, b: k.stop(a),
    "assign": lambda k, a, b: written(a, ..., k.safe(b)),
    "assign_flipped": lambda k, a, b: written(a.T, ..., k.flipped_copy(b)),
    "assign_part": lambda k, a, b: written(a, np.s_[1:, ::2], k.safe(b[:-1, 1::2])),
    "assign_number": lambda k, a, b: written(a, np.s_[2], 1),
    "assign_rows": lambda k, a, b: written(a, [3, 1], k.safe(b[:2])),
    "assign_masked": lambda k, a, b: written(a, k.mask, k.safe(b[0, 1])),
    "scratch": lambda k, a, b: written(k.zeros(a), np.s_[1:3], b[:2]),
    "add_in_place": lambda k, a, b: updated(operator.iadd, a, ..., k.safe(b)),
    "add_to_part": lambda k, a, b: updated(operator.iadd, a, np.s_[:, 1], k.safe(b[2])),
    "multiply_part": lambda k, a, b: updated(operator.imul, a, np.s_[::3], k.safe(b[1:3])),
}


def program_of(chooser, depth=0):
    """Return a list of steps, in which a list stands for a checkpoint."""
    return [
        program_of(chooser, depth + 1)
        if depth < 2 and chooser.random() < 0.2
        else (chooser.choice(list(STEPS)), chooser.choice([1, 1, 2, 3]), chooser.randint(1, 5))
        for _ in range(chooser.randint(2, 4) if depth else 7)
    ]


def run(kit, program, values):
    for step in program:
        if isinstance(step, list):
            kit.checkpoint(run)(kit, step, values)
        else:
            name, *places = step
            values.append(STEPS[name](kit, *(values[-min(p, len(values))] for p in places)))


def loss(kit, program, x, y, constant):
    values = [constant + 0, y + 0, x + 0]
    run(kit, program, values)
    return (values[-1] * constant).sum() + values[-3].sum() + values[1][0].sum()


def expected(program, arrays, order):
    x, y, constant = (torch.tensor(array, requires_grad=True) for array in arrays)
    result = loss(THEIRS, program, x, y, constant)
    for _ in range(order):
        value, result = result, result + 0 * (x * x + y * y).sum()
        grads = torch.autograd.grad(result, (x, y), create_graph=True)
        result = (grads[0] * constant).sum() + grads[1].sum()
    return [each.detach().numpy() for each in (value, *grads)]


def found(engine, program, arrays, order, wrap):
    def first(x, y, constant):
        return loss(OURS, program, x, y, constant)

    def second(x, y, constant):
        grads = lp.grad(first, (0, 1))(x, y, constant)
        return (grads[0] * constant).sum() + grads[1].sum()

    function = wrap(lp.value_and_grad(first if order == 1 else second, (0, 1)))
    value, grads = function(*map(engine.matrix, arrays))
    return [each.numpy() for each in (value, *grads)]


@pytest.mark.parametrize(
    ("order", "wrap", "share"),
    [
        pytest.param(1, lambda function: function, 1, id="eager"),
        pytest.param(1, lp.capture, 8, id="captured", marks=pytest.mark.thorough),
        pytest.param(2, lambda function: function, 4, id="second"),
    ],
)
def test_random_programs_have_autograds_gradients(one_engine, order, wrap, share):
    seeds, compared = itertools.count(), 0
    while compared < PROGRAMS // share:
        seed = next(seeds)
        program = program_of(random.Random(seed))
        arrays = np.random.default_rng(seed).integers(-1, 3, (3, SIDE, SIDE)).astype(float)
        wanted = expected(program, arrays, order)
        if max(np.abs(each).max() for each in wanted) > LARGEST:
            continue
        for got, each in zip(found(one_engine, program, arrays, order, wrap), wanted, strict=True):
            np.testing.assert_array_equal(got, each, err_msg=f"{seed}: {program}")
        compared += 1
