"""`Matrix`: an array of any rank on a Vulkan device."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeAlias, cast

from numpy.typing import ArrayLike, DTypeLike

from lapilli.base.errors import ArgumentError, DTypeError, ShapeError
from lapilli.engine import dtypes
from lapilli.engine.dtypes import Array, DType
from lapilli.engine.layout import Layout, Shape, Spec, as_integers, as_shape, resolve_axis
from lapilli.engine.runtime.memory import Storage

Other: TypeAlias = "Matrix | float"


class Operators(Protocol):
    """The ops behind `Matrix`'s operators and methods, which lie in the layer above."""

    def elementwise(self, name: str, *operands: Any) -> "Matrix": ...

    def matmul(self, a: "Matrix", b: "Matrix") -> "Matrix": ...

    def copy(self, x: "Matrix", dtype: Any) -> "Matrix": ...

    def assign(self, target: "Matrix", value: "Matrix") -> None: ...

    def zeros(self, engine: Any, spec: Spec) -> "Matrix": ...


operators: Operators = NotImplemented  # lapilli/__init__.py sets it


class Matrix:
    """A view of device memory. Make one with `Engine.matrix`, `zeros` or `empty`, or with an op."""

    __slots__ = ("__weakref__", "_engine", "_layout", "_storage")
    __array_ufunc__ = None  # `array + matrix` must not compute on the host in silence

    def __init__(self, engine: Any, storage: Storage, layout: Layout) -> None:
        self._engine = engine
        self._storage = storage
        self._layout = layout

    @property
    def engine(self) -> Any:
        """The `Engine` that holds it."""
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
        values: Array = self._engine._read(self)
        return values

    def astype(self, dtype: DTypeLike) -> "Matrix":
        """A contiguous copy of another element type. Floats become integers by truncation."""
        return operators.copy(self, dtypes.resolve(dtype, "astype"))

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
        operators.assign(self, cast(Matrix, value))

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
        return operators.elementwise("negative", self)

    def __matmul__(self, other: "Matrix") -> "Matrix":
        return operators.matmul(self, other)

    def __rmatmul__(self, other: "Matrix") -> "Matrix":
        return operators.matmul(other, self)

    def __add__(self, other: Other) -> "Matrix":
        return operators.elementwise("add", self, other)

    def __radd__(self, other: Other) -> "Matrix":
        return operators.elementwise("add", other, self)

    def __sub__(self, other: Other) -> "Matrix":
        return operators.elementwise("subtract", self, other)

    def __rsub__(self, other: Other) -> "Matrix":
        return operators.elementwise("subtract", other, self)

    def __mul__(self, other: Other) -> "Matrix":
        return operators.elementwise("multiply", self, other)

    def __rmul__(self, other: Other) -> "Matrix":
        return operators.elementwise("multiply", other, self)

    def __truediv__(self, other: Other) -> "Matrix":
        return operators.elementwise("divide", self, other)

    def __rtruediv__(self, other: Other) -> "Matrix":
        return operators.elementwise("divide", other, self)

    def __pow__(self, other: Other) -> "Matrix":
        return operators.elementwise("power", self, other)

    def __rpow__(self, other: Other) -> "Matrix":
        return operators.elementwise("power", other, self)

    def __lt__(self, other: Other) -> "Matrix":
        return operators.elementwise("less", self, other)

    def __le__(self, other: Other) -> "Matrix":
        return operators.elementwise("less_equal", self, other)

    def __gt__(self, other: Other) -> "Matrix":
        return operators.elementwise("greater", self, other)

    def __ge__(self, other: Other) -> "Matrix":
        return operators.elementwise("greater_equal", self, other)

    def __eq__(self, other: Other) -> "Matrix":  # type: ignore[override]
        if other is None or isinstance(other, str):
            return NotImplemented
        return operators.elementwise("equal", self, other)

    def __ne__(self, other: Other) -> "Matrix":  # type: ignore[override]
        if other is None or isinstance(other, str):
            return NotImplemented
        return operators.elementwise("not_equal", self, other)

    __hash__ = object.__hash__  # by identity, as in PyTorch


# The inner API. These are functions so that a Matrix has no public name besides the documented.


def storage_of(matrix: Matrix) -> Storage:
    return matrix._storage


def layout_of(matrix: Matrix) -> Layout:
    return matrix._layout


def with_layout(matrix: Matrix, layout: Layout) -> Matrix:
    """Another view of the same storage."""
    return matrix._view(layout)
