"""The ops that `lapilli bench` times and `lapilli tune` tunes by default."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from lapilli import Engine, Matrix, ops
from lapilli.bench import baselines
from lapilli.bench.timing import Work

MULTIPLY_ADD, COPY = "multiply-add limit", "copy limit"
LINEAR = "linear 512x768x768"
_PLAIN = "one invocation per output"
_GROUP_NORM = "group_norm 2x320x32x32"


@dataclass(frozen=True)
class Row:
    """`nbytes` is the least that must move: each input and output once."""

    name: str
    work: Work
    flops: float
    nbytes: int
    baseline: str | None = None


class _Maker:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._random = np.random.default_rng(0)

    def __call__(self, *shape: int, dtype: str = "float32") -> Matrix:
        return self._engine.matrix(self._random.standard_normal(shape, np.float32), dtype)


def limit_rows(engine: Engine) -> list[Row]:
    """Large enough on a GPU to fill it, and to leave its caches behind."""
    groups, rounds, elements = (64, 128, 2**21) if engine.device.is_software else (4096, 32, 2**26)
    elements = min(
        elements, engine.device.limits.memory_bytes // 64, engine.device.limits.storage_range // 4
    )
    factors = engine.matrix(np.full(baselines.LANES, -1e-4))
    arithmetic = partial(baselines.multiply_add, factors, groups, rounds)
    flops = baselines.multiply_add_flops(groups, rounds)
    return [Row(MULTIPLY_ADD, arithmetic, flops, 0), _copy(COPY, engine.zeros(elements))]


def op_rows(engine: Engine) -> list[Row]:
    make = _Maker(engine)
    return [*_product_rows(make), *_norm_rows(make)]


def _copy(name: str, x: Matrix) -> Row:
    return Row(name, partial(x.astype, x.dtype), 0, 2 * 4 * x.size)


def _product_rows(make: _Maker) -> list[Row]:
    def product(
        name: str, op: Callable[..., object], x: Matrix, weight: Matrix, baseline: str | None
    ) -> Row:
        (m, k), n = x.shape, weight.shape[0]
        nbytes = (m * k + n * k + m * n) * x.dtype.itemsize
        return Row(name, partial(op, x, weight), 2.0 * m * n * k, nbytes, baseline)

    x, weight, grad = make(512, 768), make(768, 768), make(512, 768)
    backward = partial(ops.linear_backward, grad=grad)
    image, filters = make(1, 64, 56, 56), make(64, 64, 3, 3)
    q, k, v = (make(1, 12, 1024, 64) for _ in range(3))
    return [
        product(_PLAIN, baselines.plain_linear, x, weight, None),
        product(LINEAR, ops.linear, x, weight, _PLAIN),
        product("linear 511x769x767", ops.linear, make(511, 769), make(767, 769), LINEAR),
        product(
            "linear float16", ops.linear, x.astype("float16"), weight.astype("float16"), LINEAR
        ),
        product("linear transposed", ops.linear, make(768, 512).T, weight.T, LINEAR),
        product(
            "linear dx", partial(backward, output_mask=(True, False, False)), x, weight, LINEAR
        ),
        product(
            "linear dweight", partial(backward, output_mask=(False, True, False)), x, weight, LINEAR
        ),
        product("linear 5120x768x768", ops.linear, make(5120, 768), weight, LINEAR),
        product("linear 1x768x3072", ops.linear, make(1, 768), make(3072, 768), None),
        Row(
            "conv2d 3x3 64x56x56",
            partial(ops.conv2d, image, filters, padding=1),
            2.0 * image.size * 64 * 9,
            4 * (2 * image.size + filters.size),
            LINEAR,
        ),
        Row(
            "attention 12x1024x64",
            partial(ops.attention, q, k, v),
            4.0 * q.size * 1024,
            16 * q.size,
            LINEAR,
        ),
    ]


def _norm_rows(make: _Maker) -> list[Row]:
    x, weight, bias = make(2048, 768), make(768), make(768)
    image, scale, shift = make(2, 320, 32, 32), make(320), make(320)
    _, mean, rstd = ops.group_norm_with_stats(image, 32, scale, shift)
    backward = partial(ops.group_norm_backward, image, 32, scale, make(*image.shape), mean, rstd)
    wide, deep = _copy("copy 2048x768", x), _copy("copy 2x320x32x32", image)
    group_norm = partial(ops.group_norm, image, 32, scale, shift)
    return [
        wide,
        Row(
            "layer_norm 2048x768",
            partial(ops.layer_norm, x, weight, bias),
            0,
            wide.nbytes,
            wide.name,
        ),
        Row("rms_norm 2048x768", partial(ops.rms_norm, x, weight), 0, wide.nbytes, wide.name),
        Row("softmax 2048x768", partial(ops.softmax, x), 0, wide.nbytes, wide.name),
        deep,
        Row(_GROUP_NORM, group_norm, 0, deep.nbytes, deep.name),
        Row("group_norm_backward", backward, 0, 12 * image.size, _GROUP_NORM),
    ]
