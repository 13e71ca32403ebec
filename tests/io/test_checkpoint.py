"""safetensors files as a lazy checkpoint, against the safetensors package."""

import contextlib
import random

import numpy as np
import pytest
import safetensors.numpy

import lapilli as lp
from lapilli.io.checkpoint import open_safetensors

TENSORS = {
    "table": np.arange(24, dtype=np.float16).reshape(6, 4),
    "filters": np.arange(24, dtype=np.float64).reshape(2, 3, 2, 2),
    "ids": np.arange(5),
    "count": np.array(7),
    "nothing": np.zeros((0, 3), np.float32),
    "flags": np.array([True, False, True]),
}


def test_every_tensor_and_any_rows_are_the_saved_ones(tmp_path):
    safetensors.numpy.save_file(TENSORS, path := tmp_path / "m.safetensors", {"format": "np"})
    checkpoint = open_safetensors([path], "m")
    assert set(checkpoint) == set(TENSORS)
    for name, array in TENSORS.items():
        np.testing.assert_array_equal(checkpoint[name].read(), array, strict=True)
    shuffled = checkpoint["table"].rows(1, 4).reordered(np.array([3, 1, 2, 0]))
    assert np.array_equal(shuffled.rows(1, 2).read(), TENSORS["table"][[2, 3]])
    assert checkpoint["ids"].rows(1, 2).read().tolist() == [1, 2]
    with pytest.raises(lp.FormatError, match="two tensors for"):
        open_safetensors([path, path], "m")


def test_a_spoiled_file_is_refused_or_read_as_the_package_reads_it(tmp_path):
    whole, draw, refused = safetensors.numpy.save(TENSORS), random.Random(0), 0
    for trial in range(600):
        data = bytearray(whole[: draw.randrange(len(whole))] if trial % 10 == 0 else whole)
        if data:
            data[draw.randrange(len(data))] = draw.choice(b'0123459-.",:[]{}\xff\0FI')
        (path := tmp_path / "m.safetensors").write_bytes(data)
        refused += 1
        with contextlib.suppress(lp.FormatError, lp.UnsupportedError):
            ours = {name: tensor.read() for name, tensor in open_safetensors([path], "m").items()}
            refused -= 1
            np.testing.assert_equal(ours, safetensors.numpy.load(bytes(data)))
    assert 300 < refused < 600
