"""A model's tensors as one lazy mapping, from safetensors or GGUF files, whole or in parts."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lapilli.base.errors import FormatError, LapilliError
from lapilli.io import gguf, safetensors_header
from lapilli.io.stored import OpenFile, StoredTensor

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")


class MissingFileError(LapilliError, FileNotFoundError):
    """A model, or one of its files, does not exist."""


class Checkpoint(Mapping[str, StoredTensor]):
    """Tensors by name. Its methods give changed checkpoints, and read no tensor's values."""

    def __init__(
        self,
        origin: str,
        tensors: Iterable[tuple[str, StoredTensor]],
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.origin, self.metadata = origin, metadata or {}
        self._tensors: dict[str, StoredTensor] = {}
        for name, tensor in tensors:
            if (other := self._tensors.setdefault(name, tensor)) is not tensor:
                raise FormatError(
                    f"{origin} has two tensors for {name:.120}: {other.name:.120} and "
                    f"{tensor.name:.120}"
                )

    def __getitem__(self, name: str) -> StoredTensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def require(self, name: str, rank: int) -> StoredTensor:
        """A tensor with so many axes, for code that needs it before the shapes are checked."""
        if name not in self:
            raise FormatError(f"{self.origin} has no tensor {name}, which the model needs")
        if len(shape := self[name].shape) != rank or 0 in shape:
            raise FormatError(
                f"{self.origin}: {name} has the shape {list(shape)}, but needs {rank} axes"
            )
        return self[name]

    def renamed(self, replacements: Mapping[str, str]) -> "Checkpoint":
        """Apply each regular expression's replacement, in order, to every name."""
        names = list(self)
        for pattern, replacement in replacements.items():
            compiled = re.compile(pattern)
            names = [compiled.sub(replacement, name, 1) for name in names]
        return self._with(zip(names, self.values(), strict=True))

    def without(self, *patterns: str) -> "Checkpoint":
        """Leave out the tensors in whose names one of these regular expressions is found."""
        return self.only(lambda name: not any(re.search(pattern, name) for pattern in patterns))

    def only(self, is_kept: Callable[[str], object]) -> "Checkpoint":
        return self._with((name, tensor) for name, tensor in self.items() if is_kept(name))

    def updated(self, tensors: Mapping[str, StoredTensor]) -> "Checkpoint":
        return self._with({**self, **tensors}.items())

    def transformed(
        self, pattern: str, change: Callable[[StoredTensor], StoredTensor]
    ) -> "Checkpoint":
        """Pass each tensor in whose name `pattern` is found through `change`."""
        return self.updated({n: change(t) for n, t in self.items() if re.search(pattern, n)})

    def split(self, whole: str, parts: Mapping[str, int], within: str = "") -> "Checkpoint":
        """Cut the tensors of each module named `whole` into those of `parts`, by their rows.

        Only names that start with `within` are looked at.
        """
        tensors, rows = [], sum(parts.values())
        for name, tensor in self.items():
            if f".{whole}." not in name or not name.startswith(within):
                tensors.append((name, tensor))
                continue
            if tensor.shape[:1] != (rows,):
                raise FormatError(
                    f"{self.origin}: {tensor.name} has the shape {list(tensor.shape)}, but the "
                    f"model needs {rows} rows"
                )
            start = 0
            for part, count in parts.items():
                tensors.append((name.replace(whole, part), tensor.rows(start, count)))
                start += count
        return self._with(tensors)

    def _with(self, tensors: Iterable[tuple[str, StoredTensor]]) -> "Checkpoint":
        return Checkpoint(self.origin, tensors, self.metadata)


def open_safetensors(paths: Sequence[Path], origin: str) -> Checkpoint:
    """The tensors of one safetensors file, or of several shards."""
    tensors = []
    for file in list(map(OpenFile, paths)):
        extents = safetensors_header.read_header(file.path, file.stream)
        tensors += [(name, file.tensor(name, extent)) for name, extent in extents.items()]
    return Checkpoint(origin, tensors)


def open_gguf(name: str, find: Callable[[str], Path | None]) -> Checkpoint:
    """The tensors and metadata of a GGUF file. `find` gives its path, or that of another part."""
    split = _PART.search(name)
    count = int(split[1]) if split else 1
    files = []
    for number in range(1, max(count, 1) + 1):
        part = _PART.sub(f"-{number:05}-of-{count:05}", name)
        if (path := find(part)) is None:
            which = f", part {number} of {count}," if split else ""
            raise MissingFileError(f"{part}{which} is missing")
        files.append(OpenFile(path))
    headers = [gguf.read_header(file.path, file.stream) for file in files]
    metadata = headers[0].metadata
    if str(claimed := metadata.get("split.count", 0)) not in ("0", str(count)):
        raise FormatError(
            f"{name} is one of {claimed!s:.20} parts; keep their names, which end as in "
            "-00001-of-00003.gguf"
        )
    tensors = [
        (key, file.tensor(key, extent))
        for file, header in zip(files, headers, strict=True)
        for key, extent in header.extents.items()
    ]
    return Checkpoint(name, tensors, metadata)
