"""Parameters and buffers, which stay on the device while they live and follow their changes.

PyTorch does not know of every write to a tensor: fused optimisers, `.data`, NumPy aliases and
mapped files all leave its version as it was. So each call compares a digest of all its bytes with
that of the bytes that were uploaded.
"""

import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.utils.weak import WeakIdKeyDictionary

import lapilli as lp
from lapilli import Matrix
from lapilli.engine.dtypes import DType
from lapilli.torch import tensors
from lapilli.torch.digests import digests

_WHAT = "a parameter or buffer"


@dataclass(eq=False)
class Resident:
    """A tensor's copy on one engine. It keeps its matrix for as long as the shape is the same."""

    matrix: Matrix
    state: Hashable = None  # what PyTorch said of the tensor when it was uploaded
    digest: bytes | None = None  # of the very bytes that were uploaded


_residents: Any = WeakIdKeyDictionary()  # by tensor, and then by engine and element type
_lock = threading.Lock()


def is_resident(tensor: Tensor) -> bool:
    return tensor in _residents


class Weights:
    """The residents of one call. Those that PyTorch knows to have changed are uploaded at once."""

    def __init__(self, engine: lp.Engine, sources: Mapping[Node, tuple[Tensor, DType]]) -> None:
        self._engine, self._sources = engine, sources
        self.residents: dict[Node, Resident] = {}
        # These are noted now, since another thread may upload a tensor after our work is queued.
        self._unchecked: dict[Node, bytes | None] = {}
        with _lock:
            for node, (tensor, dtype) in sources.items():
                resident = _residents.get(tensor, {}).get((engine, dtype))
                if resident is not None and resident.state == _state(tensor):
                    self._unchecked[node] = resident.digest
                else:
                    resident = _upload(tensor, engine, dtype)
                self.residents[node] = resident

    @property
    def matrices(self) -> dict[Node, Matrix]:
        return {node: resident.matrix for node, resident in self.residents.items()}

    @property
    def seem_unchanged(self) -> bool:
        """Whether PyTorch knows of no change to any of them."""
        return len(self._unchecked) == len(self.residents)

    def refresh(self) -> bool:
        """Upload those whose bytes have changed, and tell whether there were any."""
        current = digests([tensors.memory_of(self._sources[node][0]) for node in self._unchecked])
        pairs = zip(self._unchecked.items(), current, strict=True)
        changed = [node for (node, uploaded), digest in pairs if digest != uploaded]
        with _lock:
            for node in changed:
                tensor, dtype = self._sources[node]
                self.residents[node] = _upload(tensor, self._engine, dtype)
        return bool(changed)


def _state(tensor: Tensor) -> Hashable:
    version = None if tensor.is_inference() else tensor._version
    layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg()
    return version, tensor.const_data_ptr(), layout


def _upload(tensor: Tensor, engine: lp.Engine, dtype: DType) -> Resident:
    """Upload a private copy, so that the digest is right even if another thread is writing."""
    state, snapshot = _state(tensor), tensors.snapshot(tensor)
    (digest,) = digests([tensors.memory_of(snapshot)])
    values = tensors.values_of(snapshot, dtype, _WHAT)
    copies = _residents.setdefault(tensor, {})
    resident: Resident | None = copies.get((engine, dtype))
    if resident is not None and resident.matrix.shape == values.shape:
        resident.state = resident.digest = None  # in case a signal's handler raises
        resident.matrix.assign(values)
    else:
        resident = copies[engine, dtype] = Resident(engine.matrix(values))
    resident.digest, resident.state = digest, state
    return resident
