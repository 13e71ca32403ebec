"""`capture`, which keeps a program for each way in which a function has been called."""

import functools
import inspect
import threading
import time
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from lapilli.base import settings
from lapilli.base.errors import DTypeError
from lapilli.base.lru import Lru
from lapilli.engine.call import diversion
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.monitor import Cause, OnCall, Recording
from lapilli.graph import causes, trees
from lapilli.graph.guards import Guard
from lapilli.graph.names import History
from lapilli.graph.program import Program
from lapilli.graph.recorder import Recorder, ResultIndex
from lapilli.graph.transforms import optimized
from lapilli.graph.trees import Arguments

KEPT_PROGRAMS = 32
Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


def capture(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Return a function that records `function`'s ops once, optimises them, and then replays.

    It records again for each new set of matrix shapes and types and of other arguments, and when
    a name that `function` uses is bound to another matrix or number. Matrices that it finds
    elsewhere, such as weights, are read anew by every replay; its Python code runs only while it
    is recorded. Each result is a fresh matrix.

    >>> @lp.capture
    ... def block(x):
    ...     return ops.layer_norm(x + ops.linear(x, weight, bias))
    """
    if not callable(function):
        raise DTypeError(f"capture: expected a function, got {type(function).__name__}")
    return Captured(function)


class _Entry(NamedTuple):
    program: Program | None
    returned: Any  # what the function gave, with a `ResultIndex` for each matrix
    guard: Guard
    depends_on_strides: bool
    is_settled: bool  # if not, the next call records again; see `Recorder.settle`
    on_call: OnCall | None = None  # in a profile


class _Programs:
    """The programs of a function, or of a method on one object."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._entries: Lru[tuple[Hashable, Hashable], _Entry] = Lru(KEPT_PROGRAMS)
        self._history = History()
        self._lock = threading.RLock()
        self._recording = threading.RLock()  # so that threads that start together record once

    def call(self, function: Callable[..., Any], arguments: Arguments) -> Any:
        if diversion.handler is not None:  # an outer capture or gradient takes these ops as its own
            return function(*arguments[0], **arguments[1])
        matrices: list[Matrix] = []
        key = trees.signature(arguments if arguments[1] else arguments[0], matrices)
        if matrices:  # before any lock: in a forked child, its holder may be gone
            matrices[0].engine.core.runtime.check_usable(self._name)
        entry = self._entry((key, None), function, arguments)
        if entry.depends_on_strides and not all(m.layout.is_contiguous for m in matrices):
            entry.guard.undo_changes()
            strides = tuple(matrix.layout.strides for matrix in matrices)
            entry = self._entry((key, strides), function, arguments)
        if entry.program is not None and not entry.program.can_take(matrices):
            entry.guard.undo_changes()
            if entry.on_call:
                entry.on_call(None)
            return trees.mapped(function(*arguments[0], **arguments[1]), _fresh)
        entry.guard.keep_changes()
        if entry.on_call and entry.program:
            entry.on_call(entry.program.copied_bytes(matrices))
        results = entry.program.run(matrices) if entry.program else []
        if type(entry.returned) is ResultIndex:
            return results[0]
        return trees.mapped(
            entry.returned, lambda leaf: results[leaf] if type(leaf) is ResultIndex else leaf
        )

    def _entry(
        self, key: tuple[Hashable, Hashable], function: Callable[..., Any], arguments: Arguments
    ) -> _Entry:
        entry = self._find(key, function, arguments)
        if entry is not None and entry.is_settled:
            return entry
        with self._recording:
            entry = self._find(key, function, arguments)
            if entry is not None and entry.is_settled:
                return entry
            cause = self._cause(key, function, arguments) if settings.text("PROFILE") else None
            start = time.perf_counter()
            with self._lock:  # a stale program keeps its old weights alive
                stale = {old for old, each in self._entries.items() if each.guard.is_stale}
                self._entries.discard(stale.__contains__)
            recorder = Recorder(self._name, keep_strides=key[1] is not None)
            entry = self._record(recorder, function, arguments, is_repeat=entry is not None)
            monitor = entry.program and entry.program.engine.core.runtime.monitor
            if cause and monitor:
                seconds = time.perf_counter() - start
                hashed = entry.guard.names.hashed((function, arguments))
                recording = Recording(self._name, self, cause, seconds, hashed)
                entry = entry._replace(on_call=monitor.recorded(recording))
            with self._lock:
                return self._entries.put(key, entry)

    def _cause(
        self, key: tuple[Hashable, Hashable], function: Callable[..., Any], arguments: Arguments
    ) -> Cause:
        """Say why a call has found no program."""
        with self._lock:
            entries = dict(self._entries.items())
        if (entry := entries.get(key)) is None:
            return causes.new_arguments(function, key[0], [known for known, _ in entries])
        if entry.guard.is_stale:
            return causes.MODULE
        name = entry.guard.names.changed((function, arguments))
        return causes.changed_name(name) if name or entry.is_settled else causes.SETTLING

    def _find(
        self, key: tuple[Hashable, Hashable], function: Callable[..., Any], arguments: Arguments
    ) -> _Entry | None:
        with self._lock:
            entry = self._entries.get(key)
        if entry is None or not entry.guard.holds((function, arguments)):
            return None
        closed = entry.program and entry.program.engine.core.runtime.unusable
        return None if closed else entry  # a function without arguments may use a new engine

    def _record(
        self,
        recorder: Recorder,
        function: Callable[..., Any],
        arguments: Arguments,
        is_repeat: bool,
    ) -> _Entry:
        guard = Guard(self._history)
        try:
            returned = guard.record(
                (function, arguments), lambda: recorder.run(function, arguments)
            )
            is_settled = recorder.settle(guard.names.storages, guard.weights, is_repeat=is_repeat)
        except BaseException:
            guard.undo_changes()
            raise
        graph = recorder.graph()
        if graph is None:
            return _Entry(None, returned, guard, depends_on_strides=False, is_settled=True)
        # Strides decide whether `reshape` gives a view or a copy, which only a write can tell.
        depends_on_strides = any(block.storage is None for block in graph.overwritten())
        runtime = graph.engine.core.runtime
        with runtime.lock:
            runtime.check_usable(self._name)
            program = Program(self._name, optimized(graph))
        return _Entry(program, returned, guard, depends_on_strides, is_settled)


class Captured:
    """A captured function. As a method, it keeps each object's programs while the object lives."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._programs = _Programs(self._name)
        self._by_object: dict[int, tuple[weakref.ref[Any], _Programs]] = {}

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._programs.call(self._function, (arguments, keywords))

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        binds = hasattr(type(self._function), "__get__") and not inspect.ismethod(self._function)
        if instance is None or not binds:
            return self
        key = id(instance)
        if key not in self._by_object:
            try:  # The callback runs no Python code, which would swallow a signal's exception.
                reference = weakref.ref(instance, functools.partial(self._by_object.pop, key))
            except TypeError:  # it has no weak references, so it is an argument like any other
                return types.MethodType(self, instance)
            self._by_object.setdefault(key, (reference, _Programs(self._name)))
        _, programs = self._by_object[key]
        method = types.MethodType(self._function, instance)

        def bound(*arguments: Any, **keywords: Any) -> Any:
            return programs.call(method, (arguments, keywords))

        bound.__name__, bound.__doc__ = self._name, self.__doc__
        bound.__dict__["__wrapped__"] = method
        return bound

    def __reduce__(self) -> Any:
        """A copy starts without programs. A decorated function goes by its name, as others do."""
        name = getattr(self, "__qualname__", "")
        if getattr(self._function, "__globals__", {}).get(name) is self:
            return name
        return Captured, (self._function,)

    def __repr__(self) -> str:
        return f"<captured {self._name}>"


def _fresh(leaf: Any) -> Any:
    return leaf.astype(leaf.dtype) if isinstance(leaf, Matrix) else leaf
