import numpy as np
from hypothesis import HealthCheck, settings


def drawing(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def numbered(shape):
    return np.arange(1, np.prod(shape, dtype=int) + 1, dtype=np.int32).reshape(shape)


def assert_same(matrix, expected):
    got, expected = matrix.numpy(), np.asarray(expected)
    assert got.shape == expected.shape
    np.testing.assert_array_equal(got, expected)


def assert_close(matrix, expected, tolerance=1e-5):
    got, expected = matrix.numpy().astype(np.float64), np.asarray(expected)
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)
