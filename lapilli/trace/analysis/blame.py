"""`blame`: whether a recorded fault is the kernel's or the driver's.

The trace's own dispatches run on an emulated card that poses as the recorded one. A kernel that
has a hazard there, or breaks its contract there, is at fault. If it failed on the card, and is
sound there whatever the driver may choose, the driver is.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import msgspec

from lapilli.base.errors import ArgumentError, FormatError
from lapilli.engine.bindings.device import FEATURES, Device, Limits
from lapilli.engine.bindings.emulated import cards
from lapilli.engine.bindings.emulated.binding import emulator_of
from lapilli.engine.bindings.emulated.hazards import Hazard
from lapilli.engine.bindings.emulated.poison import DEFAULT_POISON, OTHER_POISONS, Poison
from lapilli.engine.engine import Engine
from lapilli.engine.runtime.compiler import Compiler
from lapilli.trace.analysis import judge, text
from lapilli.trace.analysis.check import CheckReport, check
from lapilli.trace.analysis.replay import lacks_inputs, replay, unwatched
from lapilli.trace.analysis.report import Report
from lapilli.trace.format.container import Ending
from lapilli.trace.format.records import Log, Machine, SemanticDispatch

Culprit = Literal["kernel", "driver"]
_MOST_EXPLAINED = 3
_UNDEFINED_VALUES = (
    "Its result depends on a value that Vulkan leaves undefined. Look for a variable that is read "
    "before it is set, an output element that is never stored, `%` with a negative operand, a "
    "float that does not fit the integer it is converted to, or a shuffle from an inactive lane."
)
_PARTIAL_SUBGROUPS = (
    "This driver may run {lanes} lanes in a subgroup while gl_SubgroupSize says {reported}, as "
    "Vulkan allows. Take the size from subgroupAdd(1u) instead, or go by gl_NumSubgroups and "
    "gl_SubgroupID. The device emulated:intel-iris-xe:{lanes} runs kernels in that way."
)


@dataclass(frozen=True)
class Fault:
    op: SemanticDispatch  # as it was recorded
    culprit: Culprit
    on_card: str
    emulated: str
    hazards: tuple[Hazard, ...] = ()
    advice: str = ""  # what to look for in the kernel, where that is known

    def __str__(self) -> str:
        title = f"The {self.culprit} is at fault in {self.op.title}"
        details = [*text.identify(self.op), ("recorded", self.on_card), ("emulated", self.emulated)]
        if self.advice:
            details.append(("advice", self.advice))
        lines = [line for hazard in self.hazards[:_MOST_EXPLAINED] for line in _lines(hazard)]
        return "\n".join([text.block(title, details), *lines])


@dataclass(frozen=True, repr=False)
class BlameReport(Report):
    """It lists the recorded ops that were run again. `failures` has those of the `faults`."""

    faults: list[Fault]
    stopped: bool  # the recording ended before its program did
    replay: Log

    @property
    def ok(self) -> bool:
        return super().ok and not self.stopped

    @property
    def culprit(self) -> Culprit | None:
        """Who is at fault in the first failure, if there is one."""
        return self.faults[0].culprit if self.faults else None

    def __str__(self) -> str:
        parts = [f"{self._tally()}.\nJudged {self.judged}."]
        parts += map(str, self.faults[:_MOST_EXPLAINED])
        if later := self.faults[_MOST_EXPLAINED:]:
            culprits = sorted({f"the {fault.culprit}" for fault in later})
            parts.append(f"At fault in {text.count(len(later), 'more op')}: {', '.join(culprits)}.")
        if self.culprit == "driver":
            parts.append(
                "The driver includes the vendor's compiler, and stands for the hardware too. The "
                "emulated card has exact functions, and keeps NaNs and denormals, as a real one "
                "need not."
            )
        if self.passed and not self.faults:
            parts.append("Neither the kernels nor the outputs that were recorded show a fault.")
        return "\n\n".join(parts + self._unchecked())

    def document(self) -> dict[str, Any]:
        """The report as JSON values."""
        document = self._document()
        for failure, fault in zip(document["failures"], self.faults, strict=True):
            failure |= {"culprit": fault.culprit, "recorded": fault.on_card}
            failure["advice"] = fault.advice
            failure["hazards"] = [asdict(hazard) for hazard in fault.hazards]
        return document | {"culprit": self.culprit, "replayed": True, "stopped": self.stopped}


@dataclass(frozen=True)
class _Run:
    """What became of one op on the emulated card."""

    op: SemanticDispatch
    card: Device
    poison: Poison
    hazards: tuple[Hazard, ...]
    broken: str | None  # how it broke its contract
    unjudged: str | None  # why it could not be held to one
    uses_undefined: bool = False  # its outputs change with the poison

    @property
    def fails(self) -> bool:
        return bool(self.hazards or self.broken)

    @property
    def summary(self) -> str:
        conditions = f"with subgroups of {cards.driver_subgroup_size(self.card)}"
        if self.poison != DEFAULT_POISON:
            conditions += f" and undefined values that are {self.poison.description}"
        found = [*dict.fromkeys(hazard.kind for hazard in self.hazards), self.broken]
        return f"{conditions}, {'; '.join(filter(None, found))}"

    @property
    def advice(self) -> str:
        lanes, reported = cards.driver_subgroup_size(self.card), self.card.limits.subgroup_size
        advice = []
        if lanes < reported:
            advice.append(_PARTIAL_SUBGROUPS.format(lanes=lanes, reported=reported))
        if self.uses_undefined:
            advice.append(_UNDEFINED_VALUES)
        return " ".join(advice)


def blame(log: Log) -> BlameReport:
    """Emulate the ops that failed or were in flight on the card, or all if there are none."""
    if not log.ops and not log.in_flight:
        raise ArgumentError("replay: the trace has no ops")
    recorded = check(log)
    suspects = recorded.failures + log.in_flight
    ops = suspects if suspects and not lacks_inputs(suspects) else log.ops + log.in_flight
    suspected = {op.index for op in suspects}
    runs: list[_Run] = []
    for machine, stretch in itertools.groupby(ops, lambda op: op.machine):
        runs += _emulate_thoroughly(list(stretch), posing_as(machine), suspected)

    passed, unchecked, faults, reasons = [], [], [], {}
    for op, run in zip(ops, runs, strict=True):
        if run.fails:
            on_card = _on_card(op, log, recorded)
            faults.append(Fault(op, "kernel", on_card, run.summary, run.hazards, run.advice))
        elif run.unjudged:
            unchecked.append(op)
            reasons[op.index] = run.unjudged
        elif op.index in suspected:
            sound = "the same dispatches keep the contract, and have no hazard"
            faults.append(Fault(op, "driver", _on_card(op, log, recorded), sound))
        else:
            passed.append(op)
    reasons |= {fault.op.index: fault.emulated for fault in faults}

    again = [replace(run.op, index=index) for index, run in enumerate(runs)]
    machines = list(dict.fromkeys(op.machine for op in again))
    judged = f"{text.count(len(ops), 'op')} on an emulated card that poses as {text.machines(log)}"
    stopped = log.ending == Ending.STOPPED
    replayed = Log(machines, again, replayed=True, name=log.name)
    if stopped:
        replayed.ending = log.ending
    failures = [fault.op for fault in faults]
    return BlameReport(passed, failures, unchecked, reasons, judged, faults, stopped, replayed)


def posing_as(machine: Machine) -> Device:
    """An emulated card with the limits and features that a trace has recorded."""
    try:
        limits = msgspec.convert(machine.limits, Limits)
    except msgspec.ValidationError as error:
        raise FormatError(f"replay: the recorded limits are damaged: {error}") from None
    if not {limits.subgroup_size, *limits.subgroup_sizes} <= set(cards.SUBGROUP_SIZES):
        raise FormatError(
            f"replay: the recorded subgroup sizes, {limits.subgroup_size} and "
            f"{limits.subgroup_sizes}, are not powers of two up to 128"
        )
    name, driver = text.printable(machine.device), text.printable(machine.driver)
    features = frozenset(FEATURES).intersection(machine.features)
    # The modules are stored, so nothing is lost with what the compiler here cannot build.
    features = features.difference(Compiler().lacking())
    return cards.emulate(Device(0, name, machine.vendor, machine.type, driver, limits, features))


def _emulate_thoroughly(
    ops: Sequence[SemanticDispatch], card: Device, suspected: set[int]
) -> list[_Run]:
    """Give a run of each op. For a suspect, it is one that fails, if any choice leads to that."""
    runs = _emulate(ops, card, DEFAULT_POISON)
    for position, (op, run) in enumerate(zip(ops, runs, strict=True)):
        if op.index not in suspected or run.hazards or lacks_inputs([op]):
            continue
        if run.broken:
            (other,) = _emulate([op], card, OTHER_POISONS[0])
            runs[position] = replace(run, uses_undefined=_outputs(other) != _outputs(run))
        else:
            runs[position] = next((other for other in _reruns(op, card) if other.fails), run)
    return runs


def _reruns(op: SemanticDispatch, card: Device) -> Iterator[_Run]:
    """Run an op with the other subgroup sizes and undefined values that a driver may pick."""
    leaves_size_free = any(not dispatch.subgroup_size for dispatch in op.lowering.dispatches)
    if leaves_size_free and cards.may_run_partial_subgroups(card):
        for size in cards.subgroup_sizes(card):
            if size != cards.driver_subgroup_size(card) and size <= card.limits.subgroup_size:
                yield from _emulate([op], cards.with_subgroup_size(card, size), DEFAULT_POISON)
    for poison in OTHER_POISONS:
        (run,) = _emulate([op], card, poison)
        yield replace(run, uses_undefined=True)  # if it fails, since the first run did not


def _outputs(run: _Run) -> list[bytes]:
    return [array.tobytes() for array in judge.arrays_of(run.op.outputs) if array is not None]


def _emulate(ops: Sequence[SemanticDispatch], card: Device, poison: Poison) -> list[_Run]:
    counts = [0]  # of the hazards so far, after each op
    with unwatched(), Engine(card) as engine:
        emulator = emulator_of(engine.core.runtime.binding)
        emulator.poison = poison
        with emulator.collecting_hazards() as hazards:
            log = replay(
                Log(ops=list(ops)),
                engine,
                exact=True,
                recorded_inputs=True,
                after_op=lambda: counts.append(len(hazards)),
            )
    report = check(log)
    broken = {op.index: report.reasons[op.index] for op in report.failures}
    unjudged = {op.index: report.reasons[op.index] for op in report.unchecked}
    return [
        _Run(
            op,
            card,
            poison,
            tuple(hazards[start:end]),
            broken.get(op.index),
            unjudged.get(op.index),
        )
        for op, (start, end) in zip(log.ops, itertools.pairwise(counts), strict=True)
    ]


def _on_card(op: SemanticDispatch, log: Log, recorded: CheckReport) -> str:
    if op in log.in_flight:
        return "it was running when the program ended"
    if op in recorded.failures:
        return recorded.reasons[op.index]
    if op in recorded.unchecked:
        return f"unchecked, as {recorded.reasons[op.index]}"
    return "its values kept the contract"


def _lines(hazard: Hazard) -> list[str]:
    return [f"  {text.printable(line)}" for line in str(hazard).splitlines()]
