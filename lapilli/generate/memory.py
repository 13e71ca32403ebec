"""Whether a model fits its device, and with how long a context. This runs before anything loads."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import lapilli as lp
from lapilli.base.integers import power_of_two
from lapilli.engine.bindings.device import Device
from lapilli.generate.runner import edits_capacity
from lapilli.generate.specs import (
    FEWEST_STATES,
    LONGEST_CHUNK,
    STATES_PER_SEQUENCE,
    CacheLayout,
    CacheSpec,
    can_quantize,
)

DEFAULT_PARALLEL = 64
_CONTEXT_STEP = 256  # a default context is a multiple of this, and no shorter
_SHORTEST_ADVISED = 16
ROUNDING = 1.02  # what the engine's pool may add to the size of weights and of a cache
_KEYS_IN_A_SPLIT = 8192  # attention keeps a partial result for about so many
_RECURRENT_PARALLEL = 4  # by default, there are recurrent states for so many sequences
_CHEAP_STATE_BYTES = 2**26  # and for more, as far as this much memory holds them


class Sizes(Protocol):
    """The part of a decoder's config that decides how much memory a step works in."""

    @property
    def vocab_size(self) -> int: ...
    @property
    def hidden_size(self) -> int: ...
    @property
    def intermediate_size(self) -> int: ...
    @property
    def num_heads(self) -> int: ...
    @property
    def head_dim(self) -> int: ...
    @property
    def default_context(self) -> int: ...


def longest_chunk(sizes: Sizes) -> int:
    """The most tokens of prefill in a step. A narrow model's would else rival its weights."""
    return min(max(power_of_two(sizes.hidden_size + 1) // 8, 64), LONGEST_CHUNK)


@dataclass(frozen=True)
class MemoryNeeds:
    """A model with `from_pretrained`'s options. Advice is made by trying other values of those."""

    sizes: Sizes
    specs: Sequence[CacheSpec]
    weight_bytes: Callable[[str | None], int]  # for a `quantize`, or None for what was asked
    devices: Sequence[Device]
    cache_dtype: str
    parallel: int | None = None
    context: int | None = None
    quantize: str | None = None
    host_bytes: int = 0  # how much of the free memory is the host's, for a refusal to say
    state_rows: int = FEWEST_STATES
    draft: "MemoryNeeds | None" = None  # a draft model, which lies whole on the first device

    def layout(self, context: int) -> CacheLayout:
        largest = min(min(d.limits.storage_range, d.largest_buffer) for d in self.devices)
        return CacheLayout(
            self.specs, context, self.cache_dtype, self.parallel or 1, largest, self.state_rows
        )

    def work_bytes(self, context: int) -> int:
        """Estimate a step's activations. One that needs more than there is gets fewer tokens.

        So there need be room for only one row of logits, unless `parallel` asks for more.
        """
        sizes, rows = self.sizes, self.parallel or 1
        queries = sizes.num_heads * sizes.head_dim
        token = 4 * sizes.intermediate_size + 8 * sizes.hidden_size
        token += queries * (context // _KEYS_IN_A_SPLIT)
        words = longest_chunk(sizes) * token + 2 * rows * sizes.vocab_size
        words += edits_capacity(sizes.vocab_size, self.parallel or DEFAULT_PARALLEL)
        # A software driver's products may work on a float32 copy of their weight.
        if any(device.is_software for device in self.devices):
            words += sizes.hidden_size * max(sizes.intermediate_size, queries)
        return 4 * words

    def needed_bytes(self, context: int) -> int:
        held = self.weight_bytes(self.quantize) + self.layout(context).nbytes
        return math.ceil(held * ROUNDING) + self.work_bytes(context) + self.draft_bytes(context)

    def draft_layout(self, context: int) -> CacheLayout | None:
        """A draft holds the model's context, as far as its own default and its buffers allow."""
        if (draft := self.draft) is None:
            return None
        context = min(context, draft.sizes.default_context)
        while not draft.layout(context).fits_buffers:
            context //= 2
        return draft.layout(context)

    def draft_bytes(self, context: int) -> int:
        layout = self.draft_layout(context)
        return self.draft.needed_bytes(layout.context) if self.draft and layout else 0

    def longest_context(self, free: int, limit: int) -> int:
        """The longest context up to `limit` that fits, or 0."""

        def is_too_long(context: int) -> bool:
            return self.needed_bytes(context) > free or not self.layout(context).fits_buffers

        return bisect.bisect_left(range(1, limit + 1), True, key=is_too_long)

    def least_context(self) -> int:
        return self.context or min(self.sizes.default_context, _CONTEXT_STEP)

    def fits(self, free: int) -> bool:
        return self.longest_context(free, self.least_context()) == self.least_context()


def choose_layout(origin: str, needs: MemoryNeeds, free: int) -> CacheLayout:
    """Lay out the cache, or refuse the model with advice that would let it load.

    By default the context is the model's own, or less if its cache would take over half of the
    memory that the weights leave.
    """
    if not needs.fits(free):
        raise _refusal(origin, needs, free)
    needs = replace(needs, state_rows=_state_rows(needs, free))
    if needs.context is not None:
        return needs.layout(needs.context)
    own = needs.sizes.default_context
    spare = free - needs.weight_bytes(None) - needs.work_bytes(needs.least_context())
    spare -= needs.draft_bytes(needs.least_context())
    context = needs.longest_context(free - spare // 2, own)
    if context < own:
        context = max(context // _CONTEXT_STEP * _CONTEXT_STEP, needs.least_context())
    return needs.layout(context)


def _state_rows(needs: MemoryNeeds, free: int) -> int:
    """How many recurrent states to keep. Past the fewest, they get a quarter of spare memory."""
    context = needs.least_context()
    layout = needs.layout(context)
    if not layout.is_recurrent:
        return FEWEST_STATES

    def rows_for(sequences: int) -> int:
        return STATES_PER_SEQUENCE * sequences + FEWEST_STATES

    row_bytes = sum(layout.state_sizes)
    cheap = min(_CHEAP_STATE_BYTES // row_bytes, rows_for(DEFAULT_PARALLEL))
    wanted = max(rows_for(needs.parallel or _RECURRENT_PARALLEL), cheap)
    taken = (needs.weight_bytes(None) + layout.nbytes) * ROUNDING + needs.work_bytes(context)
    taken += needs.draft_bytes(context)
    affordable = FEWEST_STATES + int(free - taken) // 4 // row_bytes
    in_one_buffer = layout.largest_buffer // max(layout.state_sizes)
    return max(min(wanted, affordable, in_one_buffer), FEWEST_STATES)


def _refusal(origin: str, needs: MemoryNeeds, free: int) -> lp.OutOfMemoryError:
    context = needs.least_context()
    layout = needs.layout(context)
    if layout.fits_buffers:
        cause = (
            f"its weights take {mebibytes(needs.weight_bytes(None))}, a context of {context} takes "
            f"{mebibytes(layout.nbytes)} and its work {mebibytes(needs.work_bytes(context))}, but "
            f"{mebibytes(max(free, 0))} are free"
        )
        if needs.host_bytes:
            cause += f", {mebibytes(needs.host_bytes)} of them in host memory"
        if needs.draft is not None:
            cause += f", and its draft model takes {mebibytes(needs.draft_bytes(context))} more"
    else:
        cause = (
            f"at a context of {context}, one head's keys and values pass the "
            f"{mebibytes(layout.largest_buffer)} that a buffer may have"
        )
    ways = _ways_to_fit(needs, free)
    if needs.draft is not None and replace(needs, draft=None).fits(free):
        ways.append("no draft model")
    advice = f"it would fit with {' or '.join(ways)}" if ways else "take a smaller model"
    devices = " and ".join(device.name for device in needs.devices)
    return lp.OutOfMemoryError(f"{origin} does not fit {devices}: {cause}; {advice}")


def _ways_to_fit(needs: MemoryNeeds, free: int) -> list[str]:
    """Spell out the ways that change the fewest options."""
    ways: dict[int, list[str]] = {}
    for changed, options in _variations(needs):
        longest = changed.longest_context(free, changed.least_context())
        if longest == changed.least_context():
            ways.setdefault(len(options), []).append(" and ".join(options))
        elif longest >= _SHORTEST_ADVISED:
            options = [f"context={longest}", *options]
            ways.setdefault(len(options), []).append(" and ".join(options))
    return ways[min(ways)] if ways else []


def _variations(needs: MemoryNeeds) -> Iterator[tuple[MemoryNeeds, list[str]]]:
    """Each combination of the options that save memory, but for the context."""
    smaller = [q for q in ("q8_0", "q4_0") if needs.weight_bytes(q) < needs.weight_bytes(None)]
    halves = needs.cache_dtype != "q8_0" and can_quantize(needs.specs)
    for quantize, cache_dtype, parallel in itertools.product(
        [None, *smaller],
        [None, "q8_0"] if halves else [None],
        [None, 1] if (needs.parallel or 1) > 1 else [None],
    ):
        changed = replace(
            needs,
            quantize=quantize,
            cache_dtype=cache_dtype or needs.cache_dtype,
            parallel=parallel or needs.parallel,
        )
        options = {"quantize": quantize, "cache_dtype": cache_dtype, "parallel": parallel}
        yield changed, [f"{name}={value!r}" for name, value in options.items() if value]


def mebibytes(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB"
