"""The backward ops after their own forward ops, and their masks."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as functional

from lapilli import ops

SHAPE = (40, 4, 4)
LAYERS = {  # PyTorch's function, and the shapes of the parameters
    "linear": (functional.linear, [(4, 4), (4,)]),
    "layer_norm": (lambda x, *p: functional.layer_norm(x, (4,), *p), [(4,), (4,)]),
    "rms_norm": (lambda x, *p: functional.rms_norm(x, (4,), *p, 1e-6), [(4,)]),
    "group_norm": (lambda x, *p: functional.group_norm(x, 2, *p), [(4,), (4,)]),
    "instance_norm": (lambda x, *p: functional.instance_norm(x, None, None, *p), [(4,), (4,)]),
}


def draw(name, shape=SHAPE):
    """x, the parameters and the output's gradient."""
    random = np.random.default_rng(0)
    return [random.standard_normal(s, np.float32) for s in (shape, *LAYERS[name][1], shape)]


def backward_of(engine, name, arrays, weighted=True):
    """Runs the forward op, and gives the backward op as a function of its mask."""
    x, weight, *bias, grad = map(engine.matrix, arrays)
    operands = [x, *[2] * (name == "group_norm"), weight if weighted else None]
    statistics = []
    if name != "linear":
        _, *statistics = getattr(ops, f"{name}_with_stats")(*operands, *bias)
    backward = getattr(ops, f"{name}_backward")
    return lambda mask=None: backward(*operands, grad, *statistics, output_mask=mask)


def dispatches(engine, function, *arguments):
    with engine.record(values="none") as trace:
        results = function(*arguments)
    (op,) = trace.ops
    return results, op.dispatches


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_are_autograds(one_engine, name):
    *inputs, grad = arrays = draw(name)
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in inputs]
    theirs = torch.autograd.grad(LAYERS[name][0](*leaves), leaves, torch.tensor(grad).double())
    for ours, their in zip(backward_of(one_engine, name, arrays)(), theirs, strict=True):
        np.testing.assert_allclose(ours.numpy(), their.numpy(), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("name", LAYERS)
def test_a_mask_computes_what_it_asks_for_and_no_more(one_engine, name):
    backward = backward_of(one_engine, name, draw(name))
    everything = [result.numpy() for result in backward()]
    writes = {}
    for mask in itertools.product([False, True], repeat=len(everything)):
        results, work = dispatches(one_engine, backward, mask)
        writes[mask] = sum(buffer.access != "read" for d in work for buffer in d.buffers)
        for wanted, result, whole in zip(mask, results, everything, strict=True):
            assert (result is not None) == wanted
            if wanted:
                np.testing.assert_allclose(result.numpy(), whole, rtol=1e-6, atol=1e-6)
    alone = [writes[mask] for mask in sorted(writes, reverse=True) if sum(mask) == 1]
    assert min(alone) > 0
    for mask, count in writes.items():
        assert count == sum(itertools.compress(alone, mask))


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "linear"])
def test_without_a_weight_there_is_no_weight_gradient(one_engine, name):
    dx, dweight, *dbias = backward_of(one_engine, name, draw(name), weighted=False)()
    assert dweight is None
    assert (dx.shape, *(result.shape for result in dbias)) == (SHAPE, *LAYERS[name][1][1:])


@pytest.mark.parametrize("name", LAYERS)
def test_an_empty_batch_only_zeroes_the_parameter_gradients(one_engine, name):
    backward = backward_of(one_engine, name, draw(name, (0, 4, 4)))
    (dx, *parameters), work = dispatches(one_engine, backward)
    assert dx.shape == (0, 4, 4)
    assert len(work) == len(parameters)
    for result, shape in zip(parameters, LAYERS[name][1], strict=True):
        assert result.numpy().tolist() == np.zeros(shape).tolist()
