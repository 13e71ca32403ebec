"""How a sequence's tokens are to be chosen, and those settings as the sampler's data."""

import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

import lapilli as lp
from lapilli.ops.sampling import sample

_COLDEST = 1e-6  # below this temperature, the likeliest token is certain
_LARGEST = 1e6
_SEED_STEP = 0x9E3779B97F4A7C15  # odd, so that no two of a sequence's tokens get one seed


def check_number(value: Any, name: str, low: float, high: float, *, whole: bool = False) -> None:
    kind: type = numbers.Integral if whole else numbers.Real
    if isinstance(value, bool) or not isinstance(value, kind):
        raise lp.DTypeError(
            f"{name} must be {'an integer' if whole else 'a number'}, not {value!r}"
        )
    if not low <= cast(float, value) <= high:
        span = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise lp.ArgumentError(f"{name} must be {span}, not {value}")


@dataclass(frozen=True)
class Sampling:
    """`generate`'s keywords that concern the sampler. None turns a step off."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_window: int | None = None  # the penalties see only so many of the last tokens
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    logprobs: int | None = None

    def __post_init__(self) -> None:
        check_number(self.temperature, "temperature", 0, _LARGEST)
        for name, low, high, whole in (
            ("top_k", 0, math.inf, True),
            ("top_p", 0, 1, False),
            ("min_p", 0, 1, False),
            ("repetition_penalty", 1 / _LARGEST, _LARGEST, False),
            ("frequency_penalty", -_LARGEST, _LARGEST, False),
            ("presence_penalty", -_LARGEST, _LARGEST, False),
            ("repetition_window", 0, math.inf, True),
            ("seed", 0, math.inf, True),
            ("logprobs", 0, sample.MOST_ALTERNATIVES, True),
        ):
            if getattr(self, name) is not None:
                check_number(getattr(self, name), name, low, high, whole=whole)

    @property
    def penalises(self) -> bool:
        if self.repetition_window == 0:
            return False
        repetition = self.repetition_penalty not in (None, 1)
        return repetition or bool(self.frequency_penalty or self.presence_penalty)


def checked_logit_bias(logit_bias: Any, vocab_size: int) -> dict[int, float]:
    """Copy a mapping from token ids to biases. A bias of -inf bans its token."""
    if logit_bias is None:
        return {}
    if not isinstance(logit_bias, Mapping):
        raise lp.DTypeError(f"logit_bias must map token ids to numbers, not {logit_bias!r:.80}")
    for token, bias in logit_bias.items():
        check_number(token, "a token in logit_bias", -math.inf, math.inf, whole=True)
        if not 0 <= token < vocab_size:
            raise lp.OutOfRangeError(
                f"logit_bias has the token {token}, but the vocabulary has {vocab_size}"
            )
        if not isinstance(bias, numbers.Real) or bias != -math.inf:
            check_number(bias, f"logit_bias[{token}]", -_LARGEST, _LARGEST)
    return {int(token): float(bias) for token, bias in logit_bias.items()}


class SamplerRow(NamedTuple):
    """What the sampler needs for one token of one sequence."""

    settings: NDArray[np.int32]  # the words of a `sample.SETTINGS`, but for the place of the edits
    edits: NDArray[np.int32] | None


class SamplerState:
    """Makes one sequence's rows. They follow from its tokens alone, so a step can be repeated."""

    def __init__(self, sampling: Sampling, vocab_size: int) -> None:
        self._sampling, self._vocab_size = sampling, vocab_size
        self._seed = int(np.random.SeedSequence(sampling.seed).generate_state(1, np.uint64)[0])
        self._settings = settings = greedy_settings(1)
        if sampling.temperature >= _COLDEST and sampling.top_k != 1 and sampling.top_p != 0:
            settings["temperature"] = sampling.temperature
            settings["top_k"] = min(sampling.top_k or 0, vocab_size)
            settings["top_p"], settings["min_p"] = sampling.top_p or 1, sampling.min_p or 0
        penalty = sampling.repetition_penalty or 1
        settings["negative_factor"], settings["positive_factor"] = penalty, 1 / penalty
        settings["logprobs"] = -1 if sampling.logprobs is None else sampling.logprobs
        self._words = settings.view(np.int32)

    def row(
        self, tokens: Sequence[int], prompt_length: int, mask: NDArray[np.int32] | None
    ) -> SamplerRow:
        """The row for the token after `tokens`. `mask` has a bit for each token that may come."""
        position = len(tokens) - prompt_length
        if mask is None and not self._sampling.penalises:
            return SamplerRow(self.settings(position), self._biases)
        return SamplerRow(self.settings(position), self._edits(tokens, prompt_length, mask))

    def row_ahead(self, tokens: Sequence[int], prompt_length: int) -> SamplerRow:
        """The row for the second token after `tokens`. The sampler itself penalises the first."""
        settings = self.settings(len(tokens) + 1 - prompt_length)
        if not self._sampling.penalises:
            return SamplerRow(settings, self._biases)
        settings.view(sample.SETTINGS)["pending"] = 1
        return SamplerRow(settings, self._edits(tokens, prompt_length, None, is_pending=True))

    def settings(self, position: int) -> NDArray[np.int32]:
        """Each position in the answer has its own seed, whichever step draws its token."""
        self._settings["seed"] = (self._seed + _SEED_STEP * position) % 2**64
        return self._words.copy()

    @functools.cached_property
    def _biases(self) -> NDArray[np.int32] | None:
        return self._edits((), 0, None) if self._sampling.logit_bias else None

    def _edits(
        self,
        tokens: Sequence[int],
        prompt_length: int,
        mask: NDArray[np.int32] | None,
        *,
        is_pending: bool = False,
    ) -> NDArray[np.int32]:
        """If `is_pending`, one more token follows `tokens`, and takes a place in the window."""
        sampling, size = self._sampling, self._vocab_size
        shifts, repeated = np.zeros(size, np.float32), np.zeros(size, bool)
        shifts[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
        allowed = shifts > -np.inf
        if mask is not None:
            allowed &= np.unpackbits(mask.view(np.uint8), count=size, bitorder="little").view(bool)
        pending_shifts, usual_shift = None, 0.0
        if sampling.penalises:
            window = sampling.repetition_window
            start = 0 if window is None else max(len(tokens) + is_pending - window, 0)
            recent = np.array(tokens[start:], np.int64)
            repeated[recent] = True
            answered, counts = np.unique(
                recent[max(prompt_length - start, 0) :], return_counts=True
            )
            frequency = float(sampling.frequency_penalty or 0)
            presence = float(sampling.presence_penalty or 0)
            if is_pending:  # each is rounded once, to the very shift that plain decoding has
                usual_shift = -(frequency + presence)
                pending_shifts = np.where(allowed, shifts, 0).astype(np.float64) + usual_shift
                pending_shifts[answered] = shifts[answered] - (frequency * (counts + 1) + presence)
            shifts[answered] -= frequency * counts + presence
        shifts[~allowed] = 0
        return sample.pack_edits(allowed, repeated, shifts, pending_shifts, usual_shift)


def greedy_settings(rows: int) -> NDArray[np.void]:
    settings = np.zeros(rows, sample.SETTINGS)
    settings["top_p"], settings["logprobs"], settings["edits"] = 1, -1, -1
    return settings
