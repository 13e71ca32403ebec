"""Recording a function's ops, by calling it on tracers: matrices with a shape but no values."""

import functools
import gc
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from lapilli.base.errors import CaptureError, EngineMismatchError, ShapeError
from lapilli.engine.call import Matrices, Request, call_diverted
from lapilli.engine.contract import Op
from lapilli.engine.core import Callee, caller, require_values
from lapilli.engine.engine import Engine
from lapilli.engine.layout import Layout
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.memory import Storage
from lapilli.graph import trees
from lapilli.graph.graph import Block, Graph, Node, Return, Value, blocks, layouts
from lapilli.graph.returned import call_noting
from lapilli.ops.elementwise.copies import COPY


class ResultIndex(int):
    """In what a recorded function returned, this stands for the graph's result of that index."""


class _Tracers:
    """The two-way mapping between matrices and a graph's values."""

    def __init__(self) -> None:
        self.blocks: dict[int, Block] = {}  # by storage id
        self.storages: dict[Block, weakref.ref[Storage]] = {}  # of the tracers

    def tracer(self, engine: Engine, value: Value) -> Matrix:
        storage = Storage(value.block.nbytes)
        self.blocks[storage.id], self.storages[value.block] = value.block, weakref.ref(storage)
        return Matrix(engine, storage, value.layout)

    def value(self, matrix: Matrix, op: str) -> Value:
        storage = matrix.storage
        if storage.id not in self.blocks:
            require_values(storage, op)
            self.blocks[storage.id] = Block(storage.nbytes, storage)
        return Value(self.blocks[storage.id], matrix.layout)

    def node(self, request: Request, scope: str, source: str) -> Node:
        """Check an op's call, and return its node, which has new blocks for its outputs."""
        op, attributes = request.op, dict(request.attributes)
        inputs = tuple(
            [None if m is None else self.value(m, op.contract.name) for m in request.inputs]
        )
        views = _output_layouts(op, layouts(inputs), tuple(attributes.items()))
        outputs = tuple([v and Value(Block(v.size * v.dtype.itemsize), v) for v in views])
        return Node(op, inputs, outputs, attributes, dict(request.scalars), scope, source)


@functools.lru_cache(maxsize=1024)  # a model's layers repeat their calls
def _output_layouts(
    op: Op, inputs: tuple[Layout | None, ...], attributes: tuple[tuple[str, Any], ...]
) -> list[Layout | None]:
    specs = op.contract.outputs([view and view.spec for view in inputs], dict(attributes))
    return [Layout.dense(spec.shape, spec.dtype) if spec else None for spec in specs]


def record_nodes(
    engine: Engine, function: Callable[..., Matrix], values: Sequence[Value | None], like: Node
) -> list[Node]:
    """Return nodes that store `function(*values)` as the result of `like`, with its scope.

    The function must not write in place.
    """
    tracers, nodes = _Tracers(), list[Node]()

    def note(request: Request) -> Matrices:
        nodes.append(tracers.node(request, like.scope, like.source))
        return tuple([value and tracers.tracer(engine, value) for value in nodes[-1].outputs])

    matrices = [value and tracers.tracer(engine, value) for value in values]
    result = tracers.value(call_diverted(note, lambda: function(*matrices)), like.name)
    view, target = result.layout, like.result
    if (view.size, view.dtype) != (target.layout.size, target.layout.dtype):
        raise ShapeError(f"{like.name}: {view.spec} cannot stand for {target.layout.spec}")
    if not (nodes and nodes[-1].result.block is result.block and result.is_whole):
        nodes.append(_copy(result, Value.new(view.spec), like))
    nodes[-1].outputs = (Value(target.block, nodes[-1].result.layout), *nodes[-1].outputs[1:])
    return nodes


class Recorder:
    """Records one call. Its arguments' tracers are contiguous, unless `keep_strides`."""

    def __init__(self, name: str, *, keep_strides: bool) -> None:
        self._name = name
        self._keep_strides = keep_strides
        self._engine: Engine | None = None
        self._first_id = Storage(0).id  # storages made from here on have higher ones
        self._tracers = _Tracers()
        self._arguments: list[Value] = []
        self._nodes: list[Node] = []
        self._results: dict[Value, int] = {}
        self._returns: list[Return] = []
        self._returns_before_write: dict[Block, int] = {}  # counted at the block's last write
        self._first_writes: dict[Block, Node] = {}  # of all that the function writes in place

    def run(self, function: Callable[..., Any], arguments: trees.Arguments) -> Any:
        """Call the function. Return what it returns, with a `ResultIndex` for each matrix."""
        positional, keywords = trees.mapped(arguments, self._argument)

        def call() -> Any:
            return trees.mapped(function(*positional, **keywords), self._result)

        return call_diverted(self._note, lambda: call_noting(self._note_return, call))

    def settle(self, named: Collection[int], weights: Collection[int], *, is_repeat: bool) -> bool:
        """Decide, for each matrix that the function both makes and writes, whether it is state.

        State is what the function's next call finds again. All else is scratch, which each replay
        starts afresh. Where only that next call can tell, this returns False: the graph is right
        for one run, and the function must then be recorded again, with `is_repeat`.

        `named` has the ids of the storages that the function can now reach by name, and `weights`
        those of its modules' parameters and buffers.
        """
        is_settled, tracers = True, []
        for block, write in self._first_writes.items():
            storage = block.storage
            if block in self._tracers.storages:
                tracers.append((self._tracers.storages[block], write))
            elif storage and storage.id > self._first_id and storage.id not in weights:
                if is_repeat and storage.id not in named:
                    self._restart(block, write)
                else:
                    is_settled = False
        if any(reference() for reference, _ in tracers):
            gc.collect()  # its holder may be garbage, such as a closure that refers to itself
        for reference, write in tracers:
            if storage := reference():
                if storage.id in named:
                    raise CaptureError(
                        f"{write.source}: this line writes to a matrix that {self._name} both "
                        "makes and keeps, and each replay would make it anew; make it before the "
                        "first call"
                    )
                # A debugger may hold it, or a cache. If the next call uses it, that call raises.
                is_settled = is_settled and is_repeat
        return is_settled

    def graph(self) -> Graph | None:
        """Return the graph, or None if the function met no matrix at all."""
        if self._engine is None:
            return None
        outer = self._engine.core.scope

        def relative(scope: str) -> str:
            return scope.removeprefix(outer).removeprefix("/" if outer else "")

        for node in self._nodes:
            node.scope = relative(node.scope)
        returns = []
        for count, (callee, names, values) in enumerate(self._returns):
            if any(self._returns_before_write.get(block, 0) > count for block in blocks(values)):
                values = (None,) * len(values)  # A replay has them only as the write leaves them.
            returns.append(Return(callee._replace(scope=relative(callee.scope)), names, values))
        arguments, nodes = tuple(self._arguments), tuple(self._nodes)
        return Graph(self._engine, arguments, nodes, tuple(self._results), tuple(returns))

    def _argument(self, leaf: Any) -> Any:
        if not isinstance(leaf, Matrix):
            return leaf
        self._check_engine(leaf.engine, self._name)
        require_values(leaf.storage, self._name)
        view = leaf.layout
        value = Value.new(view.spec)
        if self._keep_strides:
            view = view._replace(offset=view.offset - view.span[0])
            value = Value(Block(view.byte_span[1]), view)
        self._arguments.append(value)
        return self._tracers.tracer(leaf.engine, value)

    def _note(self, request: Request) -> Matrices:
        engine, name = request.engine, request.op.contract.name
        self._check_engine(engine, name)
        node = self._tracers.node(request, engine.core.scope, caller())
        self._nodes.append(node)
        matrices = tuple(
            self._tracers.tracer(engine, value) if value and out is None else out
            for value, out in zip(
                node.outputs, request.out or [None] * len(node.outputs), strict=True
            )
        )
        if request.out is None:
            return matrices
        for target in request.out:
            if target is not None:  # a gradient must notice when what it has kept is overwritten
                target.storage.version += 1
        targets = tuple([None if m is None else self._tracers.value(m, name) for m in matrices])
        if node.op.in_place and targets[0] and self._is_intermediate(targets[0]):
            # The tracer and its views move to the new block, so `h += y` fuses as `h + y` does.
            self._tracers.storages[node.result.block] = self._tracers.storages.pop(targets[0].block)
            assert matrices[0] is not None
            self._tracers.blocks[matrices[0].storage.id] = node.result.block
        else:
            node.outputs, node.overwrites = targets, True
            self._returns_before_write |= dict.fromkeys(blocks(targets), len(self._returns))
        for block in blocks(node.outputs[:1] if node.op.updates else node.outputs):
            if block not in blocks(self._arguments):
                self._first_writes.setdefault(block, node)
        return matrices

    def _note_return(self, callee: Callee, results: Mapping[str, Matrix]) -> None:
        known, matrices = self._tracers.blocks, results.values()
        values = [Value(b, m.layout) if (b := known.get(m.storage.id)) else None for m in matrices]
        self._returns.append(Return(callee, tuple(results), tuple(values)))

    def _result(self, leaf: Any) -> Any:
        if isinstance(leaf, Matrix):
            self._check_engine(leaf.engine, self._name)
            value = self._tracers.value(leaf, self._name)
            return ResultIndex(self._results.setdefault(value, len(self._results)))
        if isinstance(leaf, Iterator) or any(map(self._is_tracer, _contents(leaf))):
            raise CaptureError(
                f"{self._name}: a captured function cannot return its matrices in a "
                f"{type(leaf).__name__}; use tuples, lists, dicts or dataclasses"
            )
        return leaf

    def _restart(self, block: Block, write: Node) -> None:
        """Make an uploaded matrix scratch, which each replay first copies from the upload."""
        dtype = write.result.layout.dtype
        view = Layout.dense((block.nbytes // dtype.itemsize,), dtype)
        upload, block.storage = Value(Block(block.nbytes, block.storage), view), None
        self._nodes.insert(0, _copy(upload, Value(block, view), write))

    def _is_intermediate(self, value: Value) -> bool:
        """Whether this is the whole of a matrix that one of the function's ops made."""
        is_argument = value.block in blocks(self._arguments)
        return value.block in self._tracers.storages and value.is_whole and not is_argument

    def _is_tracer(self, item: Any) -> bool:
        block = self._tracers.blocks.get(item.storage.id) if isinstance(item, Matrix) else None
        return block in self._tracers.storages

    def _check_engine(self, engine: Engine, op: str) -> None:
        if self._engine is None:
            engine.core.runtime.check_usable(op)
            self._engine = engine
        elif engine is not self._engine:
            raise EngineMismatchError(
                f"{op}: a captured function runs on one engine, but {self._name} has matrices of "
                f"{self._engine!r} and {engine!r}"
            )


def _copy(source: Value, target: Value, like: Node) -> Node:
    attributes = {"dtype": target.layout.dtype.name}
    return Node(COPY, (source,), (target,), attributes, {}, like.scope, like.source)


def _contents(holder: Any) -> Iterator[Any]:
    """Yield an object's attributes, and the items of it and of those attributes."""
    slots = (getattr(holder, name, None) for name in getattr(type(holder), "__slots__", ()))
    for value in (holder, *getattr(holder, "__dict__", {}).values(), *slots):
        yield value
        if isinstance(value, dict | list | tuple | set | frozenset | deque):
            yield from value.values() if isinstance(value, dict) else value
