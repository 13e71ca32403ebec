"""Choosing each next token, on the device. The steps and their order are transformers'."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

import lapilli as lp
from lapilli import Matrix, ops

_COLDEST = 1e-6  # below this temperature, the likeliest token is certain


class Method(NamedTuple):
    """Which steps there are, and so which program runs. Their numbers are data."""

    draws: bool
    top_k: int  # 0 where the tokens need no order
    penalises: bool
    masks: bool


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        check_number(self.temperature, "temperature", 0, 1e6)
        for name, low, high, whole in (
            ("top_k", 1, math.inf, True),
            ("top_p", 0, 1, False),
            ("min_p", 0, 1, False),
            ("repetition_penalty", 1e-6, 1e6, False),
            ("seed", 0, math.inf, True),
        ):
            if getattr(self, name) is not None:
                check_number(getattr(self, name), name, low, high, whole=whole)

    def method(self, vocabulary: int, *, masks: bool) -> Method:
        draws, nucleus = self.temperature >= _COLDEST, self.top_p not in (None, 1)
        top_k = min(self.top_k or vocabulary * nucleus, vocabulary)
        return Method(draws, int(top_k) * draws, self.repetition_penalty not in (None, 1), masks)

    def chances(self, prompts: Sequence[Sequence[int]], capacity: int) -> NDArray[np.float32]:
        """A uniform number for each position. Each answer's begin where it does."""
        chances = np.zeros((len(prompts), capacity), np.float32)
        for row, prompt in zip(chances, prompts, strict=True):
            own = row[len(prompt) - 1 :]
            own[:] = np.random.default_rng(self.seed).random(len(own), np.float32)
        return chances


def check_number(value: Any, name: str, low: float, high: float, *, whole: bool = False) -> None:
    kind: type = numbers.Integral if whole else numbers.Real
    if isinstance(value, bool) or not isinstance(value, kind):
        raise lp.DTypeError(
            f"{name} must be {'an integer' if whole else 'a number'}, not {value!r}"
        )
    if not low <= cast(float, value) <= high:
        span = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise lp.ArgumentError(f"{name} must be {span}, not {value}")


class Sampler:
    """Holds all that it needs on the device, so that a step takes nothing from the host."""

    def __init__(self, engine: lp.Engine, batch: int, capacity: int, vocabulary: int) -> None:
        self._numbers = engine.zeros(4)
        self._chances = engine.zeros((batch, capacity))  # a uniform number for each position
        self._seen = engine.zeros((batch, vocabulary), lp.bool_)
        self._rows = engine.arange(batch)
        self._bits = engine.matrix((1 << np.arange(32, dtype=np.uint32)).view(np.int32))
        self.allowed = engine.zeros((batch, math.ceil(vocabulary / 32)), lp.int32)  # a bit a token

    def start(
        self, sampling: Sampling, method: Method, sequences: Sequence[Sequence[int]], chances: Any
    ) -> None:
        top_p = 2 if sampling.top_p in (None, 1) else sampling.top_p
        if method.draws or method.penalises:
            penalty = sampling.repetition_penalty or 1
            self._numbers[...] = [sampling.temperature, top_p, sampling.min_p or 0, penalty]
            self._chances[...] = chances
        if method.penalises:
            seen = np.zeros(self._seen.shape, bool)
            for row, tokens in zip(seen, sequences, strict=True):
                row[tokens] = True
            self._seen[...] = seen

    def __call__(self, logits: Matrix, positions: Matrix, method: Method) -> Matrix:
        """A token for each row of logits `[batch, vocabulary]`, at positions `[batch, 1]`."""
        penalty = self._numbers[3]
        if method.penalises:
            lowered = ops.where(logits < 0, logits * penalty, logits / penalty)
            logits = ops.where(self._seen, lowered, logits)
        if method.masks:
            allowed = ((self.allowed[..., None] & self._bits) != 0).reshape(len(logits), -1)
            logits = ops.where(allowed[:, : logits.shape[1]], logits, -math.inf)
        tokens = self._drawn(logits, positions, method.top_k) if method.draws else logits.argmax(1)
        if method.penalises:
            self._seen[self._rows, tokens] = True
        return tokens

    def _drawn(self, logits: Matrix, positions: Matrix, top_k: int) -> Matrix:
        temperature, top_p, min_p, _ = self._numbers
        logits, order = ops.topk(logits, top_k) if top_k else (logits, None)
        shares = ops.softmax(logits / temperature)
        kept = shares >= min_p * shares.max(1, keepdims=True)
        if order is not None:
            before = ops.cumsum(shares, 1, exclusive=True)
            kept = kept & ((before < top_p) | (before == 0))
        shares = ops.where(kept, shares, 0)
        sums = shares.cumsum(1)
        passed = sums > ops.take_along_axis(self._chances, positions) * sums[:, -1:]
        # The first that passes. Rounding must not let a token of no share win, or leave none.
        places = ops.where(passed & (shares > 0), 2, shares).argmax(1, keepdims=True)
        return (places if order is None else ops.take_along_axis(order, places))[:, 0]
