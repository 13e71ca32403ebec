"""`Matrix`: an array of any rank on a Vulkan device."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike, DTypeLike

from lapilli.base import spelling
from lapilli.base.errors import ArgumentError, DTypeError, ShapeError
from lapilli.engine import dlpack, dtypes, printing, upper_layers
from lapilli.engine.dtypes import Array, DType
from lapilli.engine.layout import (
    Layout,
    Shape,
    Spec,
    as_integers,
    as_shape,
    is_basic,
    resolve_axis,
)
from lapilli.engine.methods import Methods
from lapilli.engine.runtime.memory import Storage


class Matrix(Methods):
    """A view of device memory. Make one with `lp.matrix` or `Engine.matrix`, or with an op."""

    __slots__ = ("__weakref__", "engine", "layout", "storage")
    __array_ufunc__ = None  # `array + matrix` must not compute on the host in silence

    def __init__(self, engine: Any, storage: Storage, layout: Layout) -> None:
        self.engine = engine  # the `Engine` that holds it
        self.storage = storage
        self.layout = layout

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def ndim(self) -> int:
        return self.layout.ndim

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def numpy(self) -> Array:
        """Wait for the device, and give the values as a fresh array."""
        values: Array = self.engine.download(self)
        return values

    def item(self) -> Any:
        """The one element, as a Python number."""
        return self._item("item")

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def to(self, engine: Any) -> "Matrix":
        """This matrix if `engine` holds it, else a copy there, made through the host."""
        if engine is self.engine:
            return self
        moved: Matrix = upper_layers.to_engine(self, engine)
        return moved

    def astype(self, dtype: DTypeLike) -> "Matrix":
        """A contiguous copy of another element type. Floats become integers by truncation."""
        converted: Matrix = upper_layers.convert(self, dtypes.resolve(dtype, "astype"))
        return converted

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
        layout = self.layout.reshape(as_shape(target, "reshape"))
        if layout is None:
            return self.astype(self.dtype).reshape(target)
        return self.with_layout(layout)

    def transpose(self, *axes: int | Sequence[int] | None) -> "Matrix":
        """A view with its axes in the given order, as in NumPy; reversed if none is given."""
        if axes in ((), (None,)):
            return self.with_layout(self.layout.permute(range(self.ndim - 1, -1, -1)))
        given = as_integers(axes[0] if len(axes) == 1 else axes, "transpose", "the axes")
        order = [resolve_axis(axis, self.ndim, "transpose") for axis in given]
        if sorted(order) != list(range(self.ndim)):
            raise ShapeError(
                f"transpose: the axes {list(given)} must name each axis of {list(self.shape)} "
                "once; swapaxes exchanges two"
            )
        return self.with_layout(self.layout.permute(order))

    @property
    def T(self) -> "Matrix":  # noqa: N802
        return self.transpose()

    @property
    def mT(self) -> "Matrix":  # noqa: N802
        """A view with the last two axes exchanged."""
        if self.ndim < 2:
            raise ShapeError(f"mT: needs rank 2 or more, but the shape is {list(self.shape)}")
        return self.with_layout(self.layout.move_last(-2))

    def assign(self, value: "Matrix | ArrayLike") -> None:
        """Write values that broadcast to this view. Ops recorded earlier see the old ones."""
        upper_layers.assign(self, self._to_assign(value))

    def _to_assign(self, value: "Matrix | ArrayLike") -> Any:
        if isinstance(value, Matrix):
            return value
        return self.engine.upload(value, self.dtype, "assign")

    def with_layout(self, layout: Layout) -> "Matrix":
        """Return another view of the same storage."""
        return Matrix(self.engine, self.storage, layout)

    def _item(self, purpose: str) -> Any:
        if self.size != 1:
            raise ShapeError(f"{purpose}: needs one element, but the shape is {list(self.shape)}")
        return self.numpy().item()

    def __getitem__(self, key: Any) -> "Matrix":
        if is_basic(key):
            return self.with_layout(self.layout.select(key))
        picked: Matrix = upper_layers.get_item(self, key)
        return picked

    def __setitem__(self, key: Any, value: "Matrix | ArrayLike") -> None:
        if is_basic(key):
            self[key].assign(value)
        else:
            upper_layers.set_item(self, key, self._to_assign(value))

    if not TYPE_CHECKING:  # a checker must still know which attributes there are

        def __getattr__(self, name: str) -> Any:
            hint = spelling.advice(name, _NAMES, upper_layers.op_names())
            raise AttributeError(f"a Matrix has no attribute {name!r}{hint}")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ArgumentError("a Matrix lives on the device, so an array of it is always a copy")
        values: Array = self.engine.export(self)
        return values if dtype is None else values.astype(dtype)

    def __dlpack__(self, *, copy: bool | None = None, dl_device: Any = None, **options: Any) -> Any:
        if copy is False or tuple(dl_device or dlpack.HOST) != dlpack.HOST:
            raise BufferError("a Matrix leaves its device only as a copy on the host")
        return dlpack.to_capsule(self.engine.export(self))

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.HOST

    def _text(self, **options: Any) -> str | None:
        """None where there are no values to show."""
        if self.storage.is_tracer or not self.size or not self.engine.is_readable():
            return None
        return printing.text(self.layout, lambda view: self.with_layout(view).numpy(), **options)

    def __repr__(self) -> str:
        values = self._text(separator=", ", prefix="Matrix(")
        if values is None:
            return f"Matrix({self.layout.spec})"
        shape = f", shape={self.shape}" if "..." in values else ""
        return f"Matrix({values}{shape}, dtype={self.dtype.name})"

    def __str__(self) -> str:
        return self._text() or repr(self)

    def __format__(self, spec: str) -> str:
        """A specification applies to each element."""
        if not spec:
            return str(self)
        return self._text(formatter={"all": lambda value: format(value.item(), spec)}) or repr(self)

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


_NAMES = dir(Matrix)
