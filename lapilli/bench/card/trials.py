"""The ops that the card is tried on, at the sizes of real models."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lapilli import Engine, Matrix, Spec, ops
from lapilli.bench.timing import Work
from lapilli.engine.call import Matrices, Request, diverted, layouts
from lapilli.engine.contract import excess
from lapilli.engine.engine import core_of
from lapilli.engine.layout import Shape

_ALL = np.s_[:]


class Ready(NamedTuple):
    """A trial with its data on the device."""

    work: Work
    is_right: Callable[[], bool]
    in_pytorch: Callable[[Any], Work] | None  # given a `Peer`


@dataclass(frozen=True)
class Trial:
    name: str
    dtype: str
    flops: float
    nbytes: int  # the least that must move: each input and output once
    prepare: Callable[[Engine], Ready]


@dataclass(frozen=True)
class _Call:
    op: str
    shapes: Sequence[Shape]
    flops: float
    samples: Sequence[Any]  # a part of each input, and last the part of the result that they give
    keywords: Mapping[str, Any] = field(default_factory=dict)

    def trial(self, name: str, dtype: str, result: Shape | None = None) -> Trial:
        nbytes = sum(
            Spec(shape, dtype).nbytes for shape in (*self.shapes, result or self.shapes[0])
        )
        return Trial(name, dtype, self.flops, nbytes, partial(self._prepare, dtype))

    def _prepare(self, dtype: str, engine: Engine) -> Ready:
        random = np.random.default_rng(0)
        arrays = [random.standard_normal(shape, np.float32).astype(dtype) for shape in self.shapes]
        work = partial(getattr(ops, self.op), *map(engine.matrix, arrays), **self.keywords)
        return Ready(
            work,
            partial(self._is_right, work, arrays),
            lambda peer: peer.op(self.op, arrays, self.keywords),
        )

    def _is_right(self, work: Callable[[], Matrix], arrays: Sequence[Any]) -> bool:
        """The timed call itself, held to its contract on a sample: all of it would take minutes."""
        requests: list[Request] = []

        def note(request: Request) -> Matrices:
            requests.append(request)
            return (None,)

        with diverted(note):
            work()
        (engine, op, inputs, attributes, scalars, _), result = requests[0], work().numpy()
        with core_of(engine).using("bench"):
            recipe = core_of(engine).planner.recipe(op, layouts(inputs), attributes)
        parts = [array[sample] for array, sample in zip(arrays, self.samples, strict=False)]
        parts += [None] * (len(inputs) - len(parts))
        (expected,) = op.contract.expect(parts, {**attributes, **scalars}, recipe.arithmetic)
        assert expected is not None
        return bool(
            excess(result[self.samples[-1]], expected).max() <= 1 and np.isfinite(result).all()
        )


def _label(*sizes: int) -> str:
    return "x".join(map(str, sizes))


def _linear(dtype: str, m: int, k: int, n: int) -> Trial:
    rows, columns = np.s_[:: 1 + m // 31], np.s_[:: 1 + n // 509]
    call = _Call("linear", [(m, k), (n, k)], 2.0 * m * k * n, [rows, columns, (rows, columns)])
    return call.trial(f"linear {_label(m, k, n)}", dtype, (m, n))


def _attention(dtype: str, q: Shape, k: Shape, *, causal: bool = False) -> Trial:
    heads, head = np.s_[-1:, -(q[1] // k[1]) :], np.s_[-1:, -1:]
    flops = (2.0 if causal else 4.0) * math.prod(q) * k[2]
    call = _Call("attention", [q, k, k], flops, [heads, head, head, heads], {"causal": causal})
    more = ", causal" if causal else "" if q == k else f" on {_label(*k[1:3])} keys"
    return call.trial(f"attention {_label(*q)}{more}", dtype)


def _conv(dtype: str, x: Shape, filters: int, size: int) -> Trial:
    flops, last = 2.0 * math.prod(x) * filters * size**2, np.s_[-1:]
    call = _Call(
        "conv2d",
        [x, (filters, x[1], size, size)],
        flops,
        [last, _ALL, last],
        {"padding": size // 2},
    )
    return call.trial(
        f"conv2d {_label(size, size)} {_label(*x)} to {filters}", dtype, (x[0], filters, *x[2:])
    )


def _rows(op: str, dtype: str, x: Shape, vectors: int) -> Trial:
    rows = np.s_[:: 1 + x[0] // 61]
    call = _Call(op, [x, *[x[1:]] * vectors], 0, [rows, *[_ALL] * vectors, rows])
    return call.trial(f"{op} {_label(*x)}", dtype)


def op_trials(batch: int) -> Iterator[Trial]:
    """The most telling first. `batch` is 32 for a large card, whose caches they must outgrow."""
    half, few = "float16", max(1, batch // 8)
    yield _linear(half, 128 * batch, 4096, 4096)
    yield _linear(half, 1, 4096, 4096 * min(batch, 7))
    yield _attention(half, *[(few, 16, 2048, 64)] * 2)
    yield _conv(half, (batch, 128, 28, 28), 128, 3)
    yield _rows("layer_norm", half, (512 * batch, 4096), 2)
    yield _linear("float32", 128 * batch, 4096, 4096)
    yield _linear("bfloat16", 128 * batch, 4096, 4096)
    yield _linear(half, 512, 768, 3072)
    yield _attention(half, *[(few, 8, 2048, 128)] * 2, causal=True)
    yield _attention(half, (2 * few, 32, 1, 128), (2 * few, 8, 4096, 128))
    yield _attention("float32", *[(few, 16, 1024, 64)] * 2)
    yield _conv(half, (batch, 256, 56, 56), 64, 1)
    yield _conv("float32", (batch, 128, 28, 28), 128, 3)
    yield _rows("rms_norm", half, (512 * batch, 4096), 1)
    yield _rows("softmax", "float32", (1024 * batch, 1024), 0)
