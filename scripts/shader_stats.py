"""Register use of every GPU default, from RADV's null device. Run it as scripts/shader-stats.

The null device builds pipelines for any AMD family, but can neither allocate nor run.
"""

import argparse
import dataclasses
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

from lapilli import Device, Matrix, devices
from lapilli.base.tables import table
from lapilli.conformance.table import all_cases
from lapilli.engine.bindings.direct.context import Context
from lapilli.engine.bindings.direct.pipelines import Pipelines
from lapilli.engine.bindings.protocol import PipelineSource
from lapilli.engine.call import Matrices, Request, diverted, layouts
from lapilli.engine.lowering.builder import lower
from lapilli.engine.lowering.recipe import Step
from lapilli.engine.runtime.compiler import Compiler
from lapilli.engine.runtime.memory import Storage
from lapilli.ops.case import Case, Input

FAMILIES = ("gfx1100", "navi21", "polaris10")
DRIVERS = Path("/usr/share/vulkan/icd.d")
COLUMNS = ("VGPRs", "SGPRs", "Spilled VGPRs", "Spilled SGPRs", "Scratch size", "LDS size")
COLUMNS += ("Subgroups per SIMD",)
FAULTS = COLUMNS[2:5]


def large_cases() -> Iterator[Case]:
    """The case table is small; these sizes reach the tiles that real models get."""
    for dtype in ("float32", "float16"):

        def matrix(*shape: int, dtype: str = dtype) -> Input:
            return Input(shape, dtype)

        for m, k, n in [(4096, 768, 3072), (512, 768, 3072), (511, 769, 767), (1, 768, 3072)]:
            yield Case("linear", matrix(m, k), matrix(n, k), matrix(n), activation="gelu")
            yield Case("linear_backward", matrix(m, k), matrix(n, k), matrix(m, n))
        yield Case("linear", matrix(8, 4096), matrix(4096, 4096))
        for images, channels, side in [(1, 64, 56), (32, 64, 56), (32, 128, 28), (1, 512, 7)]:
            x = matrix(images, channels, side, side)
            yield Case("conv2d", x, matrix(channels, channels, 3, 3), padding=1, activation="relu")
        yield Case("conv2d", matrix(1, 256, 14, 14), matrix(256, 256, 3, 3), padding=1)
        yield Case("conv2d", matrix(8, 64, 56, 56), matrix(128, 64, 3, 3), stride=2, padding=1)
        yield Case("conv2d", matrix(32, 3, 224, 224), matrix(64, 3, 7, 7), stride=2, padding=3)
        yield Case("conv2d", matrix(8, 96, 56, 56), matrix(96, 1, 7, 7), padding=3, groups=96)
        for queries, width in [(1024, 32), (1024, 64), (1024, 128), (1, 64)]:
            keys = matrix(2, 12, 1024, width)
            yield Case("attention", matrix(2, 12, queries, width), keys, keys, causal=True)
        for width in (384, 768, 4096, 2**20):
            x = matrix(2**22 // width, width)
            yield Case("layer_norm", x, matrix(width), matrix(width))
            yield Case("softmax", x)
        yield Case("group_norm", matrix(2, 320, 32, 32), 32, matrix(320), matrix(320))


def default_steps(case: Case, device: Device) -> list[Step]:
    steps: list[Step] = []
    engine = SimpleNamespace(_planner=SimpleNamespace(device=device))  # nothing runs

    def plan(request: Request) -> Matrices:
        recipe = lower(request.op, device, layouts(request.inputs), request.attributes)
        steps.extend(recipe.steps)
        return (None,) * len(recipe.outputs)

    arguments, keywords = case.substitute(lambda wanted: Matrix(engine, Storage(0), wanted.layout))
    with diverted(plan):
        case.call(*arguments, **keywords)
    return steps


def report(family: str, brief: bool) -> int:
    compiler = Compiler()
    device = devices()[0].without(compiler.lacking())
    context = Context(dataclasses.replace(device, features=device.features | {"statistics"}))
    pipelines = Pipelines(context)
    sources: dict[PipelineSource, tuple[str, Case]] = {}
    for case in [*large_cases(), *all_cases()]:
        for step in default_steps(case, device):
            sizes = len(step.slots), len(step.push)
            spirv = compiler.spirv(step.variant)
            source = PipelineSource(spirv, *sizes, step.constants, step.subgroup_size)
            sources.setdefault(source, (step.variant.kernel.name, case))

    rows, faults = [], []
    for source, (kernel, case) in sources.items():
        statistics = pipelines.statistics(source)
        rows.append((kernel, *(statistics[column] for column in COLUMNS), str(case)[:80]))
        if any(statistics[column] for column in FAULTS):
            faults.append(rows[-1])
    print(f"{family}: {len(rows)} pipelines, {len(faults)} with spills or scratch memory")
    shown = faults if brief else sorted(rows)
    if shown:
        print(table(("kernel", *COLUMNS, "first built for"), shown, right=range(1, 8)))
    return 1 if faults else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="print only the summary and faults")
    parser.add_argument("--family", help=argparse.SUPPRESS)  # the driver reads it once per process
    arguments = parser.parse_args()
    if arguments.family:
        return report(arguments.family, arguments.check)
    driver = next(DRIVERS.glob("radeon_icd*.json"), None)
    if driver is None:
        print("shader-stats: RADV is missing; install Mesa's Vulkan drivers", file=sys.stderr)
        return 2
    # Other drivers and layers would only get in the way.
    base = {name: value for name, value in os.environ.items() if not name.startswith("VK_")}
    statuses = [
        subprocess.run(
            [sys.executable, *sys.argv, "--family", family],
            env=base | {"VK_ICD_FILENAMES": str(driver), "RADV_FORCE_FAMILY": family},
        ).returncode
        for family in FAMILIES
    ]
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
