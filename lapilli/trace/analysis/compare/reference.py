"""The activations that a trace is compared with, and their form as a flat mapping of arrays.

A module's path holds the first result of its first call. No path begins with a dot, so the keys
that do are free for the rest: `.calls` is the JSON of an `Index`, and `.0`, `.1` and so on are the
inputs, the further results and those of later calls. The order is in the index, because a
safetensors file does not keep that of its keys.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from lapilli.base.errors import DTypeError, FormatError
from lapilli.engine import dtypes
from lapilli.engine.dtypes import BFLOAT16, Array

INDEX_KEY = ".calls"
Activations = Mapping[str, Any] | str | os.PathLike[str]
# The relative size of a rounding. That of float32 also covers an ulp's error in a function.
ROUNDING = {"float32": 2.0**-23, "float16": 2.0**-11, "bfloat16": 2.0**-8}
_ZEROED_BITS = {"bfloat16": 16, "float16": 13}  # of a float32 that was widened from such a type


class IndexedCall(msgspec.Struct):
    path: str
    caller: str | None  # the path of the module that made the call
    begins: int  # how many calls had finished when this one began
    inputs: list[str]  # keys of the mapping
    outputs: list[str]
    names: list[str] = []  # each result's position or key, such as "1.0" or "logits"


class Index(msgspec.Struct):
    calls: list[IndexedCall]  # in the order in which they finished
    aliases: dict[str, str]  # each further path of a module, with its first
    types: list[str]  # of the results, before they were widened
    version: int = 1


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a module in the reference."""

    path: str
    outputs: list[Array]
    inputs: list[Array]
    number: int = 0  # among the calls of this module
    caller: str | None = None
    begins: int = 0
    names: Sequence[str] = ()

    def name(self, slot: int) -> str:
        """Return a result's position or key. A plain mapping has only positions."""
        return self.names[slot] if len(self.names) == len(self.outputs) else str(slot)


@dataclass(frozen=True)
class Reference:
    calls: list[Call]
    aliases: Mapping[str, str]
    rounding: float  # of the coarsest type that it computed in
    is_ordered: bool  # False for a plain mapping, which has no inputs either


def read(source: Activations) -> Reference:
    """Read a mapping of module paths to arrays or tensors, or a safetensors file of one."""
    if isinstance(source, str | os.PathLike):
        source = _load(Path(source))
    if not isinstance(source, Mapping):
        raise DTypeError(
            "compare: expected a mapping of module paths to arrays, as lapilli.torch.activations "
            f"gives, or the path of a safetensors file, but got a {type(source).__name__}"
        )
    if others := [key for key in source if not isinstance(key, str)]:
        raise DTypeError(f"compare: a module's path must be text, not {others[0]!r:.60}")
    index = _index(source[INDEX_KEY]) if INDEX_KEY in source else Index([], {}, [])
    arrays = {key: _arrays(value, key) for key, value in source.items() if key != INDEX_KEY}
    calls, counts = [], dict[str, int]()
    for call in index.calls:
        number = counts[call.path] = counts.get(call.path, -1) + 1
        inputs, outputs = (
            [array for key in keys for array in arrays.get(key, ())]
            for keys in (call.inputs, call.outputs)
        )
        if call.outputs and call.outputs[0] not in arrays:
            outputs = []  # The user has taken this module out.
        calls.append(Call(call.path, outputs, inputs, number, call.caller, call.begins, call.names))
    added = [key for key in arrays if key not in counts and not key.startswith(".")]
    if added:  # The mapping is plain, or its modules were renamed, so the index does not hold.
        calls = [Call(key, arrays[key], []) for key in arrays if not key.startswith(".")]
    results = [array for call in calls for array in call.outputs]
    types = {*index.types, *(array.dtype.name for array in results)}
    if not index.types:
        types.add(_widened_from(results))
    rounding = max(ROUNDING.get(name, ROUNDING["float32"]) for name in types)
    return Reference(calls, index.aliases, rounding, is_ordered=not added)


def is_floating(array: Array) -> bool:
    return array.dtype.kind == "f" or array.dtype == BFLOAT16


def _load(path: Path) -> dict[str, Array]:
    import safetensors

    path.open("rb").close()  # The library's errors for a folder or a missing file name no path.
    try:
        opened: Any = safetensors.safe_open(path, framework="numpy")  # type: ignore[no-untyped-call,unused-ignore]
        with opened:
            return {key: opened.get_tensor(key) for key in list(opened.keys())}
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise FormatError(
            f"compare: {path} is cut or damaged, or is no safetensors file of NumPy's types "
            f"({error}); write one with lp.save(path, lapilli.torch.activations(module, x))"
        ) from None


def _index(value: Any) -> Index:
    try:
        data = dtypes.as_array(value, "compare").astype(np.uint8).tobytes()
        index = msgspec.json.decode(data, type=Index)
    except msgspec.DecodeError as error:
        raise FormatError(f"compare: the reference's {INDEX_KEY!r} is damaged: {error}") from None
    if index.version != 1:
        raise FormatError(f"compare: the reference has version {index.version}; upgrade Lapilli")
    return index


def _arrays(value: Any, key: str) -> list[Array]:
    """The arrays in a module's result, which a hook may have kept as a tuple or a mapping."""
    if isinstance(value, Mapping):
        value = tuple(value.values())
    is_nested_numbers = isinstance(value, list) and not any(hasattr(v, "shape") for v in value)
    if isinstance(value, tuple | list) and not is_nested_numbers:
        return [array for item in value if hasattr(item, "shape") for array in _arrays(item, key)]
    return [] if value is None else [dtypes.as_array(value, f"compare: the reference's {key!r}")]


def _widened_from(results: Iterable[Array]) -> str:
    """The type that most results were computed in, if they were widened to be saved."""
    votes = []
    for array in filter(is_floating, results):
        bits = int(np.bitwise_or.reduce(array.astype(np.float32).view(np.uint32), axis=None))
        zeros = (bits & -bits).bit_length() - 1
        votes += [next((name for name, n in _ZEROED_BITS.items() if zeros == n), "float32")]
    return max(ROUNDING, key=votes.count)
