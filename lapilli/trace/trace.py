"""`Trace`: the ops of a run and the debugger's verbs, and how an engine comes to record."""

import io
import json
import operator
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lapilli.base import settings
from lapilli.base.errors import ArgumentError, DTypeError, LapilliError, OutOfRangeError
from lapilli.base.files import replacing
from lapilli.engine.core import Observer
from lapilli.engine.engine import Engine, check_engine, default_engine
from lapilli.trace import viewer
from lapilli.trace.analysis import export, show
from lapilli.trace.analysis.check import CheckReport, check
from lapilli.trace.analysis.compare.comparison import compare
from lapilli.trace.analysis.compare.reference import Activations, read
from lapilli.trace.analysis.compare.report import CompareReport
from lapilli.trace.analysis.diff import DiffReport, diff
from lapilli.trace.analysis.drift import DriftReport, drift
from lapilli.trace.analysis.live import Checker
from lapilli.trace.analysis.reduce import reduce
from lapilli.trace.analysis.replay import lacks_inputs, needs_replay, replay, replaying, unwatched
from lapilli.trace.analysis.sharing import script, strip
from lapilli.trace.format import reader, writer
from lapilli.trace.format.container import Container
from lapilli.trace.format.records import Log, Machine, SemanticDispatch
from lapilli.trace.record.recorder import check_values, recorded
from lapilli.trace.record.stream import StreamRecorder, stream_to

_UNCHECKED = ("0", "false", "off")


if TYPE_CHECKING:
    from lapilli.trace.analysis.blame import BlameReport

PathLike = str | os.PathLike[str]


class Trace:
    """What `Engine.record`, `Trace.load` and `LAPILLI_TRACE` give.

    Its values include the program's weights and inputs; `save(path, values="none")` omits them.
    """

    def __init__(self, log: Log, engine: Engine | None = None) -> None:
        self.log = log
        self._engine = engine and weakref.ref(engine)

    @property
    def ops(self) -> list[SemanticDispatch]:
        return self.log.ops

    @property
    def in_flight(self) -> list[SemanticDispatch]:
        """The ops that were running when the program died or lost its device."""
        return self.log.in_flight

    @property
    def complete(self) -> bool:
        """Whether the recording went on to the end of its program."""
        return self.log.complete

    @property
    def machines(self) -> list[Machine]:
        """The device, driver and software of each engine that was recorded."""
        return self.log.machines

    @property
    def notes(self) -> list[str]:
        """Why the recording stopped, or how the trace was reduced."""
        return self.log.notes

    @staticmethod
    def load(source: PathLike | bytes) -> "Trace":
        """Open a file, or its bytes. Values stay in the file until they are needed."""
        if isinstance(source, bytes | bytearray):
            return Trace(reader.read(io.BytesIO(source), "the trace"))
        path = _path(source, "load")
        return Trace(replace(reader.read(path.open("rb"), str(path)), name=path.name))

    def save(self, path: PathLike, *, values: str = "all") -> None:
        """Write the trace, with at most these values: "all", "inputs" or "none"."""
        check_values(values, "save")
        writer.save(self.log if values == "all" else strip(self.log, values), _path(path, "save"))

    def show(
        self, *, scope: str | None = None, contract: str | None = None, dispatches: bool = False
    ) -> str:
        """The ops as a tree by scope, then the time by contract. The filters are glob patterns."""
        ops = show.select(self.ops, scope, contract)
        return show.as_tree(self.log, ops, dispatches=dispatches)

    def check(self, engine: Engine | None = None) -> CheckReport:
        """Hold each op to its contract. A trace without outputs is replayed on `engine` first."""
        check_engine(engine, "check")
        if needs_replay(self.log):
            return check(replay(replace(self.log, in_flight=[]), engine or default_engine()))
        return check(self.log)

    def replay(
        self, engine: Engine | None = None, *, same_kernels: bool = False, exact: bool = False
    ) -> "Trace":
        """Run the ops again, planned anew for `engine`, and give that run's trace with all values.

        `same_kernels` makes the recorded run's choices of lowering wherever this device offers
        them. `exact` runs the recorded dispatches themselves, and so the trace's own SPIR-V: use
        it only on a file that you trust.
        """
        check_engine(engine, "replay")
        engine = engine or default_engine()
        return Trace(replay(self.log, engine, same_kernels=same_kernels, exact=exact), engine)

    def blame(self) -> "BlameReport":
        """Say whether a fault is the kernel's or the driver's.

        The recorded dispatches run on an emulated card that poses as the recorded one.
        """
        from lapilli.trace.analysis.blame import blame  # which loads the interpreter

        return blame(self.log)

    def diff(self, other: "Trace") -> DiffReport:
        """Find the first op at which two runs differ by more than its inputs and bounds explain."""
        return diff(self.log, _other_log(other, "diff"))

    def drift(self, other: "Trace") -> DriftReport:
        """Compare runs of one model in other types: each layer's error, and what each op adds."""
        return drift(self.log, _other_log(other, "drift"))

    def compare(self, reference: Activations, engine: Engine | None = None) -> CompareReport:
        """Find the first module that differs from the model that this one was ported from.

        `reference` is what `lapilli.torch.activations` gives, a mapping of module paths to arrays
        or tensors, or a safetensors file of either. A trace without outputs is first replayed.
        """
        check_engine(engine, "compare")
        activations, log = read(reference), self.log
        if needs_replay(log):
            log = replay(replace(log, in_flight=[]), engine or default_engine())
        return compare(log, activations)

    def reduce(self, index: int, engine: Engine | None = None) -> "Trace":
        """A trace of one op alone, made smaller while it still fails, or still overflows.

        Smaller cases are run again on `engine`, or else on the device that recorded the op if it
        is here. Where the fault does not show, the recorded values are sliced; `notes` says which.
        """
        check_engine(engine, "reduce")
        op = self._op(index)
        if op.index >= len(self.ops):
            return Trace(reduce(op, lambda: None, in_flight=True))
        start = replace(self.log, ops=self.ops[: op.index + 1], in_flight=[])
        if needs_replay(self.log):
            engine = engine or self._live_engine() or default_engine()
            op = replay(start, engine, same_kernels=True).ops[-1]
        with ExitStack() as opened:
            card = engine or self._live_engine()
            return Trace(reduce(op, lambda: card or _open_like(op.machine, opened)), card)

    def export(self, path: PathLike) -> None:
        """Write Chrome's trace-event JSON, which Perfetto opens."""
        _write(path, "export", json.dumps(export.chrome_trace(self.log), allow_nan=False))

    def view(
        self,
        path: PathLike,
        *,
        drift: "Trace | None" = None,
        reference: Activations | None = None,
    ) -> None:
        """Write one HTML file that shows the trace and its check, and needs no network.

        With `drift`, it also plots how far that other run is from this one. With `reference`, it
        plots what `compare` finds.
        """
        name = self.log.name or _path(path, "view").stem
        drifted = None if drift is None else self.drift(drift)
        compared = None if reference is None else self.compare(reference)
        _write(path, "view", viewer.page(self.log, name, drifted, compared))

    def script(self, path: PathLike) -> None:
        """Write a Python script that holds the trace, replays it and checks the result."""
        if lacks_inputs(self.ops + self.in_flight):
            raise ArgumentError("script: the trace lacks the values that a replay needs")
        _write(path, "script", script(strip(self.log, "inputs")))

    def __str__(self) -> str:
        return show.as_table(self.log)

    def __repr__(self) -> str:
        return f"<Trace of {len(self.ops)} ops>"

    def _op(self, index: int) -> SemanticDispatch:
        ops = self.ops + self.in_flight
        try:
            return ops[operator.index(index)]
        except TypeError:
            raise DTypeError(f"reduce: expected an op's index, got {index!r}") from None
        except IndexError:
            raise OutOfRangeError(f"reduce: there is no op {index} among {len(ops)}") from None

    def _live_engine(self) -> Engine | None:
        engine = self._engine() if self._engine else None
        return engine if engine is not None and engine.core.runtime.is_usable else None


def _other_log(other: object, verb: str) -> Log:
    if not isinstance(other, Trace):
        raise DTypeError(f"{verb}: expected a Trace, got {type(other).__name__}")
    return other.log


def _open_like(machine: Machine, opened: ExitStack) -> Engine | None:
    """An engine on the device that a trace names, if this computer has one."""
    for binding in dict.fromkeys((machine.binding, "direct")):
        try:
            with unwatched():
                return opened.enter_context(Engine(machine.device, binding))
        except LapilliError:
            continue
    return None


def _path(path: PathLike, verb: str) -> Path:
    try:
        return Path(path)
    except TypeError:
        raise DTypeError(f"{verb}: expected a path, got {type(path).__name__}") from None


def _write(path: PathLike, verb: str, contents: str) -> None:
    Container.let_go_of(_path(path, verb))
    with replacing(_path(path, verb)) as file:
        file.write(contents.encode(errors="backslashreplace"))


def record(engine: Engine, values: str) -> AbstractContextManager[Trace]:
    check_values(values, "record")
    return _recording(engine, values)


def observers(engine: Engine) -> Sequence[Observer]:
    """Return the observers that LAPILLI_TRACE and LAPILLI_CHECK ask for.

    The stream comes first, so that the op at which the checker raises is in the file.
    """
    found: list[Observer] = []
    check = settings.choice("CHECK", (*_UNCHECKED, "1", "true", "on", "finite"))
    path = settings.text("TRACE")
    if path and not replaying.active:
        found.append(StreamRecorder(stream_to(path), engine.core.runtime))
    if check not in _UNCHECKED:
        found.append(Checker(engine.core.runtime, finite=check == "finite"))
    return found


@contextmanager
def _recording(engine: Engine, values: str) -> Iterator[Trace]:
    with recorded(engine, values) as log:
        yield Trace(log, engine)
