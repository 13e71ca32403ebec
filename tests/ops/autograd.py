"""A case's gradients, from `lp.vjp` and from PyTorch's autograd of its oracle in float64."""

import functools

import ml_dtypes
import numpy as np
import torch

import lapilli as lp
from lapilli.conformance import runner
from lapilli.engine.call import apply, layouts, requests_of
from lapilli.engine.contract import PLAIN_ARITHMETIC
from lapilli.engine.dtypes import FLOAT32, FLOATS
from lapilli.ops.case import poisoned
from tests.ops.oracles import DIFFERENTIABLE, wide_tensor

# A rule is a few functions, each good to 64 roundings, and sums whose error grows as the root of
# their length. This allows for both, and is 300 times less than a fault of one percent.
FLOAT32_TOLERANCE = 512 * 2.0**-24
# Where an operand has 16 bits, so do the saved result, one step between two ops, and the gradient.
NARROW_ROUNDINGS = 4
# `round_inputs` lets a product round its operands, at worst to 8 bits of their block's greatest.
ROUNDED_INPUTS_TOLERANCE = 4 * 2.0**-7
WORST_CONDITIONING = 2.0**-10  # a contract's bound is for the worst case, and may be far wider


@functools.cache
def signature(case):
    """Return the op that a case calls, and the specs of its floating inputs and outputs."""
    request = runner.request_of(None, case)
    inputs = [view and view.spec for view in layouts(request.inputs)]
    outputs = request.op.contract.outputs(inputs, request.attributes)
    floats = ([s for s in specs if s and s.dtype in FLOATS] for specs in (inputs, outputs))
    return request.op, *floats


def tolerance(case):
    _, inputs, outputs = signature(case)
    narrow = [spec.dtype for spec in inputs + outputs if spec.dtype != FLOAT32]
    roundings = [NARROW_ROUNDINGS * float(ml_dtypes.finfo(dtype).eps) / 2 for dtype in narrow]
    if case.keywords.get("round_inputs"):
        roundings.append(ROUNDED_INPUTS_TOLERANCE)
    return max([FLOAT32_TOLERANCE, *roundings])


def conditioning(engine, case):
    """Return the share of a typical result by which the op's own contract lets it err.

    A gradient inherits that: the angles of `rope`, for one, are no more exact on the way back.
    """
    expected = runner.expectation(runner.request_of(engine, case)).under(PLAIN_ARITHMETIC)
    shares = [_typical(each.error) / (_typical(each.value) or 1) for each in expected if each]
    return min(max(shares), WORST_CONDITIONING)


def _typical(array):
    """Return the upper quartile of the sizes that are finite and not zero. No outlier moves it."""
    array = np.asarray(array, np.float64)
    sizes = np.abs(array[np.isfinite(array) & (array != 0)])
    return np.quantile(sizes, 0.75) if sizes.size else 0.0


def _cotangent(random, output):
    """Draw either sign, and sizes from 0.5 to 1.5, so that every element of the output counts."""
    sizes = random.uniform(0.5, 1.5, output.shape)
    return np.asarray(sizes * random.choice([-1, 1], output.shape)).astype(output.dtype)


def _fill(case, make):
    """Fill a case. What it may round is rounded beforehand, lest that carry it across a kink."""

    def rounded(wanted, array):
        if case.keywords.get("round_inputs") and array.dtype == FLOAT32:
            array = array.astype(ml_dtypes.bfloat16).astype(FLOAT32)
        return make(wanted, array)

    return case.fill(rounded)


def our_gradients(engine, case):
    """Return the gradient of each floating input, and the seeded cotangents that gave them.

    The primals are the inputs' whole memory, with NaN around them, so a rule meets their strides.
    """
    views, memories = [], []

    def upload(wanted, array):
        view, memory = wanted.layout, poisoned(wanted.layout)
        view.over(memory[view.span[0] :])[...] = array
        views.append(view)
        memories.append(engine.matrix(memory))

    _fill(case, upload)
    floats = [place for place, view in enumerate(views) if view.dtype in FLOATS]

    def outputs_of(*primals):
        watched = dict(enumerate(memories)) | dict(zip(floats, primals, strict=True))
        matrices = (watched[place].with_layout(view) for place, view in enumerate(views))
        arguments, keywords = case.substitute(lambda _: next(matrices))
        # An oracle gives the op's own outputs, which a function that writes does not return.
        (call,) = requests_of(lambda: case.call(*arguments, **keywords))
        return apply(call.op, call.inputs, call.attributes, call.scalars, out=call.out)

    outputs, pullback = lp.vjp(outputs_of, *(memories[place] for place in floats))
    random = np.random.default_rng(0)
    cotangents = tuple(
        _cotangent(random, y) if y is not None and y.dtype in FLOATS else None for y in outputs
    )
    gradients = [
        views[place].over(memory.numpy()[views[place].span[0] :])
        for place, memory in zip(floats, pullback(cotangents), strict=True)
    ]
    return gradients, cotangents


def pytorch_gradients(case, cotangents):
    leaves = []

    def leaf(_, array):
        tensor = wide_tensor(array)
        if tensor.is_floating_point():
            leaves.append(tensor.requires_grad_())
        return tensor.clone()  # so that an oracle may write to it

    arguments, keywords = _fill(case, leaf)
    results = DIFFERENTIABLE[case.op](*arguments, **keywords)
    results = [results] if isinstance(results, torch.Tensor) else results
    loss = sum(
        (result * wide_tensor(cotangent)).sum()
        for result, cotangent in zip(results, cotangents, strict=True)
        if cotangent is not None
    )
    if not loss.requires_grad:
        return [np.zeros(tensor.shape) for tensor in leaves]
    return [grad.numpy() for grad in torch.autograd.grad(loss, leaves, materialize_grads=True)]


def excess(ours, exact, tolerance):
    """Return each element's error as a multiple of what is allowed.

    Terms cancel in a gradient, so an element may err by the tolerance times the sum of its own
    size and a typical element's.
    """
    limits = ml_dtypes.finfo(ours.dtype)
    ours = ours.astype(np.float64)
    typical = _typical(exact)
    if typical < 1e-12:  # everything cancelled, so the cotangent's size stands for the terms'
        typical = 1.0
    smallest = max(float(limits.smallest_subnormal), float(np.finfo(np.float32).tiny))
    with np.errstate(all="ignore"):
        ratios = np.abs(ours - exact) / (tolerance * (np.abs(exact) + typical) + smallest)
        # A slope may overflow before a cotangent of 0.5 scales it down.
        overflows = np.isinf(ours) & (np.sign(ours) * exact > float(limits.max) / 2)
    agrees = (ours == exact) | overflows | (np.isnan(ours) & np.isnan(exact))
    return np.where(agrees, 0.0, np.nan_to_num(ratios, nan=np.inf, posinf=np.inf))


def check_gradients(engine, case):
    gradients, cotangents = our_gradients(engine, case)
    pairs = zip(gradients, pytorch_gradients(case, cotangents), strict=True)
    allowed = tolerance(case) + conditioning(engine, case)
    for place, (ours, exact) in enumerate(pairs):
        ratios = excess(ours, exact, allowed)
        if ratios.max(initial=0) > 1:
            worst = tuple(map(int, np.unravel_index(ratios.argmax(), ratios.shape)))
            raise AssertionError(
                f"floating input {place}: {np.count_nonzero(ratios > 1)} of {ratios.size} elements "
                f"differ; at {worst} autograd gives {exact[worst]} and the rule {ours[worst]} "
                f"({ratios[worst]:.3g} tolerances off)"
            )
