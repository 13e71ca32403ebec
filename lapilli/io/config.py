"""Settings from JSON files and from GGUF's metadata, checked as they are read."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from lapilli.base.errors import FormatError, UnsupportedError

T = TypeVar("T")
_MOST_LAYERS = 1024


class Config:
    """A JSON object whose values are checked as they are asked for."""

    def __init__(self, values: Any, origin: str) -> None:
        if not isinstance(values, dict):
            raise FormatError(f"{origin}: expected a JSON object, got {values!r:.60}")
        self._values = values
        self.origin = origin

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """The value of `key`, which is required unless there is a default."""
        value = self._values.get(key)
        if value is None:
            if default is None:
                raise FormatError(f"{self.origin}: {key!r} is missing")
            return default
        if kind is float and type(value) is int:
            value = float(value)
        if not isinstance(value, kind):
            raise FormatError(f"{self.origin}: {key!r} is {value!r:.60}; expected {kind.__name__}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, int, default)
        if value < 1:
            raise FormatError(f"{self.origin}: {key!r} is {value}; expected a positive number")
        return value

    def layer_count(self, key: str) -> int:
        """A count that is small enough for a list of layers to be built before it is believed."""
        if (count := self.count(key)) > _MOST_LAYERS:
            raise FormatError(f"{self.origin}: it claims {count} layers")
        return count

    def per_layer(self, key: str, num_layers: int, default: int | None = None) -> list[int]:
        """A count or a flag for each layer, from a list of them or from one that all share."""
        values = self.raw(key)
        if not isinstance(values, list):
            values = [self.get(key, int, default)] * num_layers
        if len(values) != num_layers or not all(isinstance(n, int) and n >= 0 for n in values):
            raise FormatError(
                f"{self.origin}: {key!r} is {self.raw(key)!r:.60}; expected a count or a flag for "
                f"each of {num_layers} layers"
            )
        return values

    def section(self, key: str) -> "Config":
        return Config(self.get(key, dict, {}), self.origin)

    def items(self) -> list[tuple[str, Any]]:
        return list(self._values.items())

    def keys(self) -> list[str]:
        return list(self._values)

    def over(self, *weaker: "Config") -> "Config":
        """With the others' values where it has none."""
        given = (item for c in (*weaker[::-1], self) for item in c.items() if item[1] is not None)
        return Config(dict(given), self.origin)

    def unknown(self, known: str, usual: Mapping[str, Any] = {}) -> list[str]:
        """The keys that are set, but neither among the words `known` nor at their `usual` value."""
        return [
            key
            for key, value in self._values.items()
            if key not in known.split() and value not in (None, {}, [], usual.get(key))
        ]

    def refuse_unknown(self, known: str, usual: Mapping[str, Any] = {}) -> None:
        if keys := self.unknown(known, usual):
            settings = ", ".join(f"{key} = {self._values[key]!r:.60}" for key in keys)
            raise UnsupportedError(f"{self.origin}: Lapilli cannot honour {settings}")

    def refuse(self, *keys: str) -> None:
        """Refuse settings that Lapilli cannot apply, unless they are absent, empty or false."""
        for key in keys:
            if self.raw(key):
                raise UnsupportedError(f"{self.origin}: its {key} is not supported")

    def choice(
        self, key: str, known: Collection[str], what: str, default: str | None = None
    ) -> str:
        """The value of `key`, which names `what`, such as "the activation"."""
        value = self.get(key, str, default)
        if value not in known:
            raise UnsupportedError(
                f"{self.origin}: {what} {value!r:.60} is not supported; Lapilli has "
                f"{', '.join(known)}"
            )
        return value

    def raw(self, key: str) -> Any:
        return self._values.get(key)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, "JSON", error) from None


def damaged(path: Path, kind: str, error: Exception) -> FormatError:
    """The error for a file that its parser refused."""
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            return FormatError(f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`")
    return FormatError(f"{path} is cut, damaged or not {kind}: {error}")
