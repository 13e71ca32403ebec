"""A trace with fewer values."""

from dataclasses import replace
from pathlib import PureWindowsPath

from lapilli.trace.format.records import Lineage, Log, Operand, SemanticDispatch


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
