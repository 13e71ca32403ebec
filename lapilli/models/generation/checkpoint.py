"""A decoder's tensors under transformers' names, each read only when it goes to the device."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import lapilli as lp
from lapilli.models.generation.architecture import Architecture
from lapilli.models.generation.vocabulary import Vocabulary
from lapilli.models.weights import DTYPES, check_range

Weight = lp.Matrix | lp.QuantizedMatrix
QUANTIZED_BITS = {"q4_0": 4.5, "q8_0": 8.5}
_GROUP = 32


class Stored(NamedTuple):
    type: str  # one of DTYPES, or a block format
    shape: tuple[int, ...]
    nbytes: int
    read: Callable[[], NDArray[Any]]  # for a block format, a row of bytes for each row

    def rows(self, start: int, count: int) -> "Stored":
        shape, nbytes = (count, *self.shape[1:]), self.nbytes // self.shape[0] * count
        return Stored(self.type, shape, nbytes, lambda: self.read()[start : start + count])


@dataclass(frozen=True)
class Checkpoint:
    origin: str
    architecture: Architecture
    tensors: Mapping[str, Stored]
    vocabulary: Callable[[], Vocabulary]


def without_stacks(
    tensors: Mapping[str, Stored], a: Architecture, origin: str
) -> dict[str, Stored]:
    """Phi-3 stores q, k and v as one weight, and gate and up as another."""
    queries, keys = a.heads * a.head_width, a.key_heads * a.head_width
    stacks = {
        "qkv_proj": {"q_proj": queries, "k_proj": keys, "v_proj": keys},
        "gate_up_proj": {"gate_proj": a.hidden, "up_proj": a.hidden},
    }
    result = {}
    for name, stored in tensors.items():
        stack, start = next((key for key in stacks if f".{key}." in name), None), 0
        if stack is None:
            result[name] = stored
            continue
        if stored.shape[:1] != (rows := sum(stacks[stack].values()),):
            raise lp.FormatError(f"{origin}: {name} is {list(stored.shape)}, but needs {rows} rows")
        for part, count in stacks[stack].items():
            result[name.replace(stack, part)] = stored.rows(start, count)
            start += count
    return result


class Loader:
    """Puts tensors on the device. Vectors become float32, and matrices what was asked for."""

    def __init__(
        self, checkpoint: Checkpoint, engine: lp.Engine, dtype: str | None, quantize: str | None
    ) -> None:
        self.engine = engine
        self.on_load: Callable[[], object] = lambda: None
        self._origin, self._dtype, self._quantize = checkpoint.origin, dtype, quantize
        self._left = dict(checkpoint.tensors)

    def has(self, name: str) -> bool:
        return name in self._left

    def type_of(self, stored: Stored, quantize: str | None = None) -> str:
        """On the device."""
        quantize = quantize or self._quantize
        if len(stored.shape) != 2:
            return "float32"
        return quantize if quantize and not stored.shape[1] % _GROUP else self._dtype or stored.type

    def nbytes(self, quantize: str | None = None) -> int:
        """Of all that is still to be loaded; with `quantize`, if that were asked for."""

        def size(stored: Stored) -> float:
            kind = self.type_of(stored, quantize)
            if kind == stored.type:
                return stored.nbytes
            bits = QUANTIZED_BITS.get(kind) or 8 * np.dtype(kind).itemsize
            return math.prod(stored.shape) * bits / 8

        return math.ceil(sum(map(size, self._left.values())))

    def vector(self, name: str, length: int, offset: float = 0.0) -> lp.Matrix:
        stored = self._take(name, (length,))
        if stored.type not in DTYPES:
            raise lp.UnsupportedError(f"{self._origin}: the vector {name} is in {stored.type}")
        return self.engine.matrix(stored.read().astype(np.float32) + np.float32(offset))

    def weight(self, name: str, *shape: int) -> Weight:
        stored = self._take(name, shape)
        kind, values = self.type_of(stored), stored.read()
        if stored.type not in DTYPES:
            blocks = self.engine.quantized(values, stored.type, shape)
            if kind == stored.type:
                return blocks
            return (
                blocks.dequantize(kind)
                if kind in DTYPES
                else lp.quantize(blocks.dequantize(), kind)
            )
        if kind not in DTYPES:
            return lp.quantize(values, kind, engine=self.engine)
        check_range(values, np.dtype(kind), f"{self._origin}: {name}")
        return self.engine.matrix(values, kind)

    def finish(self) -> None:
        if self._left:
            raise lp.UnsupportedError(
                f"{self._origin} has {len(self._left)} tensors that this architecture has no use "
                f"for, such as {min(self._left)!r:.80}"
            )

    def _take(self, name: str, shape: tuple[int, ...]) -> Stored:
        if name not in self._left:
            raise lp.FormatError(f"{self._origin} has no tensor for {name}, which the model needs")
        stored = self._left.pop(name)
        if stored.shape != shape:
            raise lp.FormatError(
                f"{self._origin}: {name} has the shape {list(stored.shape)}, but the model needs "
                f"{list(shape)}"
            )
        self.on_load()
        return stored
