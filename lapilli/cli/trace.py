"""`lapilli trace`: the debugger's verbs on trace files."""

import argparse
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lapilli import ArgumentError, DeviceError, Engine, Trace, devices
from lapilli.base import settings
from lapilli.cli.common import (
    BAD_INPUT,
    FAULT,
    FINE,
    add_engine_options,
    add_json_option,
    open_engine,
    print_json,
    say,
)
from lapilli.engine.bindings.emulated import cards
from lapilli.trace.analysis import show, text
from lapilli.trace.analysis.blame import BlameReport
from lapilli.trace.analysis.check import CheckReport
from lapilli.trace.analysis.diff import DiffReport
from lapilli.trace.analysis.replay import needs_replay
from lapilli.trace.format.container import MAGIC

Verb = Callable[[Trace, argparse.Namespace], int]
_PRIVACY = "it holds the program's weights and inputs; `lapilli trace strip` removes them"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"Record a program with LAPILLI_TRACE=FILE. Mind that {_PRIVACY}."
    verbs = parser.add_subparsers(required=True, metavar="VERB")

    def add(name: str, verb: Verb, summary: str) -> argparse.ArgumentParser:
        command = verbs.add_parser(name, help=summary, description=summary)
        command.add_argument("trace", type=Path, help="a trace file")
        command.set_defaults(verb=verb)
        add_json_option(command)
        return command

    def add_output(command: argparse.ArgumentParser, summary: str) -> None:
        command.add_argument("-o", "--output", type=Path, metavar="FILE", help=summary)

    command = add("show", _show, "print the ops by scope, and the time by contract")
    command.add_argument("--scope", metavar="GLOB", help="only the ops in matching scopes")
    command.add_argument("--contract", metavar="GLOB", help="only the ops of matching contracts")
    command.add_argument("--dispatches", action="store_true", help="print each dispatch in full")

    add_engine_options(add("check", _check, "hold each op to its contract"))

    command = add("replay", _replay, "run the ops on a device here, and check the result")
    add_engine_options(command)
    add_output(command, "save the replay's trace")
    kernels = command.add_mutually_exclusive_group()
    kernels.add_argument(
        "--same-kernels", action="store_true", help="choose the recorded lowerings"
    )
    kernels.add_argument(
        "--exact",
        action="store_true",
        help="run the file's own SPIR-V; only for a file you trust. With `--device emulated`, or "
        "if the recorded card is not here, emulate that card and blame its driver or the kernel",
    )

    command = add("diff", _diff, "find the op at which two runs part")
    command.add_argument("other", type=Path, help="a trace of the same program")

    command = add("drift", _drift, "compare runs in other types, such as float32 and float16")
    command.add_argument("other", type=Path, help="a trace of the same model on the same inputs")

    command = add("compare", _compare, "find the first module that differs from the original")
    about = "a safetensors file of the original's activations, from lapilli.torch.activations"
    command.add_argument("reference", type=Path, help=about)
    add_engine_options(command)

    command = add("reduce", _reduce, "cut out the first op that fails or overflows, and shrink it")
    add_engine_options(command)
    add_output(command, "the reduced trace (default: TRACE with the suffix .reduced.lptrace)")
    command.add_argument("--op", type=int, metavar="INDEX", help="this op, failing or not")
    command.add_argument("--script", type=Path, metavar="FILE", help="also write a Python script")

    command = add("export", _export, "write Chrome trace JSON, for Perfetto")
    add_output(command, "default: TRACE with the suffix .json")

    command = add("view", _view, "write one HTML file that shows the trace")
    add_output(command, "default: TRACE with the suffix .html")
    command.add_argument("--drift", type=Path, metavar="OTHER", help="also plot this run's drift")
    about = "also plot the comparison with this safetensors file of the original's activations"
    command.add_argument("--reference", type=Path, metavar="FILE", help=about)

    command = add("strip", _strip, "write a copy without the weights, inputs and results")
    add_output(command, "default: TRACE with the suffix .stripped.lptrace")


def run(arguments: argparse.Namespace) -> int:
    # Left exported in the shell, it would have a replay overwrite the very file that it reads.
    os.environ.pop("LAPILLI_TRACE", None)
    if arguments.verb is _compare:
        _refuse_swapped(arguments.trace, arguments.reference)
    status: int = arguments.verb(Trace.load(arguments.trace), arguments)
    return status


def _show(trace: Trace, arguments: argparse.Namespace) -> int:
    scope, contract = arguments.scope, arguments.contract
    ops = show.select(trace.ops, scope, contract)
    if trace.ops and not ops:
        say("lapilli: no op matches the filters")
    if arguments.json:
        print_json(show.document(trace.log, ops))
    else:
        print(trace.show(scope=scope, contract=contract, dispatches=arguments.dispatches))
    return FINE


def _check(trace: Trace, arguments: argparse.Namespace) -> int:
    with ExitStack() as opened:
        status = _report(trace.check(_replay_engine(trace, arguments, opened)), arguments)
    return FAULT if trace.in_flight else status


def _replay(trace: Trace, arguments: argparse.Namespace) -> int:
    output = arguments.output and _output(arguments, "")
    if arguments.exact and _should_emulate(trace, arguments):
        report = trace.blame()
        if output:
            Trace(report.replay).save(output)
        return _report(report, arguments)
    with open_engine(arguments) as engine:
        again = trace.replay(engine, same_kernels=arguments.same_kernels, exact=arguments.exact)
    if output:
        again.save(output)
    status = _report(again.check(), arguments)
    pairs = zip(trace.ops + trace.in_flight, again.ops, strict=True)
    if others := sum(old.lowering.choices != new.lowering.choices for old, new in pairs):
        hint = "" if arguments.same_kernels else "; --same-kernels asks for the recorded ones"
        say(f"lapilli: the replay chose other kernels at {text.count(others, 'op')}{hint}")
    return status


def _should_emulate(trace: Trace, arguments: argparse.Namespace) -> bool:
    """Whether an emulated card is asked for, or no device is and the recorded one is not here."""
    wanted = settings.text("DEVICE") if arguments.device is None else arguments.device
    if wanted is not None and cards.is_emulated(wanted):
        if ":" in wanted:
            cards.named(wanted)  # refuses a misspelt name
        return True
    if wanted is not None or arguments.binding is not None:
        return False
    try:
        here = {device.name for device in devices()}
    except DeviceError:
        return True
    return not all(machine.device in here for machine in trace.machines)


def _diff(trace: Trace, arguments: argparse.Namespace) -> int:
    return _report(trace.diff(Trace.load(arguments.other)), arguments)


def _drift(trace: Trace, arguments: argparse.Namespace) -> int:
    report = trace.drift(Trace.load(arguments.other))
    _print(report, arguments)
    return FINE


def _compare(trace: Trace, arguments: argparse.Namespace) -> int:
    with ExitStack() as opened:
        report = trace.compare(arguments.reference, _replay_engine(trace, arguments, opened))
    _print(report, arguments)
    if report.failures:
        return FAULT
    if not report.ok:
        why = "the recording stopped early" if report.rows else "no module has a partner"
        if report.is_ambiguous:
            why = "the trace does not show where the model's call ends"
        say(f"lapilli: error: {why}")
    return FINE if report.ok else BAD_INPUT


def _refuse_swapped(trace: Path, reference: Path) -> None:
    if _is_trace(reference) and trace.is_file() and not _is_trace(trace):
        raise ArgumentError(
            f"compare: {reference} is a trace and {trace} is not; swap them, as in "
            "`lapilli trace compare TRACE REFERENCE`"
        )


def _is_trace(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def _reduce(trace: Trace, arguments: argparse.Namespace) -> int:
    output = _output(arguments, ".reduced.lptrace")
    if arguments.script:
        _refuse_overwrite(arguments.script, arguments.trace, output)
    with ExitStack() as opened:
        asked = arguments.device is not None or arguments.binding is not None
        engine = opened.enter_context(open_engine(arguments)) if asked else None
        index = _first_fault(trace, engine) if arguments.op is None else arguments.op
        small = trace.reduce(index, engine)
    small.save(output)
    if arguments.script:
        small.script(arguments.script)
    (op,) = small.ops + small.in_flight
    if not arguments.json:
        print(
            "\n".join(
                [*map(text.printable, small.notes), text.printable(f"Now: {text.signature(op)}.")]
            )
        )
    if small.log.values != "none":
        say("lapilli: the file holds this op's share of the program's weights and inputs")
    return _wrote(output, arguments, index=index, notes=small.notes, call=text.signature(op))


def _export(trace: Trace, arguments: argparse.Namespace) -> int:
    output = _output(arguments, ".json", b'"traceEvents"')
    trace.export(output)
    return _wrote(output, arguments)


def _view(trace: Trace, arguments: argparse.Namespace) -> int:
    output = _output(arguments, ".html", b"<title>Lapilli trace</title>")
    _refuse_overwrite(output, *filter(None, [arguments.drift, arguments.reference]))
    other = arguments.drift and Trace.load(arguments.drift)
    trace.view(output, drift=other, reference=arguments.reference)
    return _wrote(output, arguments)


def _strip(trace: Trace, arguments: argparse.Namespace) -> int:
    output = _output(arguments, ".stripped.lptrace")
    trace.save(output, values="none")
    return _wrote(output, arguments)


def _replay_engine(trace: Trace, arguments: argparse.Namespace, opened: ExitStack) -> Engine | None:
    """A check of recorded outputs needs no Vulkan, so none is opened for it."""
    if needs_replay(trace.log):
        return opened.enter_context(open_engine(arguments))
    if arguments.device is not None or arguments.binding is not None:
        say("lapilli: nothing is run for this trace; `lapilli trace replay` tries a device")
    return None


def _first_fault(trace: Trace, engine: Engine | None) -> int:
    report = trace.check(engine)
    op = report.first_failure or next(iter(trace.in_flight + report.non_finite), None)
    if op is None:
        raise ArgumentError(
            f"reduce: no op fails ({len(report.passed)} passed, {len(report.unchecked)} "
            "unchecked); name one with --op"
        )
    return op.index


def _print(report: Any, arguments: argparse.Namespace) -> None:
    if arguments.json:
        print_json(report.document())
    else:
        print(report)


def _report(report: BlameReport | CheckReport | DiffReport, arguments: argparse.Namespace) -> int:
    _print(report, arguments)
    if report.failures:
        return FAULT
    if not report.ok:
        why = "the recording stopped early" if report.passed else "no op could be judged"
        say(f"lapilli: error: {why}")
    if any(op.lowering.op is None for op in report.unchecked):
        say(
            "lapilli: this command cannot know a custom op. In Python, define the op, and then "
            "call `lp.Trace.load(path).blame()`, or `.check()`"
        )
    return FINE if report.ok else BAD_INPUT


def _output(arguments: argparse.Namespace, suffix: str, mark: bytes = b"") -> Path:
    """A file that the user did not name is replaced only if it has the verb's own `mark`."""
    output: Path = arguments.output or arguments.trace.with_suffix(suffix)
    _refuse_overwrite(output, arguments.trace)
    if arguments.output is None and output.is_file():
        with output.open("rb") as file:
            if mark not in file.read(4096):
                raise ArgumentError(
                    f"{output} exists, and Lapilli did not write it; name an --output"
                )
    return output


def _refuse_overwrite(output: Path, *others: Path) -> None:
    for other in others:
        if output.resolve() == other.resolve():
            raise ArgumentError(f"writing {output} would overwrite {other}; name another file")


def _wrote(output: Path, arguments: argparse.Namespace, **details: Any) -> int:
    nbytes = output.stat().st_size
    if arguments.json:
        print_json({"output": str(output), "bytes": nbytes, **details})
    else:
        say(f"wrote {output} ({text.size(nbytes)})")
    return FINE
