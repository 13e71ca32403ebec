"""Parameters and buffers. Each stays on the device while it lives, and follows its changes."""

import threading
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

import lapilli as lp
from lapilli import Matrix
from lapilli.engine.dtypes import FLOAT32, DType
from lapilli.torch import tensors

_SAMPLES = 1024  # bytes


@dataclass(eq=False)
class _Watch:
    """Notices any write to a storage, also through `.data`, which raises no version.

    The storage is marked copy-on-write, with no other owner. PyTorch then copies nothing, but
    clears the mark before it lets anything write. Memory that is not PyTorch's takes no mark.
    """

    marked: bool = False
    epoch: object = field(default_factory=object)  # a new one after each write

    def look(self, tensor: Tensor) -> None:
        if self.marked and not torch._C._is_cow_tensor(tensor):
            self.epoch, self.marked = object(), False

    def mark(self, tensor: Tensor) -> None:
        with suppress(RuntimeError):
            torch._lazy_clone(tensor.detach())
            self.marked = True


@dataclass(eq=False)
class Resident:
    matrix: Matrix
    state: Hashable


_watches: Any = WeakIdKeyDictionary()  # by storage
_residents: Any = WeakIdKeyDictionary()  # by tensor, and then by engine and type
_lock = threading.Lock()


def is_resident(tensor: Tensor) -> bool:
    return tensor in _residents


def resident(tensor: Tensor, engine: lp.Engine, weight_type: DType) -> Resident:
    """Its copy on the engine, up to date. It is the same matrix as long as the shape is."""
    dtype = tensors.held_as(tensor.dtype)
    if dtype == FLOAT32 and tensor.ndim > 1 and isinstance(tensor, torch.nn.Parameter):
        dtype = weight_type
    storage = tensor.untyped_storage()
    with _lock:
        watch = _watches.get(storage) or _watches.setdefault(storage, _Watch())
        watch.look(tensor)
        copies = _residents.get(tensor) or _residents.setdefault(tensor, {})
        found: Resident | None = copies.get((engine, weight_type))
        if found is not None and found.state == _state(tensor, watch):
            return found
        values = tensors.values_of(tensor, dtype, "a parameter or buffer")
        if found is not None and (found.matrix.shape, found.matrix.dtype) == (values.shape, dtype):
            found.matrix.assign(values)
        else:
            found = copies[engine, weight_type] = Resident(engine.matrix(values), None)
        watch.mark(tensor)  # reading it may have cleared the mark
        found.state = _state(tensor, watch)
        return found


def _state(tensor: Tensor, watch: _Watch) -> Hashable:
    version = None if tensor.is_inference() else tensor._version
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
    unseen = not watch.marked or not tensor.untyped_storage().resizable()  # NumPy may share it
    return watch.epoch, version, view, _sample(tensor) if unseen else None


def _sample(tensor: Tensor) -> bytes:
    """All of a small tensor, and evenly spaced bytes of a large one."""
    width, storage = tensor.element_size(), tensor.untyped_storage()
    start = tensor.storage_offset() * width
    length = min(tensor.numel() * width, storage.nbytes() - start)
    step = length // (4 * _SAMPLES) * 4 + 1  # odd, so that each byte of an element has its turn
    raw = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    return bytes(raw[start : start + length : step].clone().numpy())
