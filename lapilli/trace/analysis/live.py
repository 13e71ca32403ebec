"""`LAPILLI_CHECK=1`: each op is held to its contract as it runs."""

import warnings

from lapilli.base.errors import CheckError
from lapilli.engine.core import Call, Views
from lapilli.engine.dtypes import Array
from lapilli.engine.runtime.runtime import Runtime
from lapilli.trace.analysis import judge, text
from lapilli.trace.analysis.replay import replaying
from lapilli.trace.record import describe
from lapilli.trace.record.recorder import record_of


class Checker:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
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
        try:
            expectations = judge.expect(
                contract, call.attributes, inputs, judge.specs_of(outputs), call.recipe.arithmetic
            )
        except judge.UnjudgedError as why:
            warnings.warn(f"LAPILLI_CHECK: {contract.name} is unchecked, as {why}", stacklevel=1)
            return
        worst = judge.worst_of(judge.compare(outputs, expectations))
        if worst is not None and worst.fails:
            operands = describe.operands(call.inputs), describe.operands(call.outputs)
            op = record_of(call, index, self._runtime, *operands)
            details = [*text.identify(op), ("worst", worst.worst), ("device", op.machine)]
            raise CheckError(text.block(f"{op.title} breaks its contract", details))

    def abandon(self, call: Call) -> None:
        self._inputs = []

    def finish(self) -> None:
        pass

    def _read(self, views: Views) -> list[Array | None]:
        return [None if v is None else v.layout.over(self._runtime.read_span(*v)) for v in views]
