"""A graph made ready to replay: lowered, placed in the arena, and recorded for the device."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from lapilli.base.errors import LapilliError, OutOfMemoryError
from lapilli.base.lru import Lru
from lapilli.capture import memory
from lapilli.capture.arena import Arena
from lapilli.capture.graph import Block, Graph, Node, Value, blocks
from lapilli.capture.launches import Launch, Launches
from lapilli.capture.recorder import require_values
from lapilli.capture.stepwise import Stepwise
from lapilli.engine.bindings.protocol import Command, Region
from lapilli.engine.engine import Engine
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.recipe import Recipe
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.queue import Prepared
from lapilli.engine.runtime.schedule import submission_budget
from lapilli.ops.elementwise.copies import ASSIGN

_KEPT_COPIES = 32
_LONG_REPLAYS_PER_SUBMISSION = 8
_View = tuple[Region | None, Layout]


class Footprint(NamedTuple):
    """What one program takes. The sizes are in bytes, and leave out weights and their repacks."""

    name: str
    dispatches: int  # in each replay, apart from the copies of arguments and results
    arena: int  # as planned
    live: int  # the largest set of arguments, results, intermediates and scratch live at once
    activations: int  # the same without the lowerings' scratch


def footprints(engine: Engine) -> list[Footprint]:
    """One for each kept program that has replayed on this engine, the oldest first."""
    with engine._runtime.lock:
        return [program.footprint() for program in list(Arena.of(engine._runtime).users)]


class Program:
    """Callers hold the engine's lock, except around `run` and `can_take`."""

    def __init__(self, name: str, graph: Graph) -> None:
        self.name = name
        self.engine = graph.engine
        self._graph = graph
        self._runtime = runtime = graph.engine._runtime
        used, overwritten = graph.used(), graph.overwritten()
        self._read = [i for i, value in enumerate(graph.arguments) if value.block in used]
        self._written = [i for i in self._read if graph.arguments[i].block in overwritten]
        self._outside = {block.storage for block in used if block.storage}
        self._outside_written = {block.storage for block in overwritten if block.storage}
        self._results = [
            (spec.nbytes, Layout.dense(spec.shape, spec.dtype))
            for spec in (value.layout.spec for value in graph.results)
        ]

        recipes = self._recipes(graph.nodes)
        self._faults = any(e.kind == "fault" for recipe in recipes for e in recipe.extras)
        self._stepwise = Stepwise(graph, recipes)
        self._launches = Launches(runtime, overwritten)
        for node, recipe in zip(graph.nodes, recipes, strict=True):
            self._launches.add(node, recipe)
        self._plan = memory.plan(memory.lives(self._moments()), runtime.device)

        self._arena = Arena.of(runtime)
        self._generation = -1
        self._regions: dict[Block, Region] = {}
        self._segments: list[list[Prepared] | Launch] = []
        self._copies: Lru[tuple[Any, ...], list[Prepared]] = Lru(_KEPT_COPIES)

    def can_take(self, arguments: Sequence[Matrix]) -> bool:
        """False if a write must show through an argument that shares its memory.

        The program works on copies of its arguments, which share nothing.
        """
        if self._outside_written and any(
            arguments[index]._storage in self._outside_written for index in self._read
        ):
            return False
        for index in self._written:
            target = arguments[index]
            others = (arguments[other] for other in self._read if other != index)
            if target._storage in self._outside or any(_overlap(target, o) for o in others):
                return False
        return True

    def run(self, arguments: Sequence[Matrix]) -> list[Matrix]:
        runtime = self._runtime
        for matrix in arguments:
            require_values(matrix, self.name)
        with runtime.lock:
            runtime.check_usable(self.name)
            if self.engine._observers():
                return self._stepwise.run(arguments)
            try:
                return self._replay(arguments)
            except OutOfMemoryError:  # the caller may try smaller inputs, and will need the room
                self._generation = -1
                self._arena.leave(self)
                raise

    def footprint(self) -> Footprint:
        lives = memory.lives(self._moments())
        values = self._graph.used()
        return Footprint(
            self.name,
            sum(len(launch.steps) for launch in self._launches.always),
            sum(self._plan.sizes),
            memory.largest_live_set(lives),
            memory.largest_live_set({b: life for b, life in lives.items() if b in values}),
        )

    def _replay(self, arguments: Sequence[Matrix]) -> list[Matrix]:
        """Whatever can fail comes before the one push, so a call that raises has done nothing."""
        runtime, name, engine = self._runtime, self.name, self.engine
        self._arena.tidy()
        if self._generation != self._arena.generation:
            self._bind()
        results = [Matrix(engine, runtime.allocate(n, name), view) for n, view in self._results]
        written = [arguments[index] for index in self._written]
        batches = list(self._copy([arguments[index] for index in self._read], inward=True))
        for segment in self._segments:
            batches += self._seeded(segment) if isinstance(segment, Launch) else segment
        batches += self._copy(written + results, inward=False)
        self._launches.refresh()
        runtime.faults_possible |= self._faults
        # Versions rise first, so that Ctrl-C cannot leave a repack looking fresh.
        for storage in self._outside_written:
            runtime.note_write(storage)
        for matrix in written:
            runtime.note_write(matrix._storage)
        if batches:
            runtime.queue.push_prepared(name, batches)
        runtime.queue.relieve()
        return results

    def _recipes(self, nodes: Sequence[Node]) -> list[Recipe]:
        recipes = []
        for node in nodes:
            with _blaming(node):
                recipes.append(node.recipe(self.engine))
        self._runtime.compile_ahead(recipes)
        for node, recipe in zip(nodes, recipes, strict=True):
            if not recipe.ready:
                with _blaming(node):
                    self._runtime.build(recipe)
        return recipes

    def _copied(self, *, inward: bool) -> list[Value]:
        arguments = self._graph.arguments
        if inward:
            return [arguments[index] for index in self._read]
        return [*(arguments[index] for index in self._written), *self._graph.results]

    def _moments(self) -> Iterator[list[Block | None]]:
        yield list(blocks(self._copied(inward=True)))
        for launch in self._launches.always:
            for step in launch.steps:
                yield [launch.slots[slot] for slot in step.slots]
        yield list(blocks(self._copied(inward=False)))

    def _bind(self) -> None:
        """Record the program against the arena's buffers as they now are."""
        self._segments = []
        self._copies.clear()
        self._arena.reserve(self, self._plan.sizes, self.name)
        self._regions = {b: self._arena.region(place) for b, place in self._plan.places.items()}
        for seeded, launches in itertools.groupby(self._launches.always, lambda x: x.draws_seed):
            if seeded:
                self._segments += launches
            else:
                commands = [c for x in launches for c in x.commands(self._runtime, self._region)]
                self._segments.append(self._prepare(commands))
        self._generation = self._arena.generation

    def _region(self, block: Block) -> Region | None:
        return block.storage.region if block.storage else self._regions.get(block)

    def _seeded(self, launch: Launch) -> list[Prepared]:
        scalars = {**launch.node.scalars, str(launch.node.op.seed): self.engine._draw_seed()}
        commands = launch.commands(self._runtime, self._region, scalars)
        return self._runtime.queue.prepare(commands, whole=True)

    def _prepare(self, commands: Sequence[Command]) -> list[Prepared]:
        batches = self._runtime.queue.prepare(commands, whole=True)
        if len(batches) == 1 and not batches[0].cost:
            # Work that counts as free would pile up without end, far ahead of the device.
            most = submission_budget(self._runtime.device) / _LONG_REPLAYS_PER_SUBMISSION
            share = most / (2 * sum(x.draws_seed for x in self._launches.always) + 1)
            return [batches[0]._replace(cost=min(sum(c.cost for c in commands), share))]
        return batches

    def _copy(self, matrices: Sequence[Matrix], *, inward: bool) -> list[Prepared]:
        """The batch that moves the caller's matrices in or out. The pool repeats its buffers."""
        theirs = [(matrix._storage.region, matrix._layout) for matrix in matrices]
        key = (inward, *theirs)
        batches = self._copies.get(key)
        if batches is None:
            ours = [(self._region(v.block), v.layout) for v in self._copied(inward=inward)]
            pairs = zip(*((theirs, ours) if inward else (ours, theirs)), strict=True)
            commands = [command for pair in pairs for command in self._move(*pair)]
            batches = self._copies.put(key, self._runtime.queue.prepare(commands, whole=True))
        return batches

    def _move(self, source: _View, target: _View) -> list[Command]:
        runtime, view = self._runtime, target[1]
        attributes = {"shape": view.shape, "dtype": view.dtype.name}
        recipe = self.engine._planner.recipe(ASSIGN, (source[1],), attributes, (view,))
        if not recipe.ready:
            runtime.build(recipe)
        regions = [region or runtime.absent for region in (source[0], target[0], None)]
        return [step.bind(regions, {}) for step in recipe.steps]


@contextmanager
def _blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except LapilliError as error:
        error.add_note(f"{node.name} was called at {node.source}")
        raise


def _overlap(first: Matrix, second: Matrix) -> bool:
    if first._storage is not second._storage:
        return False
    (low, high), (start, end) = first._layout.span, second._layout.span
    return max(low, start) < min(high, end)
