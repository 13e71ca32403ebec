"""Sums by index: both readings of the indices, long runs, bad input and repeatable bits."""

import numpy as np
import pytest
import torch

import lapilli as lp
from lapilli import ops


def drawn(*shape, low=-9, high=9):
    return np.random.default_rng(shape).integers(low, high, shape).astype(np.int32)


@pytest.mark.thorough(binding="kompute")
@pytest.mark.parametrize(("entries", "count"), [(1, 4200), (10, 4200), (40, 9), (40, 70_000)])
def test_long_runs_are_summed_whole_and_with_the_same_bits(engine, entries, count):
    indices = drawn(count, low=0, high=entries)
    indices[count // 50 :] = entries // 2
    weights = np.random.default_rng(0).standard_normal(count, np.float32)
    on_device = engine.matrix(indices), engine.matrix(weights)
    counts = ops.bincount(on_device[0], length=entries)
    np.testing.assert_array_equal(counts, np.bincount(indices, minlength=entries))
    first, *others = (ops.bincount(*on_device, length=entries).numpy() for _ in range(3))
    np.testing.assert_allclose(first, np.bincount(indices, weights, entries), 1e-5, 1e-4)
    assert all(other.tobytes() == first.tobytes() for other in others)


def test_the_shape_of_the_values_decides_between_entries_and_elements(one_engine):
    x, indices = drawn(3, 3), drawn(3, 3, low=0, high=3)
    table, positions = torch.tensor(x), torch.tensor(indices).long()
    for values, expected in [
        (drawn(3, 3), table.scatter_add(0, positions, torch.tensor(drawn(3, 3)))),
        (
            drawn(3, 3, 3),
            table.index_add(0, positions.ravel(), torch.tensor(drawn(3, 3, 3)).view(9, 3)),
        ),
    ]:
        source = one_engine.matrix(x)
        np.testing.assert_array_equal(ops.scatter_add(source, indices, values), expected)
        np.testing.assert_array_equal(source, x)


def test_indices_may_cover_a_corner_as_in_pytorch(one_engine):
    result = ops.scatter_add(one_engine.ones((2, 3)), [[1, 0], [-1, 1]], np.array([[1, 2], [4, 8]]))
    assert result.tolist() == [[1, 3, 1], [6, 9, 1]]


def test_without_indices_the_result_is_a_copy(one_engine):
    x = one_engine.ones((2, 2))
    assert ops.scatter_add(x, [], x[:0]).tolist() == [[1, 1], [1, 1]]
    assert ops.bincount(one_engine.zeros(0, "int32"), minlength=2).tolist() == [0, 0]
    assert ops.bincount(one_engine.zeros(0, "int32")).shape == (0,)


@pytest.mark.thorough(binding="kompute")
@pytest.mark.parametrize("size", [3, 40], ids=["compared", "sorted"])
def test_a_bad_index_is_reported_when_the_result_is_read(engine, size):
    x, indices = engine.zeros(size), engine.arange(size)
    with pytest.raises(IndexError, match=f"scatter_add: the index {size} is out of range"):
        ops.scatter_add(x, indices + 1, x).numpy()
    with pytest.raises(IndexError, match=f"bincount: the index -1 is out of range for {size}"):
        ops.bincount(indices - 1, length=size).numpy()
    assert ops.scatter_add(x, indices - 1, x + 1).tolist() == [1] * size


@pytest.mark.parametrize("minlength", [0, 3, 9])
def test_bincount_finds_its_length_as_numpy_does(one_engine, minlength):
    numbers, weights = [1, 5, 1], [0.5, 2, 4]
    x = one_engine.matrix(numbers)
    assert (
        ops.bincount(x, None, minlength).tolist() == np.bincount(numbers, None, minlength).tolist()
    )
    sums = ops.bincount(x, weights, minlength)
    assert sums.tolist() == np.bincount(numbers, weights, minlength).tolist()


def test_a_captured_bincount_needs_a_length(one_engine):
    x = one_engine.matrix([1, 2, 1])
    assert lp.capture(lambda x: ops.bincount(x, length=4))(x).tolist() == [0, 2, 1, 0]
    counted = lp.capture(lambda x: ops.bincount(x, minlength=3))
    assert counted(x).tolist() == [0, 2, 1]
    with pytest.raises(IndexError, match="the index 3 is out of range for 3"):
        counted(x + 1).numpy()
    with pytest.raises(lp.CaptureError, match="without `length`"):
        lp.capture(ops.bincount)(x)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x, at: ops.scatter_add(x, at, x[0]), lp.ShapeError, r"must be \[2, 3\]"),
        (lambda x, at: ops.scatter_add(x[:, :1], at[None], x[:1, :2]), lp.ShapeError, "no larger"),
        (lambda x, at: ops.scatter_add(x, at, 1.0), lp.DTypeError, "values must be a Matrix"),
        (lambda x, at: ops.scatter_add(x, x[0, :2], x), lp.DTypeError, "must be int32"),
        (lambda x, at: ops.scatter_add(at, at, x[0, :2]), lp.DTypeError, "cannot hold"),
        (lambda x, at: ops.scatter_add(x > 0, at, x > 0), lp.DTypeError, "cannot hold"),
        (lambda x, at: ops.scatter_add(x, [0, 2], x), IndexError, "2 is out of range"),
        (lambda x, at: ops.scatter_add(x, at, x, 2), lp.ShapeError, "axis 2"),
        (lambda x, at: ops.bincount(at - 1), IndexError, "must not be negative, but holds -1"),
        (lambda x, at: ops.bincount(at[None]), lp.ShapeError, "must be a vector"),
        (lambda x, at: ops.bincount(x[0]), lp.DTypeError, "must be int32"),
        (lambda x, at: ops.bincount(at, x[0]), lp.ShapeError, r"weights has shape \[3\]"),
        (lambda x, at: ops.bincount(at, 2.0), lp.DTypeError, "Matrix"),
        (lambda x, at: ops.bincount(at, minlength=5, length=4), lp.ShapeError, "less than"),
    ],
)
def test_bad_input_is_refused(one_engine, call, error, words):
    with pytest.raises(error, match=words):
        call(one_engine.ones((2, 3)), one_engine.matrix([0, 1]))
