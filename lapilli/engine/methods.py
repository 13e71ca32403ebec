"""The methods that a NumPy array has too. Each calls the op of its name."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from lapilli.base.spelling import explained
from lapilli.engine import upper_layers
from lapilli.engine.operators import Operators, Other

Axes = int | Sequence[int] | None
_OTHER_NAMES = {"amax": "max", "amin": "min", "around": "round", "round_": "round"}


class Methods(Operators):
    __slots__ = ()

    @explained
    def sum(self, axis: Axes = None, keepdims: bool = False) -> Self:
        return upper_layers.sum(self, axis, keepdims)

    @explained
    def mean(self, axis: Axes = None, keepdims: bool = False) -> Self:
        return upper_layers.mean(self, axis, keepdims)

    @explained
    def prod(self, axis: Axes = None, keepdims: bool = False) -> Self:
        return upper_layers.prod(self, axis, keepdims)

    @explained
    def max(self, axis: Axes = None, keepdims: bool = False) -> Self:
        return upper_layers.max(self, axis, keepdims)

    @explained
    def min(self, axis: Axes = None, keepdims: bool = False) -> Self:
        return upper_layers.min(self, axis, keepdims)

    @explained
    def any(self, axis: Axes = None, keepdims: bool = False) -> Self:
        return upper_layers.any(self, axis, keepdims)

    @explained
    def all(self, axis: Axes = None, keepdims: bool = False) -> Self:
        return upper_layers.all(self, axis, keepdims)

    @explained
    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Self:
        return upper_layers.argmax(self, axis, keepdims)

    @explained
    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Self:
        return upper_layers.argmin(self, axis, keepdims)

    @explained
    def var(self, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0) -> Self:
        return upper_layers.var(self, axis, keepdims, ddof=ddof)

    @explained
    def std(self, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0) -> Self:
        return upper_layers.std(self, axis, keepdims, ddof=ddof)

    @explained
    def cumsum(self, axis: int | None = None) -> Self:
        return upper_layers.cumsum(self, axis)

    @explained
    def argsort(self, axis: int | None = -1, *, descending: bool = False) -> Self:
        return upper_layers.argsort(self, axis, descending=descending)

    @explained
    def clip(self, min: "Self | Other | None" = None, max: "Self | Other | None" = None) -> Self:
        return upper_layers.clip(self, min, max)

    @explained
    def round(self, decimals: int = 0) -> Self:
        return upper_layers.round(self, decimals)

    @explained
    def squeeze(self, axis: Axes = None) -> Self:
        return upper_layers.squeeze(self, axis)

    @explained
    def swapaxes(self, axis1: int, axis2: int) -> Self:
        return upper_layers.swapaxes(self, axis1, axis2)

    @explained
    def flatten(self, start_axis: int = 0, end_axis: int = -1) -> Self:
        return upper_layers.flatten(self, start_axis, end_axis)

    @explained
    def ravel(self) -> Self:
        return upper_layers.ravel(self)

    @explained
    def repeat(self, repeats: int | Sequence[int], axis: int | None = None) -> Self:
        return upper_layers.repeat(self, repeats, axis)

    @explained
    def take(self, indices: "Self | ArrayLike", axis: int | None = None) -> Self:
        return upper_layers.take(self, indices, axis)

    @explained
    def copy(self) -> Self:
        return upper_layers.copy(self)

    def nonzero(self) -> tuple[Self, ...]:
        return upper_layers.nonzero(self)

    def __array_function__(
        self,
        function: Callable[..., Any],
        types: Collection[type],
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
    ) -> Any:
        """NumPy's functions give NumPy's types, so those that would call a method get arrays."""

        def on_host(value: Any) -> Any:
            return np.asarray(value) if isinstance(value, Methods) else value

        if _OTHER_NAMES.get(function.__name__, function.__name__) in vars(Methods):
            arguments = [on_host(value) for value in arguments]
            keywords = {name: on_host(value) for name, value in keywords.items()}
        return np.empty(0).__array_function__(function, (), tuple(arguments), keywords)
