"""Views are held to NumPy's, with no device."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import lapilli as lp
from lapilli.engine.dtypes import INT32
from lapilli.engine.layout import Layout, broadcast_shapes, collapse

SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5)
QUICK = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def values(layout, memory):
    return layout.over(memory[layout.span[0] :])


@st.composite
def views(draw):
    """A flat array, a layout over it, and NumPy's view by the same steps."""
    shape = draw(SHAPES)
    memory = np.arange(math.prod(shape), dtype=np.int32)
    layout, array = Layout.dense(shape, INT32), memory.reshape(shape)
    for _ in range(draw(st.integers(0, 2))):
        key = draw(arrays.basic_indices(array.shape, allow_newaxis=True, max_dims=5))
        layout, array = layout.select(key), np.asarray(array[key])
        axes = draw(st.permutations(range(array.ndim)))
        layout, array = layout.permute(axes), array.transpose(axes)
    return memory, layout, array


@QUICK
@given(views())
def test_slices_and_transposes_pick_numpys_elements(view):
    memory, layout, array = view
    assert layout.shape == array.shape
    assert np.array_equal(values(layout, memory), array)
    assert layout.is_contiguous == array.flags.c_contiguous
    if array.size:
        assert layout.span == (array.min(), array.max() + 1)
        assert np.array_equal(values(collapse([layout])[0], memory).ravel(), array.ravel())


@QUICK
@given(views(), st.data())
def test_a_reshape_is_a_view_exactly_where_numpys_is(view, data):
    memory, layout, array = view
    shape, left = [], array.size
    for _ in range(data.draw(st.integers(0, 3))):
        shape.append(data.draw(st.sampled_from([n for n in range(1, 26) if left % n == 0])))
        left //= shape[-1]
    theirs, ours = array.reshape(*shape, left), layout.reshape((*shape, left))
    assert (ours is not None) == (array.size <= 1 or np.shares_memory(theirs, memory))
    if ours is not None:
        assert np.array_equal(values(ours, memory), theirs)


@QUICK
@given(st.lists(SHAPES, min_size=1, max_size=3))
def test_broadcasting_is_numpys(shapes):
    try:
        expected = np.broadcast_shapes(*shapes)
    except ValueError:
        with pytest.raises(lp.ShapeError, match="do not broadcast"):
            broadcast_shapes(shapes, "add")
    else:
        assert broadcast_shapes(shapes, "add") == expected


def test_a_spec_is_a_value():
    spec = lp.Spec([2, np.int64(3)], np.float64)
    assert spec == lp.Spec((2, 3))
    assert hash(spec) == hash(lp.Spec((2, 3), "float32"))
    assert (repr(spec), spec.nbytes) == ("Spec((2, 3), 'float32')", 24)
    assert lp.Spec(5, "bfloat16").nbytes == 10
