"""Tells the traces which matrices a model returned, so that `compare` knows where its call ends.

A model is the outermost module that is running. Its ops alone do not show its result: the program
may go on from that, and a slice, a transpose or a reshape is no op. Telling queues no work.
"""

import dataclasses
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Protocol, TypeVar, runtime_checkable

from lapilli.engine.call import diversion
from lapilli.engine.core import Core
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.memory import StorageView

Result = TypeVar("Result")
Children = tuple[str, ...] | None  # the names of a module's children; None if it is no module
Note = Callable[[Sequence[Matrix], Children], None]
_DEEPEST = 4  # containers in a result that are searched


@runtime_checkable
class ReturnObserver(Protocol):
    """An observer of an engine that also wants to know what a model returns."""

    def returned(self, scope: str, children: Children, results: Sequence[StorageView]) -> None:
        """A model that was called in this scope has returned these matrices."""


class _PerThread(threading.local):
    is_in_model = False
    note: Note | None = None  # of the capture that is being recorded


_thread = _PerThread()


def call_model(call: Callable[[], Result], children: Collection[str] | None = None) -> Result:
    """Return what `call` does. Unless another model is running, tell the traces of that."""
    if _thread.is_in_model:
        return call()
    try:
        _thread.is_in_model = True
        result = call()
    finally:
        _thread.is_in_model = False
    note_return(result, children)
    return result


def note_return(result: Any, children: Collection[str] | None = None) -> None:
    """Tell the traces, or the capture that is being recorded, that a model has this result."""
    first = next(_matrices_in(result), None)
    if first is None or not (diversion.is_recording or first.engine.core.observers):
        return
    core, names = first.engine.core, None if children is None else tuple(children)
    matrices = [matrix for matrix in _matrices_in(result) if matrix.engine is first.engine]
    if not diversion.is_recording:
        tell_traces(core, core.scope, names, [StorageView(m.storage, m.layout) for m in matrices])
    elif _thread.note:
        _thread.note(matrices, names)


def tell_traces(core: Core, scope: str, children: Children, results: Sequence[StorageView]) -> None:
    if not _thread.is_in_model:
        with core.lock:
            for observer in core.observers:
                if isinstance(observer, ReturnObserver):
                    observer.returned(scope, children, results)


def call_noting(note: Note, work: Callable[[], Result]) -> Result:
    """Call `work`, which a capture records, and hand the results of its models to `note`.

    They count even inside another model, since the program may later be replayed outside it.
    """
    outer = _thread.is_in_model, _thread.note
    try:
        _thread.is_in_model, _thread.note = False, note
        return work()
    finally:
        _thread.is_in_model, _thread.note = outer


def _matrices_in(value: Any, depth: int = 0) -> Iterator[Matrix]:
    if isinstance(value, Matrix):
        yield value
        return
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, tuple | list | dict) and depth < _DEEPEST:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _matrices_in(item, depth + 1)
