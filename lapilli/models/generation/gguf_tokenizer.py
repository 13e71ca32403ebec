"""A tokenizer of the `tokenizers` package, built from GGUF's metadata to give llama.cpp's ids."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import lapilli as lp
from lapilli.base.extras import needs
from lapilli.models.files import Config
from lapilli.models.generation.vocabulary import Vocabulary

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # token types
_SPACE = "\u2581"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = [rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{a}{_LOWER}{b}" for a, b in ("*+", "+*")]
_CASED_REST = _REST.replace(r"+[\r\n]*", r"+[\r\n/]*")
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_LLAMA3 = ("llama3", "llama-v3", "llama-bpe")
# The patterns that cut a text into words, one after another, by the pre-tokenizer's name.
_SPLITS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    **{name: [rf"{_WORDS}|\p{{N}}{{1,3}}|{_REST}"] for name in _LLAMA3},
    **{name: [rf"{_WORDS}|\p{{N}}|{_REST}"] for name in ("qwen2", "deepseek-r1-qwen")},
    "tekken": ["|".join([*_CASED, r"\p{N}", _CASED_REST])],
    "gpt-4o": ["|".join([*(word + _ENDINGS for word in _CASED), r"\p{N}{1,3}", _CASED_REST])],
}
_WHOLE_WORDS_FIRST = (*_LLAMA3, "tekken")  # and these have a start token unless told otherwise
# A file may name only one end token, though its model ends a turn with another.
_TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>")
_TEXT_ENDS = ("<|endoftext|>", "<|end_of_text|>")


def vocabulary_of(metadata: Config) -> Vocabulary:
    with needs("models"):
        import tokenizers
    origin, prefix = metadata.origin, "tokenizer.ggml."
    own = {key.removeprefix(prefix): metadata.raw(key) for key in list(metadata.keys())}
    config = Config(own, origin)
    ids = {key: config.get(f"{key}_token_id", int, -1) for key in ("bos", "eos", "eot", "eom")}
    ends = [ids[key] for key in ("eos", "eot", "eom") if ids[key] >= 0]
    kind = config.get("model", str, "none")
    if kind in ("none", "no_vocab"):
        return Vocabulary(origin, None, [], ends, None, {})
    if kind not in ("gpt2", "llama"):
        raise lp.UnsupportedError(f"{origin}: the tokenizer {kind!r:.60} is not supported")
    tokens = _texts(config, "tokens")
    types = _per_token(config, "token_type", len(tokens))
    if max(ids.values()) >= len(tokens):
        raise lp.FormatError(f"{origin} is damaged: it has no token {max(ids.values())}")
    places = {token: place for place, token in reversed(list(enumerate(tokens)))}
    places |= {f"<repeated {i}>": i for i, token in enumerate(tokens) if places[token] != i}
    try:
        backend = (_bytes if kind == "gpt2" else _pieces)(tokenizers, config, places, types)
    except lp.LapilliError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise lp.FormatError(
            f"{origin} is damaged: its tokenizer does not build: {error}"
        ) from None
    added = [
        (tokens[i], types[i] != _USER_DEFINED)
        for i in np.flatnonzero((types >= _UNKNOWN) & (types <= _USER_DEFINED))
    ]
    trims = "phi-3" in metadata.get("general.name", str, "").lower().replace("phi3", "phi-3")
    backend.add_tokens(
        [
            tokenizers.AddedToken(
                text,
                special=bool(special),
                normalized=False,
                rstrip=trims and text not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for text, special in added
        ]
    )
    ends += [places[text] for text in (*_TURN_ENDS, *_TEXT_ENDS) if text in places]
    usual = kind == "llama" or config.raw("pre") in _WHOLE_WORDS_FIRST
    starts = [ids["bos"]] if ids["bos"] >= 0 and config.get("add_bos_token", bool, usual) else []
    specials = {f"{key}_token": tokens[ids[key]] for key in ("bos", "eos") if ids[key] >= 0}
    template = metadata.get("tokenizer.chat_template", str, "") or None
    return Vocabulary(origin, backend, starts, ends, template, specials, starts_chats=True)


def _texts(config: Config, key: str) -> list[str]:
    values = config.get(key, list)
    if not values or not isinstance(values[0], str):
        raise lp.FormatError(f"{config.origin} is damaged: its {key} are not texts")
    return values


def _per_token(config: Config, key: str, count: int) -> Any:
    values = config.get(key, np.ndarray) if config.raw(key) is not None else np.ones(count)
    if len(values) != count:
        raise lp.FormatError(
            f"{config.origin} is damaged: {count} tokens have {len(values)} of {key}"
        )
    return values


def _bytes(tokenizers: Any, config: Config, places: dict[str, int], types: Sequence[int]) -> Any:
    """Byte-level BPE."""
    name, steps = config.get("pre", str, "default"), tokenizers.pre_tokenizers
    if name not in _SPLITS:
        raise lp.UnsupportedError(
            f"{config.origin}: the pre-tokenizer {name!r:.60} is not supported; Lapilli has "
            f"{', '.join(_SPLITS)}"
        )
    pairs = (merge.partition(" ") for merge in _texts(config, "merges"))
    merges = [(first, second) for first, _, second in pairs if first + second in places]
    model = tokenizers.models.BPE(places, merges, ignore_merges=name in _WHOLE_WORDS_FIRST)
    backend = tokenizers.Tokenizer(model)
    splits = [steps.Split(tokenizers.Regex(pattern), "isolated") for pattern in _SPLITS[name]]
    backend.pre_tokenizer = steps.Sequence([*splits, steps.ByteLevel(False, use_regex=False)])
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _pieces(tokenizers: Any, config: Config, places: dict[str, int], types: Sequence[int]) -> Any:
    """SentencePiece's BPE, which joins whichever neighbours make the piece of the highest score."""
    scores = _per_token(config, "scores", len(types)).tolist()
    pieces = sorted(places, key=lambda piece: (-scores[places[piece]], places[piece]))
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        if len(piece) <= 256
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in places and piece[cut:] in places
    ]
    unknown = next((piece for piece, i in places.items() if types[i] == _UNKNOWN), None)
    options = {"unk_token": unknown} if unknown else {}
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(places, merges, byte_fallback=True, **options)
    )
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    prefixed = config.get("add_space_prefix", bool, True)
    steps = [normalizers.Prepend(_SPACE)] * prefixed + [normalizers.Replace(" ", _SPACE)]
    backend.normalizer = normalizers.Sequence(steps)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * prefixed)
    return backend
