"""Choosing a token from each row of logits, with settings that are data for each row.

The steps and their order are transformers': biases, the repetition penalty, a mask, temperature,
top-k, top-p and min-p. Tokens with equal scores are kept or dropped together. The draw is a race:
each token gets an exponential time from Philox, divided by its probability, and the first wins.
So a rounding error changes the token only where two nearly tie.
"""

import numpy as np

from lapilli.base.errors import DTypeError, LimitError, ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine.call import apply
from lapilli.engine.contract import UNIT, Contract, Expected, register
from lapilli.engine.dtypes import FLOAT32, INT32, Array
from lapilli.engine.layout import Layout, Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import philox, strided

KERNEL = Kernel("sampling/sample")
MOST_ALTERNATIVES = 20
LARGEST_VOCABULARY = 2**19
NOT_FINITE, NONE_ALLOWED = -1, -2  # in the place of a token
# A row of `settings`, as int32 words.
SETTINGS = np.dtype(
    [
        ("temperature", "<f4"),  # 0 takes the highest score, and the first of equal ones
        ("top_k", "<i4"),  # 0 keeps all
        ("top_p", "<f4"),  # 1 keeps all
        ("min_p", "<f4"),
        ("negative_factor", "<f4"),  # for a repeated token whose score is negative
        ("positive_factor", "<f4"),
        ("seed", "<u8"),
        ("logprobs", "<i4"),  # how many alternatives, or -1 for no log-probabilities at all
        ("edits", "<i4"),  # where the row's edits begin, or -1 for none
        ("pending", "<i4"),  # 1 if its edits do not count its last token yet; see `pack_edits`
    ]
)
SETTINGS_WORDS = SETTINGS.itemsize // 4
_NAME = "sample_tokens"
_HIGHEST_SCORE = np.float32(1e30)


def sample_tokens(logits: Matrix, settings: Matrix, edits: Matrix, last_tokens: Matrix) -> Matrix:
    """Choose a token for each row of float32 logits `[rows, vocabulary]`.

    `settings` has a `SETTINGS` for each row, which may point to a run of `edits` that `pack_edits`
    made. A row of the float32 result holds pairs of a token and its log-probability: the chosen
    one, and then the likeliest. Those are the logits' own, before any edit or temperature. What
    was not asked for is zero. If a row has NaN or +inf, its token is `NOT_FINITE`.

    `last_tokens` has the token that each row follows. It matters only to a row that is `pending`.
    """
    return apply(SAMPLE_TOKENS, (logits, settings, edits, last_tokens))[0]


def edits_length(vocabulary: int) -> int:
    """The most words that `pack_edits` can make for a row that is not pending."""
    return 4 * ceil_div(vocabulary, 32) + vocabulary


def pack_edits(
    allowed: Array,
    repeated: Array,
    shifts: Array,
    pending_shifts: Array | None = None,
    usual_shift: float = 0.0,
) -> Array:
    """Pack a row's mask, repeated tokens and float32 biases, each with an element for each token.

    For each 32 tokens there are four words: bits for those that are allowed, repeated and shifted,
    and the number of shifted tokens before them. The shifts that are not zero follow.

    A pending row is packed before its last token is known. The sampler takes that token as
    repeated, and gives it its element of `pending_shifts` in the place of its shift. Most of those
    equal `usual_shift`, which comes after the shifts. A token with another counts as shifted, and
    the shifted tokens' pending shifts come last.
    """
    words = ceil_div(len(shifts), 32)
    flags = np.zeros((3, 32 * words), bool)
    flags[:, : len(shifts)] = allowed, repeated, shifts != 0
    if pending_shifts is not None:
        flags[2, : len(shifts)] |= pending_shifts != usual_shift
    shifted = np.flatnonzero(flags[2])
    header = np.empty((words, 4), INT32)
    header[:, :3] = np.packbits(flags, axis=1, bitorder="little").view(INT32).T
    header[:, 3] = np.searchsorted(shifted, 32 * np.arange(words))
    values = shifts[shifted]
    if pending_shifts is not None:
        values = np.concatenate([values, [usual_shift], pending_shifts[shifted]])
    return np.concatenate([header.ravel(), values.astype(FLOAT32).view(INT32)])


def _infer(logits: Spec, settings: Spec, edits: Spec, last_tokens: Spec) -> Spec:
    arguments.require(_NAME, logits=logits, settings=settings, edits=edits, last_tokens=last_tokens)
    if (logits.dtype, settings.dtype, edits.dtype, last_tokens.dtype) != (
        FLOAT32,
        INT32,
        INT32,
        INT32,
    ):
        raise DTypeError(
            f"{_NAME}: logits must be float32, and settings, edits and last_tokens int32, not "
            f"{logits}, {settings}, {edits} and {last_tokens}"
        )
    if logits.ndim != 2 or not logits.shape[1] or edits.ndim != 1 or not edits.size:
        raise ShapeError(
            f"{_NAME}: logits {list(logits.shape)} must be [rows, vocabulary] and edits "
            f"{list(edits.shape)} a vector, and neither may be empty"
        )
    rows, vocabulary = logits.shape
    if settings.shape != (rows, SETTINGS_WORDS):
        raise ShapeError(
            f"{_NAME}: settings {list(settings.shape)} must be {[rows, SETTINGS_WORDS]}"
        )
    if last_tokens.shape != (rows,):
        raise ShapeError(f"{_NAME}: last_tokens {list(last_tokens.shape)} must be {[rows]}")
    if vocabulary > LARGEST_VOCABULARY:
        raise LimitError(f"{_NAME}: {vocabulary} tokens are more than {LARGEST_VOCABULARY}")
    return Spec((rows, 1 + MOST_ALTERNATIVES, 2), FLOAT32)


def _reference(logits: Array, settings: Array, edits: Array, last_tokens: Array) -> Expected:
    value, error = np.zeros((2, len(logits), 1 + MOST_ALTERNATIVES, 2))
    for index, row in enumerate(np.ascontiguousarray(settings).view(SETTINGS)[:, 0]):
        x = logits[index]
        scores = _scores(x, row, edits, last_tokens[index])
        if not (x < np.inf).all():
            value[index, 0, 0] = NOT_FINITE
            continue
        if np.isneginf(scores).all():
            value[index, 0, 0] = NONE_ALLOWED
            continue
        token, certain = _draw(scores, row) if row["temperature"] > 0 else (scores.argmax(), True)
        value[index, 0, 0] = token
        if row["logprobs"] >= 0:
            count = min(row["logprobs"], MOST_ALTERNATIVES)
            tokens = np.append(token, np.argsort(-x, kind="stable")[:count])
            gaps = bounds.wide(x) - x.max()
            logprobs = gaps[tokens] - np.log(np.exp(gaps).sum())
            value[index, : len(tokens)] = np.stack([tokens, logprobs], 1)
            sizes = np.nan_to_num(np.abs(logprobs), posinf=0)
            error[index, : len(tokens), 1] = UNIT * (len(x) / 256 + 128 + 4 * sizes)
        if not certain:
            error[index, 0] = np.inf
    return Expected(value, error)


def _scores(logits: Array, row: np.void, edits: Array, last_token: int) -> Array:
    """The logits after the row's edits, in float32 steps, and -inf where a token is not allowed."""
    scores, allowed = logits.clip(-_HIGHEST_SCORE, _HIGHEST_SCORE), ~np.isneginf(logits)
    if row["edits"] >= 0:
        tokens, words = np.arange(len(logits)), ceil_div(len(logits), 32)
        header = edits.take(row["edits"] + np.arange(4 * words), mode="clip").reshape(words, 4)
        permitted, repeated, shifted = (header[tokens // 32, :3].T >> (tokens % 32)) & 1
        before = np.cumsum(shifted) - shifted
        entries = header[tokens // 32, 3] + before - before[tokens // 32 * 32]
        if row["pending"]:
            is_last, usual = tokens == last_token, shifted.sum()
            entries = np.where(is_last, np.where(shifted, usual + 1 + entries, usual), entries)
            shifted, repeated = shifted | is_last, repeated | is_last
        shifts = edits.take(row["edits"] + 4 * words + entries, mode="clip").view(FLOAT32)
        scores = np.where(shifted, scores + shifts, scores)
        factors = np.where(scores < 0, row["negative_factor"], row["positive_factor"])
        scores = np.where(repeated, scores * factors, scores).clip(-_HIGHEST_SCORE, _HIGHEST_SCORE)
        allowed &= permitted != 0
    return np.where(allowed, bounds.wide(scores), -np.inf)


def _draw(scores: Array, row: np.void) -> tuple[int, bool]:
    """The token that wins the race, and whether it does so under every permitted rounding."""
    kept = scores > -np.inf
    if 0 < row["top_k"] < len(scores):
        kept &= scores >= np.sort(scores)[-row["top_k"]]
    exponents = np.where(kept, (scores - scores.max()) / row["temperature"], -np.inf)
    weights = np.exp(exponents)
    levels, level_of = np.unique(-scores, return_inverse=True)
    masses = np.bincount(level_of, weights / weights.sum(), len(levels))
    mass_above = (np.cumsum(masses) - masses)[level_of]

    words = philox.words(len(scores), int(row["seed"])).ravel()[: len(scores)].astype(np.int64)
    words = np.where(words < 2**24, words, words & ~0xFF)  # no more digits than float32 holds
    uniforms = np.maximum(words, 0.5) * 2.0**-32
    speeds = exponents - np.log(-np.log1p(-uniforms))

    def runners(slack: float) -> Array:
        in_nucleus = (row["top_p"] >= 1) | (mass_above < row["top_p"] + slack)
        likely = weights >= row["min_p"] * (1 - slack)
        return np.where(kept & ((in_nucleus & likely) | (exponents == 0)), speeds, -np.inf)

    slack = 1e-4 + len(scores) * 2.0**-31
    token = int(runners(0).argmax())
    rivals = np.delete(runners(slack), token)
    return token, bool(runners(-slack)[token] > rivals.max(initial=-np.inf) + 1e-4)


def _lower(
    b: Builder, logits: Layout, settings: Layout, edits: Layout, last_tokens: Layout, y: Layout
) -> None:
    rows, vocabulary = logits.shape
    push = {"vocabulary": vocabulary, "edits_size": edits.size}
    push |= {"logits_row": logits.strides[0], "logits_step": logits.strides[1]}
    buffers = {"settings": strided.flat(b, settings), "edits": strided.flat(b, edits)}
    buffers["last_tokens"] = strided.flat(b, last_tokens)
    # Smaller workgroups would pass lavapipe's cap on loops over the largest vocabulary.
    size = 256 if b.target.limits.invocations >= 256 else 128
    b.dispatch(KERNEL, rows, {"logits": logits, "y": y, **buffers}, push, {"GROUP_SIZE": size})


SAMPLE_TOKENS = register(
    Contract(
        _NAME,
        _infer,
        _reference,
        "the exact token, unless a draw or a cut lies within 1e-4 of a tie; for n tokens, "
        "(n / 256 + 128 + 4 |log p|) * 2^-24 in a log-probability",
    ),
    _lower,
)
