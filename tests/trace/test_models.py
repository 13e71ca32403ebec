"""Kernels broken inside real models: the check names exactly the op, and no healthy one."""

import pytest

import lapilli as lp
from tests.conftest import BINDINGS
from tests.trace.faults import (
    WRONG_EPS,
    broken,
    dropped_tail,
    one_percent,
    swapped_index,
    wrong_constant,
)
from tests.trace.programs import random

pytestmark = pytest.mark.pretrained
TEXTS = [
    "Lapilli are stones that a volcano throws out, larger than ash and smaller than bombs.",
    "A compute shader runs on nearly any graphics card that was made in the last ten years.",
]


def minilm(engine, dtype="float32"):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    encoder = lp.models.TextEncoder.from_pretrained(name, engine, dtype)
    return lambda variant: encoder.encode([TEXTS[variant]])


def resnet18(engine, dtype="float32"):
    net = lp.models.ImageClassifier.from_pretrained("timm/resnet18.a1_in1k", engine, dtype)
    return lambda variant: net(random(1, 3, 64, 64, seed=variant))


@pytest.fixture(scope="module")
def models(engines):
    return {model: model(engines(BINDINGS[-1])) for model in (minilm, resnet18)}


@pytest.mark.turns(3)
@pytest.mark.parametrize(
    ("model", "scope", "contract", "fault"),
    [
        (minilm, "encoder.layer.2.output.LayerNorm", "layer_norm", WRONG_EPS),
        (minilm, "encoder.layer.4.attention.output.dense", "linear", dropped_tail),
        (minilm, "encoder.layer.1.attention.self", "attention", swapped_index("k_head", "k_row")),
        (minilm, "encoder.layer.5.output.dense", "linear", one_percent),
        (resnet18, "maxpool", "max_pool2d", wrong_constant("before_y", 0)),
        (resnet18, "layer1.1.conv2", "conv2d", dropped_tail),
        (resnet18, "maxpool", "max_pool2d", swapped_index("x_step2", "x_step")),
        (resnet18, "layer4.1.conv2", "conv2d", one_percent),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_check_names_exactly_the_broken_op(one_engine, models, model, scope, contract, fault):
    run = models[model]
    # Another input, so that what a dropped tail leaves in a reused buffer is not the right answer.
    with one_engine.record("none") as outline:
        run(0)
    index = max(
        op.index
        for op in outline.ops
        if op.scope == scope and contract in [o.contract.name for o in (op, *op.parts)]
    )
    with broken(one_engine, fault, index=index), one_engine.record() as trace:
        run(1)
    report = trace.check()
    assert ([(op.index, op.scope) for op in report.failures], report.unchecked) == (
        [(index, scope)],
        [],
    )


@pytest.mark.turns(2)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("model", [minilm, resnet18])
def test_a_healthy_run_raises_no_alarm(one_engine, model, dtype):
    run = model(one_engine, dtype)
    with one_engine.record() as trace:
        run(0)
    report = trace.check()
    assert (len(report.passed), report.first_nonfinite) == (len(trace.ops), None), str(report)


def test_the_reduced_trace_of_a_broken_norm_is_small(one_engine, models, tmp_path):
    with broken(one_engine, WRONG_EPS, contract="layer_norm"):
        with one_engine.record() as trace:
            models[minilm](0)
        trace.reduce(trace.check().first_failure.index).save(tmp_path / "bug.lptrace")
    assert (tmp_path / "bug.lptrace").stat().st_size < 100_000
    assert (
        lp.Trace.load(tmp_path / "bug.lptrace").check().first_failure.contract.name == "layer_norm"
    )
