"""Where each tensor of a safetensors file lies. Every extent is checked.

The `safetensors` package reads only whole tensors from a path that it maps, so it can neither
keep to one open file nor let go of the pages that it has read.
"""

import json
import os
from pathlib import Path
from typing import Any, BinaryIO

from lapilli.base.errors import FormatError, UnsupportedError
from lapilli.io.config import damaged
from lapilli.io.stored import Extent

TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool"}
TYPES |= {f"I{bits}": f"int{bits}" for bits in (64, 32, 16, 8)}
TYPES |= {f"U{bits}": f"uint{bits}" for bits in (64, 32, 16, 8)}
TYPES |= {"F8_E4M3": "float8_e4m3fn"}
_MOST_HEADER_BYTES = 100_000_000  # the format's own limit
_MOST_AXES = 32


def read_header(path: Path, file: BinaryIO) -> dict[str, Extent]:
    try:
        return _extents(path, file)
    except (FormatError, UnsupportedError):
        raise
    except (ValueError, RecursionError) as error:
        raise damaged(path, "a safetensors file", error) from None


def _extents(path: Path, file: BinaryIO) -> dict[str, Extent]:
    length, size = int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size
    if length > min(size - 8, _MOST_HEADER_BYTES):
        raise ValueError(f"its header claims {length} bytes, and the file has {size}")
    header, start = json.loads(file.read(length).decode()), 8 + length
    if not isinstance(header, dict):
        raise ValueError("its header is no JSON object")
    header.pop("__metadata__", None)
    extents = {name: _extent(path, name, entry, start) for name, entry in header.items()}
    for name, extent in sorted(extents.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if extent.offset != start:
            raise ValueError(f"the tensor {name!r:.80} is not where the one before it ends")
        start += extent.nbytes
    if start != size:
        raise ValueError(f"it has {size} bytes, and its header describes {start}")
    return extents


def _extent(path: Path, name: str, entry: Any, start: int) -> Extent:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(first), int(end)]} if (
            len(shape) <= _MOST_AXES and all(type(n) is int and 0 <= n < 2**32 for n in shape)
        ):
            if code not in TYPES:
                raise UnsupportedError(
                    f"{path}: {name:.120} is stored as {code:.20}; Lapilli reads {' '.join(TYPES)}"
                )
            extent = Extent(TYPES[code], tuple(shape), start + first)
            if extent.nbytes == end - first:
                return extent
    raise ValueError(f"the tensor {name!r:.80} is described as {entry!r:.120}")
