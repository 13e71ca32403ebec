"""Timing several pieces of work in turn, so that a machine's drift touches them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Protocol

from lapilli import Engine

Work = Callable[[], object]
_SAMPLE_SECONDS = 0.02
_MOST_REPEATS = 200


class Worker(Protocol):
    def synchronize(self) -> None: ...


def interleaved(engine: Worker, works: Mapping[str, Work], rounds: int) -> dict[str, float]:
    """The median seconds of each, waits included. Short ones repeat, to hide the round trip."""

    def sample(work: Work, repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        engine.synchronize()
        return (time.perf_counter() - start) / repeats

    repeats = {}
    for name, work in works.items():
        sample(work, 2)  # builds the pipelines
        repeats[name] = max(1, min(_MOST_REPEATS, int(_SAMPLE_SECONDS / sample(work, 1))))
    samples: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            samples[name].append(sample(work, repeats[name]))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def python_seconds(engine: Engine, work: Work, calls: int = 50, rounds: int = 41) -> float:
    """The median time that one call takes to return, with too few queued to fill the queue."""
    samples = []
    for _ in range(rounds):
        start = time.perf_counter()
        for _ in range(calls):
            work()
        samples.append((time.perf_counter() - start) / calls)
        engine.synchronize()
    return statistics.median(samples)
