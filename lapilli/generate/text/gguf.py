"""A tokenizer from a GGUF file's metadata, which gives llama.cpp's ids and end tokens."""

import enum
import heapq
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from lapilli.base.errors import FormatError, UnsupportedError
from lapilli.generate.text import end_tokens, gguf_models
from lapilli.generate.text.chat import ChatTemplate
from lapilli.generate.text.generation_config import GenerationConfig, from_gguf_metadata
from lapilli.generate.text.gguf_models import PRE_TOKENIZERS, PreTokenizer
from lapilli.generate.text.tokenizer import Tokenizer
from lapilli.generate.text.vocabulary import (
    LITERAL,
    SPACE,
    Vocabulary,
    any_of,
    byte_level_bytes,
    fallback_byte,
)
from lapilli.io.config import Config

_PREFIX = "tokenizer.ggml."
_MODELS = ("gpt2", "llama", "gemma4")
_ENDING_ROLES = ("eos", "eot", "eom", *end_tokens.ENDING_FILL_ROLES)
_OLDER_ROLES = {"prefix": "fim_pre", "suffix": "fim_suf", "middle": "fim_mid"}
_TEMPLATE_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
_TEMPLATE_ROLES |= {"seperator": "sep", "cls": "cls", "mask": "mask"}  # GGUF spells it so
_ASCII_WHITESPACE = " \t\n\v\f\r"


class _Type(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def ids_only(origin: str) -> tuple[Tokenizer, GenerationConfig]:
    """Return the text side of a model that comes with no files for it."""
    return from_gguf(origin, {})


def from_gguf(origin: str, metadata: Mapping[str, Any]) -> tuple[Tokenizer, GenerationConfig]:
    """Return the tokenizer and the generation settings that a GGUF file holds."""
    whole = Config(dict(metadata), origin)
    keys = [key for key in metadata if key.startswith(_PREFIX)]
    config = Config({key.removeprefix(_PREFIX): metadata[key] for key in keys}, origin)
    generation_config = from_gguf_metadata(whole)
    if config.get("model", str, "none") in ("none", "no_vocab"):
        ends = [config.get(f"{role}_token_id", int, -1) for role in _ENDING_ROLES]
        return Tokenizer(origin, None, [end for end in ends if end >= 0]), generation_config
    vocabulary = _GgufVocabulary(config, whole.get("general.name", str, ""))
    source = whole.get("tokenizer.chat_template", str, "")
    tool_use = whole.get("tokenizer.chat_template.tool_use", str, "")
    template = ChatTemplate(origin, source, vocabulary.named_tokens, tool_use) if source else None
    tokenizer = Tokenizer(
        origin,
        vocabulary,
        vocabulary.ends,
        template,
        vocabulary.controls,
        prefixes_chats=True,
        named_tokens=vocabulary.named_tokens,
    )
    return tokenizer, generation_config


class _GgufVocabulary(Vocabulary):
    def __init__(self, config: Config, model_name: str) -> None:
        self._kind, pre = _kind(config)
        tokens = _texts(config, "tokens")
        self._tokens = [text or f"[EMPTY_{token}]" for token, text in enumerate(tokens)]
        self.size = len(tokens)
        ids = {text: token for token, text in enumerate(self._tokens)}
        self._types = _per_token(config, "token_type", self.size, _Type.NORMAL)
        self._model = _model(config, self._kind, pre, ids, self.size)

        roles = self._roles(config)
        self.named_tokens = {
            f"{name}_token": self._tokens[roles[role]]
            for role, name in _TEMPLATE_ROLES.items()
            if role in roles
        }
        self.ends, self.controls = self._correct_types(ids, roles)
        self.special = self._of_type(_Type.CONTROL, _Type.UNKNOWN, _Type.UNUSED)
        added = self._of_type(_Type.CONTROL, _Type.UNKNOWN, _Type.USER_DEFINED)
        self.added = {self._tokens[token]: token for token in added}
        self._added_pattern = re.compile(f"(?=({any_of(self.added)})(?!{LITERAL}))")
        # Phi-3's added tokens take the whitespace after them, and no key of GGUF says so.
        self._stripping: Collection[str] = ()
        if re.search("phi-?3", model_name.lower()):
            self._stripping = self.added.keys() - {"<unk>", "<s>", "<|endoftext|>"}

        def framing(role: str, wanted: bool) -> list[int]:
            if wanted and role not in roles:
                raise FormatError(f"{config.origin} is damaged: it has no {role}_token_id to add")
            return [roles[role]] if wanted else []

        add_bos = config.get("add_bos_token", bool, pre.add_bos) or self._kind == "gemma4"
        self.prefix = framing("bos", add_bos)
        self.suffix = framing("eos", config.get("add_eos_token", bool, False))
        self.strips_space = self._kind == "llama" and config.get("add_space_prefix", bool, True)

    def encode(self, text: str, controls: Collection[int] = ()) -> list[int]:
        ids = []
        for part in self._partition(text):
            if isinstance(part, int):
                ids.append(part)
                continue
            plain = part.replace(LITERAL, "")
            for token in self._model(" " + plain if self.strips_space else plain):
                if token in controls:  # merges have put its name together
                    ids += self.spelled_out(self._tokens[token])
                else:
                    ids.append(token)
        return ids

    def token_bytes(self, token: int) -> bytes:
        text, kind = self._tokens[token], self._types[token]
        if kind == _Type.BYTE:
            return fallback_byte(text) or b""
        if kind != _Type.NORMAL:
            return text.encode()
        if self._kind == "gpt2":
            return byte_level_bytes(text)
        return fallback_byte(text) or text.replace(SPACE, " ").encode()

    def _partition(self, text: str) -> list[str | int]:
        """Split a text into added tokens and the plain texts between them."""
        parts: list[str | int] = []
        place, previous = 0, ""
        for start, name in [*self._find_added(text), (len(text), "")]:
            plain = text[place:start]
            if previous in self._stripping:
                plain = plain.lstrip(_ASCII_WHITESPACE)
            if plain:
                parts.append(plain)
            if name:
                parts.append(self.added[name])
            place, previous = start + len(name), name
        return parts

    def _find_added(self, text: str) -> list[tuple[int, str]]:
        """Return where each added token starts. Where two overlap, the longer name wins."""
        candidates = [
            (-len(match[1].encode()), match.start(), match[1])
            for match in self._added_pattern.finditer(text)
        ]
        heapq.heapify(candidates)
        taken, chosen = bytearray(len(text)), []
        while candidates:
            _, start, name = heapq.heappop(candidates)
            conflict = taken.find(1, start, start + len(name))
            if conflict < 0:
                taken[start : start + len(name)] = b"\1" * len(name)
                chosen.append((start, name))
            elif shorter := self._added_pattern.match(text, start, conflict):
                heapq.heappush(candidates, (-len(shorter[1].encode()), start, shorter[1]))
        return sorted(chosen)

    def _of_type(self, *types: _Type) -> frozenset[int]:
        return frozenset(token for token, kind in enumerate(self._types) if kind in types)

    def _roles(self, config: Config) -> dict[str, int]:
        """Return the ids that the file names, or llama.cpp assumes. It skips those out of range."""
        roles = {"unknown": 0, "bos": 1, "eos": 2} if self._kind == "llama" else {}
        # llama.cpp assumes Falcon's end token. In other vocabularies, token 11 is a comma.
        if self._kind == "gpt2" and self._types[11:12] == [_Type.CONTROL]:
            roles = {"bos": 11, "eos": 11}
        for key in (*_TEMPLATE_ROLES, *_ENDING_ROLES, *end_tokens.FILL_ROLES, *_OLDER_ROLES):
            if 0 <= (token := config.get(f"{key}_token_id", int, -1)) < self.size:
                roles[_OLDER_ROLES.get(key, key)] = token
        return {role: token for role, token in roles.items() if token < self.size}

    def _correct_types(
        self, ids: Mapping[str, int], roles: Mapping[str, int]
    ) -> tuple[set[int], set[int]]:
        """Retype the tokens that llama.cpp knows by name; return the end and the control tokens."""
        start = self.named_tokens.get("bos_token", "")
        ends = end_tokens.ends_by_name(ids, self._of_type(_Type.CONTROL), start)
        fills = end_tokens.fill_tokens_by_name(ids)
        for token in ends | {token for role, token in fills.items() if role not in roles}:
            self._types[token] = _Type.CONTROL
        ends |= {token for role, token in {**fills, **roles}.items() if role in _ENDING_ROLES}
        shown = {ids[name] for name in end_tokens.HARMONY_MARKERS if name in ids}
        if "<|end|>" in ids and end_tokens.end_continues(ids):
            shown.add(ids["<|end|>"])
            ends.discard(ids["<|end|>"])
        for token in shown:
            self._types[token] = _Type.USER_DEFINED
        return ends, shown


def _kind(config: Config) -> tuple[str, PreTokenizer]:
    kind, name = config.get("model", str), config.get("pre", str, "") or "default"
    if kind not in _MODELS:
        raise UnsupportedError(
            f"{config.origin}: the tokenizer {kind!r:.60} is not supported; Lapilli has "
            f"{', '.join(_MODELS)}"
        )
    if kind == "llama":
        return kind, PreTokenizer((), add_bos=True)
    if (scheme := config.get("metaspace.prepend_scheme", str, "never")) != "never":
        raise UnsupportedError(
            f"{config.origin}: {_PREFIX}metaspace.prepend_scheme = {scheme!r:.60} is not supported"
        )
    if "gemma4" in (kind, name):
        return "gemma4", PreTokenizer(())
    if name not in PRE_TOKENIZERS:
        raise UnsupportedError(
            f"{config.origin}: the pre-tokenizer {name!r:.60} is not supported; Lapilli has "
            f"{', '.join(sorted(PRE_TOKENIZERS))}"
        )
    return kind, PRE_TOKENIZERS[name]


def _model(
    config: Config, kind: str, pre: PreTokenizer, ids: Mapping[str, int], size: int
) -> gguf_models.Model:
    if kind == "llama":
        return gguf_models.SentencePiece(ids, _per_token(config, "scores", size, 0))
    if kind == "gemma4":
        return gguf_models.line_bpe(ids, _texts(config, "merges"))
    return gguf_models.byte_level_bpe(ids, _texts(config, "merges"), pre)


def _texts(config: Config, key: str) -> list[str]:
    values = config.get(key, list)
    if not all(isinstance(value, str) for value in values):
        raise FormatError(f"{config.origin} is damaged: its {key} are not texts")
    return values


def _per_token(config: Config, key: str, count: int, default: int) -> list[Any]:
    if config.raw(key) is None:
        return [default] * count
    values = config.get(key, np.ndarray)
    if len(values) < count:
        raise FormatError(f"{config.origin} is damaged: {count} tokens have {len(values)} of {key}")
    return list(values[:count].tolist())
