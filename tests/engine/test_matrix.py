"""Uploads, reads, views and assignment."""

import copy
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import lapilli as lp

A = np.arange(6, dtype=np.float32).reshape(2, 3)
DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16, np.int32, np.bool_]
VIEWS = {
    "transposed": lambda a: a.T,
    "rows": lambda a: a[1:],
    "reversed": lambda a: a[:, ::-1],
    "element": lambda a: a[-1, 1],
    "new axis": lambda a: a[..., None, ::2],
    "empty": lambda a: a[2:],
    "reshaped copy": lambda a: a.T.reshape(-1, 3),
}


def same(matrix, array):
    got = matrix.numpy()
    return (got.shape, got.dtype) == (array.shape, array.dtype) and np.array_equal(got, array)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (1,) * 30 + (3, 5)])
def test_each_type_and_shape_comes_back_as_it_went(engine, dtype, shape):
    array = np.asarray(np.random.default_rng(0).integers(0, 3, shape)).astype(dtype)
    matrix = engine.matrix(array)
    assert (matrix.shape, matrix.dtype, matrix.engine) == (shape, dtype, engine)
    assert same(matrix, array)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1.5, "float32"),
        ([[1, 2]], "int32"),
        ([True], "bool"),
        ([], "float32"),
        (np.array([255], np.uint8), "int32"),
        (np.array([-(2**31), 2**31 - 1]), "int32"),
        (np.array([1.5], ">f2"), "float16"),
        (np.array([1.5], np.longdouble), "float32"),
    ],
)
def test_host_values_arrive_in_their_natural_type(one_engine, value, dtype):
    assert same(one_engine.matrix(value), np.asarray(value).astype(dtype))


@pytest.mark.parametrize("name", ["bfloat16", "f2", float, int, bool, np.dtype(">i4")])
def test_a_type_may_be_given_by_name(one_engine, name):
    expected = {"float64": "float32", "int64": "int32"}.get(
        np.dtype(name).name, np.dtype(name).name
    )
    assert same(one_engine.matrix(A, name), A.astype(expected))


def test_an_upload_honours_strides_byte_order_and_read_only_memory(engine):
    frozen = np.frombuffer(b"\0" + A.tobytes(), np.float32, offset=1)
    odd = [np.broadcast_to(A[0], (4, 3)), A.astype(">f4"), np.asfortranarray(A), frozen]
    for array in [*odd, *(view(A) for view in VIEWS.values())]:
        assert same(engine.matrix(array), np.asarray(array, np.float32))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_reads_and_computes_as_numpys(engine, view):
    matrix = view(engine.matrix(A))
    assert same(matrix, np.asarray(view(A)))
    assert same(matrix + 1, np.asarray(view(A) + np.float32(1)))


def test_uploads_and_reads_are_copies_that_outlive_the_engine(binding):
    source = A.copy()
    with lp.Engine(binding=binding) as engine:
        matrix = engine.matrix(source)
        source[:] = -1
        matrix.numpy()[:] = -2
        read = np.asarray(matrix)
        matrix.assign(0)
        engine.synchronize()
    assert np.array_equal(read, A)
    assert read.flags.writeable


def test_assign_takes_effect_in_program_order(engine):
    x, update = engine.matrix(A), A + 10
    before = x + 1
    x.assign(update)
    update[:] = -1
    between = x + 1
    x.assign(before)
    assert same(x + 1, A + 2)
    assert same(between, A + 11)
    assert same(before, A + 1)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.bool_])
def test_assign_through_a_view_leaves_its_neighbours(engine, dtype):
    array = np.ones((3, 5), dtype)
    matrix = engine.matrix(array)
    matrix.reshape(5, 3).T[1, ::-2].assign([0, 7, 0])
    array.reshape(5, 3).T[1, ::-2] = [0, 7, 0]
    assert same(matrix, array)


def test_assign_between_overlapping_views_reads_the_old_values(engine):
    array = np.arange(4096, dtype=np.float32)
    matrix = engine.matrix(array)
    matrix[1:].assign(matrix[:-1])
    assert same(matrix[1:], array[:-1])


def test_assign_broadcasts_converts_and_raises_the_version(one_engine):
    x = one_engine.zeros((2, 3))
    version = x.storage.version
    x.assign(one_engine.matrix([[[1, 2, 3]]]))
    x[0].assign(5)
    assert x.numpy().tolist() == [[5, 5, 5], [1, 2, 3]]
    with pytest.raises(lp.ShapeError, match=r"assign: .*\[2\] does not broadcast to \[2, 3\]"):
        x.assign([1, 2])
    assert x.storage.version == version + 2


def test_copies_do_not_share_storage(one_engine):
    x = one_engine.matrix(A)
    copies = [copy.copy(x), copy.deepcopy(x), x.astype("float32"), one_engine.matrix(x)]
    x.assign(0)
    assert all(same(matrix, A) for matrix in copies)


def test_zeros_clears_a_reused_buffer(engine):
    engine.matrix(np.ones(999, np.float16))
    assert same(engine.zeros(999, "float16"), np.zeros(999, np.float16))


def test_a_matrix_behaves_as_a_python_value(one_engine):
    x = one_engine.matrix(A)
    assert (len(x), x.ndim, x.size, x.nbytes) == (2, 2, 6, 24)
    assert [row.numpy().tolist() for row in x] == A.tolist()
    assert (float(x[1, 2]), int(x[1, 1]), bool(x[0, 0])) == (5.0, 4, False)
    assert np.asarray(x, np.int64).dtype == np.int64
    assert x.transpose(-1, 0).shape == x.transpose([1, 0]).shape == (3, 2)
    assert same(np.float32(2) * x, 2 * A)
    assert x not in (None, "x")


REFUSALS = [
    (lambda e, x: e.matrix([2**31]), lp.LimitError, "2147483648 does not fit int32"),
    (lambda e, x: e.matrix([2**70]), lp.DTypeError, "expected real numbers"),
    (lambda e, x: e.matrix([np.nan], "int32"), lp.LimitError, "nan does not fit int32"),
    (lambda e, x: e.matrix([1j]), lp.DTypeError, "complex128"),
    (lambda e, x: e.matrix("1"), lp.DTypeError, "expected real numbers"),
    (lambda e, x: e.matrix(None), lp.DTypeError, "expected real numbers"),
    (lambda e, x: e.matrix([[1], [1, 2]]), lp.ShapeError, "do not form an array"),
    (lambda e, x: e.matrix(np.ma.masked_equal([1, 2], 2)), lp.DTypeError, "masked"),
    (lambda e, x: e.matrix(A, "int8"), lp.DTypeError, "int8 is not supported"),
    (lambda e, x: e.zeros(2, "flaot32"), lp.DTypeError, "'flaot32' is not an element type"),
    (lambda e, x: e.zeros((2, -1)), lp.ShapeError, "zeros: .* negative"),
    (lambda e, x: e.empty((2.0, 3)), lp.DTypeError, "empty: the shape must be"),
    (lambda e, x: x.reshape(4, -1), lp.ShapeError, r"6 elements.*\[4, -1\]"),
    (lambda e, x: x.reshape(-1, -1), lp.ShapeError, "reshape"),
    (lambda e, x: x.reshape(-2, -3), lp.ShapeError, "reshape"),
    (lambda e, x: x[:0].reshape(0, -1), lp.ShapeError, "reshape"),
    (lambda e, x: x.transpose(0, 0), lp.ShapeError, "each axis"),
    (lambda e, x: x.transpose(0, 2), lp.OutOfRangeError, "axis 2"),
    (lambda e, x: x[2], lp.OutOfRangeError, "2 is out of range for axis 0"),
    (lambda e, x: x[0, -4], lp.OutOfRangeError, "-4 is out of range for axis 1"),
    (lambda e, x: x[0, 0, 0], lp.OutOfRangeError, "too many"),
    (lambda e, x: x[::0], lp.ShapeError, "step"),
    (lambda e, x: x[0.5:], lp.DTypeError, "slice takes integers"),
    (lambda e, x: x[[0, 2]], lp.OutOfRangeError, r"2 is out of range for axis 0 of \[2, 3\]"),
    (lambda e, x: x[0.5], lp.DTypeError, "or bools, not float64"),
    (lambda e, x: x[x], lp.DTypeError, "or bools, not float32"),
    (lambda e, x: x["a"], lp.DTypeError, "or bools, not str"),
    (lambda e, x: x[[True]], lp.OutOfRangeError, r"a mask of shape \[1\] does not match"),
    (lambda e, x: bool(x), lp.ShapeError, "needs one element"),
    (lambda e, x: len(x[0, 0]), lp.DTypeError, "rank 0"),
    (lambda e, x: x + "1", lp.DTypeError, "add: .*got str"),
    (lambda e, x: x + x.T, lp.ShapeError, r"add: .*\[2, 3\] and \[3, 2\]"),
    (lambda e, x: lp.ops.relu(A), lp.DTypeError, "relu: expected a Matrix, got ndarray"),
    (lambda e, x: lp.ops.relu(None), lp.DTypeError, "relu"),
    (lambda e, x: pickle.dumps(x), lp.DTypeError, "cannot be pickled"),
    (lambda e, x: x.__array__(copy=False), lp.ArgumentError, "always a copy"),
]


@pytest.mark.parametrize(("use", "error", "message"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_bad_input_is_refused_and_records_nothing(one_engine, use, error, message):
    x = one_engine.matrix(A)
    one_engine.synchronize()
    with pytest.raises(error, match=message):
        use(one_engine, x)
    assert one_engine._runtime.queue.idle
    assert same(x, A)


TOO_LARGE = {
    "zeros": lambda e: e.zeros((2**22, 2**11)),
    "empty": lambda e: e.empty((0, 2**40)),
    "upload": lambda e: e.matrix(np.broadcast_to(1.0, (2**22, 2**11))),
    "assign": lambda e: e.empty(1).assign(np.broadcast_to(1, (2**22, 2**11))),
    "result": lambda e: e.empty((2**16, 1)) + e.empty(2**16),
    "empty reshape": lambda e: e.empty(0).reshape(0, 2**62, 2**62),
    "rank": lambda e: e.empty((1,) * 33),
    "rank by index": lambda e: e.empty(1)[(None,) * 32],
    "rank by reshape": lambda e: e.empty(1).reshape((1,) * 33),
    "endless shape": lambda e: e.empty(range(10**8)),
}


@pytest.mark.parametrize("use", TOO_LARGE.values(), ids=TOO_LARGE)
def test_past_a_limit_the_refusal_takes_no_memory(engine, use):
    tracemalloc.start()
    try:
        with pytest.raises(lp.LimitError):
            use(engine)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(-70000.0, "float16"), (70000, "float16"), (1e39, "bfloat16"), (1e39, None)],
)
def test_an_upload_that_would_become_infinite_is_refused(one_engine, value, dtype):
    x = one_engine.matrix([np.inf, 65280.0], dtype)
    for upload in (lambda: one_engine.matrix([1, value], dtype), lambda: x.assign([1, value])):
        with pytest.raises(lp.LimitError, match=r"1 of 2 values, such as .* are past"):
            upload()
    assert x.tolist() == [np.inf, 65280]
