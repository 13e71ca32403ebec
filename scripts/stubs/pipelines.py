"""Building the pipelines of default lowerings, and what each vendor's compiler says of them."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import lapilli as lp
from lapilli.conformance import runner
from lapilli.engine.bindings.direct.context import Context
from lapilli.engine.bindings.direct.pipelines import Pipelines
from lapilli.engine.bindings.protocol import PipelineSource
from lapilli.ops.case import Case

# Each figure is the sum of these statistics, as RADV, ANV and NVK name them.
_FIGURES = {
    "registers": ("VGPRs", "Max live registers", "Number of GPRs"),
    "spills": ("Spilled VGPRs", "Spilled SGPRs", "Spills", "Spills to memory"),
    "scratch": ("Scratch size", "Scratch Memory Size", "SLM size"),  # spills, and private arrays
    "occupancy": ("Subgroups per SIMD", "Max warps/SM"),
    "instructions": ("Instructions", "Instruction count"),
}


class Built(NamedTuple):
    kernel: str
    case: Case  # the first that needs it
    lanes: int  # 0 where the driver chooses
    registers: int
    spills: int
    scratch: int  # bytes
    occupancy: int
    instructions: int


def build_defaults(engine: lp.Engine, cases: Iterable[Case]) -> list[Built]:
    runtime = engine.core.runtime
    recipes = {
        case: next(runner.recipes(runner.request_of(None, case), runtime.target, case.choices))
        for case in cases
    }
    runtime.compile_ahead(recipes.values())
    sources = {}
    for case, recipe in recipes.items():
        for dispatch in recipe.dispatches:
            sources.setdefault(runtime.source(dispatch), (dispatch.variant.kernel.name, case))
    return [
        Built(*origin, source.subgroup_size, **figures(said))
        for (source, origin), said in zip(sources.items(), statistics(engine, sources), strict=True)
    ]


def statistics(engine: lp.Engine, sources: Iterable[PipelineSource]) -> list[dict[str, int]]:
    features = engine.device.features | {"statistics"}
    context = Context(dataclasses.replace(engine.device, features=features))
    try:
        return list(map(Pipelines(context).statistics, sources))
    finally:
        context.close()


def figures(statistics: dict[str, int]) -> dict[str, int]:
    if not any(name in statistics for name in _FIGURES["spills"]):
        raise LookupError(f"the driver counts no spills under a known name: {statistics}")
    return {
        figure: sum(statistics.get(name, 0) for name in names) for figure, names in _FIGURES.items()
    }
