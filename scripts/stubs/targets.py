"""The kernels that decide a model's speed, as each vendor's compiler builds them."""

import re
import subprocess
import sys
from typing import NamedTuple

from lapilli.base.tables import table
from lapilli.bench.workloads import attention, conv2d, linear, quantized
from scripts.stubs import assembly, drivers
from scripts.stubs.pipelines import figures

ONE_OF_EACH = ("amd-rdna3", "nvidia-ampere", "intel-arc-b")
PRODUCT, MATRIX_VECTOR, ATTENTION = (512, 4096, 4096), (1, 4096, 4096), (9, 2048, 64)
# Each has a format, and m, k and n.
QUANTIZED = {
    **{f"product {name}": (name, *PRODUCT) for name in ("q4_0", "q4_k")},
    **{
        f"{kind} {name}": (name, rows, *MATRIX_VECTOR[1:])
        for kind, rows in (("matrix-vector", 1), ("8 rows", 8))
        for name in ("q4_0", "q4_k", "q6_k", "q8_0", "mxfp4")
    },
}

# These are the workloads that ggml can be given too.
CASES = {
    "product": linear("float16", *PRODUCT).case,
    "attention": attention("float16", *[(1, *ATTENTION)] * 2).case,
    "matrix-vector": linear("float16", *MATRIX_VECTOR).case,
    **{name: quantized(*call).case for name, call in QUANTIZED.items()},
}
CONVOLUTION = conv2d("float16", (32, 128, 28, 28), 128, 3).case
# Both engines print a driver's statistics so. ggml also builds kernels that only convert or merge.
_STATISTICS = re.compile(
    r"pipeline stats for (?!\S*(?:reduce|cpy|quantize_q8))(.*?)(?=pipeline stats|\Z)", re.DOTALL
)


class Compiled(NamedTuple):
    figures: dict[str, int]
    dump: str
    name: str  # of the kernel that the engine picked

    @property
    def uses_matrix_hardware(self) -> bool:
        return bool(assembly.MATRIX.search(self.dump))


def compiled(card: str, engine: str, kernel: str) -> Compiled:
    """`engine` is "lapilli" or "ggml"."""
    job = [sys.executable, "-m", "scripts.stubs.jobs", engine, kernel]
    arguments, environment = drivers.command(card, job)
    environment |= {"MESA_SHADER_CACHE_DISABLE": "true", "GGML_VK_PIPELINE_STATS": "_"}
    done = subprocess.run(
        arguments, env=environment | assembly.DUMPS, capture_output=True, text=True
    )
    said = done.stdout + done.stderr
    found = _STATISTICS.search(said)
    if done.returncode or found is None:
        sys.exit(f"cards: {engine} did not build its {kernel} on {card}:\n{said[-3000:]}")
    pairs = re.findall(r"^\w+: {3}(.+): (\d+)$", found[1], re.MULTILINE)
    picked = found[1].split()[0].rstrip(":")
    return Compiled(figures({name: int(value) for name, value in pairs}), said, picked)


def comparison(card: str, engines: tuple[str, ...]) -> str:
    rows = []
    for kernel in CASES:
        for engine in engines:
            built = compiled(card, engine, kernel)
            loop, known = assembly.hot_loop(built.dump), built.figures
            sizes = (known[name] for name in ("registers", "spills", "occupancy"))
            matrix = "yes" if built.uses_matrix_hardware else "no"
            counts = (loop.lanes, *sizes, loop.instructions, f"{loop.cost:.3g}")
            rows.append((kernel, engine, matrix, *counts, built.name))
    header = (
        card,
        "",
        "matrix",
        "lanes",
        "registers",
        "spills",
        "occupancy",
        "hot loop",
        "per multiply-add",
        "kernel",
    )
    return table(header, rows, right=range(3, 9))
