"""The rows of a benchmark: work that is ready to be timed, and the device's limits."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from lapilli import Engine
from lapilli.bench import baselines, workloads
from lapilli.bench.timing import Work

MULTIPLY_ADD, COPY = "multiply-add limit", "copy limit"


@dataclass(frozen=True)
class Row:
    """`nbytes` is the least that must move: each input and output once."""

    name: str
    work: Work
    flops: float
    nbytes: int
    baseline: str | None = None


def limit_rows(engine: Engine) -> list[Row]:
    """Large enough on a GPU to fill it, and to leave its caches behind."""
    groups, rounds, elements = (64, 128, 2**21) if engine.device.is_software else (4096, 32, 2**26)
    elements = min(
        elements, engine.device.limits.memory_bytes // 64, engine.device.limits.storage_range // 4
    )
    factors = engine.matrix(np.full(baselines.LANES, -1e-4))
    arithmetic = partial(baselines.multiply_add, factors, groups, rounds)
    flops = baselines.multiply_add_flops(groups, rounds)
    x = engine.zeros(elements)
    return [Row(MULTIPLY_ADD, arithmetic, flops, 0), Row(COPY, x.copy, 0, 2 * x.nbytes)]


def op_rows(engine: Engine) -> list[Row]:
    return [
        Row(each.name, each.prepare(engine)[0], each.flops, each.nbytes, each.baseline)
        for each in workloads.standard()
    ]
