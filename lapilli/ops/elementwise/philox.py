"""The random words behind dropout and `ops.random`: the host's side of `philox.glsl`."""

import numpy as np

from lapilli.base.integers import ceil_div
from lapilli.engine.dtypes import Array
from lapilli.engine.layout import U32_MAX
from lapilli.engine.lowering.recipe import Scalar

_QUADS_AT_ONCE = 2**16
SEED_PUSH = {
    "seed_low": Scalar("seed", lambda seed: int(seed) & U32_MAX),
    "seed_high": Scalar("seed", lambda seed: int(seed) >> 32),
}


def philox(counter: Array, key: int) -> Array:
    """Philox4x32-10 of each row of four 32-bit words. NumPy's own Philox is the 64-bit one."""
    mask, shift = np.uint64(U32_MAX), np.uint64(32)
    a, b, c, d = counter.astype(np.uint64).T
    for step in range(10):
        low = np.uint64((key + step * 0x9E3779B9) & U32_MAX)
        high = np.uint64(((key >> 32) + step * 0xBB67AE85) & U32_MAX)
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (
            second >> shift ^ b ^ low,
            second & mask,
            first >> shift ^ d ^ high,
            first & mask,
        )
    return np.stack([a, b, c, d], -1)


def words(count: int, seed: int, stream: int = 0) -> Array:
    """A row of four words for each quad of `count` elements. Streams do not overlap."""
    found = np.empty((ceil_div(count, 4), 4), np.uint32)
    for start in range(0, len(found), _QUADS_AT_ONCE):
        part = found[start : start + _QUADS_AT_ONCE]
        counter = np.outer(np.arange(start, start + len(part)), [1, 0, 0, 0])
        counter[:, 1] = stream
        part[...] = philox(counter, seed)
    return found
