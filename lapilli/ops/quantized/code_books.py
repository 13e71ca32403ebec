"""The IQ formats' code books, which ggml calls grids, read from the table that the shaders hold.

An entry gives 8 or 4 neighbouring weights, each as the code of one of a few levels. A word of the
table holds two entries. Its four bytes belong to four neighbouring weights, and each byte has their
codes one after another, from its lowest bits up. So a shift and a mask give four weights' codes.
"""

import functools
import re
from typing import NamedTuple

import numpy as np

from lapilli.engine.dtypes import Array
from lapilli.engine.lowering.kernel import SHADERS

FILE = SHADERS / "quantized" / "grids.glsl"


class Book(NamedTuple):
    bits: int  # that a code takes up: 2 where an entry has 8 weights, and 4 where it has 4
    levels: tuple[int, ...]


BOOKS = {
    "iq1_s": Book(2, (-1, 0, 1)),
    "iq2_xxs": Book(2, (8, 25, 43)),
    "iq2_xs": Book(2, (8, 25, 43)),
    "iq2_s": Book(2, (8, 25, 43)),
    "iq3_xxs": Book(4, (4, 12, 20, 28, 36, 44, 52, 62)),
    "iq3_s": Book(4, (1, 3, 5, 7, 9, 11, 13, 15)),
}

_SHARED_BOOKS = {"iq1_m": "iq1_s"}


def shared_bytes(format: str) -> int:
    """Return the shared memory that a format's code book takes in a kernel, or 0 if it has none."""
    name = _SHARED_BOOKS.get(format, format)
    return 2 * len(grid(name)) if name in BOOKS else 0


@functools.cache
def grid(name: str) -> Array:
    """Return a format's code book as `[entries, weights]`."""
    bits, levels = BOOKS[name]
    table = FILE.read_text("utf-8").partition(f" {name.upper()}_GRID")[2].partition(";")[0]
    words = np.array([int(word, 16) for word in re.findall(r"0x\w+", table)])
    shifts = np.arange(0, 8, bits)[:, None] + np.arange(0, 32, 8)
    codes = (words[:, None, None] >> shifts) & (2**bits - 1)
    return np.asarray(np.take(levels, codes), np.int8).reshape(2 * len(words), -1)
