"""Running the benchmark, as a document that `--json` prints and the tables are drawn from."""

import dataclasses
import platform
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from lapilli import ArgumentError, Engine, Spec, __version__, capture, ops
from lapilli.bench import rows, timing
from lapilli.bench.card.trials import Trial
from lapilli.bench.rows import Row
from lapilli.engine.bindings.device import as_json

Figure = dict[str, Any]
Named = TypeVar("Named", Row, Trial)


def pose_as_gpu(engine: Engine) -> None:
    """Give every op the lowering that a discrete GPU would get by default."""
    core = engine.core
    core.planner.pose(core.runtime.target_for(dataclasses.replace(engine.device, type="discrete")))


def figure(name: str, value: float, unit: str) -> Figure:
    return {"name": name, "value": value, "unit": unit}


def describe(engine: Engine) -> dict[str, Any]:
    device = as_json(engine.device)
    del device["uuid"]  # a report is meant to be sent to others
    return {
        "lapilli": __version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "binding": engine.binding,
        "device": device,
    }


def headline(document: Mapping[str, Any]) -> str:
    device = document["device"]
    kind = "a software driver, not a GPU" if device["type"] == "cpu" else device["type"]
    return f"{device['name']} ({kind}), {device['driver']}, {document['binding']} binding"


def matching(every: Sequence[Named], only: Sequence[str]) -> list[Named]:
    """Return the rows that `only` names, in whole or else in part. If it is empty, return all."""
    names = list(dict.fromkeys(row.name for row in every))
    chosen = set() if only else set(names)
    for word in only:
        found = [word] if word in names else [name for name in names if word in name]
        if not found:
            raise ArgumentError(f"bench: no row matches {word}; the rows are {'; '.join(names)}")
        chosen.update(found)
    return [row for row in every if row.name in chosen]


def measure_ops(
    engine: Engine, every: Sequence[Row], only: Sequence[str], rounds: int
) -> dict[str, Any]:
    """The limits, and the rows whose names contain one of `only`, with their baselines."""
    asked = matching(every, only)
    names = {name for row in asked for name in (row.name, row.baseline)}
    chosen = {row.name: row for row in rows.limit_rows(engine)}
    chosen |= {row.name: row for row in every if row.name in names}
    seconds = timing.interleaved(engine, {name: row.work for name, row in chosen.items()}, rounds)
    flops = chosen[rows.MULTIPLY_ADD].flops / seconds[rows.MULTIPLY_ADD]
    bandwidth = chosen[rows.COPY].nbytes / seconds[rows.COPY]

    def result(row: Row) -> dict[str, Any]:
        least = {"arithmetic": row.flops / flops, "memory": row.nbytes / bandwidth}
        bound = max(least, key=least.__getitem__)
        baseline = row.baseline if row.baseline in seconds else None
        return {
            "name": row.name,
            "seconds": seconds[row.name],
            "flops": row.flops,
            "bytes": row.nbytes,
            "bound": bound,
            "share_of_limit": least[bound] / seconds[row.name],
            "baseline": baseline,
            "time_over_baseline": baseline and seconds[row.name] / seconds[baseline],
        }

    return {
        "limits": {"flops_per_second": flops, "bytes_per_second": bandwidth},
        "rows": [result(row) for row in chosen.values()],
    }


def measure_overheads(engine: Engine) -> Iterable[Figure]:
    """What Python costs, and how attention's memory grows."""
    x, weight = engine.matrix(np.ones((4, 8))), engine.matrix(np.eye(8))
    call = timing.python_seconds(engine, lambda: ops.linear(x, weight))
    yield figure("Python in a cached op call", call * 1e6, "us")
    for length in (2, 200):

        def chain(y: Any, length: int = length) -> Any:
            for _ in range(length):
                y = ops.linear(y, weight)
            return y

        program = capture(chain)
        replay = timing.python_seconds(engine, lambda: program(x), calls=10)  # noqa: B023
        yield figure(f"Python in a replay of {length} ops", replay * 1e6, "us")

    def attention_bytes(length: int) -> int:
        plan = engine.plan(ops.attention, *[Spec((1, 12, length, 64))] * 3)
        return plan.workspace_size + sum(spec.nbytes for spec in plan.outputs if spec)

    growth = attention_bytes(10240) / attention_bytes(1024)
    yield figure("attention's memory at 10 times the length", growth, "times")
