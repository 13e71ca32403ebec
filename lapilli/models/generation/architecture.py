"""What sets one decoder apart from another, whichever kind of file it came from."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import lapilli as lp

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Rotary:
    """Pair i turns by `base ** (-2 * i / width) / divisors[i]` for each position."""

    base: float
    width: int  # of the part of a head that turns
    divisors: Floats | float = 1.0
    long_divisors: Floats | None = None  # in their place, for a context past `short_context`
    short_context: int = 0
    gain: float = 1.0  # of the turned part of each query and key
    interleaved: bool = False

    def frequencies(self, context: int) -> Floats:
        long = self.long_divisors if context > self.short_context else None
        plain = self.base ** (-np.arange(0, self.width, 2) / self.width)
        return np.asarray(plain / (self.divisors if long is None else long))


@dataclass(frozen=True)
class Architecture:
    name: str
    width: int
    hidden: int
    heads: int
    key_heads: int
    head_width: int
    vocabulary: int
    context: int  # the longest that it was trained for
    eps: float
    windows: tuple[int | None, ...]  # for each layer
    rotary: Rotary
    local_rotary: Rotary | None = None  # of the layers that have a window, if theirs is another
    scale: float | None = None  # of attention's scores
    activation: str = "silu"
    norm_offset: float = 0.0  # what is to be added to each norm's stored weight
    logit_cap: float | None = None

    @property
    def is_gemma(self) -> bool:
        """It scales its embeddings, and has a norm after each attention and MLP too."""
        return self.name == "gemma3"

    def check(self, origin: str) -> "Architecture":
        rotaries = [rotary for rotary in (self.rotary, self.local_rotary) if rotary]
        divisors = [d for r in rotaries for d in (r.divisors, r.long_divisors) if d is not None]
        numbers = [self.eps, self.scale or 1, self.logit_cap or 1, *(r.gain for r in rotaries)]
        turned = self.rotary.width
        for wrong, why in (
            (self.heads % self.key_heads, f"{self.key_heads} key heads do not divide {self.heads}"),
            (turned % 2 or not 0 < turned <= self.head_width, f"{turned} of a head cannot turn"),
            (not all(1 <= r.base <= 1e30 for r in rotaries), "the rotary base is out of range"),
            (not all(0 < number < math.inf for number in numbers), "a scale is not positive"),
            (
                any(np.shape(d) not in ((), (turned // 2,)) or not np.min(d) > 0 for d in divisors),
                f"the rotary factors must be {turned // 2} positive numbers",
            ),
        ):
            if wrong:
                raise lp.FormatError(f"{origin}: {why}")
        return self


def layer_count(count: int, origin: str) -> int:
    if count > 1024:
        raise lp.FormatError(f"{origin}: it claims {count} layers")
    return count


def long_rope_gain(context: int, short_context: int) -> float:
    stretch = math.log(context / short_context)
    return math.sqrt(1 + stretch / math.log(max(short_context, 2))) if stretch > 0 else 1.0
