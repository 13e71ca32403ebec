"""`Matrix`: an array of any rank on a Vulkan device."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from numpy.typing import ArrayLike, DTypeLike

from lapilli.base.errors import ArgumentError, DTypeError, ShapeError
from lapilli.engine import dtypes, hooks
from lapilli.engine.dtypes import Array, DType
from lapilli.engine.layout import Layout, Shape, Spec, as_integers, as_shape, resolve_axis
from lapilli.engine.runtime.memory import Storage

if TYPE_CHECKING:
    from lapilli.engine.engine import Engine

Operand: TypeAlias = "Matrix | float"


class Matrix:
    """A view of device memory. Make one with `Engine.matrix`, `zeros` or `empty`, or with an op."""

    __slots__ = ("__weakref__", "_engine", "_layout", "_storage")
    __array_ufunc__ = None  # `array + matrix` must not compute on the host in silence

    def __init__(self, engine: "Engine", storage: Storage, layout: Layout) -> None:
        self._engine = engine
        self._storage = storage
        self._layout = layout

    @property
    def engine(self) -> "Engine":
        return self._engine

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @property
    def dtype(self) -> DType:
        return self._layout.dtype

    @property
    def ndim(self) -> int:
        return self._layout.ndim

    @property
    def size(self) -> int:
        return self._layout.size

    def numpy(self) -> Array:
        """Wait for the device, and give the values as a fresh array."""
        return self._engine._read(self)

    def astype(self, dtype: DTypeLike) -> "Matrix":
        """A contiguous copy of another element type. Floats become integers by truncation."""
        return hooks.operators.copy(self, dtypes.resolve(dtype, "astype"))

    def reshape(self, *shape: int | Sequence[int]) -> "Matrix":
        """The same elements in another shape, in which one size may be -1. A view if it can be."""
        sizes = as_integers(shape[0] if len(shape) == 1 else shape, "reshape", "the shape")
        known = math.prod(size for size in sizes if size != -1)
        target = sizes
        if sizes.count(-1) == 1 and known > 0:
            target = tuple(self.size // known if size == -1 else size for size in sizes)
        if min(target, default=0) < 0 or math.prod(target) != self.size:
            raise ShapeError(
                f"reshape: {list(self.shape)} has {self.size} elements, "
                f"which do not fill the shape {list(sizes)}"
            )
        if not self.size:
            Spec(target, self.dtype).check_u32("reshape", "the shape")
        layout = self._layout.reshape(as_shape(target, "reshape"))
        if layout is None:
            return self.astype(self.dtype).reshape(target)
        return self._view(layout)

    def transpose(self, *axes: int | Sequence[int] | None) -> "Matrix":
        """A view with its axes in the given order, as in NumPy; reversed if none is given."""
        if axes in ((), (None,)):
            return self._view(self._layout.permute(range(self.ndim - 1, -1, -1)))
        given = as_integers(axes[0] if len(axes) == 1 else axes, "transpose", "the axes")
        order = [resolve_axis(axis, self.ndim, "transpose") for axis in given]
        if sorted(order) != list(range(self.ndim)):
            raise ShapeError(
                f"transpose: the axes {list(given)} must name each axis of {list(self.shape)} once"
            )
        return self._view(self._layout.permute(order))

    @property
    def T(self) -> "Matrix":  # noqa: N802
        return self.transpose()

    def assign(self, value: "Matrix | ArrayLike") -> None:
        """Write values that broadcast to this view. Ops recorded earlier see the old ones."""
        if not isinstance(value, Matrix):
            value = self._engine._upload(value, self.dtype, "assign")
        hooks.operators.assign(self, value)

    def _view(self, layout: Layout) -> "Matrix":
        return Matrix(self._engine, self._storage, layout)

    def _item(self, purpose: str) -> Any:
        if self.size != 1:
            raise ShapeError(f"{purpose}: needs one element, but the shape is {list(self.shape)}")
        return self.numpy().item()

    def __getitem__(self, key: Any) -> "Matrix":
        return self._view(self._layout.select(key))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ArgumentError("a Matrix lives on the device, so an array of it is always a copy")
        return self.numpy() if dtype is None else self.numpy().astype(dtype)

    def __repr__(self) -> str:
        return f"Matrix({self._layout.spec})"

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("len: a matrix of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Matrix"]:
        return (self[index] for index in range(len(self)))

    def __reduce__(self) -> Any:
        raise DTypeError("a Matrix lives on its device and cannot be pickled; store its .numpy()")

    def __copy__(self) -> "Matrix":
        return self.astype(self.dtype)

    def __deepcopy__(self, memo: object) -> "Matrix":
        return self.astype(self.dtype)

    def __bool__(self) -> bool:
        return bool(self._item("bool"))

    def __int__(self) -> int:
        return int(self._item("int"))

    def __float__(self) -> float:
        return float(self._item("float"))

    def __neg__(self) -> "Matrix":
        return hooks.operators.elementwise("negative", self)

    def __matmul__(self, other: "Matrix") -> "Matrix":
        return hooks.operators.matmul(self, other)

    def __rmatmul__(self, other: "Matrix") -> "Matrix":
        return hooks.operators.matmul(other, self)

    def __add__(self, other: Operand) -> "Matrix":
        return hooks.operators.elementwise("add", self, other)

    def __radd__(self, other: Operand) -> "Matrix":
        return hooks.operators.elementwise("add", other, self)

    def __sub__(self, other: Operand) -> "Matrix":
        return hooks.operators.elementwise("subtract", self, other)

    def __rsub__(self, other: Operand) -> "Matrix":
        return hooks.operators.elementwise("subtract", other, self)

    def __mul__(self, other: Operand) -> "Matrix":
        return hooks.operators.elementwise("multiply", self, other)

    def __rmul__(self, other: Operand) -> "Matrix":
        return hooks.operators.elementwise("multiply", other, self)

    def __truediv__(self, other: Operand) -> "Matrix":
        return hooks.operators.elementwise("divide", self, other)

    def __rtruediv__(self, other: Operand) -> "Matrix":
        return hooks.operators.elementwise("divide", other, self)

    def __pow__(self, other: Operand) -> "Matrix":
        return hooks.operators.elementwise("power", self, other)

    def __rpow__(self, other: Operand) -> "Matrix":
        return hooks.operators.elementwise("power", other, self)

    def __lt__(self, other: Operand) -> "Matrix":
        return hooks.operators.elementwise("less", self, other)

    def __le__(self, other: Operand) -> "Matrix":
        return hooks.operators.elementwise("less_equal", self, other)

    def __gt__(self, other: Operand) -> "Matrix":
        return hooks.operators.elementwise("greater", self, other)

    def __ge__(self, other: Operand) -> "Matrix":
        return hooks.operators.elementwise("greater_equal", self, other)

    def __eq__(self, other: Operand) -> "Matrix":  # type: ignore[override]
        if other is None or isinstance(other, str):
            return NotImplemented
        return hooks.operators.elementwise("equal", self, other)

    def __ne__(self, other: Operand) -> "Matrix":  # type: ignore[override]
        if other is None or isinstance(other, str):
            return NotImplemented
        return hooks.operators.elementwise("not_equal", self, other)

    __hash__ = object.__hash__  # by identity, as in PyTorch
