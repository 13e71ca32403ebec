"""Whether a model fits its device, and with how long a context. This runs before anything loads."""

import numpy as np

import lapilli as lp
from lapilli.models.generation.architecture import Architecture
from lapilli.models.generation.checkpoint import QUANTIZED_BITS, Loader
from lapilli.models.generation.session import longest_chunk

_STEP = 256  # a default context is a multiple of this, and no shorter
_ROUNDING = 1.02, 1.125  # what the engine's pool may add to a weight's size, and to a cache's


def choose_context(
    origin: str, a: Architecture, loader: Loader, cache_type: str, wanted: int | None, rows: int
) -> int:
    """By default the cache takes up to half of what the weights leave. Batches use the rest.

    With `rows`, there is also a cache for so many sequences.
    """
    use = loader.engine.memory()
    free, weights = use.budget_bytes - use.live_bytes, loader.nbytes()
    row = a.key_heads * a.head_width * np.dtype(cache_type).itemsize
    token = 2 * len(a.windows) * row * (1 + rows)
    work = 4 * (longest_chunk(a) * (4 * a.hidden + 8 * a.width) + 8 * a.vocabulary)

    def longest(weights: int) -> int:
        room = (free - work - weights * _ROUNDING[0]) / (token * _ROUNDING[1])
        return int(min(room, loader.engine.device.limits.storage_range // (row * (rows or 1))))

    most = longest(weights)
    trained = a.rotary.short_context if a.rotary.long_divisors is not None else a.context
    context = wanted or min(trained, max(most // 2 // _STEP, 1) * _STEP)
    if context <= most:
        return context
    fitting = [f"context={most}"] * (most >= 16) + [
        f"quantize={kind!r}"
        for kind in sorted(QUANTIZED_BITS, reverse=True)
        if longest(loader.nbytes(kind)) >= context
    ]
    advice = f"it would fit with {' or '.join(fitting)}" if fitting else "take a smaller model"
    caches = f" for {rows} requests at once" if rows else ""
    raise lp.OutOfMemoryError(
        f"{origin} does not fit {loader.engine.device.name}: its weights take {_mib(weights)}, a "
        f"context of {context}{caches} takes {_mib(context * token)} and its work {_mib(work)}, "
        f"but {_mib(free)} are free; {advice}"
    )


def _mib(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB"
