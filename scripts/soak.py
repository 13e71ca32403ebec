"""Checks that memory, descriptors, threads and Vulkan objects stay flat over long use (Linux).

Each part runs in three equal rounds. The first fills the caches, and the third must end where
the second did.
"""

import argparse
import ctypes
import gc
import itertools
import math
import os
import random
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import lapilli as lp
from lapilli import ops
from lapilli.base.integers import ceil_div
from lapilli.base.tables import table
from lapilli.engine.bindings import NAMES, has_kompute
from tests.engine.fault_layer import FaultLayer

ROUNDS = 3
OPS_PER_STEP = 5
WIDTH = 16


class Usage(NamedTuple):
    resident_mib: float
    device_mib: float
    descriptors: int
    threads: int
    objects: int

    def grew_from(self, earlier):
        """The names of what grew by more than the pool's and the allocator's own movements."""
        slack = Usage(
            8 + earlier.resident_mib / 50, earlier.device_mib / 2, 0, 0, earlier.objects / 10
        )
        pairs = zip(self._fields, self, earlier, slack, strict=True)
        return [name for name, now, before, allowed in pairs if now > before + allowed]


def usage(layer):
    gc.collect()
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):  # what glibc keeps for reuse is not ours
        libc.malloc_trim(0)
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return Usage(
        round(pages * os.sysconf("SC_PAGE_SIZE") / 2**20, 1),
        round(layer.allocated_bytes / 2**20, 1),
        len(os.listdir("/proc/self/fd")),
        len(os.listdir("/proc/self/task")),
        layer.objects,
    )


def step(engine, weight, shape):
    x = engine.matrix(np.ones((*shape, WIDTH), np.float32))
    y = ops.softmax(ops.layer_norm(ops.relu(ops.linear(x, weight)) + x))
    if not np.allclose(y.numpy(), 1 / WIDTH):
        raise SystemExit(f"a wrong result for the shape {shape}")


def many_ops(binding, count):
    """No shape comes twice in a round."""
    steps = ceil_div(ceil_div(count, ROUNDS), OPS_PER_STEP)
    shapes = list(itertools.product(range(1, math.isqrt(steps) + 2), repeat=2))
    with lp.Engine(binding=binding) as engine:
        weight = engine.matrix(np.ones((WIDTH, WIDTH)))
        for _ in range(ROUNDS):
            for shape in random.Random(0).sample(shapes, steps):
                step(engine, weight, shape)
            yield


def many_engines(binding, count):
    for _ in range(ROUNDS):
        for _ in range(ceil_div(count, ROUNDS)):
            with lp.Engine(binding=binding) as engine:
                step(engine, engine.matrix(np.ones((WIDTH, WIDTH))), (3, 5))
        yield


def main():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--ops", type=int, default=100_000)
    parser.add_argument("--engines", type=int, default=200)
    parser.add_argument("--binding", choices=NAMES, help="by default, each that is installed")
    options = parser.parse_args()
    bindings = [options.binding] if options.binding else NAMES if has_kompute() else ["direct"]
    faults = []
    with tempfile.TemporaryDirectory() as folder:
        layer = FaultLayer(Path(folder))
        os.environ.update(layer.environment())
        for binding in bindings:
            for title, rounds in (
                (f"{options.engines} engines, {binding}", many_engines(binding, options.engines)),
                (f"{options.ops} ops, {binding}", many_ops(binding, options.ops)),
            ):
                seen = [usage(layer) for _ in rounds]
                print(f"{title}\n{table(Usage._fields, seen, right=range(5))}\n", flush=True)
                faults += [f"{title}: {name} grew" for name in seen[-1].grew_from(seen[-2])]
        if layer.objects:
            faults.append(f"{layer.objects} Vulkan objects outlived their engines")
    print("\n".join(faults) or "flat")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
