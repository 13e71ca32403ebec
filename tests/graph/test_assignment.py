"""Writes inside a captured function have the effect that they have outside one."""

import functools
import itertools
import sys

import numpy as np
import pytest

import lapilli as lp

SQUARE = np.arange(16, dtype=np.float32).reshape(4, 4)


def bump_then_read(target, other, weight):
    target.assign(target + 1)
    return other * 1, weight * 1


@pytest.mark.parametrize(
    "pick",
    [
        pytest.param(lambda x, w: (x[0], x[1]), id="apart"),
        pytest.param(lambda x, w: (x, x), id="the same matrix"),
        pytest.param(lambda x, w: (x[:3], x[1:]), id="overlapping"),
        pytest.param(lambda x, w: (x[:, 0], x[:, 1]), id="interleaved"),
        pytest.param(lambda x, w: (w[1], x[1]), id="a weight"),
    ],
)
def test_a_write_to_an_argument_shows_wherever_its_memory_does(engine, pick):
    x, weight = engine.matrix(SQUARE), engine.matrix(SQUARE)
    fast = lp.capture(lambda target, other: bump_then_read(target, other, weight))
    their_x, their_weight = SQUARE.copy(), SQUARE.copy()
    for _ in range(2):
        target, other = pick(their_x, their_weight)
        target += 1
        ours = [*fast(*pick(x, weight)), x, weight]
        for matrix, array in zip(ours, (other, their_weight, their_x, their_weight), strict=True):
            np.testing.assert_array_equal(matrix.numpy(), array)


def test_a_write_to_a_weight_shows_through_an_argument(engine):
    weight = engine.matrix(SQUARE)
    fast = lp.capture(lambda x: bump_then_read(weight, x, weight)[0])
    np.testing.assert_array_equal(fast(engine.matrix(SQUARE)).numpy(), SQUARE)
    np.testing.assert_array_equal(fast(weight).numpy(), SQUARE + 2)


def test_reshape_is_a_view_just_where_it_is_one_outside(engine):
    fast = lp.capture(lambda x: x.reshape(16).assign(-1))
    x = engine.matrix(SQUARE)
    fast(x.T)
    np.testing.assert_array_equal(x.numpy(), SQUARE)
    fast(x)
    assert x.numpy().max() == -1


@pytest.mark.parametrize("make", [lambda e: e.zeros((4, 4)), lambda e: e.matrix(0 * SQUARE)])
def test_a_matrix_made_inside_starts_afresh_on_each_call(engine, make):
    @lp.capture
    def function(x):
        total = make(engine)
        total[1:].assign(total[1:] + x[1:])
        return total

    x = engine.matrix(SQUARE)
    for _ in range(2):
        np.testing.assert_array_equal(function(x).numpy(), np.where(SQUARE > 3, SQUARE, 0))


@pytest.mark.parametrize("make", [lambda e: e.zeros((4, 4)), lambda e: e.matrix(0 * SQUARE)])
def test_a_debugger_that_holds_the_functions_frame_changes_nothing(one_engine, make):
    frames = []

    @lp.capture
    def function(x):
        total = make(one_engine)
        total[1:] += x[1:]
        frames.append(sys._getframe())
        return total

    x = one_engine.matrix(SQUARE)
    for _ in range(4):
        np.testing.assert_array_equal(function(x).numpy(), np.where(SQUARE > 3, SQUARE, 0))
    assert "total" in frames[0].f_locals
    assert len(frames) == 2  # from then on it replays


def test_state_that_no_name_leads_to_persists_or_is_refused(one_engine):
    def hidden_accumulator(make):
        state = functools.cache(make)
        return lp.capture(lambda x: (state().assign(state() + x), state())[1])

    x = one_engine.ones(1)
    add = hidden_accumulator(lambda: one_engine.matrix([0.0]))
    assert [add(x).item() for _ in range(4)] == [1, 2, 3, 4]
    add = hidden_accumulator(lambda: one_engine.zeros(1))
    assert add(x).item() == 1
    with pytest.raises(lp.CaptureError, match="made inside a captured function"):
        add(x)


def test_state_that_each_call_uploads_anew_starts_afresh(one_engine):
    state = {}

    @lp.capture
    def function(x):
        state["total"] = one_engine.matrix([1.0])
        state["total"] += x

    for step in range(4):
        function(one_engine.matrix([float(step)]))
        assert state["total"].item() == 1 + step


def accumulator(make):
    state = []

    @lp.capture
    def add(x):
        if not state:
            state.append(make())
        state[0].assign(state[0] + x)
        return state[0]

    return add


def test_state_uploaded_on_first_use_persists(one_engine):
    add, x = accumulator(lambda: one_engine.matrix(0 * SQUARE)), one_engine.matrix(SQUARE)
    first, second = add(x), add(x)
    np.testing.assert_array_equal([first.numpy(), second.numpy()], [SQUARE, 2 * SQUARE])


def test_state_computed_on_first_use_is_refused_rather_than_reset(one_engine):
    add = accumulator(lambda: one_engine.zeros((4, 4)))
    with pytest.raises(lp.CaptureError, match=r"test_assignment\.py:\d+: .* before the first call"):
        add(one_engine.matrix(SQUARE))


@pytest.mark.parametrize(
    "key",
    [
        pytest.param(lambda a, b: ([0, 2, 3], a), id="rows and a mask"),
        pytest.param(lambda a, b: (a, np.array([[0, 1, 2], [3, 3, 3]])), id="a grid of columns"),
        pytest.param(lambda a, b: (a, b), id="two masks"),
    ],
)
def test_a_mask_with_one_true_element_broadcasts_as_in_numpy(one_engine, key):
    def write(x, a, b):
        x[key(a, b)] = [7, 8, 9]

    captured = lp.capture(write)
    masks = np.array([[0, 0, 1, 0], [1, 1, 0, 1], [1, 0, 0, 1], [0, 0, 0, 0]], bool)
    for a, b in itertools.product(masks, masks[:2]):
        expected, x = np.zeros((4, 4)), one_engine.zeros((4, 4))
        captured(x, one_engine.matrix(a), one_engine.matrix(b))
        try:
            write(expected, a, b)
        except (IndexError, ValueError):
            with pytest.raises(lp.OutOfRangeError):
                x.numpy()
        else:
            np.testing.assert_array_equal(x.numpy(), expected)


def test_a_number_is_written_through_a_mask_that_is_shorter_than_the_rows(one_engine):
    @lp.capture
    def write(x, rows, mask):
        x[rows, mask] = 1

    x = one_engine.zeros((4, 2))
    write(x, one_engine.matrix([0, 1, 3]), one_engine.matrix([False, True]))
    assert x.tolist() == [[0, 1], [0, 1], [0, 0], [0, 1]]
