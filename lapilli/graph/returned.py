"""Shows a trace the views that a model returns.

A slice, a transpose or a reshape is no op, so a trace sees one only when an op reads it. No op may
ever read a model's result. So while a trace keeps values, such a result is copied under the scope
`RETURNED_SCOPE`. The copy is dropped, and the caller gets the view itself.
"""

import threading
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from lapilli.engine.call import call_diverted, diversion
from lapilli.engine.core import RETURNED_SCOPE
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.memory import StorageView


@runtime_checkable
class ViewObserver(Protocol):
    """An observer of an engine that wants to see the views that a model returns."""

    def misses(self, view: StorageView) -> bool:
        """Return whether this is another view of a result than the one that it has recorded."""


class _PerThread(threading.local):
    is_in_model = False


_thread = _PerThread()


def call_model(call: Callable[[], Any]) -> Any:
    """Return what `call` does. Unless another model is running, show that to the traces."""
    if _thread.is_in_model or diversion.is_recording:
        return call()
    try:
        _thread.is_in_model = True
        result = call()
    finally:
        _thread.is_in_model = False
    matrices = _matrices_in(result)
    if any(map(_is_missed, matrices)):
        for matrix in matrices:  # All are copied, so that the copies stand for the whole result.
            with matrix.engine.core.scoped(RETURNED_SCOPE):
                call_diverted(None, matrix.copy)
    return result


def _matrices_in(result: Any) -> list[Matrix]:
    """Return the result, or the matrices that it holds directly. Deeper ones are mostly caches."""
    if hasattr(type(result), "__dataclass_fields__"):
        result = [getattr(result, name, None) for name in result.__dataclass_fields__]
    elif isinstance(result, dict):
        result = list(result.values())
    items = result if isinstance(result, tuple | list) else [result]
    return [item for item in items if isinstance(item, Matrix) and not item.storage.is_tracer]


def _is_missed(matrix: Matrix) -> bool:
    return any(
        isinstance(observer, ViewObserver)
        and observer.misses(StorageView(matrix.storage, matrix.layout))
        for observer in matrix.engine.core.observers
    )
