"""Rotary position embeddings: their module, and their settings in config.json and in GGUF."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

import lapilli as lp
from lapilli import Matrix, nn, ops
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.config import Config
from lapilli.nn.parameters import constant

Floats = NDArray[np.float64]
GGUF_FACTORS = r"^rope_(freqs|factors_long|factors_short)\.weight$"  # these are read here
_WIDEST_HEAD = 2**14  # that `ops.rope` takes
_STANDSTILL = 1e30  # the factor that GGUF gives a pair that does not rotate


@dataclass(frozen=True)
class Rope:
    """Pair i of a head rotates by `theta ** (-2 * i / dim) / factors[i]` for each position."""

    dim: int  # of the part of a head that rotates
    theta: float = 10000.0
    factors: Floats | float = 1.0
    long_factors: Floats | None = None  # longrope's, for a context longer than `original_context`
    original_context: int = 0
    attention_factor: float = 1.0  # scales the rotated part of each query and key
    stretched_context: int = 0  # the one that YaRN reaches, which a config need not state

    def frequencies(self, context: int) -> Floats:
        long_factors = self.long_factors if context > self.original_context else None
        unscaled = self.theta ** (-np.arange(0, self.dim, 2) / self.dim)
        return np.asarray(unscaled / (self.factors if long_factors is None else long_factors))

    def checked(self, head_dim: int, origin: str) -> "Rope":
        if head_dim > _WIDEST_HEAD:
            raise lp.FormatError(f"{origin}: it claims heads of width {head_dim}")
        if self.dim % 2 or not 0 < self.dim <= head_dim:
            raise lp.FormatError(f"{origin}: {self.dim} of a head's {head_dim} cannot rotate")
        if not 1 <= self.theta <= 1e30:
            raise lp.FormatError(f"{origin}: the rotary base {self.theta} is out of range")
        for factors in (self.factors, self.long_factors, self.attention_factor):
            if factors is None:
                continue
            is_positive = np.all(np.isfinite(factors)) and np.all(np.greater(factors, 0))
            if np.shape(factors) not in ((), (self.dim // 2,)) or not is_positive:
                raise lp.FormatError(
                    f"{origin}: the rotary factors must be {self.dim // 2} positive numbers"
                )
        return self


class RotaryEmbedding(nn.Module):
    """It rotates queries and keys `[heads, tokens, head_dim]` by their tokens' positions."""

    frequencies: Matrix
    query_scales: Matrix | None

    def __init__(self, rope: Rope, head_dim: int, context: int) -> None:
        self.frequencies = constant((rope.dim // 2,), lambda _: rope.frequencies(context))
        self.query_scales = None
        if rope.attention_factor != 1:
            # The factors of both a query and a key go to the query, so that keys are cached as is.
            self.query_scales = constant(
                (head_dim,),
                lambda _: np.where(np.arange(head_dim) < rope.dim, rope.attention_factor**2, 1),
            )

    def forward(self, q: Matrix, k: Matrix, positions: Matrix) -> tuple[Matrix, Matrix]:
        k = ops.rope(k, positions, frequencies=self.frequencies)
        return self.rotate_queries(q, positions), k

    def rotate_queries(self, q: Matrix, positions: Matrix) -> Matrix:
        q = ops.rope(q, positions, frequencies=self.frequencies)
        return q if self.query_scales is None else q * self.query_scales


def rope_parameters(config: Config) -> Config:
    """The rotary settings of a config.json, which transformers 5 keeps in one section."""
    section = config.section("rope_scaling" if config.raw("rope_scaling") else "rope_parameters")
    outside = {key: config.raw(key) for key in ("rope_theta", "partial_rotary_factor")}
    original = {key: config.raw(key) for key in ("original_max_position_embeddings",)}
    return Config(original, config.origin).over(section, Config(outside, config.origin))


def rotating_whole_heads(parameters: Config) -> Config:
    """For a family whose code in transformers cannot leave the end of a head out of the pairs."""
    is_partial = parameters.get("partial_rotary_factor", float, 1.0) != 1
    if is_partial and parameters.raw("rope_type") != "proportional":
        parameters.refuse("partial_rotary_factor")
    return parameters


def rope_from_transformers(parameters: Config, head_dim: int, max_context: int) -> Rope:
    share = parameters.get("partial_rotary_factor", float, 1.0)
    dim = int(head_dim * share) if 0 < share <= 1 else 0
    theta = parameters.get("rope_theta", float, 10000.0)
    rope = Rope(dim, theta).checked(head_dim, parameters.origin)
    key = "type" if parameters.raw("rope_type") is None else "rope_type"
    known = ("default", "linear", "llama3", "longrope", "yarn", "proportional")
    kind = parameters.choice(key, known, "the rotary scaling", "default")
    original = parameters.count("original_max_position_embeddings", max_context)
    if kind == "linear":
        rope = replace(rope, factors=parameters.get("factor", float))
    elif kind == "llama3":
        rope = replace(rope, factors=_llama3_factors(parameters, rope, original))
    elif kind == "proportional":  # the pairs span the whole head, but only the first ones rotate
        rotates = np.arange(head_dim // 2) < dim // 2
        factors = np.where(rotates, parameters.get("factor", float, 1.0), _STANDSTILL)
        rope = Rope(head_dim, theta, factors)
    elif kind == "yarn":
        rope = _yarn_from_transformers(
            parameters, replace(rope, original_context=original), max_context
        )
    elif kind == "longrope":
        stretch = parameters.get("factor", float, max_context / original)
        usual = _longrope_attention_factor(stretch, original)
        rope = replace(
            rope,
            factors=_numbers(parameters, "short_factor"),
            long_factors=_numbers(parameters, "long_factor"),
            original_context=original,
            attention_factor=parameters.get("attention_factor", float, usual),
        )
    return rope.checked(head_dim, parameters.origin)


def rope_from_gguf(
    config: Config,
    tensors: Checkpoint,
    head_dim: int,
    max_context: int,
    *,
    truncates_yarn: bool = True,
) -> Rope:
    """`truncates_yarn` is for the files of older converters, which do not say."""
    known = ("none", "linear", "longrope", "yarn")
    kind = config.choice("rope.scaling.type", known, "the rotary scaling", "linear")
    older_key = config.get("rope.scale_linear", float, 0.0)
    factor = config.get("rope.scaling.factor", float, older_key)
    stretch = 1.0 if kind == "none" or factor == 0 else factor
    factor = 1.0 if kind == "yarn" else stretch

    def stored(name: str) -> Floats | None:
        tensor = tensors.get(f"rope_{name}.weight")
        return None if tensor is None else factor * tensor.read_floats().astype(np.float64)

    short, long = stored("freqs"), None
    if short is None:
        short, long = stored("factors_short"), stored("factors_long")
    original = config.count("rope.scaling.original_context_length", max_context)
    usual = 1.0 if long is None else _longrope_attention_factor(max_context / original, original)
    rope = Rope(
        config.count("rope.dimension_count", head_dim),
        config.get("rope.freq_base", float, 10000.0),
        factor if short is None else short,
        long,
        original,
        config.get("rope.scaling.attn_factor", float, usual),
    ).checked(head_dim, config.origin)
    if kind == "yarn":
        rope = _yarn_from_gguf(config, rope, stretch, truncates_yarn).checked(
            head_dim, config.origin
        )
    return rope


def _yarn_from_transformers(parameters: Config, rope: Rope, max_context: int) -> Rope:
    stretch = parameters.get("factor", float, max_context / rope.original_context)
    mscale, divisor = (parameters.get(key, float, 0.0) for key in ("mscale", "mscale_all_dim"))
    if not (mscale and divisor):
        mscale, divisor = 1.0, 0.0
    usual = _yarn_attention_factor(stretch, mscale, divisor)
    rope = replace(rope, attention_factor=parameters.get("attention_factor", float, usual))
    return _with_yarn(rope, stretch, parameters, "", truncates=True)


def _yarn_from_gguf(config: Config, rope: Rope, stretch: float, truncates: bool) -> Rope:
    prefix = "rope.scaling.yarn_"
    if config.get(f"{prefix}ext_factor", float, 1.0) != 1:
        raise lp.UnsupportedError(f"{config.origin}: its {prefix}ext_factor is not supported")
    usual = _yarn_attention_factor(stretch, 1.0, config.get(f"{prefix}log_multiplier", float, 0.0))
    stated = config.get(f"{prefix}attn_factor", float, usual)
    # The converter also writes vLLM's `attn_factor` under this key, which transformers ignores.
    # Published models give it the value that cancels the usual factor.
    if math.isclose(stated * usual, 1, rel_tol=1e-4):
        stated = usual
    rope = replace(rope, attention_factor=rope.attention_factor * stated)
    return _with_yarn(rope, stretch, config, prefix, truncates)


def _with_yarn(rope: Rope, stretch: float, settings: Config, prefix: str, truncates: bool) -> Rope:
    """Slow the pairs down by `stretch`, but for those that rotate often in the original context.

    Between the pair that makes `beta_fast` rotations and the one that makes `beta_slow`, the
    frequency is a blend of the two.
    """
    fast = settings.get(f"{prefix}beta_fast", float, 0.0) or 32.0
    slow = settings.get(f"{prefix}beta_slow", float, 0.0) or 1.0
    if not (all(1e-9 < each < 1e9 for each in (stretch, fast, slow)) and rope.theta > 1):
        raise lp.FormatError(
            f"{settings.origin}: YaRN needs a positive factor and betas, and a base above 1, but "
            f"they are {stretch}, {fast}, {slow} and {rope.theta}"
        )
    first, last = (
        rope.dim / 2 * math.log(rope.original_context / (2 * math.pi * rotations), rope.theta)
        for rotations in (fast, slow)
    )
    if settings.get(f"{prefix}truncate", bool, truncates):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.dim - 1)
    slowed_share = np.clip((np.arange(rope.dim // 2) - first) / (last - first or 1e-3), 0, 1)
    return replace(
        rope,
        factors=rope.factors / (1 - slowed_share + slowed_share / stretch),
        stretched_context=int(stretch * rope.original_context),
    )


def _yarn_attention_factor(stretch: float, mscale: float, divisor: float) -> float:
    growth = 0.1 * math.log(stretch) if stretch > 1 else 0.0
    return (1 + mscale * growth) / (1 + divisor * growth or math.nan)


def _llama3_factors(parameters: Config, rope: Rope, original_context: int) -> Floats:
    """Pairs that rotate often within the original context keep their speed; others slow down."""
    rotations = original_context * rope.frequencies(0) / (2 * math.pi)
    band = [parameters.get(f"{end}_freq_factor", float) for end in ("low", "high")]
    unscaled_share = np.interp(rotations, band, [0, 1])
    with np.errstate(all="ignore"):  # `Rope.checked` refuses what a factor of 0 gives
        return 1 / (unscaled_share + (1 - unscaled_share) / parameters.get("factor", float))


def _longrope_attention_factor(stretch: float, original_context: int) -> float:
    if not stretch > 1:
        return 1.0
    return math.sqrt(1 + math.log(stretch) / math.log(max(original_context, 2)))


def _numbers(config: Config, key: str) -> Floats:
    values = config.get(key, list)
    if not all(isinstance(value, int | float) for value in values):
        raise lp.FormatError(f"{config.origin}: {key!r} must be a list of numbers")
    return np.array(values, np.float64)
