"""Random numbers. They depend on the seed and each element's index alone, never on the device."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from lapilli.base.spelling import advice, explained
from lapilli.engine import dtypes
from lapilli.engine.call import apply
from lapilli.engine.contract import Op
from lapilli.engine.engine import Engine, engine_or_default
from lapilli.engine.layout import as_shape
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments
from lapilli.ops.make.generate import NORMAL, UNIFORM

__all__ = ["normal", "uniform"]


@explained
def uniform(
    low: float = 0.0,
    high: float = 1.0,
    size: int | Sequence[int] = (),
    *,
    dtype: DTypeLike = "float32",
    seed: int | None = None,
    engine: Engine | None = None,
) -> Matrix:
    """Draw uniform random numbers from `low` up to, but not including, `high`.

    A `seed` (0 to 2^64 - 1) gives the same numbers on every device, apart from rounding. Without
    one, each call and each replay draws a new seed, which a trace records.

    >>> ops.random.uniform(-1, 1, (3, 4), seed=7)
    """
    low = arguments.real(low, "uniform", "low")
    numbers = {"low": low, "high": arguments.real(high, "uniform", "high", low)}
    arguments.real(high - low, "uniform", "high - low")
    return _draw(UNIFORM, numbers, size, dtype, seed, engine)


@explained
def normal(
    loc: float = 0.0,
    scale: float = 1.0,
    size: int | Sequence[int] = (),
    *,
    dtype: DTypeLike = "float32",
    seed: int | None = None,
    engine: Engine | None = None,
) -> Matrix:
    """Draw normal random numbers with the mean `loc` and the standard deviation `scale`.

    None lies more than 5.8 deviations from the mean. `seed` works as in `uniform`.
    """
    numbers = {
        "loc": arguments.real(loc, "normal", "loc"),
        "scale": arguments.real(scale, "normal", "scale", 0),
    }
    return _draw(NORMAL, numbers, size, dtype, seed, engine)


def _draw(op: Op, numbers: Any, size: Any, dtype: Any, seed: Any, engine: Any) -> Matrix:
    name = op.contract.name
    attributes = {"shape": as_shape(size, name), "dtype": dtypes.resolve(dtype, name).name}
    scalars, engine = {"seed": arguments.seed(seed, name)}, engine_or_default(engine, name)
    return apply(op, (), attributes | numbers, scalars, engine=engine)[0]


def __getattr__(name: str) -> Any:
    raise AttributeError(f"ops.random has no attribute {name!r}{advice(name, __all__)}")
