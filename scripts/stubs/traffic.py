"""The memory traffic and bank conflicts of the main kernels at real sizes, on an emulated card."""

from collections.abc import Iterator

import lapilli as lp
from lapilli.base.tables import table
from lapilli.bench import workloads
from lapilli.engine.bindings.emulated.binding import Sample, emulator_of
from lapilli.engine.bindings.emulated.traffic import SECTOR

WORK = {workload.name: workload for workload in workloads.for_counting()}
_HEADER = ("kernel", "memory", "access", "KiB asked", "KiB least", "sector use", "lines", "passes")


def reports(card: str, only: str = "") -> Iterator[str]:
    """A table for each piece of work whose name holds `only`."""
    with lp.Engine(f"emulated:{card}") as engine:
        emulator = emulator_of(engine.core.runtime.binding)
        for name, workload in WORK.items():
            if only in name:
                work, _ = workload.prepare(engine)
                with emulator.sampling_traffic() as samples:
                    work()
                rows = [row for sample in samples for row in _rows(sample)]
                yield f"{card}: {name}\n{table(_HEADER, rows, right=range(3, 8))}\n"


def _rows(sample: Sample) -> Iterator[tuple[str, ...]]:
    traffic, name, kernel = sample.traffic, sample.source.name, sample.origin.kernel
    for (memory, kind), cost in sorted(traffic.buffers.items()):
        asked, least = cost.asked_bytes, SECTOR * traffic.least_sectors(memory, kind)
        used = cost.distinct_bytes / (SECTOR * cost.sectors)
        lines = cost.cache_lines / cost.requests
        sizes = f"{asked / 1024:,.1f}", f"{least / 1024:,.1f}"
        yield kernel, name(memory), kind, *sizes, f"{used:.0%}", f"{lines:.1f}", ""
    for (memory, kind), shared in sorted(traffic.shared.items()):
        passes = f"{shared.passes / shared.phases:.2f}"
        yield kernel, f"shared {name(memory)}", kind, "", "", "", "", passes
