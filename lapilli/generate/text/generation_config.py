"""What a model's files say about generating: generation_config.json, or GGUF's metadata."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lapilli.base.errors import FormatError, UnsupportedError
from lapilli.generate.text.schemas import Constraint, Grammar, Mask, mask_of
from lapilli.io.config import Config

# These keys change even transformers' greedy text, unless they have this value.
_REFUSED: dict[str, Any] = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "token_healing": False,
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids")),
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "dola_layers")),
    **dict.fromkeys(("force_words_ids", "constraints", "watermarking_config")),
}
# These are ways to draw a token that Lapilli lacks, and the values that turn them off.
_OTHER_SAMPLERS = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_OTHER_GGUF_SAMPLERS = {"mirostat": 0, "xtc_probability": 0, "sequence": ""}
_RANGES = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-6, 1e6),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
}
_GGUF_PREFIX = "general.sampling."
_GGUF_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}


@dataclass(frozen=True)
class GenerationConfig:
    """`sampling` is a recommendation. The fields from `stop` on hold for every answer."""

    sampling: Mapping[str, Any] = field(default_factory=dict)  # as `generate`'s keywords
    other_samplers: str = ""  # names the recommended settings that Lapilli lacks, and their file
    stop: tuple[str, ...] = ()
    banned: frozenset[int] = frozenset()
    banned_first: frozenset[int] = frozenset()
    bad_words: tuple[tuple[int, ...], ...] = ()  # each of several tokens
    no_repeat_ngram_size: int = 0
    min_new_tokens: int = 0
    min_length: int = 0  # of the prompt and the answer together
    end_tokens: frozenset[int] = frozenset()  # which those two hold back

    def recommended(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return `options`, with the recommended sampling wherever they are silent or None."""
        given = {key: value for key, value in options.items() if value is not None}
        if self.other_samplers and "temperature" not in given:
            raise UnsupportedError(
                f"{self.other_samplers}, which Lapilli lacks; give temperature= to do without"
            )
        return {**self.sampling, **given}

    def restrict(
        self, grammar: Grammar | None, prompt: list[int], vocab_size: int
    ) -> Grammar | None:
        """Add to a request's grammar the bans that depend on the tokens so far, if any."""
        lengths = self.no_repeat_ngram_size or self.min_new_tokens or self.min_length > len(prompt)
        if lengths or self.banned_first or self.bad_words:
            return _Restricted(self, grammar, prompt, vocab_size)
        return grammar


def from_json(config: Config, ends: Collection[int]) -> GenerationConfig:
    """Read generation_config.json, or the same keys in the config.json of a model without one."""
    if refused := _settings(config, _REFUSED):
        raise UnsupportedError(
            f"{config.origin}: Lapilli cannot apply {refused}; to do without, take that out of a "
            "copy of the model's folder"
        )
    sampling, others = _sampling(config), _settings(config, _OTHER_SAMPLERS)
    if config.raw("do_sample") is False:
        sampling["temperature"], others = 0.0, ""
    elif config.raw("do_sample") or sampling.keys() & {"top_k", "top_p", "min_p"}:
        sampling.setdefault("temperature", 1.0)

    stop = config.raw("stop_strings") or []
    stop = [stop] if isinstance(stop, str) else stop
    if not isinstance(stop, list) or not all(isinstance(each, str) and each for each in stop):
        raise FormatError(f"{config.origin}: 'stop_strings' is {stop!r:.60}; expected texts")
    words = [
        tuple(token_ids(Config({"bad_words_ids": word}, config.origin), "bad_words_ids"))
        for word in config.get("bad_words_ids", list, [])
    ]
    single = {word[0] for word in words if len(word) == 1} - set(ends)  # as in transformers
    return GenerationConfig(
        sampling,
        others and f"{config.origin} recommends {others}",
        stop=tuple(stop),
        banned=frozenset(token_ids(config, "suppress_tokens")) | single,
        banned_first=frozenset(token_ids(config, "begin_suppress_tokens")),
        bad_words=tuple(word for word in words if len(word) > 1),
        no_repeat_ngram_size=max(config.get("no_repeat_ngram_size", int, 0), 0),
        min_new_tokens=config.get("min_new_tokens", int, 0),
        min_length=config.get("min_length", int, 0) if not config.raw("min_new_tokens") else 0,
        end_tokens=frozenset(ends),
    )


def from_gguf_metadata(metadata: Config) -> GenerationConfig:
    values = {
        key.removeprefix(_GGUF_PREFIX): value
        for key, value in metadata.items()
        if key.startswith(_GGUF_PREFIX)
    }
    config = Config({_GGUF_NAMES.get(key, key): values[key] for key in values}, metadata.origin)
    sampling, others = _sampling(config), _settings(config, _OTHER_GGUF_SAMPLERS, _GGUF_PREFIX)
    if sampling.keys() & {"top_k", "top_p", "min_p"}:
        sampling.setdefault("temperature", 1.0)
    window = config.get("penalty_last_n", int, -1)
    if window == 0:
        sampling.pop("repetition_penalty", None)
    elif window > 0:
        sampling["repetition_window"] = window
    suppressed = metadata.get("tokenizer.ggml.suppress_tokens", np.ndarray, np.zeros(0))
    return GenerationConfig(
        sampling,
        others and f"{config.origin} recommends {others}",
        banned=frozenset(int(token) for token in suppressed.tolist() if 0 <= token < 2**31),
    )


def token_ids(config: Config, key: str) -> list[int]:
    """Return a key's ids, which a file gives alone or as a list."""
    value = config.raw(key)
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(type(token) is int for token in ids):
        raise FormatError(f"{config.origin}: {key} is {value!r:.60}; expected ids")
    return [token for token in ids if token >= 0]


def _settings(config: Config, neutral: Mapping[str, Any], prefix: str = "") -> str:
    """Name those of these keys that are set to something other than their neutral value."""
    return ", ".join(
        f"{prefix}{key} = {value!r:.60}"
        for key, value in config.items()
        if key in neutral
        and (isinstance(value, np.ndarray) or value not in (None, [], {}, neutral[key]))
    )


def _sampling(config: Config) -> dict[str, Any]:
    sampling: dict[str, Any] = {}
    for key, (low, high) in _RANGES.items():
        if config.raw(key) is not None:
            sampling[key] = config.get(key, float)
            if not low <= sampling[key] <= high:
                raise FormatError(
                    f"{config.origin}: {key!r} is {sampling[key]}; expected {low:g} to {high:g}"
                )
    if (top_k := config.get("top_k", float, 0.0)) >= 1:  # both 0 and -1 mean all
        sampling["top_k"] = int(min(top_k, 2**31))
    return sampling


@dataclass(frozen=True)
class _Restricted:
    config: GenerationConfig
    grammar: Grammar | None
    prompt: list[int]
    vocab_size: int

    def start(self) -> Constraint:
        return _Bans(self, self.grammar.start() if self.grammar else None, self.prompt)


class _Bans:
    """Keeps out the tokens that transformers' logits processors would, for one answer."""

    def __init__(self, rules: _Restricted, inner: Constraint | None, tokens: list[int]) -> None:
        self._rules, self._config, self._inner = rules, rules.config, inner
        self._tokens = list(tokens)
        self._followers: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        if size := rules.config.no_repeat_ngram_size:
            for end in range(size - 1, len(tokens)):
                self._followers[tuple(tokens[end - size + 1 : end])].add(tokens[end])

    def allowed(self) -> Mask:
        config, tokens = self._config, self._tokens
        made = len(tokens) - len(self._rules.prompt)
        banned = {word[-1] for word in config.bad_words if self._last(len(word) - 1) == word[:-1]}
        if config.no_repeat_ngram_size:
            banned |= self._followers.get(self._last(config.no_repeat_ngram_size - 1), set())
        if made == 0:
            banned |= config.banned_first
        if made < config.min_new_tokens or len(tokens) < config.min_length:
            banned |= config.end_tokens
        mask = ~mask_of(banned, self._rules.vocab_size)
        if self._inner is None:
            return mask
        by_schema = self._inner.allowed()
        return by_schema & mask if (by_schema & mask).any() else by_schema  # the schema comes first

    def take(self, token: int) -> bool:
        self._append(token)
        return self._inner is not None and self._inner.take(token)

    def copy(self) -> Constraint:
        return _Bans(self._rules, self._inner and self._inner.copy(), self._tokens)

    def _last(self, count: int) -> tuple[int, ...]:
        return tuple(self._tokens[-count:]) if count else ()

    def _append(self, token: int) -> None:
        size = self._config.no_repeat_ngram_size
        if size and len(self._tokens) >= size - 1:
            self._followers[self._last(size - 1)].add(token)
        self._tokens.append(token)
