"""How a Matrix prints, warns, corrects a guess, and meets other libraries."""

import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import lapilli as lp
from lapilli import ops
from tests.api.helpers import assert_same, numbered

A = numbered((2, 3)).astype(np.float32)


def test_a_matrix_prints_as_an_array(one_engine):
    x = one_engine.matrix(A)
    assert repr(x) == "Matrix([[1., 2., 3.],\n        [4., 5., 6.]], dtype=float32)"
    assert (str(x), f"{x}", str(x.astype(lp.bfloat16))) == (str(A),) * 3
    assert (f"{x.sum():.2f}", f"{x[0]:.1f}", f"{x.argmax():03d}") == (
        "21.00",
        "[1.0 2.0 3.0]",
        "005",
    )
    assert (x[1, 1].item(), x.tolist(), repr(x[:0])) == (5.0, A.tolist(), "Matrix(float32[0, 3])")


@pytest.mark.parametrize("shape", [(2000,), (3, 700, 900)])
def test_a_large_matrix_shows_its_corners_and_records_no_op(one_engine, shape):
    array = numbered(shape)
    x = one_engine.matrix(array)
    with one_engine.record() as trace:
        assert (str(x), str(x.T)) == (str(array), str(array.T))
    assert not trace.ops


def test_printing_reads_nothing_in_a_capture_or_from_a_closed_engine(binding):
    with lp.Engine(binding=binding) as engine:
        weight = engine.matrix(A)
        shown = lp.capture(lambda x: (repr(x + 1), str(weight), f"{x:.2f}"))(weight)
    assert {*shown, repr(weight)} == {"Matrix(float32[2, 3])"}


@pytest.mark.parametrize(
    "use",
    [
        *(np.mean, np.sum, np.max, np.amin, np.prod, np.any, np.std, np.argmax, np.cumsum),
        *(np.argsort, np.squeeze, np.round, np.ravel, np.copy),
        lambda x: np.mean(a=x, axis=0, dtype=np.float64),
        lambda x: np.clip(x, 2, 4),
        lambda x: np.take(x, [1], 0),
        lambda x: np.split(x, 2)[1],
        lambda x: np.concatenate([x, x]),
        lambda x: np.reshape(x, 6),
    ],
)
def test_numpys_functions_give_numpys_types(one_engine, use):
    got, expected = use(one_engine.matrix(A)), use(A)
    assert (type(got), got.dtype) == (type(expected), expected.dtype)
    assert np.array_equal(got, expected)


def test_numpys_functions_that_need_no_values_read_none(one_engine):
    shape, y = lp.capture(lambda x: (np.shape(x), np.transpose(x)))(one_engine.matrix(A))
    assert shape == A.shape
    assert_same(y, A.T)


GUESSES = [
    (lambda x: ops.clamp(x), AttributeError, "use ops.clip"),
    (lambda x: x.backward(), AttributeError, "use lp.grad"),
    (lambda x: x.detach(), AttributeError, "use lp.stop_gradient"),
    (lambda x: ops.gather(x), AttributeError, "use ops.take, ops.take_along_axis"),
    (lambda x: ops.norm(x), TypeError, "not a function; use ops.normalize"),
    (lambda x: ops.sofmax(x), AttributeError, "did you mean softmax"),
    (lambda x: ops.random.randn(3), AttributeError, "use ops.random.normal"),
    (lambda x: ops.softmax(x, dim=0), TypeError, "softmax: has no argument dim; use axis="),
    (lambda x: x.sum(0, keepdim=True), TypeError, "use keepdims="),
    (lambda x: x.std(unbiased=False), TypeError, "use ddof="),
    (lambda x: ops.exp(x, out=x), TypeError, r"write out\[...\] = result"),
    (lambda x: ops.relu(x, slope=1), TypeError, "it takes x$"),
    (lambda x: x.permute(1, 0), AttributeError, r"x.transpose\(axes\)"),
    (lambda x: x.exp(), AttributeError, "use ops.exp"),
    (lambda x: x.add_(1), AttributeError, r"write x\[...\] = ops.add"),
    (lambda x: x[None].transpose(0, 1), ValueError, "swapaxes exchanges two"),
    (lambda x: x.to("float16"), TypeError, "astype changes the type"),
    (lambda x: lp.array([1]), AttributeError, "use lp.matrix"),
    (lambda x: lp.zeros(1), AttributeError, "use ops.zeros"),
    (lambda x: lp.engine(), TypeError, "use lp.Engine"),
]


@pytest.mark.parametrize(("guess", "error", "message"), GUESSES, ids=[g[2] for g in GUESSES])
def test_a_near_miss_names_our_spelling(one_engine, guess, error, message):
    with pytest.raises(error, match=message):
        guess(one_engine.matrix(A))


def test_every_op_can_be_pickled_by_name():
    functions = [getattr(ops, name) for name in ops.__all__ if name != "random"]
    assert pickle.loads(pickle.dumps(functions)) == functions


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16", "int32", "bool"])
def test_tensors_travel_to_and_from_pytorch(one_engine, name):
    tensor = torch.tensor(A - 1).to(getattr(torch, name)).T
    given = torch.nn.Parameter(tensor) if tensor.is_floating_point() else tensor
    for x in (one_engine.matrix(given), lp.from_dlpack(tensor, engine=one_engine)):
        assert x.dtype.name == name
        back = torch.from_dlpack(x[::-1])
        assert back.dtype == tensor.dtype
        assert torch.equal(back, tensor.flip(0))


def test_dlpack_serves_numpy_and_refuses_to_share(one_engine):
    x = lp.from_dlpack(A, engine=one_engine)
    assert np.array_equal(np.from_dlpack(x), A)
    with pytest.raises(BufferError, match="only as a copy"):
        x.__dlpack__(copy=False)
    with pytest.raises(lp.DTypeError, match="from_dlpack: this list"):
        lp.from_dlpack([1], engine=one_engine)


def test_a_matrix_moves_between_engines(one_engine):
    x = one_engine.matrix(A, lp.bfloat16).T
    assert x.to(one_engine) is x
    with lp.Engine(binding="direct") as other:
        assert x.to(other).engine is other
        assert_same(x.to(other), A.T.astype(ml_dtypes.bfloat16))


def test_safetensors_files_go_both_ways(one_engine, tmp_path):
    path = tmp_path / "weights.safetensors"
    tensors = {"w": torch.tensor(A).bfloat16(), "n": torch.tensor(7), "none": torch.zeros(0, 2)}
    save_file(tensors | {"mask": torch.tensor(A) > 2}, path)
    matrices = lp.load(path, engine=one_engine)
    lp.save(str(path), {**matrices, "w": matrices["w"].T, "array": A.astype(">f4").T})
    back = load_file(path)
    assert torch.equal(back["w"], tensors["w"].T)
    assert (back["n"].dtype, back["n"].shape, back["none"].shape) == (torch.int32, (), (0, 2))
    assert (back["mask"].tolist(), back["array"].tolist()) == ((A > 2).tolist(), A.T.tolist())


def test_a_bad_safetensors_file_is_named(one_engine, tmp_path):
    path = tmp_path / "weights.safetensors"
    for tensor, error, message in [
        (torch.tensor([2**40]), lp.LimitError, "w in .* does not fit int32"),
        (torch.ones(2).to(torch.float8_e4m3fn), lp.UnsupportedError, "w in .* stored as F8_E4M3"),
    ]:
        save_file({"w": tensor}, path)
        with pytest.raises(error, match=message):
            lp.load(path, engine=one_engine)
    whole = path.read_bytes()
    with pytest.raises(lp.DTypeError, match="save: w: expected real numbers"):
        lp.save(path, {"w": "text"})
    assert path.read_bytes() == whole
    path.write_bytes(whole[:-1])
    with pytest.raises(lp.FormatError, match="cut or damaged"):
        lp.load(path, engine=one_engine)
