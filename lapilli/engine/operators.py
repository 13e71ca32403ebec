"""`Matrix`'s operators. They and its methods call ops, which lie in the layer above."""

from typing import Self, TypeAlias

from lapilli.engine import upper_layers
from lapilli.engine.dtypes import Array

Other: TypeAlias = float | Array


class Operators:
    __slots__ = ()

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
