"""Filling a tree of modules from a checkpoint: which tensors it needs, and their device types."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

import lapilli as lp
from lapilli import nn
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.stored import FLOAT_TYPES, StoredTensor, byte_size
from lapilli.nn.module import incompatible_keys, listed, slots_of
from lapilli.nn.parameters import Weight, check_range

DTYPES = ("float32", "float16", "bfloat16")
QUANTIZED_BITS = {"q4_0": 4.5, "q8_0": 8.5}
_GROUP = 32  # weights in a block of those two formats
_CONVERTED_AT_ONCE = 2**20  # weights


class Precision(NamedTuple):
    """The types that the user asked for. Where both are None, weights keep those of their file."""

    dtype: str | None = None
    quantize: str | None = None
    in_float32: frozenset[StoredTensor] = frozenset()  # small ones that are not worth rounding

    def type_of(self, tensor: StoredTensor) -> str:
        """The type that this tensor will have on the device.

        Vectors are float32: they take next to no room, and a variance needs the range.
        """
        if len(tensor.shape) < 2 or tensor in self.in_float32:
            return "float32"
        if self.quantize and len(tensor.shape) == 2 and not tensor.shape[1] % _GROUP:
            return self.quantize
        return self.dtype or ("float32" if tensor.type == "float64" else tensor.type)

    def nbytes(self, tensors: Iterable[StoredTensor]) -> int:
        """Their bytes on the device. A tensor under two names counts once."""
        return sum(byte_size(self.type_of(tensor), tensor.shape) for tensor in set(tensors))


def storage_type(dtype: DTypeLike) -> str:
    try:
        name = np.dtype(dtype).name
    except (TypeError, ValueError, SyntaxError):
        name = None
    if name not in DTYPES:
        raise lp.DTypeError(
            f"from_pretrained: dtype is {dtype!r}; expected one of {', '.join(DTYPES)}"
        )
    return name


def without_unused(tensors: Checkpoint, module: nn.Module, unused: Iterable[str]) -> Checkpoint:
    """Leave out the tensors that match a pattern in `unused`, unless this tree needs them."""
    needed = {name for name, slot in slots_of(module).items() if not slot.is_optional}
    others = tensors.without(*unused)
    return tensors.only(lambda name: name in needed or name in others)


def check_tensors(module: nn.Module, tensors: Checkpoint) -> None:
    """Refuse a checkpoint unless it has just the module's tensors, in their shapes."""
    slots = {name: slot for name, slot in slots_of(module).items() if slot.is_persistent}
    missing, unexpected = incompatible_keys(slots, tensors)
    if missing:
        raise lp.FormatError(
            f"{tensors.origin} has no tensor for {listed(missing)}, which the model needs"
        )
    if unexpected:
        raise lp.UnsupportedError(
            f"{tensors.origin} has tensors that this architecture has no use for: "
            f"{listed(sorted(tensors[name].name for name in unexpected))}"
        )
    for name, slot in slots.items():
        if (tensor := tensors.get(name)) is None:
            continue
        if tensor.shape != slot.shape:
            raise lp.FormatError(
                f"{tensors.origin}: {tensor.name} has the shape {list(tensor.shape)}, but the "
                f"model needs {list(slot.shape)}"
            )
        if tensor.type not in FLOAT_TYPES and not (tensor.is_quantized and len(tensor.shape) == 2):
            raise lp.UnsupportedError(
                f"{tensors.origin}: {tensor.name} is stored as {tensor.type}; expected one of "
                f"{', '.join(FLOAT_TYPES)}"
            )


def fill(
    module: nn.Module,
    tensors: Checkpoint,
    engine: lp.Engine,
    precision: Precision,
    on_tensor: Callable[[], object] = lambda: None,
    elsewhere: Mapping[nn.Module, lp.Engine] | None = None,
    on_host: Collection[StoredTensor] = (),
) -> None:
    """Bring the tensors to the device one at a time, and make the module ready for inference.

    The submodules in `elsewhere` go to other engines, and the tensors `on_host` to host memory.
    """
    check_tensors(module, tensors)
    module.to(engine).eval()
    for submodule, other in (elsewhere or {}).items():
        submodule.to(other)
    slots, loaded = slots_of(module), dict[tuple[StoredTensor, lp.Engine], Weight]()
    for name, tensor in tensors.items():
        target = slots[name].engine or engine
        if (tensor, target) not in loaded:
            type, host = precision.type_of(tensor), tensor in on_host
            loaded[tensor, target] = _upload(tensor, type, target, host, tensors.origin)
        slots[name].fill(loaded[tensor, target])
        on_tensor()
    for slot in slots.values():
        if not slot.is_persistent:
            slot.read()


def _upload(tensor: StoredTensor, type: str, engine: lp.Engine, host: bool, origin: str) -> Weight:
    if tensor.is_quantized:
        if type == tensor.type:
            return engine.quantized(tensor.read(), type, tensor.shape, host_memory=host)
        return _converted(tensor, type, engine, host)
    values = tensor.read()
    if type not in DTYPES:
        return lp.quantize(values, type, engine=engine, host_memory=host)
    check_range(values, type, f"{origin}: {tensor.name}")
    return engine.matrix(values, type, host_memory=host)


def _converted(tensor: StoredTensor, type: str, engine: lp.Engine, host: bool) -> Weight:
    """A quantised tensor in another type. A few rows go at a time, to need no more room."""
    count, width = tensor.shape
    step, result = max(_CONVERTED_AT_ONCE // width, 1), None
    for start in range(0, count, step):
        part = tensor.rows(start, min(step, count - start))
        blocks = engine.quantized(part.read(), part.type, part.shape)
        if type in DTYPES:
            rows = blocks.dequantize(type)
        else:
            rows = lp.quantize(blocks.dequantize(), type).words
        if result is None:
            result = engine.matrix(np.zeros((count, rows.shape[1]), rows.dtype), host_memory=host)
        result[start : start + step] = rows
        engine.synchronize()
    assert result is not None
    return result if type in DTYPES else lp.QuantizedMatrix(result, type, width)
