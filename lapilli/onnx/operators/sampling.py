"""Operators that sample: at places in an image, in frequency, or at random."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from lapilli import ops
from lapilli.base.errors import ShapeError, UnsupportedError
from lapilli.engine.dtypes import FLOAT32, Array
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.frontend.graph import Call
from lapilli.frontend.values import Data, cast, number
from lapilli.onnx.operators.registry import Signature, operator

_FILTERS = {"linear": "bilinear", "cubic": "bicubic"}


@operator("GridSample", note="Images only, not volumes")
def grid_sample(
    x: Matrix, grid: Matrix, *, align_corners: int, mode: str, padding_mode: str
) -> Matrix:
    if x.ndim != 4:
        raise UnsupportedError(f"it samples images [N, C, H, W], and {list(x.shape)} is none")
    return ops.grid_sample(x, grid, _FILTERS.get(mode, mode), padding_mode, bool(align_corners))


@operator("STFT", host=("frame_step", "frame_length"))
def short_time_transform(
    signal: Matrix,
    frame_step: Array,
    window: Matrix | None = None,
    frame_length: Array | None = None,
    *,
    onesided: int,
) -> Matrix:
    """A convolution with each frequency's cosine and sine."""
    signal = signal[..., None] if signal.ndim == 2 else signal
    if signal.ndim != 3 or signal.shape[2] not in (1, 2):
        raise ShapeError(f"the signal {list(signal.shape)} must be [batch, length, 1 or 2]")
    usual = signal.shape[1] if window is None else window.size
    length = usual if frame_length is None else number(frame_length, "frame_length")
    bins = length // 2 + 1 if onesided else length
    basis = values.beside(signal, _waves(bins, length)[:, : signal.shape[2]])
    basis = basis if window is None else basis * cast(window, FLOAT32)
    sums = ops.conv1d(cast(signal, FLOAT32).mT, basis, stride=number(frame_step, "frame_step"))
    return sums.mT.reshape(len(signal), -1, bins, 2)


@functools.lru_cache(maxsize=2)
def _waves(bins: int, length: int) -> Array:
    """`[bins * 2, 2, length]`: from a real and an imaginary part, to those of each bin."""
    values.check_folded((bins, 4, length))
    angles = 2 * np.pi / length * (np.outer(np.arange(bins), np.arange(length)) % length)
    cos, sin = np.cos(angles).round(14), np.sin(angles).round(14)
    waves = np.array([[cos, sin], [-sin, cos]], np.float32) + np.float32(0)
    return waves.transpose(2, 0, 1, 3).reshape(2 * bins, 2, length)


def _drawn_type(node: Signature) -> int:
    return int(node.attributes.get("dtype") or (*node.types, TensorProto.FLOAT)[0])


_RANDOM: dict[str, Any] = {
    "result_type": _drawn_type,
    "ignores": ("dtype",),
    "note": "Lapilli's own numbers; with a seed, the same in every run",
}


def _settings(x: Data | None, shape: Sequence[int], seed: float | None) -> dict[str, Any]:
    bits = None if seed is None else int(np.float32(seed).view(np.uint32))
    return {"size": tuple(shape) if x is None else x.shape, "seed": bits}


@operator("RandomNormal", **_RANDOM)
@operator("RandomNormalLike", **_RANDOM)
def normal(
    x: Data | None = None,
    *,
    mean: float,
    scale: float,
    call: Call,
    shape: Sequence[int] = (),
    seed: float | None = None,
) -> Matrix:
    return ops.random.normal(mean, scale, engine=call.engine, **_settings(x, shape, seed))


@operator("RandomUniform", **_RANDOM)
@operator("RandomUniformLike", **_RANDOM)
def uniform(
    x: Data | None = None,
    *,
    low: float,
    high: float,
    call: Call,
    shape: Sequence[int] = (),
    seed: float | None = None,
) -> Matrix:
    return ops.random.uniform(low, high, engine=call.engine, **_settings(x, shape, seed))
