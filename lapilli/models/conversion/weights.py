"""Holds each tensor of a converted model to the original's, within what its type must lose."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

import lapilli as lp
from lapilli.engine.dtypes import Array
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.stored import StoredTensor
from lapilli.models.adapters import with_columns
from lapilli.models.conversion.report import Finding, stage_of
from lapilli.models.loading import DecoderSource
from lapilli.trace.analysis.compare.layouts import distance
from lapilli.trace.analysis.compare.noise import quantization_noise
from lapilli.trace.analysis.compare.patterns import Mismatch, reordered, rotary_layouts
from lapilli.trace.analysis.compare.reference import ROUNDING

_BLOCK = 32  # weights that share a scale
_NORMAL_PEAK = 2.4  # the root mean square of the largest among so many standard normal numbers
# Over the predicted error. A quantiser with an importance matrix trades plain error for weighted.
_MARGIN, _ROW_MARGIN = 2.0, 3.0
_MOST_ALLOWED = 0.8  # A tensor of zeros is 1 away, and an unrelated one 1.4.
_FLOAT32_NOISE = 32 * ROUNDING["float32"]  # Converters add ones and take exponentials in float32.
_SMALLEST_FLOAT16_STEP = 2.0**-25
_AT_ONCE, _SEARCHED, _SAMPLE_ROWS = 2**21, 2**22, 16
_MOST_EXPLAINED = 8  # tensors; the search for a cause reads many others


@dataclass
class TensorError:
    """How far a tensor is from the original's. Each array has a sum of squares for each row."""

    name: str
    tensor: StoredTensor
    sizes: Array  # of the original
    errors: Array
    predicted_errors: Array
    slope: float  # of the tensor against the original's

    @property
    def error(self) -> float:
        return _relative(self.errors.sum(), self.sizes.sum())

    @property
    def predicted(self) -> float:
        return _relative(self.predicted_errors.sum(), self.sizes.sum())

    @property
    def allowed(self) -> float:
        return min(_MARGIN * self.predicted, _MOST_ALLOWED)

    @functools.cached_property
    def bad_rows(self) -> Array:
        """A few wrong rows would vanish in the noise of the whole."""
        limits = _ROW_MARGIN**2 * np.maximum(self.predicted_errors, self.predicted_errors.mean())
        return np.flatnonzero(~(self.errors <= limits))

    @property
    def is_scaled(self) -> bool:
        """Rounding has next to no bias, so a factor shows even if it is smaller than the noise."""
        noise = self.predicted
        chance = 8 * noise / math.sqrt(math.prod(self.tensor.shape))
        return abs(self.slope - 1) > 2 * noise**2 + noise / 4 + chance

    @property
    def failed(self) -> bool:
        return not self.error <= self.allowed or bool(self.bad_rows.size) or self.is_scaled


class Weights:
    """It compares the two models' tensors, under the modules' names, as it is made."""

    def __init__(self, model: DecoderSource, original: DecoderSource, engine: lp.Engine) -> None:
        ours, theirs = model.tensors, _with_columns_of(model, original.tensors)
        self._ours, self._theirs, self._engine = ours, theirs, engine
        self.errors: list[TensorError] = []
        self.findings: list[Finding] = []
        self._swapped: set[str] = set()  # the tensors that their partner's finding has named
        known: dict[tuple[StoredTensor, StoredTensor], TensorError] = {}  # A tied pair comes twice.
        for name in dict.fromkeys([*theirs, *ours]):
            if misfit := self._misfit(name):
                self.findings.append(Finding("weights", stage_of(name), misfit))
            elif (pair := (ours[name], theirs[name])) in known:
                self.errors.append(replace(known[pair], name=name))
            else:
                known[pair] = self._measure(name)
                self.errors.append(known[pair])
        failed = sorted((each for each in known.values() if each.failed), key=_place)
        for count, each in enumerate(failed):
            if each.name in self._swapped:
                continue
            cause = self._cause(each) if count < _MOST_EXPLAINED else ""
            sentence = f"{_title(each.name, each.tensor)} {cause or _amount(each)}"
            self.findings.append(Finding("weights", stage_of(each.name), sentence))
        self.share_failed = len(failed) / max(len(known), 1)

    def _misfit(self, name: str) -> str:
        ours, theirs = self._ours.get(name), self._theirs.get(name)
        if ours is None:
            return f"The file lacks the original's tensor {name}."
        if theirs is None:
            return f"The original has no tensor like {_title(name, ours)}."
        # Converters pad a vocabulary, or drop the rows that have no token.
        first_axis = 0 if name.startswith("layers.") else 1
        if ours.shape[first_axis:] == theirs.shape[first_axis:]:
            return ""
        shapes = list(ours.shape), list(theirs.shape)
        return "{} has the shape {}, but the original's has {}.".format(_title(name, ours), *shapes)

    def _measure(self, name: str) -> TensorError:
        ours, theirs = self._ours[name], self._theirs[name]
        sums = []
        for start, count in _spans(ours, theirs):
            x, y = self._rows(ours, start, count), self._rows(theirs, start, count)
            with np.errstate(all="ignore"):
                difference = np.where(x == y, 0, x - y)
                sums.append(
                    [_dots(y, y), _dots(difference, difference), _noise(ours, x, y), _dots(x, y)]
                )
        sizes, errors, predicted, products = np.concatenate(sums, axis=1)
        slope = float(products.sum() / sizes.sum()) if sizes.any() else 1.0
        return TensorError(name, ours, sizes, errors, predicted, slope)

    def _rows(self, tensor: StoredTensor, start: int, count: int) -> Array:
        """Some rows in float32. A vector is one row."""
        if len(tensor.shape) < 2:
            return tensor.read_floats().reshape(1, -1)
        part = tensor.rows(start, min(count, tensor.shape[0] - start))
        if not part.is_quantized:
            return part.read_floats().reshape(part.shape[0], -1)
        values: Array = (
            self._engine.quantized(part.read(), part.type, part.shape).dequantize().numpy()
        )
        return values

    def _cause(self, wrong: TensorError) -> str:
        tensor, original = wrong.tensor, self._theirs[wrong.name]
        if not np.isfinite(wrong.errors).all():
            return (
                f"holds a NaN or an infinity, first in row {np.argmin(np.isfinite(wrong.errors))}."
            )
        if wrong.error > wrong.allowed and (other := self._original_of(wrong)):
            partner = next((each for each in self.errors if each.name == other), None)
            if partner and partner.failed and self._original_of(partner) == wrong.name:
                self._swapped.add(other)
                return f"and {_title(other, partner.tensor)} are swapped."
            return f"holds the original's {other}."
        count = min(len(wrong.sizes), _whole_heads(tensor))
        ours, theirs = (self._rows(each, 0, count) for each in (tensor, original))
        mismatch = Mismatch(ours.squeeze(), theirs.squeeze(), wrong.allowed)
        with np.errstate(all="ignore"):
            if mismatch.error > wrong.allowed:
                if cause := _rotary_order(wrong.name, mismatch):
                    return cause
                if pattern := next(mismatch.patterns(), ""):
                    return f"{_amount(wrong)} {pattern}"
            if wrong.is_scaled and distance(ours / wrong.slope, theirs) <= wrong.allowed:
                return f"is the original's times a constant factor of {wrong.slope:.3g}."
        return ""

    def _original_of(self, wrong: TensorError) -> str | None:
        """The name of the original's tensor whose values this one has, if there is one."""
        sample = self._rows(wrong.tensor, 0, _SAMPLE_ROWS)
        for name, other in self._theirs.items():
            if other.shape == wrong.tensor.shape and name != wrong.name:
                apart = distance(sample, self._rows(other, 0, _SAMPLE_ROWS))
                if apart <= min(wrong.allowed, wrong.error / 2):
                    return name
        return None


def _with_columns_of(model: DecoderSource, tensors: Checkpoint) -> Checkpoint:
    """Reorder the original's columns wherever the model keeps them as the converter left them."""
    for name, tensor in list(tensors.items()):
        path = name.removesuffix(".weight")
        order = model.family.adapter_columns(path, model.config, is_gguf=False)
        tensors = tensors if order is None else tensors.updated({name: with_columns(tensor, order)})
    return tensors


def _rotary_order(name: str, mismatch: Mismatch) -> str:
    """llama.cpp's converter interleaves these rows for some families, and loading undoes that."""
    if name.split(".")[-2] not in ("q_proj", "k_proj"):
        return ""
    columns = mismatch.ours.T
    for head_dim, interleave in rotary_layouts(columns.shape[-1]):
        if mismatch.is_gone_in(reordered(head_dim, interleave, columns).T):
            how = "was not permuted" if interleave else "was permuted once too often"
            return (
                f"{how} for the rotary embedding: in each head of {head_dim} rows, interleaved "
                "pairs and split halves are confused."
            )
    return ""


def _noise(tensor: StoredTensor, ours: Array, theirs: Array) -> Array:
    """For each row, the sum of squared errors that storing the original in this type leaves."""
    if tensor.is_quantized:  # A block's step follows its largest weight.
        peaks = np.abs(theirs).reshape(len(theirs), -1, _BLOCK).max(-1)
        share = quantization_noise(tensor.type) / _NORMAL_PEAK
        return np.asarray(_BLOCK * share**2 * _dots(peaks, peaks))
    # The values tell what they were rounded to on their way, whatever type they have now.
    bits = int(np.bitwise_or.reduce(np.ascontiguousarray(ours).view(np.uint32), axis=None))
    share, least = _FLOAT32_NOISE, _FLOAT32_NOISE * (len(tensor.shape) < 2)
    if not bits & 0x1FFF:
        share = ROUNDING["float16"] if bits & 0xFFFF else ROUNDING["bfloat16"]
        share, least = share / 2, _SMALLEST_FLOAT16_STEP
    return np.asarray(share**2 * _dots(theirs, theirs) + least**2 * theirs.shape[1])


def _spans(ours: StoredTensor, theirs: StoredTensor) -> Iterator[tuple[int, int]]:
    rows = min(ours.shape[0], theirs.shape[0]) if len(ours.shape) > 1 else 1
    step = max(_AT_ONCE // math.prod(ours.shape[1:]), 1)
    return ((start, min(step, rows - start)) for start in range(0, rows, step))


def _whole_heads(tensor: StoredTensor) -> int:
    """How many rows to search for a pattern: all of a square or small tensor, or else a part."""
    rows, width = tensor.shape[0], math.prod(tensor.shape[1:])
    while rows != width and rows * width > _SEARCHED and not rows % 2:
        rows //= 2
    return rows


def _dots(x: Array, y: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", x, y), np.float64)


def _relative(error: float, size: float) -> float:
    return math.sqrt(error / size) if size else math.inf if error else 0.0


def _place(each: TensorError) -> int:
    number = stage_of(each.name).partition(".")[2]
    return int(number) if number else -1


def _title(name: str, tensor: StoredTensor) -> str:
    return name if tensor.name.endswith(name) else f"{tensor.name} ({name})"


def _amount(wrong: TensorError) -> str:
    type = wrong.tensor.type
    if wrong.error <= wrong.allowed and (rows := wrong.bad_rows).size:
        return (
            f"differs from the original's by more than {type} explains in {len(rows):,} of its "
            f"{len(wrong.errors):,} rows, first in row {rows[0]}."
        )
    return (
        f"differs from the original's by {wrong.error:.3g}, and {type} explains "
        f"{wrong.predicted:.2g}."
    )
