"""Finds the values in a trace that may be the result of the root module.

The root has no scope, so its ops do not show where its call ends and the rest of the program, such
as a loss, begins. A model tells the trace what it returns. A plain function does not, and then the
result is sought among the *closing ops*: the op that gives the last child's result, and the
unbroken run of ops after it that lie in no other module.
"""

from collections.abc import Collection, Iterable

from lapilli.engine.dtypes import FLOATS
from lapilli.trace.analysis.compare.dataflow import Dataflow, Returned, View
from lapilli.trace.analysis.compare.paths import Paths
from lapilli.trace.analysis.flow import Source


class Root:
    """`last_child` is the place of the op that gives the result of the reference's last child.

    Ours may call the children in another order, and `latest_child` is the place for the one that it
    calls last. Both are -1 if no child has a partner.
    """

    def __init__(self, flow: Dataflow, paths: Paths, last_child: int, latest_child: int) -> None:
        self._flow, self._paths, self._last_child = flow, paths, last_child
        returns = [each for each in flow.returns if self._may_be_the_roots(each)]
        if last_child >= 0:  # The others come from later runs, or from later models.
            returns = returns[:1]
        self.is_known = bool(returns)
        self.returns = returns  # of the calls that may be the root's
        self.candidates: list[View]
        self.places: Collection[int]  # of the ops that are expected to give its results
        if returns:
            wrapped, handed = self._inside_a_wrapper(returns[0])
            self.returns = returns + wrapped
            views = (view for each in self.returns for view in each.views.values())
            self.candidates = [view for view in views if view.writers] + handed
            if last_child < 0:  # The models may be mere layers, which a plain function calls.
                later = self._results(range(returns[-1].end + 1, len(flow.ops)))
                self.candidates += [flow.result(s) for s in later if not flow.readers[s]]
            self.places = {view.place for view in self.candidates}
        else:
            ops = enumerate(flow.ops)
            own = {place for place, op in ops if not any(paths.modules_around(op.scope))}
            self._last_child, end = latest_child, latest_child + 1
            while end in own:
                end += 1
            self.places = range(latest_child, end)
            self.candidates = [
                flow.result(source)
                for source in self._results(range(len(flow.ops)))
                if source.op in self.places
                or not flow.readers[source]
                or any(reader in own for reader, _ in flow.readers[source])
            ]

    def likeliest(self, candidates: list[View], size: int) -> list[View]:
        """Choose by place alone, for a result of this size that no candidate resembles.

        Those of that size come first. Failing those, the last is taken, so that the report can show
        its shape. A child's result stands for the root's only if the root is known to return it.
        """
        closing = [view for view in candidates if view.place in self.places]
        fitting = [view for view in closing if view.operand.layout.size == size]
        own = [view for view in closing if self.is_known or view.place > self._last_child]
        return fitting or own[-1:]

    def alternatives(self, view: View) -> list[View]:
        """Return all the closing values of this one's size, such as a loss's first steps give."""
        if self.is_known or view.place not in self.places:
            return [view]
        size = view.operand.layout.size
        closing = [each for each in self.candidates if each.place in self.places]
        return [each for each in closing if each.operand.layout.size == size] or [view]

    def ops_after(self, view: View) -> list[int]:
        """Return the places of the ops that follow this result, and yet may be the root's own.

        An op without floats, such as a compiled graph's check of its indices, is no step towards a
        floating result.
        """
        if self.is_known:
            return []
        readers = {place for source in view.writers for place, _ in self._flow.readers[source]}
        later = {place for place in self.places if place > view.place}
        if view.operand.dtype in FLOATS:
            later = set(filter(self._has_floats, later))
        return sorted(readers | later)

    def _has_floats(self, place: int) -> bool:
        op = self._flow.ops[place]
        return any(operand.dtype in FLOATS for operand in filter(None, op.inputs + op.outputs))

    def _may_be_the_roots(self, result: Returned) -> bool:
        """Whether this model has the reference's children, and returned after the last of them."""
        paths, model = self._paths, result.record
        if not model.is_model or any(paths.modules_around(model.scope)):
            return False
        if result.end < self._last_child:
            return False
        if self._last_child < 0 or model.children is None:
            return True
        scopes = {op.scope for op in self._flow.ops[: result.end + 1]}
        return any(
            path.lstrip(".").partition(".")[0] in model.children
            for scope in scopes
            if scope.startswith(model.scope) and any(paths.modules_around(scope))
            for path in scope.removeprefix(model.scope).split("/")
        )

    def _inside_a_wrapper(self, result: Returned) -> tuple[list[Returned], list[View]]:
        """If our model only wraps the reference's root, return what that child returned.

        Where the trace does not say, return the values that leave the child instead.
        """
        flow, paths = self._flow, self._paths
        inside = {p for p in range(result.end + 1) if paths.is_wrapped(flow.ops[p].scope)}
        if self._last_child not in inside or paths.is_wrapped(result.record.scope):
            return [], []
        for each in flow.returns:
            is_childs = each.record.has_scope and paths.is_wrapped_root(each.record.scope)
            if is_childs and each.views and self._last_child <= each.end <= result.end:
                return [each], []
        views = []
        for source in self._results(sorted(inside)):
            outside = [view for reader, view in flow.readers[source] if reader not in inside]
            if outside or any(source in view.writers for view in result.views.values()):
                views += [flow.result(source), *outside]
        return [], views

    def _results(self, places: Iterable[int]) -> list[Source]:
        return [source for place in places for source in self._flow.results(place)]
