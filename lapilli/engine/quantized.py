"""`QuantizedMatrix`: a weight in one of GGUF's block formats."""

from typing import Any

from numpy.typing import DTypeLike

from lapilli.engine import upper_layers
from lapilli.engine.matrix import Matrix


class QuantizedMatrix:
    """The weight of `ops.linear`, or the table of `ops.embedding`, in a few bits an element.

    Make one with `lp.quantize` or `Engine.quantized`.
    """

    __slots__ = ("_format", "_width", "words")

    def __init__(self, words: Matrix, format: str, width: int) -> None:
        """`words` has the rows as int32, laid out as `ops/quantized/formats.py` says."""
        self.words, self._format, self._width = words, format, width

    @property
    def engine(self) -> Any:
        return self.words.engine

    @property
    def format(self) -> str:
        """Such as "q4_k"."""
        return self._format

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.words), self._width

    @property
    def nbytes(self) -> int:
        """Of its blocks. On the device, each row is filled up to a multiple of 16."""
        return int(upper_layers.block_bytes(self._format, self.shape))

    def dequantize(self, dtype: DTypeLike = "float32") -> Matrix:
        """The values that it stands for."""
        result: Matrix = upper_layers.dequantize(self, dtype)
        return result

    def __repr__(self) -> str:
        return f"QuantizedMatrix({self._format}{list(self.shape)})"
