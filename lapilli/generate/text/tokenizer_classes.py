"""The tokenizer that `AutoTokenizer` builds from a folder's vocabulary.

transformers takes tokenizer.json as it is only for its generic class. Every other class keeps just
the file's vocabulary, merges and post-processor, and builds the rest by its own rules and from
tokenizer_config.json. This module holds those rules, and the choice of class.
"""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lapilli.base.errors import UnsupportedError
from lapilli.base.extras import needs
from lapilli.generate.text.vocabulary import SPACE
from lapilli.io.config import Config

# The parts of a tokenizer, as tokenizer.json spells them.
Parts = dict[str, Any]
GENERIC = "TokenizersBackend"
_GENERIC_NAMES = (GENERIC, "PreTrainedTokenizer", "PythonBackend", "BloomTokenizer")
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_NORMAL, _CONTROL, _USER_DEFINED = 1, 3, 4  # SentencePiece's types of piece
_BPE_MODEL = 2


class TokenizerClass(NamedTuple):
    parts: Callable[[Config], Parts]  # from tokenizer_config.json
    defaults: Mapping[str, Any]  # for that file's keys
    is_byte_level: bool


class ClassRule(NamedTuple):
    """How `AutoTokenizer` picks the class for one type of model. The model's family says so."""

    usual: str = GENERIC  # for files that declare none
    is_imposed: bool = False  # whether it overrules the one that they declare
    takes_mistral_regex: bool = False


def class_name(settings: Config, model: Config, rule: ClassRule, is_byte_level: bool) -> str:
    """Return the class that `AutoTokenizer` picks for tokenizer_config.json and config.json."""
    declared = settings.over(model).get("tokenizer_class", str, "").removesuffix("Fast")
    name = rule.usual if rule.is_imposed or not declared else declared
    if name in _GENERIC_NAMES:
        return GENERIC
    if name not in CLASSES:
        raise UnsupportedError(
            f"{settings.origin}: the tokenizer_class {name!r:.60} is not supported; Lapilli has "
            f"{', '.join([GENERIC, *CLASSES])}"
        )
    # SentencePiece's rules cannot spell a text in a byte-level vocabulary.
    return GENERIC if is_byte_level and not CLASSES[name].is_byte_level else name


def built(parts: Parts, vocab: Any, merges: Any) -> Any:
    """Return a `tokenizers.Tokenizer` of these parts, with BPE over this vocabulary."""
    with needs("models"):
        import tokenizers
    empty = {"type": "BPE", "vocab": {}, "merges": []}
    backend = tokenizers.Tokenizer.from_str(json.dumps(parts | {"model": empty}))
    pairs: Any = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in merges]
    options = {key: value for key, value in parts.get("model", {}).items() if value is not None}
    backend.model = tokenizers.models.BPE(vocab, pairs, **options)
    return backend


def fix_mistral_regex(backend: Any) -> None:
    """Replace the wrong pattern that some Mistral models were saved with by Tekken's."""
    from tokenizers import Regex, pre_tokenizers

    splitter = backend.pre_tokenizer
    if isinstance(splitter, pre_tokenizers.Sequence):
        upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
        lead, symbols = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
        words = [f"{lead}{upper}*{lower}+", f"{lead}{upper}+{lower}*"]
        pattern = "|".join([*words, r"\p{N}", symbols, _WHITESPACE])
        splitter[0] = pre_tokenizers.Split(Regex(pattern), "isolated")


class SentencePieceFile:
    """A tokenizer.model, which serves where there is no tokenizer.json."""

    def __init__(self, path: Path) -> None:
        with needs("models"):
            from sentencepiece import sentencepiece_model_pb2
        messages: Any = sentencepiece_model_pb2
        self._proto = messages.ModelProto.FromString(path.read_bytes())
        if self._proto.trainer_spec.model_type != _BPE_MODEL:
            raise UnsupportedError(f"{path}: of SentencePiece's models, only BPE is supported")
        self._pieces = list(self._proto.pieces)
        self.vocab = {piece.piece: token for token, piece in enumerate(self._pieces)}

    def added_tokens(self, *, user_defined: bool) -> list[dict[str, Any]]:
        return [
            {"content": piece.piece, "normalized": False, "special": piece.type == _CONTROL}
            for piece in self._pieces
            if piece.type == _CONTROL or (user_defined and piece.type == _USER_DEFINED)
        ]

    def named_tokens(self) -> dict[str, str]:
        trained = self._proto.trainer_spec
        roles = [role for role in ("bos", "eos", "unk") if getattr(trained, f"{role}_id") >= 0]
        return {f"{role}_token": getattr(trained, f"{role}_piece") for role in roles}

    def merges_by_id(self) -> list[tuple[str, str]]:
        """Return the merges of a class with rules of its own, which go by the ids."""
        return [pair for piece in self.vocab for pair in _halves(piece, self.vocab)]

    def generic_tokenizer(self, renamed: Mapping[int, str], legacy: bool) -> Any:
        """Return the generic class's tokenizer, which goes by the file's scores and settings."""
        from tokenizers import Regex, normalizers, pre_tokenizers

        kept = {name for name, token in self.vocab.items() if token not in renamed}
        names = list(self.vocab)
        for token, name in renamed.items():
            if token < len(names) and name not in kept:
                names[token] = name
        pairs = list(zip(names, self._pieces, strict=True))
        scores = {name: piece.score for name, piece in pairs if piece.type == _NORMAL}
        merges = [
            pair
            for name in sorted(scores, key=lambda name: -scores[name])
            for pair in sorted(_halves(name, scores))
        ]
        user_defined = [name for name, piece in pairs if piece.type == _USER_DEFINED]
        trained, rules = self._proto.trainer_spec, self._proto.normalizer_spec
        model = {"unk_token": trained.unk_piece, "fuse_unk": True}
        model |= {"byte_fallback": trained.byte_fallback, "ignore_merges": bool(user_defined)}
        parts = {"model": model, "decoder": _spaces_decoder(rules.add_dummy_prefix)}
        backend = built(parts, {name: token for token, name in enumerate(names)}, merges)

        steps: list[Any] = []
        splits: list[Any] = []
        if rules.precompiled_charsmap:
            steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
        if rules.remove_extra_whitespaces:
            steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
        if rules.escape_whitespaces:
            steps.append(normalizers.Replace(" ", SPACE))
        if rules.add_dummy_prefix:
            splits.append(pre_tokenizers.Metaspace(SPACE, "always" if legacy else "first", False))
            if legacy:
                steps.append(normalizers.Replace(Regex(rf"\A{SPACE}"), SPACE * 2))
        if user_defined:
            longest_first = map(re.escape, sorted(user_defined, key=len, reverse=True))
            splits.append(pre_tokenizers.Split(Regex("|".join(longest_first)), "isolated"))
        backend.normalizer = normalizers.Sequence(steps)
        backend.pre_tokenizer = pre_tokenizers.Sequence(splits)
        return backend


def _halves(piece: str, pieces: Mapping[str, Any]) -> list[tuple[str, str]]:
    pairs = ((piece[:cut], piece[cut:]) for cut in range(1, len(piece)))
    return [(left, right) for left, right in pairs if left in pieces and right in pieces]


def _replace(old: str, new: str) -> Parts:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _spaces_decoder(strips: bool) -> Parts:
    steps = [_replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if strips:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}


def _llama(settings: Config) -> Parts:
    prefixed = settings.get("add_prefix_space", bool, True)
    scheme = "always" if settings.get("legacy", bool, False) else "first"
    metaspace = {"type": "Metaspace", "replacement": SPACE, "split": False}
    return {
        "model": {"fuse_unk": True, "byte_fallback": True},
        "pre_tokenizer": metaspace | {"prepend_scheme": scheme if prefixed else "never"},
        "decoder": _spaces_decoder(prefixed),
    }


def _code_llama(settings: Config) -> Parts:
    return _llama(Config({"legacy": False}, settings.origin).over(settings))


def _gemma(settings: Config) -> Parts:
    unknown = settings.raw("unk_token")
    unknown = unknown.get("content") if isinstance(unknown, dict) else unknown
    return {
        "model": {"fuse_unk": True, "byte_fallback": True, "unk_token": unknown},
        "normalizer": _replace(" ", SPACE),
        "decoder": _spaces_decoder(False),
    }


def _gpt2(settings: Config) -> Parts:
    step = {"type": "ByteLevel", "trim_offsets": True, "use_regex": True}
    step["add_prefix_space"] = settings.get("add_prefix_space", bool, False)
    return {"pre_tokenizer": step, "decoder": step}


def _gpt_neox(settings: Config) -> Parts:
    return _gpt2(settings) | {"normalizer": {"type": "NFC"}}


def _qwen(letters: str) -> Callable[[Config], Parts]:
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_WHITESPACE}"
    )
    split = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "Isolated",
        "invert": False,
    }

    def parts(settings: Config) -> Parts:
        plain = _gpt_neox(settings)
        steps = [split, plain["pre_tokenizer"] | {"use_regex": False}]
        return plain | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}

    return parts


def _named(**tokens: str) -> dict[str, Any]:
    return {f"{role}_token": name for role, name in tokens.items()}


_END = "<|endoftext|>"
_LLAMA_TOKENS = _named(unk="<unk>", bos="<s>", eos="</s>")
_GPT2_TOKENS, _QWEN_TOKENS = (
    _named(unk=_END, bos=_END, eos=_END),
    _named(unk=_END, eos=_END, pad=_END),
)
_CODE_TOKENS = _named(
    prefix=f"{SPACE}<PRE>", middle=f"{SPACE}<MID>", suffix=f"{SPACE}<SUF>", eot=f"{SPACE}<EOT>"
)
CLASSES = {
    "LlamaTokenizer": TokenizerClass(_llama, _LLAMA_TOKENS, False),
    "CodeLlamaTokenizer": TokenizerClass(
        _code_llama, _LLAMA_TOKENS | _CODE_TOKENS | {"add_bos_token": True}, False
    ),
    "GemmaTokenizer": TokenizerClass(
        _gemma, _named(unk="<unk>", bos="<bos>", eos="<eos>", pad="<pad>", mask="<mask>"), False
    ),
    "GPT2Tokenizer": TokenizerClass(_gpt2, _GPT2_TOKENS, True),
    "GPTNeoXTokenizer": TokenizerClass(_gpt_neox, _GPT2_TOKENS | _named(pad="<|padding|>"), True),
    "Qwen2Tokenizer": TokenizerClass(_qwen(r"\p{L}"), _QWEN_TOKENS, True),
    "Qwen3_5Tokenizer": TokenizerClass(_qwen(r"\p{L}\p{M}"), _QWEN_TOKENS, True),
}
