"""How a case is written down."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lapilli import ops
from lapilli.engine import dtypes
from lapilli.engine.dtypes import BOOL, INT32, Array
from lapilli.engine.layout import Layout, Spec

MARGIN = 64  # elements of NaN around each input, so that a stray read shows


@dataclass(frozen=True)
class Input:
    """A matrix of a case: uniform from `low` to `high`, unless `values` gives the elements.

    `view` is how it lies in memory: "" (contiguous), "transposed" (the last two axes swapped),
    "sliced" (every other element of the last axis, backwards) or "offset" (from an odd element).
    """

    shape: tuple[int, ...]
    dtype: str = "float32"
    view: str = ""
    low: float = -2.0
    high: float = 2.0
    values: Sequence[Any] | None = None

    def __str__(self) -> str:
        return f"{self.dtype}[{'x'.join(map(str, self.shape))}]{self.view[:1]}"

    def array(self, random: np.random.Generator) -> Array:
        dtype = dtypes.resolve(self.dtype, "case")
        if self.values is not None:
            return np.array(self.values, np.float64).astype(dtype).reshape(self.shape)
        drawn = np.asarray(random.uniform(self.low, self.high, self.shape))
        if dtype == BOOL:
            return np.asarray(drawn > 0)
        return np.asarray(np.floor(drawn) if dtype == INT32 else drawn).astype(dtype)

    @property
    def layout(self) -> Layout:
        spec = Spec(self.shape, self.dtype)
        shape = list(spec.shape)
        if self.view == "transposed":
            shape[-2:] = shape[-1], shape[-2]
            return Layout.dense(tuple(shape), spec.dtype, MARGIN).move_last(-2)
        if self.view == "sliced":
            shape[-1] *= 2
            return Layout.dense(tuple(shape), spec.dtype, MARGIN).select(np.s_[..., ::-2])
        return Layout.dense(spec.shape, spec.dtype, MARGIN + (self.view == "offset"))


def poisoned(layout: Layout) -> Array:
    """A flat array that holds `layout` with room to spare, with every bit set."""
    count = layout.span[1] + MARGIN
    return np.full(count * layout.dtype.itemsize, 0xFF, np.uint8).view(layout.dtype)


def guarded(spec: Spec) -> Layout:
    return Layout.dense(spec.shape, spec.dtype, MARGIN)


class Case:
    """`op(*arguments, **keywords)`, with an `Input` for each matrix.

    `op` is a name in `lapilli.ops`, or any name if `call` gives the function. It must record
    exactly one op. `choices` asks for a lowering that would not be offered at these sizes.
    """

    def __init__(
        self,
        op: str,
        *arguments: Any,
        call: Callable[..., Any] | None = None,
        choices: Mapping[str, str] | None = None,
        **keywords: Any,
    ) -> None:
        self.op = op
        self.call: Callable[..., Any] = call or getattr(ops, op)
        self.arguments = arguments
        self.keywords = keywords
        self.choices = choices or {}

    def __str__(self) -> str:
        def text(value: Any) -> str:
            return "+".join(map(text, value)) if isinstance(value, list | tuple) else str(value)

        keywords = [
            f"{name}={text(value)}" for name, value in {**self.keywords, **self.choices}.items()
        ]
        return "-".join([self.op, *map(text, self.arguments), *keywords])

    def fill(self, make: Callable[[Input, Array], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments and keywords, with `make(input, its seeded values)` for each `Input`."""
        random = np.random.default_rng(zlib.crc32(str(self).encode()))
        return self.substitute(lambda wanted: make(wanted, wanted.array(random)))

    def substitute(self, make: Callable[[Input], Any]) -> tuple[list[Any], dict[str, Any]]:
        def filled(value: Any) -> Any:
            if isinstance(value, list):
                return [filled(item) for item in value]
            return make(value) if isinstance(value, Input) else value

        return filled(list(self.arguments)), {k: filled(v) for k, v in self.keywords.items()}
