"""A trial is work that `bench --card` times, checks, and gives to PyTorch too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lapilli import Engine, Matrix
from lapilli.bench.timing import Work
from lapilli.bench.workloads import Workload
from lapilli.engine.call import layouts, requests_of
from lapilli.engine.contract import excess


class Ready(NamedTuple):
    """A trial with its data on the device."""

    work: Work
    is_right: Callable[[], bool] | None  # None if it cannot be checked in the time
    in_pytorch: Callable[[Any], Work] | None  # given a `Peer`


@dataclass(frozen=True)
class Trial:
    name: str
    dtype: str
    flops: float
    nbytes: int  # the least that must move: each input and output once
    prepare: Callable[[Engine], Ready]
    setup_flops: float = 0.0  # of what `prepare` computes, such as a long context
    setup_bytes: int = 0  # that `prepare` reads from a file
    llama_cpp_seconds: float | None = None


def op_trial(workload: Workload) -> Trial:
    def prepare(engine: Engine) -> Ready:
        work, arrays = workload.prepare(engine)
        return Ready(
            work,
            partial(_keeps_contract, work, arrays, workload.samples),
            lambda peer: peer.op(workload.case.op, arrays, workload.case.keywords),
        )

    return Trial(workload.name, workload.dtype, workload.flops, workload.nbytes, prepare)


def _keeps_contract(
    work: Callable[[], Matrix], arrays: Sequence[Any], samples: Sequence[Any]
) -> bool:
    """Hold the timed call itself to its contract, on the workload's samples."""
    (engine, op, inputs, attributes, scalars, _), result = requests_of(work)[0], work().numpy()
    with engine.core.using("bench"):
        recipe = engine.core.planner.recipe(op, layouts(inputs), attributes)
    parts = [array[sample] for array, sample in zip(arrays, samples, strict=False)]
    parts += [None] * (len(inputs) - len(parts))
    (expected,) = op.contract.expect(parts, {**attributes, **scalars}, recipe.arithmetic)
    assert expected is not None
    return bool(excess(result[samples[-1]], expected).max() <= 1 and np.isfinite(result).all())
