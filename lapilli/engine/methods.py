"""`Matrix`'s operators, and the methods that a NumPy array has too. Each calls an op."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from lapilli.base.spelling import explained
from lapilli.engine import upper_layers
from lapilli.engine.dtypes import Array

Other: TypeAlias = float | Array
Axes = int | Sequence[int] | None
_OTHER_NAMES = {"amax": "max", "amin": "min", "around": "round", "round_": "round"}


class Methods:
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

    def _update(self, symbol: str, name: str, other: "Self | Other") -> Self:
        upper_layers.update(symbol, name, self, other)
        return self

    def __neg__(self) -> Self:
        return upper_layers.elementwise("negative", self)

    def __pos__(self) -> Self:
        return upper_layers.copy(self)

    def __abs__(self) -> Self:
        return upper_layers.elementwise("absolute", self)

    def __invert__(self) -> Self:
        return upper_layers.invert(self)

    def __matmul__(self, other: "Self | Array") -> Self:
        return upper_layers.matmul(self, other)

    def __rmatmul__(self, other: Array) -> Self:
        return upper_layers.matmul(other, self)

    def __imatmul__(self, other: "Self | Array") -> Self:
        upper_layers.store_result("@", self, self @ other)
        return self

    def __add__(self, other: "Self | Other") -> Self:
        return upper_layers.elementwise("add", self, other)

    def __radd__(self, other: Other) -> Self:
        return upper_layers.elementwise("add", other, self)

    def __iadd__(self, other: "Self | Other") -> Self:
        return self._update("+", "add", other)

    def __sub__(self, other: "Self | Other") -> Self:
        return upper_layers.elementwise("subtract", self, other)

    def __rsub__(self, other: Other) -> Self:
        return upper_layers.elementwise("subtract", other, self)

    def __isub__(self, other: "Self | Other") -> Self:
        return self._update("-", "subtract", other)

    def __mul__(self, other: "Self | Other") -> Self:
        return upper_layers.elementwise("multiply", self, other)

    def __rmul__(self, other: Other) -> Self:
        return upper_layers.elementwise("multiply", other, self)

    def __imul__(self, other: "Self | Other") -> Self:
        return self._update("*", "multiply", other)

    def __truediv__(self, other: "Self | Other") -> Self:
        return upper_layers.elementwise("divide", self, other)

    def __rtruediv__(self, other: Other) -> Self:
        return upper_layers.elementwise("divide", other, self)

    def __itruediv__(self, other: "Self | Other") -> Self:
        return self._update("/", "divide", other)

    def __floordiv__(self, other: "Self | Other") -> Self:
        return upper_layers.elementwise("floor_divide", self, other)

    def __rfloordiv__(self, other: Other) -> Self:
        return upper_layers.elementwise("floor_divide", other, self)

    def __ifloordiv__(self, other: "Self | Other") -> Self:
        return self._update("//", "floor_divide", other)

    def __mod__(self, other: "Self | Other") -> Self:
        return upper_layers.elementwise("remainder", self, other)

    def __rmod__(self, other: Other) -> Self:
        return upper_layers.elementwise("remainder", other, self)

    def __imod__(self, other: "Self | Other") -> Self:
        return self._update("%", "remainder", other)

    def __pow__(self, other: "Self | Other") -> Self:
        return upper_layers.elementwise("power", self, other)

    def __rpow__(self, other: Other) -> Self:
        return upper_layers.elementwise("power", other, self)

    def __ipow__(self, other: "Self | Other") -> Self:
        return self._update("**", "power", other)

    def __and__(self, other: "Self | Other") -> Self:
        return upper_layers.elementwise("bitwise_and", self, other)

    def __rand__(self, other: Other) -> Self:
        return upper_layers.elementwise("bitwise_and", other, self)

    def __iand__(self, other: "Self | Other") -> Self:
        return self._update("&", "bitwise_and", other)

    def __or__(self, other: "Self | Other") -> Self:
        return upper_layers.elementwise("bitwise_or", self, other)

    def __ror__(self, other: Other) -> Self:
        return upper_layers.elementwise("bitwise_or", other, self)

    def __ior__(self, other: "Self | Other") -> Self:
        return self._update("|", "bitwise_or", other)

    def __xor__(self, other: "Self | Other") -> Self:
        return upper_layers.elementwise("bitwise_xor", self, other)

    def __rxor__(self, other: Other) -> Self:
        return upper_layers.elementwise("bitwise_xor", other, self)

    def __ixor__(self, other: "Self | Other") -> Self:
        return self._update("^", "bitwise_xor", other)

    def __lt__(self, other: "Self | Other") -> Self:
        return upper_layers.elementwise("less", self, other)

    def __le__(self, other: "Self | Other") -> Self:
        return upper_layers.elementwise("less_equal", self, other)

    def __gt__(self, other: "Self | Other") -> Self:
        return upper_layers.elementwise("greater", self, other)

    def __ge__(self, other: "Self | Other") -> Self:
        return upper_layers.elementwise("greater_equal", self, other)

    def __eq__(self, other: "Self | Other") -> Self:  # type: ignore[override]
        if other is None or isinstance(other, str):
            return NotImplemented
        return upper_layers.elementwise("equal", self, other)

    def __ne__(self, other: "Self | Other") -> Self:  # type: ignore[override]
        if other is None or isinstance(other, str):
            return NotImplemented
        return upper_layers.elementwise("not_equal", self, other)

    __hash__ = object.__hash__  # by identity, as in PyTorch
