"""Digests of host memory, taken on several cores so that they keep up with the memory's speed."""

import os
import threading
from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
_CHUNK_BYTES = 4 << 20
_BYTES_PER_THREAD = 8 << 20  # less is digested before another thread has started
_MOST_THREADS = 8  # these fill a desktop's memory bus


def digests(buffers: Sequence[Bytes]) -> list[bytes]:
    """Give a digest of all the bytes of each buffer: XXH3's 128 bits for each of its chunks."""
    starts = [range(0, len(buffer), _CHUNK_BYTES) for buffer in buffers]
    chunks = [(index, start) for index, offsets in enumerate(starts) for start in offsets]
    pending = iter(chunks)
    digested: dict[tuple[int, int], bytes] = {}

    def work() -> None:
        for index, start in pending:
            chunk = buffers[index][start : start + _CHUNK_BYTES]
            digested[index, start] = xxhash.xxh3_128_digest(chunk.data)

    # A thread pool would refuse work once the main thread has ended, while others still call.
    count = min(sum(map(len, buffers)) // _BYTES_PER_THREAD, os.cpu_count() or 1, _MOST_THREADS)
    threads = [threading.Thread(target=work, name="lapilli-digest") for _ in range(count - 1)]
    for thread in threads:
        thread.start()
    try:
        work()
    finally:
        for thread in threads:
            thread.join()
    return [
        b"".join(digested[index, start] for start in offsets)
        for index, offsets in enumerate(starts)
    ]
