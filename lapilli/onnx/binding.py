"""ONNX Runtime's I/O binding: inputs and outputs that stay on the device between runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from lapilli.base.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from lapilli.engine import dtypes
from lapilli.engine.dtypes import INT32, Array, DType
from lapilli.engine.engine import Engine, default_engine
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.frontend.values import INT64, Data
from lapilli.onnx.elements import type_name

_HELD_AS_INT32 = [f"tensor({name})" for name in ("int8", "uint8", "int16", "uint16", "int64")]


class OrtValue:
    """A tensor in a model's own type. On the device, `value` is a Matrix, with int32 integers."""

    def __init__(self, value: Data, dtype: DType | None = None) -> None:
        self.value, self._dtype = value, value.dtype if dtype is None else dtype

    @staticmethod
    def ortvalue_from_numpy(
        array: Any, device_type: str = "cpu", device_id: int = 0, *, engine: Engine | None = None
    ) -> "OrtValue":
        """Any device type but "cpu" stands for `engine`, or else the default one."""
        given = dtypes.as_array(array, "OrtValue")
        if device_type == "cpu":
            return OrtValue(given)
        if given.dtype.name == "float64":
            raise DTypeError("OrtValue: the device has no float64; cast the array to float32")
        uploaded = values.upload(engine or default_engine(), given, "OrtValue", constant=False)
        return OrtValue(uploaded if 0 not in given.strides else uploaded.copy(), given.dtype)

    @staticmethod
    def ortvalue_from_shape_and_type(
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        *,
        engine: Engine | None = None,
    ) -> "OrtValue":
        dtype = (
            helper.tensor_dtype_to_np_dtype(element_type)
            if isinstance(element_type, int)
            else element_type
        )
        return OrtValue.ortvalue_from_numpy(np.zeros(shape, dtype), device_type, engine=engine)

    def numpy(self) -> Array:
        return np.asarray(self.value, self._dtype)

    def shape(self) -> list[int]:
        return list(self.value.shape)

    def element_type(self) -> int:
        return int(helper.np_dtype_to_tensor_dtype(self._dtype))

    def data_type(self) -> str:
        return type_name(self.element_type())

    def device_name(self) -> str:
        return "vulkan" if isinstance(self.value, Matrix) else "cpu"

    def is_tensor(self) -> bool:
        return True

    def check_fits(self, source: "Data | OrtValue", what: str) -> None:
        """Raise an error unless `source` can be written into this value without any rounding."""
        given = source if isinstance(source, OrtValue) else OrtValue(source)
        if given.shape() != self.shape():
            raise ShapeError(
                f"{what} has the shape {given.shape()}, and the OrtValue for it {self.shape()}"
            )
        # A bare Matrix has no type but int32 for integers.
        as_held = self._dtype == INT32 and isinstance(self.value, Matrix)
        allowed = (self.data_type(), *(_HELD_AS_INT32 if as_held else ()))
        is_bare = isinstance(source, Matrix) and (source.dtype, self._dtype) == (INT32, INT64)
        if given.data_type() not in allowed and not is_bare:
            raise DTypeError(
                f"{what} is a {given.data_type()}, and the OrtValue for it a {self.data_type()}"
            )

    def update_inplace(self, source: "Data | OrtValue") -> None:
        self.check_fits(source, "update_inplace: the source")
        given = source.value if isinstance(source, OrtValue) else source
        if isinstance(self.value, Matrix) and not isinstance(given, Matrix):
            given = values.upload(self.value.engine, given, "update_inplace", constant=False)
        self.value[...] = given if isinstance(self.value, Matrix) else np.asarray(given)


class IOBinding:
    """What `InferenceSession.io_binding` gives. Where it takes an OrtValue, a Matrix will do."""

    def __init__(self, engine: Engine) -> None:
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, OrtValue | str] = {}  # where each goes, or its device type
        self.results: list[OrtValue] = []
        self._engine = engine

    def bind_cpu_input(self, name: str, array: Any) -> None:
        self.inputs[name] = array

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue | Matrix) -> None:
        self.inputs[name] = _wrapped(ortvalue, "bind_ortvalue_input")

    def bind_input(self, name: str, *place: Any, **named: Any) -> None:
        raise _by_address("bind_input", name)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is not None:
            raise _by_address("bind_output", name)
        self.outputs[name] = device_type

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue | Matrix) -> None:
        self.outputs[name] = _wrapped(ortvalue, "bind_ortvalue_output")

    def get_outputs(self) -> list[OrtValue]:
        if not self.results:
            raise ArgumentError("get_outputs: there are none before run_with_iobinding")
        return list(self.results)

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [result.numpy().copy() for result in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.outputs, self.results = {}, []

    def synchronize_inputs(self) -> None:
        """The engine keeps its work in order."""

    def synchronize_outputs(self) -> None:
        self._engine.synchronize()


def _wrapped(value: Any, verb: str) -> OrtValue:
    if not isinstance(value, OrtValue | Matrix):
        raise DTypeError(f"{verb}: expected an OrtValue or a Matrix, got {type(value).__name__}")
    return value if isinstance(value, OrtValue) else OrtValue(value)


def _by_address(verb: str, name: str) -> UnsupportedError:
    return UnsupportedError(f"{verb}: {name!r} cannot be bound by address; bind an OrtValue")
