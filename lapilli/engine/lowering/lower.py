"""From a call to its recipe, and to every other recipe that it could have."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from lapilli.base.errors import LimitError
from lapilli.engine.contract import Op
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.recipe import Recipe
from lapilli.engine.lowering.target import Target


def lower(
    op: Op,
    target: Target,
    inputs: Sequence[Layout | None],
    attributes: Mapping[str, Any],
    *,
    outputs: Sequence[Layout | None] | None = None,
    choices: Mapping[str, str] | None = None,
    workspace: int | None = None,
) -> Recipe:
    """Validate a call and lower it. This needs no open device."""
    name = op.contract.name
    specs = [view and view.spec for view in inputs]
    for spec in filter(None, specs):
        spec.check_u32(name, "an input")
    results = op.contract.outputs(specs, attributes)
    for spec in filter(None, results):
        spec.check_u32(name, "the result")
    for spec in filter(None, results):
        target.check_buffer(spec.nbytes, name, f"the result ({spec})")
    outputs = [
        view or (Layout.dense(spec.shape, spec.dtype) if spec else None)
        for view, spec in zip(outputs or [None] * len(results), results, strict=True)
    ]
    views = [view and view._replace(slot=slot) for slot, view in enumerate([*inputs, *outputs])]
    builder = Builder(op, target, len(views), choices or {}, workspace)
    if any(spec and spec.size for spec in results):
        op.lower(builder, *views, **attributes)
    return Recipe(
        op,
        tuple(inputs),
        tuple(outputs),
        dict(attributes),
        tuple(builder.dispatches),
        tuple(builder.extras),
        builder.choices,
        builder.options,
        tuple(spec.nbytes if spec else 0 for spec in results),
        builder.arithmetic,
    )


def alternatives(build: Callable[[Mapping[str, str]], Recipe]) -> Iterator[Recipe]:
    """The default lowering, then one for each option of each choice that any of them meets."""
    queue = [build({})]
    seen = set(queue[0].choices.items())
    for recipe in queue:
        yield recipe
        for key, options in recipe.options.items():
            for option in options:
                if (key, option) not in seen:
                    seen.add((key, option))
                    try:
                        queue.append(build({key: option} | _deviations(recipe, key)))
                    except LimitError:
                        continue


def _deviations(recipe: Recipe, but: str) -> dict[str, str]:
    return {
        key: option
        for key, option in recipe.choices.items()
        if key != but and option != recipe.options[key][0]
    }
