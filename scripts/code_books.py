"""Write the IQ formats' code books from the `gguf` package: `python scripts/code_books.py`."""

import numpy as np
from gguf import quants

from lapilli.ops.quantized import code_books

HEADER = """\
// The code books of ggml's IQ formats, packed as ops/quantized/code_books.py describes.
// scripts/code_books.py writes this file from the `gguf` package (MIT licence, the ggml authors).
"""
VECTORS_ON_A_LINE = 3


def words_of(name: str) -> np.ndarray:
    """Pack a format's grid as `code_books.grid` unpacks it."""
    source = getattr(quants, name.upper())
    source.init_grid()
    codes = np.searchsorted(source.grid_map, source.grid.reshape(source.grid_shape))
    fields = codes.reshape(-1, 8 // code_books.BOOKS[name].bits, 4)
    shifts = code_books.BOOKS[name].bits * np.arange(fields.shape[1])[:, None] + 8 * np.arange(4)
    return (fields << shifts).sum((1, 2))


def declaration(name: str) -> str:
    rows = words_of(name).reshape(-1, 4)
    vectors = ["{" + ",".join(f"{word:#010x}" for word in row) + "}," for row in rows]
    starts = range(0, len(vectors), VECTORS_ON_A_LINE)
    lines = ["".join(vectors[start : start + VECTORS_ON_A_LINE]) for start in starts]
    return "\n".join([f"const uvec4 {name.upper()}_GRID[{len(rows)}] = {{", *lines, "};\n"])


def text() -> str:
    return HEADER + "".join(map(declaration, code_books.BOOKS))


if __name__ == "__main__":
    code_books.FILE.write_text(text(), encoding="utf-8")
