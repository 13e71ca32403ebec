"""A trace made fit to share: with fewer values, or as a script that needs nothing but Lapilli."""

import base64
import io
from dataclasses import replace
from pathlib import PureWindowsPath

from lapilli.trace.analysis import text
from lapilli.trace.format import writer
from lapilli.trace.format.records import Lineage, Log, Operand, SemanticDispatch

_DESCRIBED = 20
_TEMPLATE = '''\
"""Runs recorded Lapilli ops again, and exits with status 1 if one breaks its contract.

LAPILLI_DEVICE and LAPILLI_BINDING choose where. The values are in this file.
"""

{description}

import base64
import sys

import lapilli as lp


def main():
    trace = lp.Trace.load(base64.b64decode(TRACE))
    # The arrays are trace.ops[0].inputs[0].numpy(), and so on.
    with lp.Engine() as engine:
        report = trace.replay(engine, same_kernels=True).check()
    print(report)
    return 0 if report.ok else 1


TRACE = """
{payload}
"""

if __name__ == "__main__":
    sys.exit(main())
'''


def strip(log: Log, values: str) -> Log:
    """Keep "inputs", which is what a replay needs, or "none", which is for sharing."""
    lineage = Lineage()

    def needed(operand: Operand) -> bool:
        return values == "inputs" and not lineage.knows(operand.storage, operand.version)

    def stripped(op: SemanticDispatch) -> SemanticDispatch:
        inputs = tuple(o if o is None or needed(o) else replace(o, value=None) for o in op.inputs)
        lineage.note(op)
        op = without_folders(op) if values == "none" else op
        return replace(
            op, inputs=inputs, outputs=tuple(o and replace(o, value=None) for o in op.outputs)
        )

    ops = list(map(stripped, log.ops))
    return replace(log, ops=ops, in_flight=list(map(stripped, log.in_flight)))


def without_folders(op: SemanticDispatch) -> SemanticDispatch:
    """The op with only the name of its source file, since folders name users and projects."""
    source = PureWindowsPath(op.source).name  # which takes either kind of slash
    return replace(op, source=source, parts=tuple(map(without_folders, op.parts)))


def script(log: Log) -> str:
    """Return Python source that holds the trace, replays it and checks the result."""
    file = io.BytesIO()
    writer.write(log, file)
    payload = base64.encodebytes(file.getvalue()).decode().rstrip()
    lines = [f"Recorded on {text.machines(log)}", *map(text.printable, log.notes)]
    for op in log.ops[:_DESCRIBED]:
        lines += text.block(op.title, text.identify(op)).splitlines()
    description = "\n".join(f"# {line}" for line in lines)
    return _TEMPLATE.format(description=description, payload=payload)
