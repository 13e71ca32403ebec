"""The inside of an engine, which capture, traces and tools build on. It is `engine.core`."""

import os
import random
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from lapilli.base.errors import CaptureError
from lapilli.engine.bindings.device import Device
from lapilli.engine.bindings.protocol import Timing
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.planner import Planner
from lapilli.engine.lowering.recipe import Recipe
from lapilli.engine.lowering.tuning import TuningFile
from lapilli.engine.runtime.memory import Storage, StorageView
from lapilli.engine.runtime.runtime import Runtime

Storages = Sequence[Storage | None]
Views = tuple[StorageView | None, ...]
Result = TypeVar("Result")
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MODELS = _PACKAGE + "models" + os.sep  # written on the public API, so they count as callers


class Callee(NamedTuple):
    """The module or model that has returned, as a trace is told of it."""

    scope: str  # in which it ran
    children: tuple[str, ...] | None  # the names of a module's children; None if it is no module
    has_scope: bool  # whether it opened that scope itself, as a child does
    is_model: bool


class Origin(NamedTuple):
    """Where an op came from. A fused op also has the calls that it stands for."""

    scope: str
    source: str
    parts: tuple["Call", ...] = ()


@dataclass(eq=False)
class Call:
    """One use of an op, as observers and capture see it."""

    recipe: Recipe
    inputs: Views
    outputs: Views
    scalars: Mapping[str, Any]
    origin: Origin
    timings: list[Timing | None] = field(default_factory=list)  # see Runtime.launch

    @property
    def attributes(self) -> dict[str, Any]:
        return {**self.recipe.attributes, **self.scalars}


class SharedSeed:
    """Stands for a seed that a captured program draws once in each replay, for several ops.

    Dropout and its gradient need the same mask.
    """


class Observer(Protocol):
    """Watches an engine's ops. Its methods run under the engine's lock and may read storages."""

    def before(self, call: Call) -> None:
        """The call is valid and about to be queued. Its inputs still hold what it will read."""

    def after(self, call: Call) -> None:
        """The call is queued, and the versions of the storages that it writes have risen."""

    def abandon(self, call: Call) -> None:
        """The call that `before` announced raised, and was not queued."""

    def finish(self) -> None:
        """The engine is about to close."""


class _PerThread(threading.local):
    scope = ""
    observers: tuple[Observer, ...] = ()
    seeds: random.Random | None = None


class _Attribution(threading.local):
    source: str | None = None


_attribution = _Attribution()


class Core:
    """Callers hold `lock` around `run`, and around any use of `runtime` or `planner`."""

    def __init__(self, device: Device, binding: str) -> None:
        self.runtime = Runtime(device, binding)
        try:
            self.planner = Planner(self.runtime, TuningFile(self.runtime.device, binding))
        except BaseException:
            self.runtime.close()
            raise
        # The first-use check takes this over, so that it builds no kernel that it has condemned.
        self.build_ahead: Callable[[Sequence[Recipe]], None] = self.runtime.build_ahead
        self.global_observers: tuple[Observer, ...] = ()  # they watch every thread
        self._thread = _PerThread()
        self._seeds = random.Random()

    @property
    def lock(self) -> AbstractContextManager[bool]:
        return self.runtime.lock

    @contextmanager
    def using(self, op: str) -> Iterator[Runtime]:
        """A block under the lock, unless the engine is closed or lost.

        This is for tools. Paths that must survive a signal's exception take the lock themselves,
        since one that lands inside `contextlib` would leave it held.
        """
        with self.runtime.lock:
            self.runtime.check_usable(op)
            yield self.runtime

    @property
    def scope(self) -> str:
        return self._thread.scope

    @contextmanager
    def scoped(self, name: str) -> Iterator[None]:
        """A block in the scope `name`, inside the current scope.

        An exception from a signal's handler can skip a block's exit, which then runs only when the
        generator is collected. By that time an outer block may have closed this scope already.
        """
        outer = self._thread.scope
        own = _joined(outer, name)
        length = len(own) + 1  # The exit makes no call, since a handler could raise there.
        try:
            self._thread.scope = own
            yield
        finally:
            if f"{self._thread.scope}/"[:length] == f"{own}/":
                self._thread.scope = outer

    def call_in_scope(
        self, name: str, work: Callable[[], Result], within: str | None = None
    ) -> Result:
        """Call `work` in the scope `name`, inside `within` or else inside the current scope.

        Unlike a `with` block, a call restores the scope at once, wherever a signal arrives.
        """
        outer = self._thread.scope
        try:
            self._thread.scope = _joined(outer if within is None else within, name)
            return work()
        finally:
            self._thread.scope = outer

    def call_as(self, origin: Origin, work: Callable[[], Result]) -> Result:
        """Call `work`, whose ops count as coming from this scope and line of source."""
        scope, source = self._thread.scope, _attribution.source
        try:
            self._thread.scope, _attribution.source = origin.scope, origin.source
            return work()
        finally:
            self._thread.scope, _attribution.source = scope, source

    @property
    def observers(self) -> tuple[Observer, ...]:
        return self._thread.observers + self.global_observers

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        self._thread.observers += (observer,)
        try:
            yield
        finally:
            self._thread.observers = tuple(o for o in self._thread.observers if o is not observer)

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        """A block of the engine's own work, under the lock, which no trace or check sees."""
        outer = self._thread.observers, self.global_observers, self._thread.scope
        self._thread.observers, self.global_observers, self._thread.scope = (), (), ""
        try:
            yield
        finally:
            self._thread.observers, self.global_observers, self._thread.scope = outer

    def draw_seed(self) -> int:
        return (self._thread.seeds or self._seeds).getrandbits(63)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """A block in which the seeds that this thread's ops draw follow from this one."""
        outer, self._thread.seeds = self._thread.seeds, random.Random(seed)
        try:
            yield
        finally:
            self._thread.seeds = outer

    def run(
        self,
        recipe: Recipe,
        inputs: Storages,
        scalars: Mapping[str, Any],
        out: Storages | None = None,
        workspace: Storage | None = None,
        origin: Origin | None = None,
    ) -> Storages:
        """Queue a recipe, tell the observers, and give its outputs: `out`'s, or else new ones."""
        runtime, op = self.runtime, recipe.op
        name = op.contract.name
        outputs = [
            (out[index] if out else None) or (layout and runtime.allocate(nbytes, name))
            for index, (layout, nbytes) in enumerate(
                zip(recipe.outputs, recipe.output_bytes, strict=True)
            )
        ]
        storages = [*inputs, *outputs]
        for storage in storages:
            if storage is not None and storage.region is None:
                require_values(storage, name)
        if op.seed is not None and scalars[op.seed] is None:
            scalars = {**scalars, op.seed: self.draw_seed()}
        written = list(filter(None, (*(out or ()), workspace)))
        if observers := self.observers:
            views = _views(inputs, recipe.inputs), _views(outputs, recipe.outputs)
            call = Call(recipe, *views, scalars, origin or Origin(self.scope, caller()))
            with _announced(call, observers):
                runtime.launch(
                    recipe,
                    storages,
                    scalars,
                    workspace=workspace,
                    written=written,
                    timings=call.timings,
                )
        else:
            runtime.launch(recipe, storages, scalars, workspace=workspace, written=written)
        runtime.queue.relieve()
        return outputs

    def close(self) -> None:
        with self.lock:
            try:
                if self.runtime.unusable is None:
                    for observer in self.observers:
                        observer.finish()
            finally:
                self.runtime.close()


def require_values(storage: Storage, op: str) -> None:
    if storage.is_tracer:
        raise CaptureError(
            f"{op}: one of its matrices was made inside a captured function and has no values; "
            "return it from that function, or keep state in place, as in `state[...] = new`"
        )


def is_own_file(file: str) -> bool:
    return file.startswith(_PACKAGE)


def caller() -> str:
    """The file and line of the nearest frame outside Lapilli's own layers."""
    if _attribution.source is not None:
        return _attribution.source
    frame = sys._getframe(1)
    while frame.f_back is not None:
        file = frame.f_code.co_filename
        if not file.startswith(_PACKAGE) or file.startswith(_MODELS):
            break
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _joined(scope: str, name: str) -> str:
    return f"{scope}/{name}" if scope else name


def _views(storages: Storages, layouts: Sequence[Layout | None]) -> Views:
    pairs = zip(storages, layouts, strict=True)
    return tuple([StorageView(s, layout) if s and layout else None for s, layout in pairs])


@contextmanager
def _announced(call: Call, observers: Sequence[Observer]) -> Iterator[None]:
    told: list[Observer] = []
    try:
        for observer in observers:
            observer.before(call)
            told.append(observer)
        yield
    except BaseException:
        for observer in told:
            observer.abandon(call)
        raise
    for observer in observers:
        observer.after(call)
