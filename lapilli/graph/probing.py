"""Finding which operands an op's gradient rule computes with, by calling the rule on tracers."""

import threading
from collections.abc import Callable
from typing import Any

from lapilli.base.lru import Lru
from lapilli.engine.call import Request, layouts, requests_of, tracer
from lapilli.engine.layout import Layout
from lapilli.engine.matrix import Matrix
from lapilli.ops.differentiation import RULES, Backward, Gradients

_KEPT_ANSWERS = 4096
_answers: Lru[Any, list[int]] = Lru(_KEPT_ANSWERS)
_lock = threading.Lock()


class _ReadsAllError(Exception):
    """The rule hands all its inputs on."""


def operands_read(request: Request, needs: tuple[bool, ...]) -> list[int]:
    """Return the places, among the inputs and then the outputs, of those that must be kept."""
    op = request.op
    if op not in RULES:
        return []
    scalars = {**request.scalars, op.seed: 0} if op.seed else request.scalars
    keywords = {**request.attributes, **scalars}
    key = op, layouts(request.inputs), tuple(keywords.items()), needs
    with _lock:
        places = _answers.get(key)
    if places is None:
        places = _probe(request, keywords, needs)
        with _lock:
            _answers.put(key, places)
    return places


def _probe(request: Request, keywords: dict[str, Any], needs: tuple[bool, ...]) -> list[int]:
    views = layouts(request.inputs)
    specs = request.op.contract.outputs([view and view.spec for view in views], request.attributes)
    results = [Layout.dense(spec.shape, spec.dtype) if spec else None for spec in specs]
    everything = list(range(len(views) + len(results)))
    # With several outputs, what a rule reads may depend on which of them have a gradient.
    if sum(view is not None for view in results) > 1 or hasattr(RULES[request.op], "reads_all"):
        return everything
    inputs, outputs, grads = (
        tuple([view and tracer(request.engine, view) for view in group])
        for group in (views, results, results)
    )
    used: list[Any] = []

    def through(function: Callable[..., Any]) -> Gradients:
        raise _ReadsAllError

    call = Backward(inputs, outputs, grads, needs, through)
    try:
        calls = requests_of(lambda: used.extend(RULES[request.op](call, **keywords)))
    except Exception:  # If it is a fault, the backward pass raises it, and only if it gets here.
        return everything
    used += [matrix for each in calls for matrix in each.inputs]
    storages = {matrix.storage for matrix in used if isinstance(matrix, Matrix)}
    return [i for i, m in enumerate(inputs + outputs) if m is not None and m.storage in storages]
