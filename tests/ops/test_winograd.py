"""Where Winograd's convolution could differ from the plain sum by more than rounding."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import lapilli as lp
from lapilli import ops

RANDOM = np.random.default_rng(0)
IMAGE = RANDOM.standard_normal((2, 64, 16, 16), np.float32)
WEIGHT = RANDOM.standard_normal((64, 64, 3, 3), np.float32) / 24


def convolved(engine, image, weight=WEIGHT):
    """Our result, checked against its contract; PyTorch's in float64; and the tile we used."""
    with engine.record() as trace:
        ours = ops.conv2d(engine.matrix(image), engine.matrix(weight), padding=1).numpy()
    assert trace.check().ok
    wide = (torch.from_numpy(array).double() for array in (image, weight))
    theirs = torch.nn.functional.conv2d(*wide, padding=1).numpy()
    return ours, theirs, trace.ops[-1].arithmetic.get("winograd", 0)


def test_it_is_nearly_as_accurate_as_the_plain_sum(engine):
    ours, theirs, tile = convolved(engine, IMAGE)
    assert tile == 4
    assert np.abs(ours - theirs).max() < 5e-6 * np.abs(theirs).max()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_reaches_only_the_windows_that_hold_it(engine, value):
    image = IMAGE.copy()
    image[0, 3, 5, 6] = image[1, 63, 0, 15] = value
    ours, theirs, _ = convolved(engine, image)
    assert np.count_nonzero(~np.isfinite(theirs)) == 64 * (9 + 4)
    assert_allclose(ours, theirs, atol=3e-5)


def test_an_overflow_inside_the_transforms_does_not_reach_the_result(engine):
    ours, theirs, _ = convolved(engine, np.sign(IMAGE) * np.float32(3e38), WEIGHT / 100)
    assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())


def test_with_it_disabled_a_huge_pixel_leaves_its_neighbours_alone(monkeypatch):
    monkeypatch.setenv("LAPILLI_DISABLE", "winograd")
    image = IMAGE.copy()
    image[0, 3, 5, 6] = 1e20
    with lp.Engine() as engine:
        ours, theirs, tile = convolved(engine, image)
    assert tile == 0
    assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (3, 2, 0, 1)], ids=["contiguous", "strided"])
def test_the_repacked_filters_are_kept_until_an_assignment(engine, axes):
    x, stored = engine.matrix(IMAGE), engine.matrix(WEIGHT.transpose(np.argsort(axes)))
    weight = stored.transpose(*axes)
    before = ops.conv2d(x, weight, padding=1).numpy()
    with engine.record() as trace:
        ops.conv2d(x, weight, padding=1)
    kernels = {dispatch.kernel for dispatch in trace.ops[0].dispatches}
    assert "winograd/image" in kernels
    assert not kernels & {"winograd/filters", "elementwise"}
    stored.assign(stored * 2)
    assert_allclose(ops.conv2d(x, weight, padding=1).numpy(), 2 * before)


@pytest.mark.parametrize("captured", [False, True])
def test_runs_with_and_without_it_agree_and_replay_on_each_others_engine(
    one_engine, monkeypatch, captured
):
    def recorded(engine):
        weight = engine.matrix(WEIGHT)

        def block(x):
            return ops.relu(ops.conv2d(x, weight, padding=1))

        with engine.record() as trace:
            (lp.capture(block) if captured else block)(engine.matrix(IMAGE))
        return trace

    def planned(engine):
        specs = lp.Spec(IMAGE.shape), lp.Spec(WEIGHT.shape)
        return engine.plan(ops.conv2d, *specs, padding=1).precision.arithmetic

    declared = recorded(one_engine)
    monkeypatch.setenv("LAPILLI_DISABLE", "winograd")
    with lp.Engine() as engine:
        assert (planned(one_engine), planned(engine)) == ("winograd=4", "plain")
        plain = [
            recorded(engine),
            declared.replay(engine),
            declared.replay(engine, same_kernels=True),
        ]
    assert declared.ops[0].arithmetic == {"winograd": 4}
    assert "declares winograd=4" in declared.show(dispatches=True)
    for trace in plain:
        assert trace.ops[0].arithmetic == {}
        report = declared.diff(trace)
        assert (report.ok, report.unchecked, bool(report.growth)) == (True, [], True)
