"""Measuring the limits, and then each trial for as long as there is time."""

import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from lapilli import Engine, LimitError, OutOfMemoryError
from lapilli.bench import baselines, rows, timing, workloads
from lapilli.bench.card import llama_cpp
from lapilli.bench.card.decoder import MIXED, decoder_trials, llama_8b_trials
from lapilli.bench.card.networks import network_trials
from lapilli.bench.card.peer import Peer
from lapilli.bench.card.trials import Ready, Trial, op_trial
from lapilli.ops.linear.cooperative import matrix_constants

SECONDS = 240.0  # no trial starts that might end after this
_MATRIX = "matrix limit"
_TRIAL_SECONDS = 20.0  # for a trial's data, pipelines and check, which no rate tells
_DISK_BYTES_PER_SECOND = 2e8
_PESSIMISM = 10  # a kernel may reach only a tenth of its limit
_FLOPS_FOR_EACH_SAMPLE = 2e11  # of the card's rate, for each sample in a batch
Limits = Mapping[str, float | None]


def measure_limits(engine: Engine, rounds: int) -> Limits:
    """Operations a second in float32 and on matrix hardware, and bytes a second."""
    target, software = engine.core.runtime.target, engine.device.is_software
    found = {row.name: row for row in rows.limit_rows(engine)}
    if matrix_constants(target):
        sizes = (16, 256) if software else (4096, 512)
        work = partial(baselines.matrix_products, engine.matrix([0, 1, 2, 3, 0.5, 0.25]), *sizes)
        found[_MATRIX] = rows.Row(_MATRIX, work, baselines.matrix_products_flops(target, *sizes), 0)
    seconds = timing.interleaved(engine, {name: row.work for name, row in found.items()}, rounds)
    rates = {name: (row.flops or row.nbytes) / seconds[name] for name, row in found.items()}
    return {
        "float32": rates[rows.MULTIPLY_ADD],
        "matrix": rates.get(_MATRIX),
        "bandwidth": rates[rows.COPY],
    }


def trials_for(engine: Engine, limits: Limits) -> list[Trial]:
    """A slow or small device gets smaller batches."""
    by_speed = (limits["float32"] or 0) / _FLOPS_FOR_EACH_SAMPLE
    most = min(by_speed, engine.device.limits.memory_bytes / 2**27)
    batch = next((size for size in (32, 8) if size <= most), 1)
    ops = [op_trial(workload) for workload in workloads.for_a_card(batch)]
    decoders = [*decoder_trials(engine), *llama_8b_trials(engine, limits["float32"] or 0)]
    return [*ops[:5], *decoders, *network_trials(batch), *ops[5:]]


def measure_trials(
    engine: Engine,
    trials: Sequence[Trial],
    limits: Limits,
    peer: Peer | None,
    rounds: int,
    deadline: float,
) -> Iterator[dict[str, Any]]:
    """A result for each trial. `deadline` is by `time.monotonic`."""
    narrow = ["float16", *["bfloat16"] * ("cooperative_bfloat16" in engine.device.features)]
    narrow += [MIXED, llama_cpp.TYPE]  # a quantised decoder rounds a prompt's rows
    for trial in trials:
        bound, least = _bound(trial, limits, narrow)
        result = {
            "name": trial.name,
            "dtype": trial.dtype,
            "flops": trial.flops,
            "bytes": trial.nbytes,
            "bound": bound,
        }
        if trial.llama_cpp_seconds is not None:
            result["llama_cpp_seconds"] = trial.llama_cpp_seconds
        run_seconds = _PESSIMISM * max(least, trial.flops / (limits["float32"] or 1))
        setup_seconds = _TRIAL_SECONDS + trial.setup_bytes / _DISK_BYTES_PER_SECOND
        setup_seconds += _PESSIMISM * trial.setup_flops / (limits["float32"] or 1)
        affordable = int((deadline - time.monotonic() - setup_seconds) / run_seconds) - 5
        if affordable < 1:
            yield result | {"verdict": "skipped: no time left"}
            continue
        try:
            ready, repeats = trial.prepare(engine), min(rounds, affordable)
            seconds = timing.interleaved(engine, {"": ready.work}, repeats)[""]
            result |= {"seconds": seconds, "share_of_limit": least / seconds}
            result["verdict"] = "not checked"
            if ready.is_right is not None:
                result["verdict"] = "right" if ready.is_right() else "WRONG"
            result |= _in_pytorch(peer, ready, repeats) if peer else {}
            del ready  # its matrices make room for the next
        except (LimitError, OutOfMemoryError) as error:
            result["verdict"] = f"skipped: {error}"
        yield result


def _bound(trial: Trial, limits: Limits, narrow: Sequence[str]) -> tuple[str, float]:
    """The limit that a trial is up against, and the least seconds that it allows."""
    faster = trial.dtype in narrow and (limits["matrix"] or 0) > (limits["float32"] or 0)
    amounts = {"matrix" if faster else "float32": trial.flops, "bandwidth": trial.nbytes}
    seconds = {name: amount / (limits[name] or 1) for name, amount in amounts.items()}
    return max(seconds.items(), key=lambda item: item[1])


def _in_pytorch(peer: Peer, ready: Ready, rounds: int) -> dict[str, Any]:
    if ready.in_pytorch is None:
        return {}
    try:
        return {
            "pytorch_seconds": timing.interleaved(peer, {"": ready.in_pytorch(peer)}, rounds)[""]
        }
    except (RuntimeError, TypeError, AttributeError) as error:  # out of memory, or an older release
        return {"pytorch_error": str(error)}
