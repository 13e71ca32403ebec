"""`Matrix`'s operators. They and its methods call ops, which lie in the layer above."""

import sys
import warnings
from typing import Any, Self, TypeAlias

from lapilli.engine.dtypes import Array
from lapilli.engine.runtime.memory import Storage

Other: TypeAlias = float | Array
ops: Any = NotImplemented  # lapilli/__init__.py puts the module `ops.operators` here


def _elementwise(name: str, *operands: Any) -> Any:
    return ops.elementwise(name, *operands)


class Unused:
    """Holds the storage of an augmented assignment's result, and warns if nothing asks for it."""

    def __init__(self, storage: Storage, symbol: str) -> None:
        frame = sys._getframe(3)
        self._storage, self._symbol, self._used = storage, symbol, False
        self._file, self._line = frame.f_code.co_filename, frame.f_lineno
        self._module = frame.f_globals.get("__name__", "")
        self._registry = frame.f_globals.setdefault("__warningregistry__", {})

    def use(self) -> Storage:
        self._used = True
        return self._storage

    def __del__(self) -> None:
        if not getattr(self, "_used", True) and not sys.is_finalizing():
            message = (
                f"`p {self._symbol}= step` makes a new matrix and leaves the old one as it is, and "
                f"this line's result was never used; to update in place, write "
                f"`p[...] {self._symbol}= step`"
            )
            place = self._file, self._line, self._module, self._registry
            warnings.warn_explicit(message, RuntimeWarning, *place)


class Operators:
    __slots__ = ("_storage", "_unused")
    _storage: Storage

    def _awaiting_use(self, symbol: str) -> Self:
        """Every use asks for `_storage`, so the first one goes through `Matrix.__getattr__`."""
        self._unused = Unused(self._storage, symbol)
        del self._storage
        return self

    def __neg__(self) -> Self:
        return _elementwise("negative", self)

    def __pos__(self) -> Self:
        return ops.copy(self)

    def __abs__(self) -> Self:
        return _elementwise("absolute", self)

    def __invert__(self) -> Self:
        return ops.invert(self)

    def __matmul__(self, other: "Self | Array") -> Self:
        return ops.matmul(self, other)

    def __rmatmul__(self, other: Array) -> Self:
        return ops.matmul(other, self)

    def __imatmul__(self, other: "Self | Array") -> Self:
        return (self @ other)._awaiting_use("@")

    def __add__(self, other: "Self | Other") -> Self:
        return _elementwise("add", self, other)

    def __radd__(self, other: Other) -> Self:
        return _elementwise("add", other, self)

    def __iadd__(self, other: "Self | Other") -> Self:
        return (self + other)._awaiting_use("+")

    def __sub__(self, other: "Self | Other") -> Self:
        return _elementwise("subtract", self, other)

    def __rsub__(self, other: Other) -> Self:
        return _elementwise("subtract", other, self)

    def __isub__(self, other: "Self | Other") -> Self:
        return (self - other)._awaiting_use("-")

    def __mul__(self, other: "Self | Other") -> Self:
        return _elementwise("multiply", self, other)

    def __rmul__(self, other: Other) -> Self:
        return _elementwise("multiply", other, self)

    def __imul__(self, other: "Self | Other") -> Self:
        return (self * other)._awaiting_use("*")

    def __truediv__(self, other: "Self | Other") -> Self:
        return _elementwise("divide", self, other)

    def __rtruediv__(self, other: Other) -> Self:
        return _elementwise("divide", other, self)

    def __itruediv__(self, other: "Self | Other") -> Self:
        return (self / other)._awaiting_use("/")

    def __floordiv__(self, other: "Self | Other") -> Self:
        return _elementwise("floor_divide", self, other)

    def __rfloordiv__(self, other: Other) -> Self:
        return _elementwise("floor_divide", other, self)

    def __ifloordiv__(self, other: "Self | Other") -> Self:
        return (self // other)._awaiting_use("//")

    def __mod__(self, other: "Self | Other") -> Self:
        return _elementwise("remainder", self, other)

    def __rmod__(self, other: Other) -> Self:
        return _elementwise("remainder", other, self)

    def __imod__(self, other: "Self | Other") -> Self:
        return (self % other)._awaiting_use("%")

    def __pow__(self, other: "Self | Other") -> Self:
        return _elementwise("power", self, other)

    def __rpow__(self, other: Other) -> Self:
        return _elementwise("power", other, self)

    def __ipow__(self, other: "Self | Other") -> Self:
        return (self**other)._awaiting_use("**")

    def __and__(self, other: "Self | Other") -> Self:
        return _elementwise("bitwise_and", self, other)

    def __rand__(self, other: Other) -> Self:
        return _elementwise("bitwise_and", other, self)

    def __iand__(self, other: "Self | Other") -> Self:
        return (self & other)._awaiting_use("&")

    def __or__(self, other: "Self | Other") -> Self:
        return _elementwise("bitwise_or", self, other)

    def __ror__(self, other: Other) -> Self:
        return _elementwise("bitwise_or", other, self)

    def __ior__(self, other: "Self | Other") -> Self:
        return (self | other)._awaiting_use("|")

    def __xor__(self, other: "Self | Other") -> Self:
        return _elementwise("bitwise_xor", self, other)

    def __rxor__(self, other: Other) -> Self:
        return _elementwise("bitwise_xor", other, self)

    def __ixor__(self, other: "Self | Other") -> Self:
        return (self ^ other)._awaiting_use("^")

    def __lt__(self, other: "Self | Other") -> Self:
        return _elementwise("less", self, other)

    def __le__(self, other: "Self | Other") -> Self:
        return _elementwise("less_equal", self, other)

    def __gt__(self, other: "Self | Other") -> Self:
        return _elementwise("greater", self, other)

    def __ge__(self, other: "Self | Other") -> Self:
        return _elementwise("greater_equal", self, other)

    def __eq__(self, other: "Self | Other") -> Self:  # type: ignore[override]
        if other is None or isinstance(other, str):
            return NotImplemented
        return _elementwise("equal", self, other)

    def __ne__(self, other: "Self | Other") -> Self:  # type: ignore[override]
        if other is None or isinstance(other, str):
            return NotImplemented
        return _elementwise("not_equal", self, other)

    __hash__ = object.__hash__  # by identity, as in PyTorch
