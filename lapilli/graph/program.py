"""A graph made ready to replay: lowered, placed in the arena, and recorded for the device."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from lapilli.base.errors import LapilliError, OutOfMemoryError
from lapilli.base.interrupts import Uninterrupted
from lapilli.base.lru import Lru
from lapilli.engine.bindings.protocol import BoundDispatch, Region
from lapilli.engine.core import SharedSeed, caller, require_values
from lapilli.engine.engine import Engine
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.recipe import Recipe
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.executable import Executable
from lapilli.engine.runtime.queue import Prepared
from lapilli.engine.runtime.reports import Report
from lapilli.graph import memory
from lapilli.graph.dependencies import Dependencies
from lapilli.graph.graph import Block, Graph, Node, Value, blocks
from lapilli.graph.memory import Arena
from lapilli.graph.slots import Slots, SlottedOp
from lapilli.graph.stepwise import Stepwise
from lapilli.ops.elementwise.copies import ASSIGN

_KEPT_BATCHES = 64
_LONG_REPLAYS_PER_SUBMISSION = 8
_View = tuple[Region | None, Layout]


class Footprint(NamedTuple):
    """What one program costs. The sizes are in bytes, and leave out weights and their repacks."""

    name: str
    dispatches: int  # in each replay, apart from the copies of arguments and results
    arena: int  # as planned
    live: int  # the largest set of arguments, results, intermediates and scratch live at once
    activations: int  # the same without the lowerings' scratch


def footprints(engine: Engine) -> list[Footprint]:
    """Return the footprint of each program that has replayed on this engine, the oldest first."""
    runtime = engine.core.runtime
    with runtime.lock:
        return [program.footprint() for program in list(Arena.of(runtime).users)]


class Program:
    """A graph that can be replayed. Callers hold the engine's lock, but for `run` and `can_take`.

    A replay copies the arguments into the arena, runs batches of dispatches that were prepared
    once, and copies the results and the written arguments out.
    """

    def __init__(self, name: str, graph: Graph) -> None:
        self.name = name
        self.engine = graph.engine
        self._graph = graph
        self._core = graph.engine.core
        self._runtime = self._core.runtime
        self._recorded_at = caller()
        used, overwritten = graph.used(), graph.overwritten()
        self._read_arguments = [i for i, value in enumerate(graph.arguments) if value.block in used]
        self._written_arguments = [
            i for i in self._read_arguments if graph.arguments[i].block in overwritten
        ]
        self._outside = {block.storage for block in used if block.storage}
        self._outside_written = {block.storage for block in overwritten if block.storage}
        self._results = [
            (spec.nbytes, Layout.dense(spec.shape, spec.dtype))
            for spec in (value.layout.spec for value in graph.results)
        ]

        recipes, executables = self._lowered(graph.nodes)
        self._executables = list(zip(graph.nodes, executables, strict=True))
        reporting = [node for node, executable in self._executables if executable.faults]
        self._may_fault = bool(reporting)
        self._dependencies = Dependencies(graph, reporting, self._written_arguments)
        self._stepwise = Stepwise(graph, recipes)
        self._arena = Arena.of(self._runtime)
        self._plan_memory(keep_repacks=True)
        self._regions: dict[Block, Region] = {}
        self._segments: list[list[Prepared] | tuple[SlottedOp, ...]] = []
        self._batches: Lru[tuple[Any, ...], list[Prepared]] = Lru(_KEPT_BATCHES)

    def can_take(self, arguments: Sequence[Matrix]) -> bool:
        """Return False if the program writes to memory that an argument shares.

        It works on copies of its arguments, so such a write would not show through the other view.
        """
        if self._outside_written and any(
            arguments[index].storage in self._outside_written for index in self._read_arguments
        ):
            return False
        for index in self._written_arguments:
            target = arguments[index]
            others = (arguments[other] for other in self._read_arguments if other != index)
            if target.storage in self._outside or any(_overlap(target, o) for o in others):
                return False
        return True

    def run(self, arguments: Sequence[Matrix]) -> list[Matrix]:
        runtime = self._runtime
        for matrix in arguments:
            require_values(matrix.storage, self.name)
        with runtime.lock:
            runtime.check_usable(self.name)
            if self._core.observers:
                return self._stepwise.run(arguments)
            try:
                return self._replay(arguments)
            except OutOfMemoryError:  # the caller may try smaller inputs, and will need the room
                self._generation = -1
                self._arena.leave(self)
                raise

    def copied_bytes(self, arguments: Sequence[Matrix]) -> dict[int, int]:
        """Return the bytes of the arguments that a replay copies in and back, by storage id."""
        sizes = collections.Counter[int]()
        for index in self._read_arguments + self._written_arguments:
            sizes[arguments[index].storage.id] += arguments[index].nbytes
        return sizes

    def footprint(self) -> Footprint:
        lives = memory.lives(self._moments(self._slots))
        values = self._graph.used()
        return Footprint(
            self.name,
            sum(len(op.dispatches) for op in self._slots.ops),
            sum(self._plan.sizes),
            memory.largest_live_set(lives),
            memory.largest_live_set({b: life for b, life in lives.items() if b in values}),
        )

    def _replay(self, arguments: Sequence[Matrix]) -> list[Matrix]:
        """Queue one replay. All that can fail comes first, so a call that raises does nothing."""
        runtime, name, engine = self._runtime, self.name, self.engine
        self._arena.tidy()
        results = [Matrix(engine, runtime.allocate(n, name), view) for n, view in self._results]
        if self._generation != self._arena.generation or not self._slots.is_intact():
            self._bind()
        read = [arguments[index] for index in self._read_arguments]
        written = [arguments[index] for index in self._written_arguments]
        batches = list(self._prepare_copies(read, inward=True))
        copies_out = self._prepare_copies(written + results, inward=False)
        self._slots.refresh()
        dependencies = self._dependencies
        inherited = dependencies.inherited(arguments) if runtime.reports.any_open else []
        reports = runtime.open_reports(dependencies.report_count)
        seeds: dict[SharedSeed, int] = {}
        for segment in self._segments:
            if isinstance(segment, list):
                batches += segment
            else:
                batches += self._prepare_varying(segment, reports, seeds)
        batches += copies_out
        # Versions rise first, so that a signal cannot leave a repack looking fresh.
        for storage in self._outside_written:
            runtime.note_write(storage)
        for matrix in written:
            runtime.note_write(matrix.storage)
        if runtime.reports.any_open:
            with Uninterrupted():
                runtime.queue.push_prepared(name, batches)
                dependencies.mark_outputs(inherited, reports, written + results)
        else:
            runtime.queue.push_prepared(name, batches)
        runtime.queue.relieve()
        return results

    def _lowered(self, nodes: Sequence[Node]) -> tuple[list[Recipe], list[Executable]]:
        drafts, recipes, executables = [], [], []
        for node in nodes:
            with _blaming(node):
                drafts.append(node.draft(self.engine))
        self._core.build_ahead(drafts)
        for node in nodes:
            with _blaming(node):
                recipes.append(node.recipe(self.engine))
                executables.append(self._runtime.executable(recipes[-1]))
        return recipes, executables

    def _plan_memory(self, *, keep_repacks: bool) -> None:
        """Claim the repacked weights, and give every other block a place in the arena."""
        self._generation = -1
        slots = Slots(
            self._runtime, self._executables, self._graph.overwritten(), keep_repacks=keep_repacks
        )
        plan = memory.plan(memory.lives(self._moments(slots)), self._runtime.target)
        self._slots, self._plan = slots, plan

    def _copied(self, *, inward: bool) -> list[Value]:
        """Return the values that are copied in before a replay, or else out after it."""
        arguments = self._graph.arguments
        if inward:
            return [arguments[index] for index in self._read_arguments]
        return [*(arguments[index] for index in self._written_arguments), *self._graph.results]

    def _moments(self, slots: Slots) -> Iterator[list[Block]]:
        """Yield the blocks that the copies in, each dispatch and the copies out use."""
        yield blocks(self._copied(inward=True))
        for op in slots.ops:
            yield from map(op.blocks, op.dispatches)
        yield blocks(self._copied(inward=False))

    def _bind(self) -> None:
        """Prepare the dispatches for the buffers that the arena and the repacks now have."""
        self._segments = []
        self._batches.clear()
        if not self._slots.is_intact():
            self._plan_memory(keep_repacks=True)
        self._arena.reserve(self, self._plan.sizes, self.name)
        if not self._slots.is_intact():  # the arena needed their room
            self._plan_memory(keep_repacks=False)
            self._arena.reserve(self, self._plan.sizes, self.name)
        self._regions = {b: self._arena.region(place) for b, place in self._plan.places.items()}
        # The ops from the first that may report a fault to the last are one batch. With a batch for
        # each, a decoder would have two in every layer.
        all_ops = self._slots.ops
        reporting = [place for place, op in enumerate(all_ops) if op.executable.faults]
        between = set(all_ops[reporting[0] : reporting[-1] + 1] if reporting else ())
        for (draws, reports), ops in itertools.groupby(
            all_ops, lambda o: (o.node.draws_seed, o in between)
        ):
            if draws or reports:
                self._segments.append(tuple(ops))
            else:
                bound = [d for op in ops for d in self._bind_op(op)]
                self._segments.append(self._prepare(bound))
        self._generation = self._arena.generation

    def _bind_op(
        self, op: SlottedOp, scalars: Mapping[str, Any] | None = None, report: Region | None = None
    ) -> list[BoundDispatch]:
        bound = op.bind(op.dispatches, self._region, scalars, report)
        # An op with no line inside the function has that of the first call, and not of this one.
        if self._runtime.monitor is None or op.node.source == self._recorded_at:
            return bound
        return [dispatch._replace(source=op.node.source) for dispatch in bound]

    def _region(self, block: Block) -> Region | None:
        return block.storage.region if block.storage else self._regions.get(block)

    def _prepare_varying(
        self, ops: Sequence[SlottedOp], reports: Sequence[Report], seeds: dict[SharedSeed, int]
    ) -> list[Prepared]:
        """Prepare the ops that need this replay's own seeds, or its own reports of faults."""
        regions = [report.region for report in reports]
        batches = self._batches.get((ops, *regions))
        if batches is None:
            bound = []
            for op in ops:
                scalars = op.node.seeded_scalars(self.engine, seeds)
                number = self._dependencies.report_of.get(op.node)
                region = None if number is None else regions[number]
                bound += self._bind_op(op, scalars, region)
            batches = self._prepare(bound)
            if not any(op.node.draws_seed for op in ops):
                self._batches.put((ops, *regions), batches)
        return batches

    def _prepare(self, dispatches: Sequence[BoundDispatch]) -> list[Prepared]:
        batches = self._runtime.queue.prepare(dispatches, whole=True)
        if len(batches) == 1 and not batches[0].cost:
            # Work that counts as free would pile up without end, far ahead of the device.
            most = self._runtime.target.submission_budget / _LONG_REPLAYS_PER_SUBMISSION
            share = most / (
                2 * (sum(op.node.draws_seed for op in self._slots.ops) + self._may_fault) + 1
            )
            return [batches[0]._replace(cost=min(sum(c.cost for c in dispatches), share))]
        return batches

    def _prepare_copies(self, matrices: Sequence[Matrix], *, inward: bool) -> list[Prepared]:
        """Prepare the copies in or out. They are cached, since the pool repeats its buffers."""
        outside = [(matrix.storage.region, matrix.layout) for matrix in matrices]
        key = (inward, *outside)
        batches = self._batches.get(key)
        if batches is None:
            in_arena = [(self._region(v.block), v.layout) for v in self._copied(inward=inward)]
            pairs = zip(*((outside, in_arena) if inward else (in_arena, outside)), strict=True)
            dispatches = [dispatch for pair in pairs for dispatch in self._bind_copy(*pair)]
            batches = self._batches.put(key, self._runtime.queue.prepare(dispatches, whole=True))
        return batches

    def _bind_copy(self, source: _View, target: _View) -> list[BoundDispatch]:
        runtime, view = self._runtime, target[1]
        attributes = {"shape": view.shape, "dtype": view.dtype.name}
        recipe = self._core.planner.recipe(ASSIGN, (source[1],), attributes, (view,))
        return runtime.executable(recipe).bind(recipe.dispatches, (source[0], target[0]), {})


@contextmanager
def _blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except LapilliError as error:
        error.add_note(f"{node.name} was called at {node.source}")
        raise


def _overlap(first: Matrix, second: Matrix) -> bool:
    if first.storage is not second.storage:
        return False
    (low, high), (start, end) = first.layout.span, second.layout.span
    return max(low, start) < min(high, end)
