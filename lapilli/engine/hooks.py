"""What the engine needs from the layers above it. `lapilli/__init__.py` connects the two."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

from lapilli.engine.layout import Spec

if TYPE_CHECKING:
    from lapilli.engine.call import Observer
    from lapilli.engine.engine import Engine
    from lapilli.engine.matrix import Matrix


class Operators(Protocol):
    """The ops behind `Matrix`'s operators and methods."""

    def elementwise(self, name: str, *operands: Any) -> "Matrix": ...

    def matmul(self, a: "Matrix", b: "Matrix") -> "Matrix": ...

    def copy(self, x: "Matrix", dtype: Any) -> "Matrix": ...

    def assign(self, target: "Matrix", value: "Matrix") -> None: ...

    def zeros(self, engine: "Engine", spec: Spec) -> "Matrix": ...


class Tracing(Protocol):
    def record(self, engine: "Engine", values: str) -> AbstractContextManager[Any]:
        """What `Engine.record` gives."""

    def observers(self, engine: "Engine") -> Sequence["Observer"]:
        """Those that the environment asks for, to watch every thread of a new engine."""


operators: Operators
tracing: Tracing
