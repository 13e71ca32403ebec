"""Running a front end's graph.

A `Program` cuts the graph into segments and captures each. Whenever a segment meets new shapes, an
`Interpreter` walks its nodes once: it folds the host's nodes, and records the ops of the others.
A `Run` holds the values of one call, and takes them through the segments.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lapilli import ops
from lapilli.base.errors import LapilliError, LimitError
from lapilli.engine.dtypes import BOOL, FLOAT32, FLOATS, INT32, Array, DType
from lapilli.engine.engine import Engine
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.monitor import FIRST_SEGMENT_NAME
from lapilli.frontend import values
from lapilli.frontend.graph import Call, Node, Segment, Value, needed_for, split_into_segments
from lapilli.frontend.values import INT64, cast, on_device
from lapilli.graph import capture

FOLDED_BYTES = 2**30  # of all that the host computes, beyond a few times the model's own weights
Environment = dict[Any, Any]  # The data of each `Value`. A branch that was not taken gives None.


class ConstantFolder:
    """Computes nodes on the host, within one allowance of memory for all their results.

    `cache` has each node's last operands and results. Most do not depend on the size that changes.
    """

    def __init__(self, allowance: int = FOLDED_BYTES, cache: dict[Node, Any] | None = None) -> None:
        self.allowance, self._spent = allowance, 0
        self._cache = {} if cache is None else cache

    def fold(self, node: Node, operands: Sequence[Any]) -> list[Any]:
        try:
            results = with_types(node, node.apply(operands, None))
            arrays = [operand for operand in operands if isinstance(operand, np.ndarray)]
            for result in results:
                is_array = isinstance(result, np.ndarray)
                if is_array and not any(np.may_share_memory(result, each) for each in arrays):
                    self._spent += values.compact(result).nbytes
            if self._spent > self.allowance:
                raise LimitError(
                    f"the model's computed constants pass the limit of {self.allowance} bytes"
                )
        except LapilliError as error:
            raise _naming(node, error) from None
        return results

    def fold_cached(self, node: Node, operands: Sequence[Any]) -> list[Any]:
        """Fold a node, unless its operands are the very arrays that it had last time.

        A result that comes out as before is returned as the same array, so its readers are spared.
        """
        old_operands, old_results = self._cache.get(node, ((), []))
        if old_operands and all(a is b for a, b in zip(old_operands, operands, strict=True)):
            return list(old_results)
        results = self.fold(node, operands)
        if node.operator.reads_shape:
            # Its operand may be a tracer, which must not outlive the walk. With none stored,
            # the node is folded each time, and only its results are compared.
            operands = ()
        if all(map(_is_small, (*results, *operands))):
            if old_results and [*map(_as_argument, old_results)] == [*map(_as_argument, results)]:
                results = old_results
            self._cache[node] = operands, results
        return results


@dataclass(frozen=True, eq=False)
class _Check:
    kind: type[Exception]
    message: str


class Results(NamedTuple):
    """What a segment returns. It is only queued on the device: nothing of it has been read."""

    outputs: Sequence[Any] = ()
    checks: Sequence[_Check] = ()
    failed: Matrix | None = None  # a flag for each check

    def raise_if_failed(self) -> None:
        flags = () if self.failed is None else self.failed.numpy()
        for check, has_failed in zip(self.checks, flags, strict=True):
            if has_failed:
                raise check.kind(check.message)


class Interpreter(ABC):
    """One walk over some nodes. A front end's subclass says how its data become operands.

    `data` has the values that the nodes read. `downloads` has the host's copies of those that the
    device computed, but that decide a shape or a branch here.
    """

    def __init__(
        self,
        engine: Engine,
        constants: ConstantFolder,
        scope: str,
        data: Environment,
        downloads: Environment,
    ) -> None:
        self.engine, self.data = engine, data
        self._constants, self._scope, self._downloads = constants, scope, downloads
        self.uploads: dict[Value, Matrix] = {}  # of host data, each made once in a walk
        self._checks: list[_Check] = []
        self._flags: list[Matrix] = []

    def run(self, nodes: Sequence[Any], outputs: Sequence[Any]) -> Results:
        for node in nodes:
            if any(self._truth(node, condition) != taken for condition, taken in node.conditions):
                continue
            if node.on_host:
                operands = [self._host_data(value) for value in node.inputs]
                results = self._constants.fold_cached(node, operands)
            else:
                results = self.record_in_scope(node)
            self.data.update(zip(node.outputs, results, strict=True))
        failed = ops.concat(self._flags) if self._flags else None
        return Results([self.data.get(value) for value in outputs], self._checks, failed)

    @abstractmethod
    def operand(self, node: Any, slot: int, data: Any) -> Any:
        """Convert the data of a node's input to what its operator takes."""

    def record(self, node: Any, operands: Sequence[Any]) -> list[Any]:
        """Record a node's ops, and return its results in the types of its outputs."""
        results = node.apply(operands, self.call_for(node))
        self.check_overflow(node, operands, results[0])
        return with_types(node, results)

    def call_for(self, node: Node) -> Call:
        first = node.outputs[0]
        dtype = FLOAT32 if first is None or first.dtype is None else on_device(first.dtype)
        return Call(self.engine, dtype, node, lambda *check: self.require(node, *check))

    def unchecked_call(self, node: Node) -> Call:
        """Return a `Call` for repeating a node on other operands, which may fail its checks."""
        return self.call_for(node)._replace(require=lambda *check: None)

    def require(self, node: Node, wrong: Matrix, kind: type[Exception], message: str) -> None:
        """Make each run raise an error that names the node, if any element of `wrong` is true."""
        if wrong.size:
            self._checks.append(_Check(kind, f"{node}: {message}"))
            self._flags.append(wrong.any().reshape(1))

    def check_overflow(self, node: Any, operands: Sequence[Any], result: Any) -> None:
        if (wrong := self.find_overflow(node, operands, result)) is not None:
            self.require(node, wrong, LimitError, values.OVERFLOW)

    def find_overflow(self, node: Any, operands: Sequence[Any], result: Any) -> Matrix | None:
        """Mark the elements of an int64 result that do not fit int32, or return None if none can.

        The node is computed again in float32, which is off by far less than an integer that wraps.
        """
        operator, output = node.operator, node.outputs[0]
        if not (operator.overflows and output and output.dtype == INT64):
            return None
        if not isinstance(result, Matrix) or not result.size or result.dtype == BOOL:
            return None
        if operator.converts:
            return values.leaves_int32(result) if result.dtype in FLOATS else None
        floats = list(operands)
        for slot, operand in enumerate(operands):
            is_index = node.position(slot) in operator.indices or operator.needs_on_host(slot)
            if isinstance(operand, Matrix | np.ndarray) and not is_index:
                floats[slot] = cast(operand, FLOAT32)
        call = self.unchecked_call(node)._replace(dtype=FLOAT32)
        estimate: Matrix = node.apply(floats, call)[0]
        wrapped = abs(estimate - result.astype(INT32).astype(FLOAT32)) >= 2.0**31
        # A float saturates when it is converted, where an integer wraps.
        return wrapped | values.leaves_int32(estimate) if result.dtype in FLOATS else wrapped

    def record_in_scope(self, node: Any) -> list[Any]:
        scope = ".".join(filter(None, (self._scope, node.scope)))

        def record() -> list[Any]:
            operands = [self._operand(node, *pair) for pair in enumerate(node.inputs)]
            return self.record(node, operands)

        try:
            return self.engine.core.call_in_scope(scope, record) if scope else record()
        except LapilliError as error:
            raise _naming(node, error) from None

    def _operand(self, node: Node, slot: int, value: Value | None) -> Any:
        if value is None or node.operator.needs_on_host(slot):
            return self._host_data(value)
        return self.operand(node, slot, self.data.get(value, value.constant))

    def _host_data(self, value: Value | None) -> Any:
        if value is None:
            return None
        source = self._downloads if value in self._downloads else self.data
        return source.get(value, value.constant)

    def _truth(self, node: Node, condition: Value) -> bool:
        return bool(values.number(self._host_data(condition), f"{node}: the condition of its If"))


class Program:
    """The segments that compute `outputs`. Each keeps a captured program for its recent shapes.

    The programs close over the matrices in `weights`, where other inputs are their arguments.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[Value],
        interpreter: type[Interpreter],
        engine: Engine,
        weights: Mapping[Value, Matrix] | None = None,
        allowance: int = FOLDED_BYTES,
    ) -> None:
        closed_over, cache = dict(weights or {}), dict[Node, Any]()

        def walker(scope: str, data: Environment, downloads: Environment) -> Interpreter:
            return interpreter(
                engine, ConstantFolder(allowance, cache), scope, closed_over | data, downloads
            )

        self.walker = walker
        self.segments = split_into_segments(needed_for(outputs, nodes), outputs)
        for segment in self.segments:
            segment.inputs = [value for value in segment.inputs if value not in closed_over]
        self.replays = [_captured(segment, walker) for segment in self.segments]


def _captured(segment: Segment, walker: Callable[..., Interpreter]) -> Callable[..., Results]:
    def model(scope: str, arguments: Sequence[Any]) -> Results:
        data = [each.array if isinstance(each, _ArrayKey) else each for each in arguments]
        inputs = dict(zip(segment.inputs, data, strict=False))
        downloads = dict(zip(segment.downloads, data[len(segment.inputs) :], strict=True))
        return walker(scope, inputs, downloads).run(segment.nodes, segment.outputs)

    is_first = segment.number == 0
    model.__name__ = FIRST_SEGMENT_NAME if is_first else f"model, segment {segment.number + 1}"
    return capture(model)


@dataclass(eq=False)
class Run(ABC):
    """The values of one call. Each crosses the bus when the other side first needs it."""

    engine: Engine
    scope: str = ""  # It is joined to each node's scope with a dot.
    on_host: Environment = field(default_factory=dict)
    on_device: Environment = field(default_factory=dict)  # matrices, and what the walks folded

    @abstractmethod
    def upload(self, value: Any, data: Any) -> Any: ...

    @abstractmethod
    def download(self, value: Any, data: Any) -> Any: ...

    def device_data(self, value: Value) -> Any:
        if value not in self.on_device:
            self.on_device[value] = self.upload(value, self.host_data(value))
        return self.on_device[value]

    def host_data(self, value: Value) -> Any:
        if value not in self.on_host:
            data = self.on_device.get(value)
            self.on_host[value] = value.constant if data is None else self.download(value, data)
        return self.on_host[value]

    def execute(self, program: Program, first: Results | None = None) -> None:
        """Run all the segments. `first` has the first one's results, if it is queued already."""
        for segment in program.segments:
            results = first if first and not segment.number else self.queue(program, segment)
            self._accept(segment.outputs, results)
            for node in segment.uncaptured:
                self.run_alone(program, node)

    def queue(self, program: Program, segment: Segment) -> Results:
        """Replay a segment's captured program. It has no effect until its results are accepted."""
        if not segment.nodes:
            return Results()
        data = [*map(self.device_data, segment.inputs), *map(self.host_data, segment.downloads)]
        return program.replays[segment.number](self.scope, [*map(_as_argument, data)])

    def run_alone(self, program: Program, node: Node) -> None:
        if node.external:
            return self.run_external(node)
        data = {value: self.device_data(value) for value in node.reads if value.constant is None}
        downloads = {value: self.host_data(value) for value in node.downloads}
        outputs = list(filter(None, node.outputs))
        self._accept(outputs, program.walker(self.scope, data, downloads).run([node], outputs))

    def run_external(self, node: Node) -> None:
        results = node.apply([self.host_data(value) for value in node.reads], None)
        self.on_host.update(zip(node.outputs, results, strict=True))

    def _accept(self, outputs: Sequence[Value], results: Results) -> None:
        self.on_device.update(zip(outputs, results.outputs, strict=True))
        results.raise_if_failed()


class _ArrayKey:
    """A host array as a captured function's argument: other values select another program."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self._key = array.dtype, array.shape, array.strides, values.compact(array).tobytes()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ArrayKey) and self._key == other._key


def _as_argument(data: Any) -> Any:
    return _ArrayKey(data) if isinstance(data, np.ndarray) else data


def _is_small(data: Any) -> bool:
    return data is None or (isinstance(data, np.ndarray) and data.size <= values.HOST_ELEMENTS)


def with_types(node: Node, results: Sequence[Any]) -> list[Any]:
    """Convert each result to its output's type, or on the device to the type that holds that."""
    return [_with_type(node, *pair) for pair in zip(results, node.outputs, strict=True)]


def _with_type(node: Node, result: Any, output: Value | None) -> Any:
    if output is None or result is None:
        return None
    dtype: DType | None = output.dtype
    if dtype is None or node.operator.rearranges:
        return result
    if not isinstance(result, Matrix):
        array = np.asarray(result)
        if array.dtype == dtype:
            return array
        with np.errstate(all="ignore"):
            return np.broadcast_to(values.compact(array).astype(dtype), array.shape)
    result = cast(result, dtype)
    if dtype.kind in "iu" and dtype.itemsize < 4 and node.operator.wraps:
        least, count = int(np.iinfo(dtype).min), 1 << (8 * dtype.itemsize)
        return (result - least) % count + least
    return result


def _naming(node: Node, error: Exception) -> Exception:
    return type(error)(f"{node}: {error}").with_traceback(error.__traceback__)
