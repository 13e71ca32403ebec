"""Finds the values in a trace that may be the result of the root module.

The root has no scope, so the trace does not say where its call ends and the rest of the program,
such as a loss, begins. Two terms help. An op is *the root's own* if it lies in no other module. The
*closing ops* are the op that gives the last child's result, and the unbroken run of the root's own
ops after it.
"""

from lapilli.engine.core import RETURNED_SCOPE
from lapilli.trace.analysis.compare.dataflow import Dataflow, View
from lapilli.trace.analysis.compare.paths import Paths
from lapilli.trace.analysis.flow import Source


class Root:
    """`last_child` is the place of the op that gives the last child's result, or -1."""

    def __init__(self, flow: Dataflow, paths: Paths, last_child: int) -> None:
        self._flow = flow
        ops = enumerate(flow.ops)
        self._own = {place for place, op in ops if not any(paths.modules_around(op.scope))}
        end = last_child + 1
        while end in self._own:
            end += 1
        self.closing_ops = range(last_child, end)
        # If the model returned a view, the trace has a copy of it, and no earlier value counts. But
        # what a wrapper round the reference's root returns says nothing about that root.
        copies = (p for p in self.closing_ops[1:] if is_returned(flow.ops[p].scope))
        self._earliest = 0 if paths.is_wrapped else next(copies, 0)

    def candidates(self) -> list[View]:
        """Return the values that the closing ops give, that the root reads, or that no op reads."""
        flow, superseded = self._flow, self._superseded()
        return [
            flow.result(source)
            for place in range(self._earliest, len(flow.ops))
            for source in flow.results(place)
            if source not in superseded
            if place in self.closing_ops
            or not flow.readers[source]
            or any(reader in self._own for reader, _ in flow.readers[source])
        ]

    def likeliest(self, candidates: list[View], size: int) -> list[View]:
        """Choose by place alone, for a result of this size that no candidate resembles.

        The closing values of that size come first. Failing those, the last of the root's own is
        taken, so that the report can show its shape.
        """
        closing = [view for view in candidates if view.place in self.closing_ops]
        fitting = [view for view in closing if view.operand.layout.size == size]
        return fitting or [view for view in closing if view.place in self._own][-1:]

    def alternatives(self, view: View) -> list[View]:
        """Return all the closing values of this one's size, such as a loss's first steps give."""
        if view.place not in self.closing_ops:
            return [view]
        size = view.operand.layout.size
        closing = [each for each in self.candidates() if each.place in self.closing_ops]
        return [each for each in closing if each.operand.layout.size == size] or [view]

    def _superseded(self) -> set[Source]:
        """Return the values from which the root's own ops go on to an unread one of the same size.

        If these counted, a port that wrongly doubles its result would agree before the doubling.
        """
        flow = self._flow
        closing = [s for place in self.closing_ops if place >= 0 for s in flow.results(place)]
        pending = [(s.op, self._size(s)) for s in closing if not flow.readers[s]]
        ancestors = set[tuple[Source, int]]()  # each with the size of the value that it leads to
        while pending:
            place, size = pending.pop()
            for view in filter(None, flow.reads[place] if place in self._own else ()):
                new = {(source, size) for source in view.writers} - ancestors
                ancestors |= new
                pending += [(source.op, size) for source, _ in new]
        return {source for source, size in ancestors if self._size(source) == size}

    def _size(self, source: Source) -> int:
        return self._flow.result(source).operand.layout.size


def is_returned(scope: str) -> bool:
    """Return whether this is the scope under which a model's returned views are copied."""
    return scope.rpartition("/")[2] == RETURNED_SCOPE
