"""The test of a whole output's error: it catches a lower precision, and no healthy run."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from lapilli import ops
from lapilli.conformance import runner
from lapilli.engine.lowering.kernel import Kernel, Variant
from lapilli.ops.case import Case, Input
from tests.trace import faults
from tests.trace.imprecise import ROUNDINGS, in_float16_lanes, recorded, with_values

SUMS = (384, 16384)


def shapes(op, n):
    return {
        "linear": [(40, n), (48, n)],
        "conv2d": [(1, n // 4, 7, 7), (24, n // 4, 2, 2)],
        "attention": [(1, 24, 32), (1, n, 32), (1, n, 32)],
    }[op]


def drawn(kind, shape, random):
    x = random.normal(size=shape)
    ramp = np.linspace(-1, 1, shape[-1]) > 0
    return np.float32(
        {
            "normal": x,
            "positive": np.abs(x),
            "constant": np.full(shape, random.uniform(0.1, 1)),
            "constant rows": np.broadcast_to(random.uniform(0.1, 1, (*shape[:-1], 1)), shape),
            "cancelling": (10 + x) * np.where(ramp, 1, random.choice([-1, 1])),
            "outliers": x * np.where(random.random(shape) < 0.01, 1e4, 1),
            "one outlier": np.abs(x) * np.where(np.arange(shape[-1]), 1, 1e4),
            "sparse": x * (random.random(shape) < 0.005),
            "tiny": x * 1e-22,
        }[kind]
    )


def said(trace):
    report = trace.check()
    return report.reasons.get(0, "") if report.failures else "nothing"


@pytest.mark.parametrize("n", SUMS)
@pytest.mark.parametrize("op", ["linear", "conv2d", "attention"])
@pytest.mark.parametrize("kind", ["normal", "positive"])
def test_rounded_operands_are_caught_and_named(one_engine, kind, op, n):
    random = np.random.default_rng(n)
    arrays = [drawn(kind, shape, random) for shape in shapes(op, n)]
    for name, rounded in ROUNDINGS.items():
        trace = recorded(one_engine, getattr(ops, op), *map(rounded, arrays))
        assert name in said(with_values(trace, arrays, trace.ops[0].outputs[0].numpy()))


def test_one_rounded_operand_is_enough(one_engine):
    x, weight = (drawn("normal", s, np.random.default_rng(s)) for s in shapes("linear", 4096))
    trace = recorded(one_engine, ops.linear, x, ROUNDINGS["TF32"](weight))
    report = with_values(trace, [x, weight], trace.ops[0].outputs[0].numpy()).check()
    assert report.worst[0].ratio < 1
    assert "TF32" in report.document()["first_failure"]["resembles"]


@pytest.mark.parametrize("n", SUMS)
@pytest.mark.parametrize(
    ("op", "kind", "dtype"),
    [
        ("linear", "normal", "float32"),
        ("linear", "positive", "float32"),
        ("linear", "normal", "float16"),
        ("conv2d", "normal", "float32"),
        ("attention", "normal", "float32"),
    ],
)
def test_float16_sums_are_caught_and_named(one_engine, op, kind, dtype, n):
    random = np.random.default_rng(n)
    arrays = [drawn(kind, shape, random).astype(dtype) for shape in shapes(op, n)]
    a, b = arrays[:2]
    if op == "conv2d":
        a, b = b.reshape(len(b), -1), torch.nn.functional.unfold(torch.tensor(a), 2)[0].T.numpy()
    if op == "attention":
        a, b = torch.tensor(a[0] @ b[0].T / 32**0.5).softmax(1).numpy(), arrays[2][0].T
    trace = recorded(one_engine, getattr(ops, op), *arrays)
    assert "float16 accumulation" in said(with_values(trace, arrays, in_float16_lanes(a, b)))


@pytest.mark.parametrize(
    "kind",
    [
        "positive",
        "constant",
        "constant rows",
        "cancelling",
        "outliers",
        "one outlier",
        "sparse",
        "tiny",
    ],
)
def test_no_healthy_run_raises_an_alarm(one_engine, kind):
    random = np.random.default_rng(0)
    for op in ("linear", "conv2d", "attention"):
        for n in SUMS:
            arrays = [drawn(kind, shape, random) for shape in shapes(op, n)]
            assert said(recorded(one_engine, getattr(ops, op), *arrays)) == "nothing", (op, n)
    image, weight = (drawn(kind, shape, random) for shape in [(1, 64, 18, 18), (32, 64, 3, 3)])
    trace = recorded(one_engine, ops.conv2d, image, weight)
    assert (list(trace.ops[0].arithmetic), said(trace)) == (["winograd"], "nothing")


def test_a_long_sum_of_nearly_equal_weights_is_healthy(one_engine):
    random = np.random.default_rng(0)
    for scale in (1e-5, 1e-4, 1e-3):
        q, k, v = (
            drawn(kind, (2, n, 32), random)
            for kind, n in [("normal", 1), ("normal", 16384), ("sparse", 16384)]
        )
        assert said(recorded(one_engine, ops.attention, q * scale, k, v)) == "nothing"


def test_a_result_that_is_rounded_as_its_operand_would_be_is_healthy(one_engine):
    weight = drawn("normal", (48, 384), np.random.default_rng(0))
    picking = np.eye(40, 384, dtype=np.float16)
    assert said(recorded(one_engine, ops.linear, picking, weight)) == "nothing"


def test_the_case_runner_catches_a_kernel_that_rounds(one_engine):
    """`doctor --full` and the first-use check both judge by it."""

    def rounding(dispatch):
        kernel, exact = (
            dispatch.variant.kernel,
            "uintBitsToFloat(type == BFLOAT16 ? bits << 16 : bits)",
        )
        assert exact in kernel.text
        source = kernel.text.replace(exact, "uintBitsToFloat(bits + 0x1000u & 0xFFFFE000u)")
        variant = Variant(Kernel(kernel.name, source=source), dispatch.variant.defines)
        return replace(dispatch, variant=variant)

    request = runner.request_of(one_engine, Case("linear", Input((20, 1024)), Input((36, 1024))))
    asked = {"gemm": "tiled-32x32", "gemm-splits": "few"}
    recipe = next(runner.recipes(request, one_engine._runtime.target, asked))
    with faults.broken(one_engine, rounding, contract="linear"):
        assert "TF32" in runner.attempt(request, recipe, runner.expectation(request)).fault
