"""Tensors to the device and back, and what is read from their memory: bytes, digests, strides."""

import ctypes
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

import lapilli as lp
from lapilli import Matrix
from lapilli.engine import dtypes
from lapilli.engine.dtypes import DType
from lapilli.frontend.values import on_device

_NAMES = "float32 float16 bfloat16 float64 bool uint8 int8 int16 int32 int64"
NUMPY_TYPES: dict[Any, DType] = {getattr(torch, n): np.dtype(n) for n in _NAMES.split()}
Bytes = NDArray[np.uint8]
_CHUNK_BYTES = 4 << 20
_BYTES_PER_THREAD = 8 << 20  # less is digested before another thread has started
_MOST_THREADS = 8  # these fill a desktop's memory bus
_SCANNED_BYTES = 1 << 18  # at a time, so that a search for a set bit ends early


def held_as(dtype: torch.dtype) -> DType:
    return on_device(NUMPY_TYPES[dtype])


def values_of(tensor: Tensor, dtype: DType, what: str) -> dtypes.Array:
    array = dtypes.as_array(tensor.resolve_neg(), what)
    converted = dtypes.convert(array, dtype, what)
    dtypes.check_finite_stays(array, converted, what)
    return converted


def upload(engine: lp.Engine, tensor: Tensor, what: str) -> Matrix:
    return engine.matrix(values_of(tensor, held_as(tensor.dtype), what))


def memory_of(tensor: Tensor) -> Bytes:
    """Give a view of the bytes from a tensor's first element to its last.

    `Tensor.numpy` would forbid the storage ever to be resized.
    """
    if not tensor.numel():
        return np.empty(0, np.uint8)
    tensor = tensor.detach()  # another thread may give the original a new storage
    storage, width = tensor.untyped_storage(), tensor.element_size()
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    length = (reach + 1) * width
    if tensor.storage_offset() * width + length > storage.nbytes():
        raise lp.ShapeError(
            f"a tensor of shape {list(tensor.shape)} has a storage of only {storage.nbytes()} bytes"
        )
    memory = (ctypes.c_uint8 * length).from_address(tensor.const_data_ptr())
    memory.__dict__["storage"] = storage  # the array keeps it alive
    return np.frombuffer(memory, np.uint8)


def snapshot(tensor: Tensor) -> Tensor:
    """Copy a tensor byte for byte, with its strides and whatever lies between its elements."""
    tensor = tensor.detach()
    if not tensor.numel():
        return tensor
    elements = torch.from_numpy(memory_of(tensor).copy()).view(tensor.dtype)
    copy = elements.as_strided(tensor.shape, tensor.stride())
    return copy._neg_view() if tensor.is_neg() else copy


def digests(buffers: Sequence[Bytes]) -> list[bytes]:
    """Return XXH3's 128 bits for each chunk of each buffer. Threads keep up with the memory."""
    starts = [range(0, len(buffer), _CHUNK_BYTES) for buffer in buffers]
    chunks = [(index, start) for index, offsets in enumerate(starts) for start in offsets]
    pending = iter(chunks)
    digested: dict[tuple[int, int], bytes] = {}

    def work() -> None:
        for index, start in pending:
            chunk = buffers[index][start : start + _CHUNK_BYTES]
            digested[index, start] = xxhash.xxh3_128_digest(chunk.data)

    # A thread pool would refuse work once the main thread has ended, while others still call.
    count = min(sum(map(len, buffers)) // _BYTES_PER_THREAD, os.cpu_count() or 1, _MOST_THREADS)
    threads = [threading.Thread(target=work, name="lapilli-digest") for _ in range(count - 1)]
    for thread in threads:
        thread.start()
    try:
        work()
    finally:
        for thread in threads:
            thread.join()
    return [
        b"".join(digested[index, start] for start in offsets)
        for index, offsets in enumerate(starts)
    ]


def is_zero(tensor: Tensor) -> bool:
    memory = memory_of(tensor)
    starts = range(0, len(memory), _SCANNED_BYTES)
    return not any(memory[start : start + _SCANNED_BYTES].max() for start in starts)


def memory_order(traced: Tensor) -> list[int] | None:
    """List the axes from the outermost in memory to the innermost; None if they are in order."""
    strides = [s.node.hint if isinstance(s, torch.SymInt) else s for s in traced.stride()]
    if not all(strides):
        return None
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    return None if order == sorted(order) else order


def strides_for(shape: Sequence[int], order: Sequence[int] | None) -> list[int]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], step = step, step * max(shape[axis], 1)
    return strides


def download(matrix: Matrix, dtype: torch.dtype, order: Sequence[int] | None) -> Tensor:
    """Copy a matrix into PyTorch's own memory, so that it can be resized and shared as usual."""
    strides = strides_for(matrix.shape, order)
    tensor = torch.empty_strided(matrix.shape, strides, dtype=dtype, device="cpu")
    return tensor.copy_(torch.from_dlpack(matrix)) if matrix.size else tensor
