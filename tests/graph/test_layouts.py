"""On a card, images keep their channels last between convolutions. The results are PyTorch's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as functional

import lapilli as lp
from lapilli import ops

RANDOM = np.random.default_rng(0)
SHAPES = [(16, 3, 3, 3), (16, 16, 3, 3), (16, 1, 3, 3), (16, 8, 1, 1), (32, 1, 2, 2), (6, 32, 1, 1)]


def network(conv, relu, tanh, x, weights, bias):
    first = relu(conv(x, weights[0], bias, padding=1))
    y = tanh(conv(first, weights[1], padding=1) + first) * first
    y = conv(conv(y, weights[2], bias, padding=1, groups=16), weights[3], bias, groups=2)
    return conv(conv(y, weights[4], stride=2, groups=16), weights[5])


@pytest.fixture
def card(emulated):
    return emulated("amd-rdna3")


@pytest.mark.turns(2)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 1e-2)])
def test_only_the_first_convolution_copies_its_image(card, one_engine, dtype, tolerance):
    x, bias = RANDOM.standard_normal((2, 3, 9, 7)), RANDOM.standard_normal(16)
    weights = [RANDOM.standard_normal(shape) / np.prod(shape[1:]) ** 0.5 for shape in SHAPES]
    tensors = torch.tensor(x), list(map(torch.tensor, weights)), torch.tensor(bias)
    theirs = network(functional.conv2d, torch.relu, torch.tanh, *tensors).numpy()
    held = [card.matrix(weight, dtype) for weight in weights], card.matrix(bias)
    program = lp.capture(lambda x: network(ops.conv2d, ops.relu, ops.tanh, x, *held))
    x = card.matrix(x, dtype)
    np.testing.assert_allclose(program(x).numpy(), theirs, atol=tolerance * np.abs(theirs).max())

    with card.record() as trace:
        program(x)
    assert [op.outputs[0].layout.strides[1] == 1 for op in trace.ops] == [True] * 6 + [False]
    assert [len(op.dispatches) for op in trace.ops[1:]] == [1] * 6
    assert trace.ops[3].dispatches[0].kernel == "convolution/depthwise_channels"
    assert trace.check().ok
    for same_kernels in (False, True):
        again = trace.replay(one_engine, same_kernels=same_kernels)
        assert again.check().ok
        assert trace.diff(again).ok


def test_winograds_convolution_reads_and_writes_that_layout(card):
    x, weight = RANDOM.standard_normal((1, 64, 22, 25)), RANDOM.standard_normal((64, 64, 3, 3)) / 24
    filters = card.matrix(weight)

    def thrice(conv, x, weight):
        return conv(conv(conv(x, weight, padding=1), weight, padding=1), weight, padding=1)

    with card.record() as trace:
        y = lp.capture(lambda x: thrice(ops.conv2d, x, filters))(card.matrix(x))
    assert [op.arithmetic for op in trace.ops] == [{"winograd": 4}] * 3
    assert (
        trace.ops[1].inputs[0].layout.strides[1] == trace.ops[1].outputs[0].layout.strides[1] == 1
    )
    theirs = thrice(functional.conv2d, torch.tensor(x), torch.tensor(weight))
    np.testing.assert_allclose(y.numpy(), theirs, atol=1e-4)


def test_an_image_that_is_reshaped_or_returned_stays_contiguous(card):
    x, weight = (
        card.matrix(RANDOM.standard_normal((2, 4, 3, 5))),
        card.matrix(np.ones((4, 4, 1, 1))),
    )

    def function(x):
        returned, reshaped = ops.conv2d(x, weight), ops.conv2d(x + 1, weight)
        return returned, ops.conv2d(returned, weight), reshaped.reshape(2, 60) * 2

    for captured, eager in zip(lp.capture(function)(x), function(x), strict=True):
        np.testing.assert_allclose(captured.numpy(), eager.numpy(), atol=1e-5)
