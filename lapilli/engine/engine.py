"""`Engine`: one open device, its matrices and its queue of work."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, cast

from numpy.typing import ArrayLike, DTypeLike

from lapilli.base import settings
from lapilli.base.errors import CaptureError, DTypeError
from lapilli.base.spelling import explained
from lapilli.engine import bindings, dlpack, dtypes, upper_layers
from lapilli.engine.bindings import discovery
from lapilli.engine.bindings.device import Device
from lapilli.engine.call import diversion, refuse_read
from lapilli.engine.core import Core
from lapilli.engine.dtypes import Array, DType
from lapilli.engine.layout import Layout, Spec, as_shape
from lapilli.engine.matrix import Matrix
from lapilli.engine.plan import Plan, make_plan
from lapilli.engine.quantized import QuantizedMatrix
from lapilli.engine.runtime.memory import MemoryUse


class Engine:
    """A Vulkan device, ready for ops. Threads may share one.

    `device` is an index or a part of a name from `lapilli.devices()`, and `binding` is "kompute"
    or "direct". Left out, they come from LAPILLI_DEVICE and LAPILLI_BINDING, or else are the most
    capable device, and the direct binding wherever it can use something that Kompute cannot.

    A `device` such as "emulated:amd-rdna3" is a card that an interpreter emulates, with no driver.
    """

    def __init__(
        self, device: int | str | Device | None = None, binding: str | None = None
    ) -> None:
        found = discovery.find(settings.text("DEVICE") if device is None else device)
        self.core = Core(found, bindings.choose(found, binding).name)
        self._runtime = self.core.runtime
        weakref.finalize(self, self._runtime.close).atexit = False
        self.core.global_observers = tuple(upper_layers.observers(self))
        if settings.text("PROFILE"):
            upper_layers.profile(self.core)
        if found.is_emulated:  # its times mean nothing, so no tuning applies
            self.core.planner.pose(self._runtime.target)
        # On an emulated card the check would only hide a faulty kernel behind another one.
        if settings.flag("VERIFY", default=not found.is_emulated):
            verifier = self.core.planner.faulty_features = upper_layers.Verifier(self)
            self.core.build_ahead = verifier.build_ahead
        _engines.add(self)
        # Registered anew so as to run before the exit handlers of the libraries just loaded.
        atexit.unregister(_close_all)
        atexit.register(_close_all)

    @property
    def device(self) -> Device:
        return self._runtime.device

    @property
    def binding(self) -> str:
        return self._runtime.binding.name

    def matrix(
        self, array: ArrayLike, dtype: DTypeLike | None = None, *, host_memory: bool = False
    ) -> Matrix:
        """A copy of `array` on the device. float64 arrives as float32, and integers as int32.

        With `host_memory`, a GPU leaves it in the host's memory, and reads it from there.
        """
        target = None if dtype is None else dtypes.resolve(dtype, "matrix")
        if isinstance(array, Matrix) and array.engine is self and not host_memory:
            return array.astype(array.dtype if target is None else target)
        return self.upload(array, target, "matrix", host=host_memory)

    def quantized(
        self, blocks: ArrayLike, format: str, shape: Sequence[int], *, host_memory: bool = False
    ) -> QuantizedMatrix:
        """A weight of shape `[out, in]`, from its blocks as GGUF stores them, in uint8."""
        weight = upper_layers.from_blocks(self, blocks, format, shape, host_memory)
        return cast(QuantizedMatrix, weight)

    def zeros(self, shape: int | Sequence[int], dtype: DTypeLike = "float32") -> Matrix:
        return cast(Matrix, upper_layers.zeros_of(self, self._spec(shape, dtype, "zeros")))

    @explained
    def ones(self, shape: int | Sequence[int], dtype: DTypeLike = "float32") -> Matrix:
        return cast(Matrix, upper_layers.ones(shape, dtype, engine=self))

    @explained
    def full(
        self, shape: int | Sequence[int], fill_value: ArrayLike, dtype: DTypeLike | None = None
    ) -> Matrix:
        return cast(Matrix, upper_layers.full(shape, fill_value, dtype, engine=self))

    @explained
    def arange(
        self,
        start: float,
        stop: float | None = None,
        step: float = 1,
        dtype: DTypeLike | None = None,
    ) -> Matrix:
        return cast(Matrix, upper_layers.arange(start, stop, step, dtype, engine=self))

    @explained
    def eye(
        self,
        N: int,  # noqa: N803
        M: int | None = None,  # noqa: N803
        k: int = 0,
        dtype: DTypeLike = "float32",
    ) -> Matrix:
        return cast(Matrix, upper_layers.eye(N, M, k, dtype, engine=self))

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = "float32") -> Matrix:
        """A matrix whose values are whatever its memory held."""
        if diversion.is_recording:  # a captured function needs a new one on each replay
            return self.zeros(shape, dtype)
        spec = self._spec(shape, dtype, "empty")
        with self.core.lock:
            self._runtime.check_usable("empty")
            storage = self._runtime.allocate(spec.nbytes, "empty")
        return Matrix(self, storage, Layout.dense(spec.shape, spec.dtype))

    def synchronize(self) -> None:
        """Wait for all recorded work. Raises a fault in this thread's work that no read has."""
        with self.core.lock:
            self._runtime.check_usable("synchronize")
            self._runtime.wait()
            self._runtime.reports.raise_own()

    def memory(self) -> MemoryUse:
        with self._runtime.lock:
            return self._runtime.memory_use()

    def plan(
        self, op: Callable[..., Any], /, *arguments: Any, prefer: str = "fastest", **keywords: Any
    ) -> Plan:
        """Plan `op(*arguments, **keywords)` with a `Spec` in the place of each matrix.

        `prefer` is "fastest", "portable" (no optional device feature) or "least-memory".
        """
        return make_plan(self, op, arguments, keywords, prefer)

    def record(self, values: str = "all") -> AbstractContextManager[Any]:
        """A block whose ops, on this thread, go into the `Trace` that it gives.

        `values` is "all", "inputs" (enough to replay) or "none".
        """
        return cast(AbstractContextManager[Any], upper_layers.record(self, values))

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Name the ops that this thread records inside the block. Nested names join with "/"."""
        if not isinstance(name, str):
            raise DTypeError(f"scope: the name must be text, not {name!r}")
        with self.core.scoped(name):
            yield

    def close(self) -> None:
        """Release the device. Its matrices are gone; arrays read from them stay valid."""
        self.core.close()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Engine {self.device.name!r} through {self.binding} at {id(self):#x}>"

    def _spec(self, shape: int | Sequence[int], dtype: DTypeLike, op: str) -> Spec:
        spec = Spec(as_shape(shape, op), dtypes.resolve(dtype, op))
        spec.check_u32(op, "the matrix")
        self._runtime.target.check_buffer(spec.nbytes, op, str(spec))
        return spec

    def upload(
        self, value: ArrayLike, dtype: DType | None, op: str, *, host: bool = False
    ) -> Matrix:
        array = value.numpy() if isinstance(value, Matrix) else dtypes.as_array(value, op)
        spec = self._spec(array.shape, dtypes.natural(array) if dtype is None else dtype, op)
        converted = dtypes.convert(array, spec.dtype, op)
        dtypes.check_finite_stays(array, converted, op)
        with self.core.lock:
            self._runtime.check_usable(op)
            storage = self._runtime.upload(converted, op, host=host)
        uploaded = Matrix(self, storage, Layout.dense(spec.shape, spec.dtype))
        if diversion.handler is not None and isinstance(value, Matrix):
            upper_layers.note_upload(value, uploaded)
        return uploaded

    def export(self, matrix: Matrix) -> Array:
        """Return a matrix's values for another library, whose work no gradient can follow."""
        if diversion.handler is not None:
            upper_layers.refuse_host_use(matrix)
        return matrix.numpy()

    def is_readable(self) -> bool:
        return not diversion.is_recording and self._runtime.is_usable

    def download(self, matrix: Matrix) -> Array:
        if diversion.is_recording:
            raise refuse_read("numpy()")
        if matrix.storage.is_tracer:
            raise CaptureError(
                "numpy: this matrix was made inside a captured function and has no values; "
                "return it from that function"
            )
        with self.core.lock:
            self._runtime.check_usable("numpy")
            return self._runtime.download(matrix.storage, matrix.layout)


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_default: Engine | None = None
_default_lock = threading.Lock()


def default_engine() -> Engine:
    """The engine that `engine=None` stands for: made on first use, and again if it was closed."""
    global _default
    with _default_lock:
        if _default is None or not _default.core.runtime.is_usable:
            _default = Engine()
        return _default


def check_engine(engine: object, op: str) -> None:
    if engine is not None and not isinstance(engine, Engine):
        raise DTypeError(f"{op}: engine must be an Engine or None, not {engine!r}")


def engine_or_default(engine: Engine | None, op: str) -> Engine:
    check_engine(engine, op)
    return engine or default_engine()


@explained
def matrix(
    array: ArrayLike, dtype: DTypeLike | None = None, *, host_memory: bool = False
) -> Matrix:
    """A copy of an array, a nested list, a number or a PyTorch tensor, on the default engine."""
    return default_engine().matrix(array, dtype, host_memory=host_memory)


def from_dlpack(tensor: Any, *, engine: Engine | None = None) -> Matrix:
    """A copy of any library's tensor, through the host."""
    return engine_or_default(engine, "from_dlpack").matrix(dlpack.to_array(tensor, "from_dlpack"))


def _close_all() -> None:
    with ExitStack() as stack:  # one that raises must not keep the others open
        for engine in list(_engines):
            stack.callback(engine.close)


def _renew_lock() -> None:
    global _default_lock
    _default_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
