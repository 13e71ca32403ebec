"""Running a function on stand-ins, to learn which ops it calls."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from lapilli.base.errors import CaptureError, EngineMismatchError
from lapilli.engine.call import Matrices, Request, call_diverted
from lapilli.engine.core import caller, require_values
from lapilli.engine.engine import Engine, core_of
from lapilli.engine.layout import Layout
from lapilli.engine.matrix import Matrix, layout_of, storage_of
from lapilli.engine.runtime.memory import Storage
from lapilli.graph import trees
from lapilli.graph.graph import Block, Graph, Node, Value, blocks
from lapilli.ops.elementwise.copies import COPY


class Place:
    """Stands for the graph's result of this index, in what the function returned."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


class Recording(NamedTuple):
    graph: Graph | None  # None if the function met no matrix at all
    returned: Any


def record(
    name: str,
    function: Callable[..., Any],
    arguments: tuple[Sequence[Any], dict[str, Any]],
    *,
    keep_strides: bool = False,
) -> Recording:
    """Call `function` with a stand-in for each matrix: contiguous, unless `keep_strides`."""
    recorder = _Recorder(name, keep_strides)
    positional, keywords = trees.mapped(arguments, recorder.argument)
    returned = call_diverted(
        recorder.note, lambda: trees.mapped(function(*positional, **keywords), recorder.result)
    )
    return Recording(recorder.finish(), returned)


class _Recorder:
    def __init__(self, name: str, keep_strides: bool) -> None:
        self._name = name
        self._keep_strides = keep_strides
        self._engine: Engine | None = None
        self._first_id = Storage(0).id  # storages made from here on have higher ones
        self._blocks: dict[int, Block] = {}  # by storage id
        self._stand_ins: dict[Block, Storage] = {}
        self._arguments: list[Value] = []
        self._nodes: list[Node] = []
        self._results: dict[Value, int] = {}
        self._writes: list[Node] = []  # the nodes that the function called with an `out`

    def argument(self, leaf: Any) -> Any:
        if not isinstance(leaf, Matrix):
            return leaf
        self._adopt(leaf.engine, self._name)
        require_values(storage_of(leaf), self._name)
        view = layout_of(leaf)
        value = Value.new(view.spec)
        if self._keep_strides:
            view = view._replace(offset=view.offset - view.span[0])
            value = Value(Block(view.byte_span[1]), view)
        self._arguments.append(value)
        return self._stand_in(leaf.engine, value)

    def note(self, request: Request) -> Matrices:
        engine, op = request.engine, request.op
        name = op.contract.name
        self._adopt(engine, name)
        inputs = tuple(None if m is None else self._value(m, name) for m in request.inputs)
        specs = op.contract.outputs([v and v.layout.spec for v in inputs], request.attributes)
        for spec in filter(None, specs):
            spec.check_u32(name, "the result")
            core_of(engine).runtime.target.check_buffer(spec.nbytes, name, f"the result ({spec})")
        overwrites = False
        if request.out is None:
            outputs = tuple(None if spec is None else Value.new(spec) for spec in specs)
            matrices = tuple(value and self._stand_in(engine, value) for value in outputs)
        else:
            matrices = tuple(
                self._stand_in(engine, Value.new(spec)) if spec and matrix is None else matrix
                for matrix, spec in zip(request.out, specs, strict=True)
            )
            outputs = tuple(None if m is None else self._value(m, name) for m in matrices)
            if op.in_place and outputs[0] and self._is_intermediate(outputs[0]):
                outputs = (self._renamed(outputs[0]),)
            else:
                overwrites = True
        keywords = dict(request.attributes), dict(request.scalars)
        node = Node(op, inputs, outputs, *keywords, core_of(engine).scope, caller(), overwrites)
        self._nodes.append(node)
        if request.out is not None:
            self._writes.append(node)
        return matrices

    def result(self, leaf: Any) -> Any:
        if isinstance(leaf, Matrix):
            self._adopt(leaf.engine, self._name)
            value = self._value(leaf, self._name)
            return Place(self._results.setdefault(value, len(self._results)))
        if isinstance(leaf, Iterator) or any(map(self._is_stand_in, _contents(leaf))):
            raise CaptureError(
                f"{self._name}: a captured function cannot return its matrices in a "
                f"{type(leaf).__name__}; use tuples, lists, dicts or dataclasses"
            )
        return leaf

    def finish(self) -> Graph | None:
        if self._engine is None:
            return None
        first_writes: dict[Block, Node] = {}
        for node in self._writes:
            for block in blocks(node.outputs[:1] if node.op.updates else node.outputs):
                first_writes.setdefault(block, node)
        for block in blocks(self._arguments):
            first_writes.pop(block, None)
        resets = [reset for item in first_writes.items() if (reset := self._reset(*item))]
        nodes = (*resets, *self._nodes)
        outer = core_of(self._engine).scope
        for node in nodes:
            node.scope = node.scope.removeprefix(outer).removeprefix("/" if outer else "")
        return Graph(self._engine, tuple(self._arguments), nodes, tuple(self._results))

    def _reset(self, block: Block, write: Node) -> Node | None:
        """For a matrix that the function both makes and assigns to, the op that starts it afresh.

        If the function stored it somewhere, it is state that was made on first use instead.
        """
        if block.storage is None:
            if block in self._stand_ins and _is_held(lambda: self._stand_ins[block]):
                raise CaptureError(
                    f"{write.source}: this line writes to a matrix that {self._name} both makes "
                    "and keeps, and each replay would make it anew; make it before the first call"
                )
            return None
        if block.storage.id < self._first_id or _is_held(lambda: block.storage):
            return None
        dtype = write.result.layout.dtype
        view = Layout.dense((block.nbytes // dtype.itemsize,), dtype)
        initial, block.storage = Value(Block(block.nbytes, block.storage), view), None
        attributes = {"dtype": dtype.name}
        return Node(
            COPY, (initial,), (Value(block, view),), attributes, {}, write.scope, write.source
        )

    def _is_intermediate(self, value: Value) -> bool:
        """Whether this is the whole of a matrix that one of the function's ops made."""
        is_argument = value.block in blocks(self._arguments)
        return value.block in self._stand_ins and value.is_whole and not is_argument

    def _renamed(self, old: Value) -> Value:
        """Move an intermediate and all its views to a new block.

        So `h += y` is recorded as `h = h + y` is, and fuses with the ops around it.
        """
        new = Value.new(old.layout.spec)
        storage = self._stand_ins[new.block] = self._stand_ins.pop(old.block)
        self._blocks[storage.id] = new.block
        return new

    def _adopt(self, engine: Engine, op: str) -> None:
        if self._engine is None:
            core_of(engine).runtime.check_usable(op)
            self._engine = engine
        elif engine is not self._engine:
            raise EngineMismatchError(
                f"{op}: a captured function runs on one engine, but {self._name} has matrices of "
                f"{self._engine!r} and {engine!r}"
            )

    def _stand_in(self, engine: Engine, value: Value) -> Matrix:
        storage = self._stand_ins[value.block] = Storage(value.block.nbytes)
        self._blocks[storage.id] = value.block
        return Matrix(engine, storage, value.layout)

    def _is_stand_in(self, item: Any) -> bool:
        return isinstance(item, Matrix) and self._blocks.get(storage_of(item).id) in self._stand_ins

    def _value(self, matrix: Matrix, op: str) -> Value:
        storage = storage_of(matrix)
        if storage.id not in self._blocks:
            require_values(storage, op)
            self._blocks[storage.id] = Block(storage.nbytes, storage)
        return Value(self._blocks[storage.id], layout_of(matrix))


def _contents(holder: Any) -> list[Any]:
    """What an object refers to, directly or through one container."""
    direct = gc.get_referents(holder)
    return direct + gc.get_referents(*[d for d in direct if isinstance(d, dict | list | tuple)])


def _is_held(find: Callable[[], Storage | None]) -> bool:
    """Whether anything but the recorder's own single reference keeps a storage alive."""
    alone = [Storage(0)]

    def shared() -> bool:
        return sys.getrefcount(find()) > sys.getrefcount(alone[0])

    if shared():
        gc.collect()  # the holder may be garbage, such as a closure that refers to itself
    return shared()
