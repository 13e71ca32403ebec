"""The ops that only move memory, each beside a copy of as many bytes."""

import operator
from collections.abc import Iterator
from functools import partial

import numpy as np

from lapilli import Engine, Matrix, ops
from lapilli.bench.rows import Row
from lapilli.bench.timing import Work

_UNARY = "abs sign square rsqrt floor round sin tan arctan arcsinh erf log1p expm1 softplus"
_REDUCTIONS = "min argmin prod any var logsumexp"


def memory_rows(engine: Engine) -> list[Row]:
    """A row's bytes are those of its inputs and its result, once each."""
    rows, copies = [], {}
    for name, work, nbytes in _works(engine, 2048 if engine.device.is_software else 16384):
        baseline = f"copy of {nbytes / 2**20:.3g} MiB"
        if baseline not in copies:
            copies[baseline] = Row(baseline, engine.zeros(nbytes // 32 * 4).copy, 0, nbytes)
        rows.append(Row(name, work, 0, nbytes, baseline))
    return [*rows, *copies.values()]


def _works(engine: Engine, height: int) -> Iterator[tuple[str, Work, int]]:
    x, y, target = (ops.random.normal(size=(height, 1024), seed=n, engine=engine) for n in range(3))
    size, mask, whole = x.nbytes, x > 0, (x * 99).astype("int32")
    order = engine.matrix(np.random.default_rng(0).permutation(height))
    shuffled, labels = ops.argsort(y), order % 1024
    images, heads = x.reshape(-1, 16, 64, 128), x.reshape(-1, 32, 256, 128)
    grid = ops.random.uniform(-1, 1, (len(images), 64, 128, 2), seed=0, engine=engine)

    def row(name: str, work: Work, *read: Matrix) -> tuple[str, Work, int]:
        result = work()
        written = result.nbytes if isinstance(result, Matrix) and result.size > height else 0
        return name, work, written + sum(matrix.nbytes for matrix in read)

    yield row("full", partial(ops.full_like, x, 2))
    yield row("arange", partial(engine.arange, x.size))
    yield row("eye", partial(engine.eye, height, 1024))
    for draw in (ops.random.uniform, ops.random.normal):
        yield row(draw.__name__, partial(draw, size=x.shape, engine=engine))
    for name in [*_UNARY.split(), "leaky_relu", "isnan", "isfinite", *_REDUCTIONS.split()]:
        axis = [-1] * (name in _REDUCTIONS.split())
        yield row(name, partial(getattr(ops, name), x, *axis), x)
    for name in ("maximum", "arctan2", "floor_divide", "remainder"):
        yield row(name, partial(getattr(ops, name), x, y), x, y)
    yield row("bitwise_and", partial(operator.and_, whole, 7), whole)
    yield row("clip", partial(ops.clip, x, -1, 1), x)
    yield row("cross_entropy", partial(ops.cross_entropy, x, labels), x)
    for name in ("log_softmax", "normalize", "tril", "flatten"):
        yield row(name, partial(getattr(ops, name), x), x)
    for along, name in ((1, "rows"), (0, "columns"), (None, "all")):
        yield row(f"cumsum of {name}", partial(ops.cumsum, x, along), x)
    yield row("stack", partial(ops.stack, [x, y]), x, y)
    yield row("roll", partial(ops.roll, x, (3, 5), (0, 1)), x)
    yield row("repeat", partial(ops.repeat, x, 2, 0), x)
    yield row("tile", partial(ops.tile, x, 2), x)
    yield row("pad", partial(ops.pad, x, ((0, 0), (2, 2)), "reflect"), x)
    yield row("x[rows]", partial(operator.getitem, x, order), x)
    yield row("take_along_axis", partial(ops.take_along_axis, x, shuffled), x, shuffled)
    yield row("one_hot", partial(ops.one_hot, labels, 1024))
    yield "x[rows] = y", partial(operator.setitem, target, order, y), 2 * size
    yield "x[mask] = 0", partial(operator.setitem, target, mask, engine.zeros(())), size + mask.size
    yield row("rope", partial(ops.rope, heads, engine.arange(256)), x)
    for mode in ("nearest", "bilinear"):
        yield row(f"interpolate {mode}", partial(ops.interpolate, images, None, 2, mode), x)
    yield row("grid_sample", partial(ops.grid_sample, images, grid), x, grid)
