"""Parameters and buffers, which stay on the device while they live and follow their changes.

PyTorch does not know of every write to a tensor: fused optimisers, `.data`, NumPy aliases and
mapped files all leave its version as it was. So each call compares a digest of all its bytes with
that of the bytes that were uploaded.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

import lapilli as lp
from lapilli import Matrix
from lapilli.engine.dtypes import DType
from lapilli.frontend.interpreter import Program
from lapilli.torch import tensors
from lapilli.torch.graph import Value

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

    def __init__(self, engine: lp.Engine, sources: Mapping[Value, tuple[Tensor, DType]]) -> None:
        self._engine, self._sources = engine, sources
        self.residents: dict[Value, Resident] = {}
        # These are noted now, since another thread may upload a tensor after our work is queued.
        self._unchecked: dict[Value, bytes | None] = {}
        with _lock:
            for value, (tensor, dtype) in sources.items():
                resident = _residents.get(tensor, {}).get((engine, dtype))
                if resident is not None and resident.state == _state(tensor):
                    self._unchecked[value] = resident.digest
                else:
                    resident = _upload(tensor, engine, dtype)
                self.residents[value] = resident

    @property
    def matrices(self) -> dict[Value, Matrix]:
        return {value: resident.matrix for value, resident in self.residents.items()}

    @property
    def seem_unchanged(self) -> bool:
        """Whether PyTorch knows of no change to any of them."""
        return len(self._unchecked) == len(self.residents)

    def refresh(self) -> bool:
        """Upload those whose bytes have changed, and tell whether there were any."""
        current = tensors.digests(
            [tensors.memory_of(self._sources[value][0]) for value in self._unchecked]
        )
        pairs = zip(self._unchecked.items(), current, strict=True)
        changed = [value for (value, uploaded), digest in pairs if digest != uploaded]
        with _lock:
            for value in changed:
                tensor, dtype = self._sources[value]
                self.residents[value] = _upload(tensor, self._engine, dtype)
        return bool(changed)


def _state(tensor: Tensor) -> Hashable:
    version = None if tensor.is_inference() else tensor._version
    layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg()
    return version, tensor.const_data_ptr(), layout


def _upload(tensor: Tensor, engine: lp.Engine, dtype: DType) -> Resident:
    """Upload a private copy, so that the digest is right even if another thread is writing."""
    state, snapshot = _state(tensor), tensors.snapshot(tensor)
    (digest,) = tensors.digests([tensors.memory_of(snapshot)])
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


@dataclass(eq=False)
class _Entry:
    """The program for one set of parameters. It holds their matrices, so it goes when they do."""

    parameters: list[weakref.ref[Resident]]
    buffers: dict[Value, weakref.ref[Resident]] = field(default_factory=dict)
    program: Program | None = None


class Programs:
    """A graph's programs. Layers of one class share a graph, but each has its own parameters.

    A program closes over the parameters, and over the buffers among `weights`. Any other buffer is
    an argument, which costs a copy on the device in each call, but lets the model bind a new tensor
    to it. So is a buffer that has been seen with two tensors.
    """

    def __init__(self, weights: set[Value], build: Callable[..., Program]) -> None:
        self._weights, self._build = weights, build
        self._entries: dict[Hashable, _Entry] = {}
        self._rebound: set[Value] = set()

    def get(
        self, engine: lp.Engine, residents: Mapping[Value, Resident], parameters: Collection[Value]
    ) -> Program:
        key = (engine, *((value, id(residents[value])) for value in parameters))
        entry = self._entries.get(key)
        if entry is None:
            forget = functools.partial(_forget, weakref.ref(self), key)
            entry = _Entry([weakref.ref(residents[value], forget) for value in parameters])
            self._entries[key] = entry
        # Another thread may replace these two at any time, so they are read together.
        program, buffers = entry.program, entry.buffers
        rebound = {value for value, old in buffers.items() if old() is not residents.get(value)}
        if program is not None and not rebound:
            return program
        self._rebound |= rebound
        as_weights = (residents.keys() & self._weights) - self._rebound - set(parameters)
        program = self._build(engine, {v: residents[v].matrix for v in (*parameters, *as_weights)})
        release = functools.partial(_release, weakref.ref(entry))
        buffers = {value: weakref.ref(residents[value], release) for value in as_weights}
        entry.program, entry.buffers = program, buffers
        return program

    def forget(self, key: Hashable) -> None:
        self._entries.pop(key, None)


def _forget(programs: weakref.ref[Programs], key: Hashable, _: object) -> None:
    if owner := programs():
        owner.forget(key)


def _release(entry: weakref.ref[_Entry], _: object) -> None:
    if owner := entry():
        owner.program = None
