"""`LAPILLI_CHECK`: each op is held to its contract as it runs, and may have to stay finite."""

import warnings

from lapilli.base.errors import CheckError
from lapilli.engine.core import Call, Views
from lapilli.engine.dtypes import Array
from lapilli.engine.runtime.runtime import Runtime
from lapilli.trace.analysis import judge, text
from lapilli.trace.analysis.axes import Piece, UnjudgedError
from lapilli.trace.analysis.nonfinite import Census, census, part_details
from lapilli.trace.analysis.replay import replaying
from lapilli.trace.record import describe
from lapilli.trace.record.recorder import record_of


class Checker:
    def __init__(self, runtime: Runtime, *, finite: bool) -> None:
        self._runtime, self._finite = runtime, finite
        self._inputs: list[Array | None] = []
        self._count = 0

    def before(self, call: Call) -> None:
        if not replaying.active:
            self._inputs = self._read(call.inputs)

    def after(self, call: Call) -> None:
        if replaying.active:
            return
        inputs, self._inputs, index = self._inputs, [], self._count
        self._count += 1
        contract, outputs = call.recipe.op.contract, self._read(call.outputs)
        piece = Piece(contract, call.attributes, call.recipe.arithmetic, inputs, outputs)
        try:
            verdict = judge.verdict_on(piece)
        except UnjudgedError as why:
            warnings.warn(f"LAPILLI_CHECK: {contract.name} is unchecked, as {why}", stacklevel=1)
            return
        begun = verdict.beginning if self._finite else None
        made = census(outputs) if self._finite and not begun else Census()
        if not (verdict.fault or (begun and not begun.is_mask) or made.nan or made.positive):
            return
        operands = describe.operands(call.inputs), describe.operands(call.outputs)
        op = record_of(call, index, self._runtime, *operands)
        details = [*text.identify(op), ("device", op.machine)]
        if verdict.fault:
            details += [("overall", verdict.imprecision), ("worst", verdict.worst)]
            raise CheckError(text.block(f"{op.title} breaks its contract", details))
        if begun:
            details = [*part_details(op, begun), *details[1:], *begun.details()]
            raise CheckError(text.block(f"{op.title} makes a NaN or an infinity", details))
        # One that the op was told to write is no fault, until a later op takes it in.
        if held := [(f"input {i}", found) for i, a in enumerate(inputs) if (found := census([a]))]:
            raise CheckError(
                text.block(f"{op.title} is given a NaN or an infinity", details + held)
            )

    def abandon(self, call: Call) -> None:
        self._inputs = []

    def finish(self) -> None:
        pass

    def _read(self, views: Views) -> list[Array | None]:
        return [None if v is None else v.layout.over(self._runtime.read_span(*v)) for v in views]
