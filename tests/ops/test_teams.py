"""How the row kernels divide work: over the whole device, and past the storage range."""

import math
from dataclasses import replace

import pytest

import lapilli as lp
from lapilli.conformance import runner
from lapilli.engine.dtypes import FLOAT32
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.lower import lower
from lapilli.engine.lowering.target import Target
from lapilli.ops.case import Case, Input
from lapilli.ops.norm.norms import NORMS

RANGE = 4096
X, IMAGE, SIX = Input((67, 96)), Input((2, 6, 12, 25)), Input((6,))
INDICES = Input((40,), "int32", low=0, high=67)
PAST_THE_RANGE = [
    Case("layer_norm_with_stats", X, Input((96,)), Input((96,))),
    Case("group_norm_with_stats", IMAGE, 3, SIX, SIX),
    Case(
        "layer_norm_backward", X, Input((96,)), X, Input((67,)), Input((67,)), output_mask=(1, 0, 0)
    ),
    Case("rms_norm_backward", Input((99, 24)), Input((24,)), Input((99, 24)), Input((99,))),
    Case("group_norm_backward", IMAGE, 3, SIX, IMAGE, Input((2, 3)), Input((2, 3))),
    Case("batch_norm", IMAGE, SIX, Input((6,), low=0)),
    Case("softmax", X),
    Case("sum", Input((67, 96), low=0)),
    Case("mean", Input((67, 96), low=0), axis=0),
    Case("argmax", Input((2, 3000), view="sliced"), axis=1),
    Case("embedding", INDICES, X),
    Case("take", Input((2, 67, 40)), INDICES, axis=1),
    Case("take_along_axis", X, Input((30, X.shape[1]), "int32", low=-67, high=67), 0),
    Case("scatter_add", X, INDICES, Input((40, 96))),
    Case(
        "scatter_add",
        Input((96, 67)),
        Input((96, 20), "int32", low=-67, high=67),
        Input((96, 20)),
        1,
    ),
    Case("max_pool2d", IMAGE, 3, stride=1, padding=1),
    Case("dropout", X, 0.5, seed=3),
]


def small_range(device):
    return Target.of(replace(device, limits=replace(device.limits, storage_range=RANGE)))


@pytest.mark.parametrize("case", PAST_THE_RANGE, ids=str)
def test_matrices_past_the_storage_range_are_bound_in_pieces(engines, case):
    engine = engines("direct")
    request = runner.request_of(engine, case)
    recipe = next(runner.recipes(request, small_range(engine.device)))
    assert any(dispatch.windows for dispatch in recipe.dispatches)
    assert runner.attempt(request, recipe, runner.expectation(request)).fault is None


def test_a_row_past_the_storage_range_is_refused(engines):
    engine = engines("direct")
    request = runner.request_of(engine, Case("softmax", Input((2, RANGE))))
    with pytest.raises(lp.LimitError, match=r"softmax: x .* storage-buffer range"):
        next(runner.recipes(request, small_range(engine.device)))


@pytest.mark.parametrize("shape", [(1, 4, 2**20), (10**6, 2, 2)], ids=["one long", "many short"])
@pytest.mark.parametrize(("kind", "least"), [("cpu", 32), ("discrete", 256)])
def test_rows_of_any_length_are_spread_over_the_device(one_engine, shape, kind, least):
    device, inputs = (
        replace(one_engine.device, type=kind),
        [Layout.dense(shape, FLOAT32), None, None],
    )
    recipe = lower(NORMS["group_norm"], Target.of(device), inputs, {"eps": 1e-5, "groups": 1})
    assert all(
        least <= math.prod(dispatch.workgroups) < 10**6 / 4 for dispatch in recipe.dispatches
    )
