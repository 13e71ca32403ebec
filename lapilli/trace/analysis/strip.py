"""A trace with fewer values."""

from dataclasses import replace

from lapilli.trace.format.records import Lineage, Log, Operand, SemanticDispatch


def strip(log: Log, values: str) -> Log:
    """Keep "inputs", which is what a replay needs, or "none"."""
    lineage = Lineage()

    def needed(operand: Operand) -> bool:
        return values == "inputs" and not lineage.knows(operand.storage, operand.version)

    def stripped(op: SemanticDispatch) -> SemanticDispatch:
        inputs = tuple(o if o is None or needed(o) else replace(o, value=None) for o in op.inputs)
        lineage.note(op)
        return replace(
            op, inputs=inputs, outputs=tuple(o and replace(o, value=None) for o in op.outputs)
        )

    ops = list(map(stripped, log.ops))
    return replace(log, ops=ops, in_flight=list(map(stripped, log.in_flight)))
