"""Reads and writes by index, held to NumPy."""

import numpy as np
import pytest
from hypothesis import given, note
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import lapilli as lp
from lapilli import ops
from tests.api.helpers import assert_same, drawing, numbered


@st.composite
def keys(draw):
    """A shape, and a key with at least one array. Some keys are wrong."""
    shape = draw(arrays.array_shapes(min_dims=1, max_dims=4, min_side=1, max_side=4))
    common = draw(arrays.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3))
    key, axis = [], 0
    while axis < len(shape):
        size = shape[axis]
        kind = draw(
            st.sampled_from(["indices"] * 3 + ["mask", "slice", "int", "new", "gap", "bool"])
        )
        if kind == "indices":
            own = draw(arrays.broadcastable_shapes(common, max_dims=2, max_side=3))
            item = draw(arrays.arrays(np.int64, own, elements=st.integers(-size, size - 1)))
        elif kind == "mask":
            item = draw(arrays.arrays(bool, shape[axis : axis + draw(st.integers(1, 2))]))
        elif kind in ("slice", "int"):
            item = draw(st.slices(size) if kind == "slice" else st.integers(-size, size - 1))
        else:
            item = {"new": None, "gap": ..., "bool": True}[kind]
        key.append(item)
        widths = {"new": 0, "bool": 0, "gap": draw(st.integers(0, 1))}
        axis += item.ndim if kind == "mask" else widths.get(kind, 1)
    return shape, tuple(key)


def as_drawn(data, engine, key):
    """Each array as itself, a list or a Matrix."""
    forms = [lambda a: a, lambda a: a.tolist() if a.size and a.ndim else a, engine.matrix]
    return tuple(
        data.draw(st.sampled_from(forms))(item) if isinstance(item, np.ndarray) else item
        for item in key
    )


def transposed(engine, array):
    return engine.matrix(array.T.copy()).T


@drawing(250)
@given(keys(), st.data())
def test_a_key_reads_what_numpy_reads(device, drawn, data):
    shape, key = drawn
    array = numbered(shape)
    x = transposed(device, array) if data.draw(st.booleans()) else device.matrix(array)
    try:
        expected = array[key]
    except IndexError:
        with pytest.raises(IndexError):
            x[as_drawn(data, device, key)].numpy()
    else:
        assert_same(x[as_drawn(data, device, key)], expected)


@drawing(250)
@given(keys(), st.data())
def test_a_key_writes_what_numpy_writes(device, drawn, data):
    shape, key = drawn
    array = numbered(shape)
    x = transposed(device, array) if data.draw(st.booleans()) else device.matrix(array)
    try:
        picked = np.shape(array[key])
    except IndexError:
        return
    kept = picked[data.draw(st.integers(0, len(picked))) :]
    value = -numbered([size if data.draw(st.integers(0, 3)) else 1 for size in kept])
    note(value.shape)
    x[as_drawn(data, device, key)] = value
    array[key] = np.broadcast_to(value, picked).copy()
    assert_same(x, array)


@pytest.mark.parametrize("count", [60, 50_000])
def test_of_repeated_indices_the_last_wins_every_time(engine, count):
    places = np.random.default_rng(0).integers(-40, 40, count)
    expected, values = np.zeros(50, np.float16), (np.arange(count) % 2000).astype(np.float16)
    expected[places] = values
    for _ in range(3):
        x = engine.zeros(50, "float16")
        x[engine.matrix(places)] = values
        assert_same(x, expected)


def test_a_write_moves_only_what_it_names(one_engine):
    cache, row = one_engine.zeros((4, 4096, 64)), one_engine.ones((4, 1, 64))
    with one_engine.record("none") as trace:
        cache[:, one_engine.matrix([7])] = row
    (op,) = trace.ops
    (dispatch,) = op.dispatches
    assert dispatch.push_constants["tasks"] <= 4 * 16
    assert int(cache.sum()) == int(cache[:, 7].sum()) == row.size


def test_a_masked_write_leaves_the_other_bits_alone(engine):
    bits = np.array([0x7FA00001, 1, 0xFF800000, 0x80000000, 5], np.uint32)
    x = engine.matrix(bits.view(np.float32))
    x[engine.matrix([False, False, True, False, False])] = 2
    bits[2] = 0x40000000
    assert np.array_equal(x.numpy().view(np.uint32), bits)


def test_a_write_reads_its_operands_before_it_changes_them(engine):
    array = np.array([3, 0, 1, 2] * 40, np.int32)
    x = engine.matrix(array)
    x[x] = x[::-1]
    array[array.copy()] = array[::-1].copy()
    assert_same(x, array)


def test_writes_are_captured_and_traced(engine):
    state = engine.zeros((6, 4))

    @lp.capture
    def step(rows, values, mask):
        state[rows] = values
        state[mask] = values[:, 0, None]
        state[state > 7] = -1
        state[rows, 0] += 10
        return state.sum()

    expected, values = np.zeros((6, 4), np.float32), numbered((2, 4)).astype(np.float32)

    def both(rows, mask):
        step(engine.matrix(rows), engine.matrix(values), engine.matrix(mask, "bool"))
        expected[rows] = values
        expected[np.array(mask, bool)] = values[:, 0, None]
        expected[expected > 7] = -1
        expected[rows, 0] += 10
        assert_same(state, expected)

    both([0, 5], [0, 1, 1, 0, 0, 0])
    both([-2, 1], [1, 0, 0, 1, 0, 0])
    with engine.record() as trace:
        both([3, 2], [0, 0, 0, 0, 1, 1])
    assert trace.check().ok
    assert trace.diff(trace.replay(engine)).growth == []
    assert trace.diff(trace.replay(engine, exact=True)).growth == []


@pytest.mark.parametrize("use", [lambda x: x[x > 0], ops.nonzero, lambda x: x.nonzero()])
def test_a_size_that_depends_on_values_says_why_it_cannot_be_captured(one_engine, use):
    with pytest.raises(
        lp.CaptureError, match=r"test_indexing.py:\d+: .* size depends on the values"
    ):
        lp.capture(use)(one_engine.ones(3))


def test_a_captured_masked_write_reports_a_wrong_number_of_values(one_engine):
    @lp.capture
    def fill(x, values):
        x[x > 0] = values

    x = one_engine.matrix([1.0, 0, 1, 0])
    fill(x, one_engine.matrix([7.0, 8, 9]))
    with pytest.raises(
        IndexError, match="true at 2 places, but the values or other indices are for 3"
    ):
        x.numpy()
    x[...] = [1, 0, 1, 0]
    with pytest.raises(lp.ShapeError, match=r"\[3\] does not broadcast to \[2\]"):
        x[x > 0] = [7, 8, 9]


def test_a_broadcast_view_cannot_be_written(one_engine):
    view = ops.broadcast_to(one_engine.zeros(3), (2, 3))
    for key in (..., [0], view > 0):
        with pytest.raises(lp.ArgumentError, match="broadcast view"):
            view[key] = 1


def test_take_and_its_kin(engine):
    array = numbered((3, 4, 5))
    x, order = engine.matrix(array), np.argsort(-array[:1], 1)
    assert_same(ops.take(x, [[-1], [7]]), np.take(array, [[-1], [7]]))
    assert_same(x.take(2, axis=-1), array.take(2, -1))
    assert_same(ops.take_along_axis(x, order, 1), np.take_along_axis(array, order, 1))
    assert_same(ops.one_hot(engine.matrix([2, 0]), 3), [[0, 0, 1], [1, 0, 0]])
    for ours, theirs in zip(ops.nonzero(x % 7 // 6), np.nonzero(array % 7 // 6), strict=True):
        assert_same(ours, theirs)
    with pytest.raises(IndexError, match="one_hot: the index 3 is out of range"):
        ops.one_hot(engine.matrix([3]), 3).numpy()
