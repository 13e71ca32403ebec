"""What attention's gradient promises beyond its cases: its memory, its blocks, and its accuracy."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import lapilli as lp
from lapilli import ops
from lapilli.conformance import runner
from lapilli.ops.attention.backward import attention_backward
from lapilli.ops.case import Case, Input
from tests.ops.lowerings import MAIN_CARDS, check_lowerings, target_of

WITH_MASK = (True, True, True, True, False)


def backward_case(q, k, *mask, **keywords):
    operands = (*[Input(q)] * 3, *[Input(k)] * 2, *mask)
    return Case("attention_backward", *operands, call=attention_backward, **keywords)


def recipes_of(case, target):
    return runner.recipes(runner.request_of(None, case), target, case.choices)


@pytest.mark.parametrize("mask", [(), (1, 1, 1, -1), (1, 1, -1, 1)], ids=str)
def test_the_scratch_memory_grows_with_the_length_and_not_its_square(one_engine, mask):
    own = one_engine.core.runtime.target
    repacking = replace(own, features=own.features | {"buffer_addresses"})
    targets = [target_of(MAIN_CARDS[0]), own, repacking]

    def scratch_bytes(length, target):
        masks = [Input(tuple(length if size < 0 else size for size in mask))] if mask else []
        shape, wanted = (1, 1, length, 64), WITH_MASK if mask else None
        case = backward_case(shape, shape, *masks, causal=True, output_mask=wanted)
        return next(recipes_of(case, target)).scratch_bytes

    for target in targets:
        assert scratch_bytes(4096, target) <= 4 * scratch_bytes(1024, target)


def test_bfloat16_values_with_a_common_offset_give_an_accurate_gradient(emulated):
    """The offset does not move the gradient, but it swamps the digits of a bfloat16 output."""
    engine, random = emulated(MAIN_CARDS[0]), np.random.default_rng(0)
    q, k, v, grad = (
        torch.tensor(random.normal(offset, size=(1, 6, 8))).bfloat16().double()
        for offset in (0, 0, 100, 0)
    )
    expected = torch.nn.functional.scaled_dot_product_attention(q.requires_grad_(), k, v)
    (dq,) = torch.autograd.grad(expected, q, grad)
    q, k, v, grad = (engine.matrix(x.detach().numpy(), "bfloat16") for x in (q, k, v, grad))
    (ours,) = lp.vjp(lambda q: ops.attention(q, k, v), q)[1](grad)
    np.testing.assert_allclose(ours.numpy().astype(float), dq, rtol=2**-8, atol=1e-3)


def test_what_lies_past_the_key_lengths_has_no_effect(one_engine):
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 1, 6, 4))

    def gradients(k, v):
        def loss(q, k, v, bias):
            return ops.attention(q, k, v, bias, causal=True, key_lengths=[6, 2]).sum()

        operands = map(one_engine.matrix, (q, k, v, np.zeros(6)))
        return [gradient.tolist() for gradient in lp.grad(loss, (0, 1, 2, 3))(*operands)]

    clean = gradients(k, v)
    k[1, :, 2:], v[1, :, 2:] = np.nan, np.inf
    assert gradients(k, v) == clean
    assert not np.any([clean[1][1][0][2:], clean[2][1][0][2:]])


# A software driver works otherwise at sizes that would cost the emulated cards too much.
LARGE = {
    "several rows to an invocation": backward_case((1, 8, 200, 8), (1, 4, 200, 8), window=70),
    "blocks of heads and segments of keys": backward_case(
        (2, 2, 140, 4), (2, 1, 4200, 4), Input((2, 1, 1, 4200)), causal=True, output_mask=WITH_MASK
    ),
    "blocks behind a window": backward_case(
        (1, 300, 4), (1, 300, 4), Input((300, 300)), window=40, output_mask=WITH_MASK
    ),
    "more keys than the cap on loops allows one invocation": backward_case((2, 4), (600_000, 4)),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", LARGE)
def test_a_large_call_gives_pytorchs_gradients(one_engine, name):
    request = runner.request_of(one_engine, LARGE[name])
    default = next(runner.recipes(request, one_engine.core.runtime.target))
    check_lowerings(LARGE[name], request, [default])


@pytest.mark.parametrize(
    ("mask", "keywords", "message"),
    [
        (Input((3, 3), "bool"), {"output_mask": WITH_MASK}, "dmask, which needs floats"),
        (None, {"output_mask": (True,) * 3}, "one bool for each of dq, dk, dv, dmask, dsinks"),
    ],
)
def test_a_gradient_that_does_not_exist_is_refused(mask, keywords, message):
    with pytest.raises(lp.LapilliError, match=message):
        next(recipes_of(backward_case((3, 4), (3, 4), mask, **keywords), target_of(MAIN_CARDS[0])))
