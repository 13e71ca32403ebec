"""Vectors to .npy, JSON Lines and Parquet. A file takes its name only once it is whole."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from lapilli.base.errors import ArgumentError, FormatError
from lapilli.base.extras import needs
from lapilli.base.files import replacing
from lapilli.io.rows import Row

Results = Iterator[tuple[list[Row], NDArray[np.float32]]]


def write_results(path: Path | None, results: Results) -> None:
    """To `path` in the format of its suffix or, with no path, to standard output as JSON Lines."""
    if path is None:
        _write_json_lines(sys.stdout.buffer, results)
        return
    write = _WRITERS.get(path.suffix.lower())
    if write is None:
        raise ArgumentError(f"--output {path}: the name must end in {', '.join(_WRITERS)}")
    with replacing(path) as file:
        write(file, results)


def _write_json_lines(file: BinaryIO, results: Results) -> None:
    for rows, vectors in results:
        for row, vector in zip(rows, vectors, strict=True):
            fields = json.dumps(row._asdict(), ensure_ascii=False)[:-1]
            for separator in "\x85\u2028\u2029":  # which some readers take for line ends
                fields = fields.replace(separator, f"\\u{ord(separator):04x}")
            numbers = ", ".join([f"{x:.9g}" for x in vector.tolist()])  # 9 digits keep every bit
            file.write(f'{fields}, "embedding": [{numbers}]}}\n'.encode())
        file.flush()


def _write_npy(file: BinaryIO, results: Results) -> None:
    if not file.seekable():
        raise ArgumentError("a .npy file cannot be streamed into a pipe; write .jsonl")
    count = 0
    for _, vectors in results:
        count += len(vectors)
        # NumPy pads the header so that it can be written again for a longer first axis.
        header = {"descr": "<f4", "fortran_order": False, "shape": (count, vectors.shape[1])}
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header)  # type: ignore[no-untyped-call,unused-ignore]
        file.seek(0, 2)
        file.write(vectors.astype("<f4", copy=False).tobytes())


def _write_parquet(file: BinaryIO, results: Results) -> None:
    with needs("ray"):
        import pyarrow
        from pyarrow import parquet
    with ExitStack() as stack:
        writer = None
        for rows, vectors in results:
            embeddings = pyarrow.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
            try:
                ids = pyarrow.array([row.id for row in rows])
                texts = [row.text for row in rows]
                table = pyarrow.table({"id": ids, "text": texts, "embedding": embeddings})
                writer = writer or stack.enter_context(parquet.ParquetWriter(file, table.schema))
                writer.write_table(table)
            except (ValueError, TypeError, OverflowError):
                raise FormatError(
                    f"Parquet needs ids of one type and at most 64 bits, and those up to "
                    f"{rows[-1].id!r} are not; write .jsonl"
                ) from None


_WRITERS: dict[str, Callable[[BinaryIO, Results], None]] = {
    ".npy": _write_npy,
    ".jsonl": _write_json_lines,
    ".parquet": _write_parquet,
}
