"""The kernels that read through buffer addresses, where a stray read could end the process."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lapilli as lp
from lapilli import ops
from lapilli.conformance import runner, variants
from lapilli.conformance.table import all_cases
from lapilli.engine import call
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.lowering.lower import lower
from lapilli.engine.lowering.target import Target
from lapilli.ops.case import Case, Input
from lapilli.ops.experts import cases as experts
from lapilli.ops.quantized.cases import words
from lapilli.ops.quantized.formats import FORMATS
from tests.ops.lowerings import formats_met

RANDOM = np.random.default_rng(0)
READ = "uint word_at(Words source, uint index) { return source.at[index]; }"
IMAGE, STATISTIC = Input((3, 4, 10, 16)), Input((3, 2), low=0.5)
BACKWARD = Case("group_norm_backward", IMAGE, 2, Input((4,)), IMAGE, STATISTIC, STATISTIC)
EXPERTS = experts.quantized_linear(
    "q8_0", 3, Input((15, 64)), words("q8_0", 3 * 21, 64), experts.indices(15, 2, 3)
)
# Each ends inside a tile, a strip or a step, along every axis that it can.
RAGGED = [
    ("gemm/strips", Case("linear", Input((13, 8)), Input((37, 8)))),
    ("gemm/strips", Case("linear", Input((1, 7), view="sliced"), Input((5, 7), "float16"))),
    ("gemm/strips", Case("conv2d", Input((2, 4, 6, 5)), Input((6, 2, 2, 2)), stride=2, groups=2)),
    ("gemm/strips", Case("conv2d", Input((1, 4, 5, 7)), Input((2, 4, 2, 2)), dilation=2)),
    ("gemm/dots", Case("linear", Input((2, 80)), Input((5, 80), view="offset"))),
    ("attention/addressed", Case("attention", Input((2, 19, 4)), *[Input((2, 11, 4))] * 2)),
    ("quantized/addressed", EXPERTS),
    ("norm", Case("group_norm", Input((2, 4, 13, 13)), 2, Input((4,)))),
    ("norm_backward", BACKWARD),
    ("norm_parameters", BACKWARD),
]


@pytest.fixture
def engine(engines):
    if "buffer_addresses" not in engines("direct").device.features:
        pytest.skip("only lavapipe 26 and later reads through addresses")
    return engines("direct")


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def watched(dispatch, recipe, slip):
    """The dispatch, storing NaN once it has read outside its operands, even in vain."""
    spans = [view and view.byte_span for view in recipe.inputs + recipe.outputs]
    spans += [(0, extra.nbytes) for extra in recipe.extras]
    inside = " | ".join(
        f"uint(at - push.addresses[{binding}] - {low}ul < {high - low}ul)"
        for binding, slot in enumerate(dispatch.slots[:3])
        if dispatch.present[binding]
        for low, high in [spans[slot]]
    )
    checked = f"""uint word_at(Words source, uint index) {{
        uint64_t at = uint64_t(source) + 4ul * uint64_t(index + {slip}u);
        strayed |= ({inside}) - 1u;
        return source.at[index];
    }}"""
    kernel = dispatch.variant.kernel
    assert kernel.text.count(".at[") == 1, "a read bypasses word_at"
    text = kernel.text
    for old, new in (
        (READ, checked),
        ("const uint FLOAT32", "uint strayed = 0u; const uint FLOAT32"),
        ("as_bits(v, NAME", "strayed | as_bits(v, NAME"),
    ):
        assert text.count(old) == 1
        text = text.replace(old, new)
    copy = Kernel(kernel.name, source=text)
    copy.text = text
    return replace(dispatch, variant=dispatch.variant._replace(kernel=copy))


def faults(engine, kernel, case, slip=0):
    def is_watched(dispatch):
        return dispatch.variant.kernel.name == kernel and variants.is_addressed(dispatch.variant)

    request = runner.request_of(engine, case)
    for recipe in runner.recipes(request, engine._runtime.target):
        if any(map(is_watched, recipe.dispatches)):
            dispatches = tuple(
                watched(s, recipe, slip) if is_watched(s) else s for s in recipe.dispatches
            )
            expected = runner.expectation(request)
            yield runner.attempt(request, replace(recipe, dispatches=dispatches), expected).fault


@pytest.mark.parametrize(("kernel", "case"), RAGGED, ids=str)
def test_no_read_leaves_its_operand(engine, kernel, case):
    assert set(faults(engine, kernel, case)) == {None}


def test_the_tables_defaults_give_each_quantised_kernel_every_block_format(engine):
    requests = ((case, runner.request_of(None, case)) for case in all_cases())
    defaults = (
        next(runner.recipes(r, engine._runtime.target, case.choices)) for case, r in requests
    )
    met = formats_met(dispatch for recipe in defaults for dispatch in recipe.dispatches)
    kernels = ("software/quantized_matvec.comp", "software/projections.comp")
    assert met >= set(itertools.product(kernels, FORMATS))


def test_a_read_one_element_too_far_is_caught(engine):
    assert "got nan" in next(faults(engine, *RAGGED[4], slip=1))


def test_a_trace_replays_exactly_at_other_addresses(engine, tmp_path):
    with engine.record() as trace:
        y = ops.linear(engine.matrix(normal(64, 96)), engine.matrix(normal(80, 96)))
    assert trace.ops[0].dispatches[-1].kernel == "gemm/strips"
    trace.save(tmp_path / "run.lptrace")
    with lp.Engine(binding="direct") as other:
        again = lp.Trace.load(tmp_path / "run.lptrace").replay(other, exact=True)
        assert_array_equal(again.ops[0].outputs[0].numpy(), y.numpy())


def test_without_the_feature_a_trace_replays_by_its_contract_alone(engine, monkeypatch):
    with engine.record() as trace:
        ops.linear(engine.matrix(normal(64, 96)), engine.matrix(normal(80, 96)))
    monkeypatch.setenv("LAPILLI_DISABLE", "buffer_addresses")
    with lp.Engine(binding="direct") as other:
        assert trace.replay(other, same_kernels=True).diff(trace).ok
        with pytest.raises(lp.UnsupportedError, match="needs buffer_addresses"):
            trace.replay(other, exact=True)


def test_a_convolution_repeats_the_choices_of_a_device_without_the_feature(engine):
    case = Case("conv2d", Input((1, 8, 32, 32)), Input((32, 8, 3, 3)))
    request = runner.request_of(engine, case)

    def lowered(device, choices):
        arguments = request.op, Target.of(device), call.layouts(request.inputs), request.attributes
        recipe = lower(*arguments, choices=choices)
        return recipe.dispatches[-1].variant.kernel.name, recipe.choices

    kernel, choices = lowered(engine.device.without(["buffer_addresses"]), {})
    assert lowered(engine.device, {})[0] == "gemm/strips" != kernel
    assert lowered(engine.device, choices)[0] == kernel


@pytest.mark.parametrize("captured", [False, True])
def test_strips_follow_a_weight_that_is_assigned_or_computed(engine, captured):
    x, weight = normal(64, 96), normal(80, 96)
    stored = engine.matrix(weight)

    def twice(x):
        return ops.linear(x, stored) + ops.matmul(x, (stored * 2).T)

    function = lp.capture(twice) if captured else twice
    for scale in (1, 1, 5):
        stored.assign(engine.matrix(weight * scale))
        assert_allclose(function(engine.matrix(x)).numpy(), 3 * scale * x @ weight.T, atol=1e-3)
