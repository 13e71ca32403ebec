"""Tells the traces which matrices each module returned, so that `compare` judges those.

A module's ops alone do not show its result: it may compute a value and return another, the program
may go on from the result, and a slice, a transpose or a reshape is no op. Telling queues no work.
A *model* is the outermost module that is running, or what a front end runs in the place of one.
"""

import dataclasses
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Protocol, TypeVar, runtime_checkable

from lapilli.engine.call import diversion
from lapilli.engine.core import Callee, Core
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.memory import StorageView

Result = TypeVar("Result")
_DEEPEST = 4  # containers in a result that are searched
Note = Callable[[Callee, Mapping[str, Matrix]], None]


@runtime_checkable
class ReturnObserver(Protocol):
    """An observer of an engine that also wants to know what modules return."""

    def returned(self, callee: Callee, results: Mapping[str, StorageView]) -> None:
        """The results are named by their positions or keys, such as "1.0" or "logits".

        There are none if a captured program no longer has them.
        """


class _PerThread(threading.local):
    is_in_model = False
    note: Note | None = None  # of the capture that is being recorded


_thread = _PerThread()


def call_model(
    call: Callable[[], Result], children: Collection[str] | None = None, core: Core | None = None
) -> Result:
    """Return what `call` does, and tell the traces of that.

    A child module passes the `core` on which it has opened its scope. Any other call is told of
    only if no model is running around it.
    """
    if _thread.is_in_model:
        result = call()
        if core is None or not (diversion.is_recording or core.observers):
            return result
    else:
        try:
            _thread.is_in_model = True
            result = call()
        finally:
            _thread.is_in_model = False
    note_return(result, children, has_scope=core is not None)
    return result


def note_return(
    result: Any, children: Collection[str] | None = None, *, has_scope: bool = False
) -> None:
    """Tell the traces, or the capture that is being recorded, that a call has this result."""
    _, first = next(_matrices_in(result), ("", None))
    if first is None or not (diversion.is_recording or first.engine.core.observers):
        return
    core, names = first.engine.core, None if children is None else tuple(children)
    callee = Callee(core.scope, names, has_scope, not _thread.is_in_model)
    matrices = {name: m for name, m in _matrices_in(result) if m.engine is first.engine}
    if not diversion.is_recording:
        views = {name: StorageView(m.storage, m.layout) for name, m in matrices.items()}
        tell_traces(core, callee, views)
    elif _thread.note and (callee.is_model or has_scope):
        _thread.note(callee, matrices)


def tell_traces(core: Core, callee: Callee, results: Mapping[str, StorageView]) -> None:
    """A model that was captured is no longer one when it is replayed inside another."""
    callee = callee._replace(is_model=callee.is_model and not _thread.is_in_model)
    if callee.is_model or callee.has_scope:
        with core.lock:
            for observer in core.observers:
                if isinstance(observer, ReturnObserver):
                    observer.returned(callee, results)


def call_noting(note: Note, work: Callable[[], Result]) -> Result:
    """Call `work`, which a capture records, and hand the results of its modules to `note`.

    A model counts even inside another one, since the program may later be replayed outside it.
    """
    outer = _thread.is_in_model, _thread.note
    try:
        _thread.is_in_model, _thread.note = False, note
        return work()
    finally:
        _thread.is_in_model, _thread.note = outer


def _matrices_in(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, Matrix]]:
    if isinstance(value, Matrix):
        yield ".".join(keys), value
        return
    if dataclasses.is_dataclass(value):
        value = {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    if isinstance(value, tuple | list | dict) and len(keys) < _DEEPEST:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _matrices_in(item, (*keys, str(key)))
