"""Running a program's ops one by one, so that traces and checks see each of them."""

from collections.abc import Sequence

from lapilli.engine import call
from lapilli.engine.call import Matrices
from lapilli.engine.core import Call, Origin, SharedSeed, Views
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.recipe import Recipe
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.memory import Storage, StorageView
from lapilli.graph.graph import Block, Graph, Node, Return, Value, Values, blocks, layouts
from lapilli.graph.returned import tell_traces


class Stepwise:
    """Runs a replay's recipes on storages from the pool. Callers hold the engine's lock."""

    def __init__(self, graph: Graph, recipes: Sequence[Recipe]) -> None:
        self._graph = graph
        self._recipes = recipes
        self._overwritten, self._used = graph.overwritten(), graph.used()
        self._returns_after = _returns_by_node(graph)
        last_uses: dict[Block, Node] = {}
        for node in graph.nodes:
            returned = [v for each in self._returns_after.get(node, ()) for v in each.results]
            last_uses |= dict.fromkeys(blocks([*node.inputs, *node.outputs, *returned]), node)
        for block in blocks(graph.results + graph.arguments):
            last_uses.pop(block, None)
        self._last_used_by: dict[Node, list[Block]] = {node: [] for node in graph.nodes}
        for block, node in last_uses.items():
            self._last_used_by[node].append(block)
        self._scope: str | None = None
        self._origins: list[Origin] = []

    def run(self, arguments: Sequence[Matrix]) -> list[Matrix]:
        graph, engine = self._graph, self._graph.engine
        if self._scope != engine.core.scope:
            self._origins = [self._origin(node, engine.core.scope) for node in graph.nodes]
            self._scope = engine.core.scope
        used_arguments = [
            (value, matrix)
            for value, matrix in zip(graph.arguments, arguments, strict=True)
            if value.block in self._used
        ]
        storages = {value.block: self._laid_out(matrix, value) for value, matrix in used_arguments}
        seeds: dict[SharedSeed, int] = {}
        fused_away: dict[Block, Storage] = {}  # the tracers that the trace has for parts' results

        def view(value: Value) -> Matrix:
            return Matrix(engine, value.block.storage or storages[value.block], value.layout)

        def storage_of(block: Block) -> Storage:
            return block.storage or storages.get(block) or fused_away[block]

        def views(values: Values) -> Matrices:
            return tuple([value and view(value) for value in values])

        def run(node: Node, recipe: Recipe, origin: Origin) -> None:
            out = None
            if node.overwrites:  # an op that updates its first output makes the others anew
                existing = node.outputs[:1] if node.op.updates else node.outputs
                out = views(existing) + (None,) * (len(node.outputs) - len(existing))
            scalars = node.seeded_scalars(engine, seeds)
            made = call.run(engine, recipe, views(node.inputs), scalars, out=out, origin=origin)
            for value, matrix in zip(node.outputs, made, strict=True):
                if value is not None and matrix is not None:
                    storages[value.block] = matrix.storage
            for part, part_call in zip(node.parts, origin.parts, strict=True):
                if tracer := part_call.outputs[0]:
                    fused_away[part.result.block] = tracer.storage
            for callee, names, values in self._returns_after.get(node, ()):
                results = {
                    name: StorageView(storage_of(value.block), value.layout)
                    for name, value in zip(names, values, strict=True)
                    if value
                }
                scope = _joined(engine.core.scope, callee.scope)
                tell_traces(engine.core, callee._replace(scope=scope), results)
            for block in self._last_used_by[node]:
                storages.pop(block, None)

        for planned in zip(graph.nodes, self._recipes, self._origins, strict=True):
            run(*planned)
        for value, matrix in used_arguments:
            if value.block in self._overwritten and storages[value.block] is not matrix.storage:
                matrix.assign(view(value))
        results, taken = [], set(blocks(graph.arguments))
        for value in graph.results:
            matrix = view(value)
            fresh = value.is_whole and value.block.storage is None and value.block not in taken
            results.append(matrix if fresh else matrix.astype(matrix.dtype))
            taken.add(value.block)
        return results

    def _laid_out(self, matrix: Matrix, expected: Value) -> Storage:
        """Return a storage that holds an argument as the recipes expect it."""
        view, engine = matrix.layout, matrix.engine
        if view == expected.layout or (
            view.is_contiguous and not view.offset and expected.is_whole
        ):
            return matrix.storage
        if expected.layout == Layout.dense(view.shape, view.dtype):
            return matrix.astype(matrix.dtype).storage
        storage: Storage = engine.core.runtime.allocate(expected.block.nbytes, "assign")
        once = tuple([slice(None if stride else 1) for stride in expected.layout.strides])
        Matrix(engine, storage, expected.layout)[once] = matrix[once]
        return storage

    def _origin(self, node: Node, outer: str) -> Origin:
        """Return what a trace says of where a node came from: its scope, line and parts."""
        tracers: dict[Block, Storage] = {}

        def views(values: Values) -> Views:
            for block in blocks(values):
                tracers.setdefault(block, block.storage or Storage(block.nbytes))
            return tuple(v and StorageView(tracers[v.block], v.layout) for v in values)

        parts = tuple(
            Call(
                _unlowered(p), views(p.inputs), views(p.outputs), p.scalars, self._origin(p, outer)
            )
            for p in node.parts
        )
        return Origin(_joined(outer, node.scope), node.source, parts)


def _returns_by_node(graph: Graph) -> dict[Node, list[Return]]:
    """Place each module's return after the last node that computes one of its results.

    A result that the rules have done away with is left out, and with the first one all are. A
    return without results comes last, and tells the trace that it lacks a call of this module.
    """
    writers = {
        block: place
        for place, node in enumerate(graph.nodes if graph.returns else ())
        for block in blocks([*node.outputs, *(part.result for part in node.parts)])
    }
    returns: dict[Node, list[Return]] = {}
    for each in graph.returns:
        results = tuple([v if v and v.block in writers else None for v in each.results])
        if results[0]:
            last = graph.nodes[max(writers[block] for block in blocks(results))]
            returns.setdefault(last, []).append(each._replace(results=results))
        elif each.callee.has_scope and graph.nodes:
            lost = Return(each.callee._replace(is_model=False), (), ())
            returns.setdefault(graph.nodes[-1], []).append(lost)
    return returns


def _joined(outer: str, scope: str) -> str:
    return "/".join(filter(None, (outer, scope)))


def _unlowered(part: Node) -> Recipe:
    """Return a recipe for a part of a fused op, which has no dispatches of its own."""
    sizes = tuple(value.block.nbytes if value else 0 for value in part.outputs)
    views = layouts(part.inputs), layouts(part.outputs)
    return Recipe(part.op, *views, part.attributes, (), (), {}, {}, sizes)
