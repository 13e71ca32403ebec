"""`show`: a trace as a table, as a tree by scope, and as JSON values."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from lapilli.base.tables import table
from lapilli.trace.analysis import text
from lapilli.trace.format import schema
from lapilli.trace.format.records import ComputeDispatch, Log, Operand, SemanticDispatch
from lapilli.trace.record.stream import in_scope

Ops = Sequence[SemanticDispatch]
_DEEPEST_SCOPE = 64
FIRST_USE_NOTE = (
    "A kernel's first use may include compiling it, so it is left out of the times and shares. "
    "Record a second call to time those ops too."
)
_NEXT_LEVEL = re.compile(r"/|(?<=\d)(?=\.[A-Za-z_])")


def scope_path(op: SemanticDispatch) -> list[str]:
    """The levels of an op's scope. A module's path has one for its layer: "layers.3", ".mlp"."""
    return [level for level in _NEXT_LEVEL.split(op.scope, _DEEPEST_SCOPE - 1) if level]


def shared_depth(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((depth for depth, (a, b) in pairs if a != b), min(len(first), len(second)))


def flops(op: SemanticDispatch) -> float:
    ran = zip(op.lowering.dispatches, op.timings, strict=True)
    return sum(dispatch.flops for dispatch, timing in ran if timing)


def traffic(op: SemanticDispatch) -> int:
    """The bytes that the op cannot avoid moving."""
    inputs, outputs = (
        [o.layout.size * o.dtype.itemsize for o in side if o] for side in (op.inputs, op.outputs)
    )
    if any(scratch.kind == "fault" for scratch in op.lowering.scratch):  # it reads by index
        return 2 * sum(outputs)
    return sum(inputs) + sum(outputs)


def select(ops: Ops, scope: str | None, contract: str | None) -> Ops:
    """Patterns are the shell's. A scope's pattern also takes in the scopes inside it."""

    def has_contract(op: SemanticDispatch, pattern: str) -> bool:
        return any(fnmatch.fnmatchcase(o.contract.name, pattern) for o in (op, *op.parts))

    return [
        op
        for op in ops
        if (scope is None or in_scope(op.scope, scope))
        and (contract is None or has_contract(op, contract))
    ]


def as_table(log: Log) -> str:
    rows = [
        (op.index, *map(text.printable, _cells(op)), text.duration(op.seconds)) for op in log.ops
    ]
    header = ("#", "op", "scope", "call", "kernels", "time")
    return "\n".join([table(header, rows, right=(0, 5)), *text.remarks(log)])


def as_tree(log: Log, ops: Ops, *, dispatches: bool) -> str:
    parts = [heading(log), "\n".join(_tree(ops, dispatches)), summary(ops) if ops else ""]
    return "\n\n".join(filter(None, parts + text.remarks(log)))


def heading(log: Log) -> str:
    launched = sum(timing is not None for op in log.ops for timing in op.timings)
    clocks = " and ".join(sorted({machine.timed_by for machine in log.machines}))
    versions = {f"{k} {v}": None for machine in log.machines for k, v in machine.versions.items()}
    return text.block(
        f"{text.count(len(log.ops), 'op')} and {text.count(launched, 'dispatch')}",
        [
            ("replay" if log.replayed else "device", text.machines(log)),
            ("software", ", ".join(versions)),
            ("values", log.values),
            ("timed by", clocks),
        ],
    )


def summary(ops: Ops) -> str:
    totals = by_contract(ops)
    whole = sum(total["seconds"] for total in totals) or 1.0

    def rate(amount: float, seconds: float) -> str:
        return f"{amount / seconds / 1e9:.1f}" if amount and seconds else ""

    rows = [
        (
            text.printable(total["contract"]),
            f"{total['calls']:,}",
            text.duration(total["seconds"] or None),
            f"{total['seconds'] / whole:.1%}" if total["seconds"] else "",
            rate(total["flops"], total["seconds"]),
            rate(total["bytes"], total["seconds"]),
            text.duration(total["first_use_seconds"] or None),
        )
        for total in totals
    ]
    header = ("contract", "calls", "time", "share", "GFLOP/s", "GB/s", "first use")
    if any(total["first_use_seconds"] for total in totals):
        return f"{table(header, rows, right=range(1, 7))}\n{FIRST_USE_NOTE}"
    return table(header[:-1], [row[:-1] for row in rows], right=range(1, 6))


def by_contract(ops: Ops) -> list[dict[str, Any]]:
    """Totals, the slowest first. First uses are summed apart, and their work does not count."""
    groups = defaultdict(list)
    for op in ops:
        groups[op.contract.name].append(op)
    totals: list[dict[str, Any]] = []
    for name, group in groups.items():
        timed = [op for op in group if op.seconds and not op.first_use]
        totals.append(
            {
                "contract": name,
                "calls": len(group),
                "seconds": sum(op.seconds or 0.0 for op in timed),
                "first_use_seconds": sum(op.seconds or 0.0 for op in group if op.first_use),
                "flops": sum(map(flops, timed)),
                "bytes": sum(map(traffic, timed)),
            }
        )
    return sorted(totals, key=lambda total: (-total["seconds"], -total["first_use_seconds"]))


def document(log: Log, ops: Ops) -> dict[str, Any]:
    return {
        "machines": [asdict(machine) for machine in log.machines],
        "values": log.values,
        "complete": log.complete,
        "notes": log.notes,
        "ops": [_op_document(op) for op in ops],
        "in_flight": [_op_document(op) for op in log.in_flight],
        "summary": by_contract(ops),
    }


def dispatch_document(dispatch: ComputeDispatch) -> dict[str, Any]:
    return {
        "kernel": dispatch.kernel,
        "buffers": [{"name": b.name, "access": b.access, "slot": b.slot} for b in dispatch.buffers],
        "push_constants": {k: text.number(v) for k, v in dispatch.push_constants.items()},
        "specialization_constants": dispatch.specialization_constants,
        "workgroups": dispatch.workgroups,
        "seconds": dispatch.seconds,
    }


def _op_document(op: SemanticDispatch) -> dict[str, Any]:
    def operand(item: Operand | None) -> dict[str, Any] | None:
        return {"shape": item.shape, "dtype": item.dtype.name} if item else None

    return text.reference(op) | {
        "attributes": schema.encode_attributes(op.attributes),
        "arithmetic": op.arithmetic,
        "inputs": list(map(operand, op.inputs)),
        "outputs": list(map(operand, op.outputs)),
        "parts": [part.contract.name for part in op.parts],
        "seconds": op.seconds,
        "dispatches": list(map(dispatch_document, op.dispatches)),
    }


def _cells(op: SemanticDispatch) -> tuple[str, ...]:
    return op.contract.name, op.scope, text.signature(op), text.kernel_names(op)


def _tree(ops: Ops, dispatches: bool) -> Iterator[str]:
    above: list[str] = []
    for op in ops:
        path = scope_path(op)
        for depth in range(shared_depth(above, path), len(path)):
            yield "  " * depth + text.printable(path[depth])
        above, indent = path, "  " * len(path)
        fused = f" ({' + '.join(part.contract.name for part in op.parts)})" if op.parts else ""
        cells = [f"{op.index} {op.contract.name}{fused}", text.signature(op)]
        cells += [text.kernel_names(op), text.duration(op.seconds)]
        cells.append("(first use)" if op.first_use and op.seconds else "")
        yield indent + text.printable("  ".join(filter(None, cells)))
        if dispatches:
            yield from (f"{indent}    {text.printable(line)}" for line in _details(op))


def _details(op: SemanticDispatch) -> Iterator[str]:
    yield f"source {op.source}"
    if op.attributes:
        yield f"with {text.pairs(op.attributes)}"
    if op.arithmetic:
        yield f"declares {text.pairs(op.arithmetic)}"
    if op.lowering.choices:
        yield f"chose {text.pairs(dict(op.lowering.choices))}"
    for dispatch in op.dispatches:
        grid = " x ".join(map(str, dispatch.workgroups))
        yield f"{dispatch.kernel}  {grid} workgroups  {text.duration(dispatch.seconds)}".rstrip()
        yield "  buffers " + ", ".join(f"{b.name} ({b.access})" for b in dispatch.buffers)
        yield f"  push {text.pairs(dispatch.push_constants)}"
        yield f"  constants {text.pairs(dispatch.specialization_constants)}"
