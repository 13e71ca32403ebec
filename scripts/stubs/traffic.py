"""The memory traffic and bank conflicts of the main kernels at real sizes, on an emulated card."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import lapilli as lp
from lapilli import ops
from lapilli.base.tables import table
from lapilli.engine.bindings.emulated.binding import Sample, emulator_of
from lapilli.engine.bindings.emulated.traffic import SECTOR
from lapilli.engine.engine import core_of
from lapilli.ops.quantized.formats import FORMATS

HIDDEN, HEADS, KV_HEADS, HEAD_DIM = 4096, 32, 8, 128  # those of an 8B decoder
_HEADER = ("kernel", "memory", "access", "KiB asked", "KiB least", "sector use", "lines", "passes")


def linear(engine: lp.Engine, dtype: str, m: int, k: int, n: int) -> None:
    ops.linear(engine.empty((m, k), dtype if m > 1 else "float32"), engine.empty((n, k), dtype))


def matmul(engine: lp.Engine, m: int, k: int, n: int) -> None:
    ops.matmul(engine.empty((m, k), "float16"), engine.empty((k, n), "float16"))


def quantized(engine: lp.Engine, name: str, rows: int) -> None:
    words = engine.empty((HIDDEN, FORMATS[name].words(HIDDEN)), lp.int32)
    weight = lp.QuantizedMatrix(words, name, HIDDEN)
    ops.linear(engine.empty((rows, HIDDEN)), weight, round_inputs=rows > 1)


def attention(engine: lp.Engine, queries: int, keys: int) -> None:
    """The cache is as the decoder keeps it, with the heads of one token side by side."""
    q = engine.matrix(np.zeros((1, HEADS, queries, HEAD_DIM), "f2" if queries > 1 else "f4"))
    cache = np.zeros((1, keys, KV_HEADS, HEAD_DIM), "f2")
    k, v = (engine.matrix(cache).swapaxes(1, 2) for _ in "kv")
    ops.attention(q, k, v, causal=True, key_lengths=engine.matrix([keys]))


def rms_norm(engine: lp.Engine) -> None:
    ops.rms_norm(engine.empty((512, HIDDEN)), engine.empty(HIDDEN))


WORK: dict[str, Callable[[lp.Engine], None]] = {
    "float16 linear 2048x512x4096": partial(linear, dtype="float16", m=2048, k=512, n=4096),
    "float16 matmul 2048x512x4096": partial(matmul, m=2048, k=512, n=4096),
    "float32 linear 2048x128x4096": partial(linear, dtype="float32", m=2048, k=128, n=4096),
    "float16 matvec 4096x4096": partial(linear, dtype="float16", m=1, k=HIDDEN, n=HIDDEN),
    **{
        f"{name} matvec 4096x4096": partial(quantized, name=name, rows=1)
        for name in ("q4_0", "q4_k", "q6_k", "q8_0")
    },
    **{
        f"{name} prefill 512x4096x4096": partial(quantized, name=name, rows=512)
        for name in ("q4_0", "q4_k")
    },
    "prefill attention, 512 of 512 keys": partial(attention, queries=512, keys=512),
    "decode attention, 1 of 4096 keys": partial(attention, queries=1, keys=4096),
    "rms_norm 512x4096": rms_norm,
}


def reports(card: str, only: str = "") -> Iterator[str]:
    """A table for each piece of work whose name holds `only`."""
    with lp.Engine(f"emulated:{card}") as engine:
        emulator = emulator_of(core_of(engine).runtime.binding)
        for name, work in WORK.items():
            if only in name:
                with emulator.sampling_traffic() as samples:
                    work(engine)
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
