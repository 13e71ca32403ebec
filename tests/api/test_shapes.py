"""The shape functions, held to NumPy: the same values and refusals, and views where it has them."""

import numpy as np
import pytest
from hypothesis import given, note
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import lapilli as lp
from lapilli import ops
from tests.api.helpers import assert_same, drawing, numbered

AXIS = st.integers(-3, 3)
AXES = AXIS | st.lists(AXIS, min_size=1, max_size=2).map(tuple)
COUNT = st.integers(0, 3)
SIZES = st.lists(COUNT, max_size=4).map(tuple)
PAIR = st.tuples(st.integers(0, 7), COUNT)
ARGUMENTS = {
    "squeeze": [st.none() | AXES],
    "expand_dims": [AXES],
    "broadcast_to": [SIZES],
    "swapaxes": [AXIS, AXIS],
    "moveaxis": [AXES, AXES],
    "flip": [st.none() | AXES],
    "split": [st.integers(1, 3) | st.lists(st.integers(-4, 5), max_size=3), st.integers(-1, 0)],
    "roll": [st.integers(-9, 9) | st.tuples(AXIS, AXIS), st.none() | AXES],
    "repeat": [COUNT | st.lists(COUNT, min_size=1, max_size=3), st.none() | AXIS],
    "tile": [COUNT | SIZES],
    "pad": [
        COUNT | PAIR | st.lists(PAIR, min_size=1, max_size=3),
        st.sampled_from(["constant", "edge", "reflect", "symmetric"]),
    ],
    "tril": [st.integers(-5, 5)],
    "triu": [st.integers(-5, 5)],
}
SHAPES = arrays.array_shapes(min_dims=1, max_dims=3, min_side=0, max_side=4)


def agree(engine, shape, ours, theirs, *, views=True):
    array = numbered(shape)
    x = engine.matrix(array)
    try:
        expected = theirs(array)
    except (ValueError, IndexError) as error:
        note(error)
        with pytest.raises(lp.LapilliError):
            ours(x)
        return
    results = ours(x)
    several = isinstance(expected, list)
    for got, wanted in zip(
        *((results, expected) if several else ([results], [expected])), strict=True
    ):
        assert_same(got, wanted)
        if got.size and views:
            assert (got.storage is x.storage) == np.shares_memory(wanted, array)


@pytest.mark.parametrize("name", ARGUMENTS)
@drawing(30)
@given(shape=SHAPES, data=st.data())
def test_a_shape_function_is_numpys(device, name, shape, data):
    given = [data.draw(argument) for argument in ARGUMENTS[name]]
    if name == "pad" and given[1] != "constant" and 0 not in shape:
        # NumPy before 2.0 loses its place in a second reflection.
        given[0] = np.minimum(given[0], min(shape) - 1)
    ours, theirs = getattr(ops, name), getattr(np, name)
    agree(device, shape, lambda x: ours(x, *given), lambda x: theirs(x, *given))


@pytest.mark.parametrize("name", ["stack", "concatenate"])
@drawing(25)
@given(shape=SHAPES, axis=AXIS)
def test_a_join_is_numpys(device, name, shape, axis):
    other = -numbered(shape)
    ours, theirs = getattr(ops, name), getattr(np, name)
    agree(device, shape, lambda x: ours([x, other, x], axis), lambda x: theirs([x, other, x], axis))


def test_flatten_copies_and_ravel_and_mt_are_views(one_engine):
    agree(one_engine, (2, 3, 4), ops.flatten, np.ndarray.flatten)
    agree(one_engine, (2, 3, 4), ops.ravel, np.ravel)
    agree(one_engine, (2, 3, 4), lambda x: x.mT, lambda x: x.swapaxes(1, 2))
    assert one_engine.zeros((2, 3, 4)).flatten(1).shape == (2, 12)


def test_shape_functions_are_captured(engine):
    def shuffled(module, x):
        x = module.pad(module.tril(module.tile(x, (2, 1))), 1, "edge")
        return module.stack([module.roll(x, 2, 1), module.flip(x)]) % 5 // 2

    array, program = numbered((2, 3)), lp.capture(lambda x: shuffled(ops, x))
    for _ in range(2):
        assert_same(program(engine.matrix(array)), shuffled(np, array))
