"""A tokenizer from a folder as transformers saves it, which gives `AutoTokenizer`'s ids."""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lapilli.base.errors import FormatError, LapilliError, UnsupportedError
from lapilli.base.extras import needs
from lapilli.generate.text import end_tokens, tokenizer_classes
from lapilli.generate.text.chat import ChatTemplate
from lapilli.generate.text.generation_config import GenerationConfig, from_json, token_ids
from lapilli.generate.text.tokenizer import Tokenizer
from lapilli.generate.text.tokenizer_classes import CLASSES, GENERIC, ClassRule, SentencePieceFile
from lapilli.generate.text.vocabulary import (
    LITERAL,
    SPACE,
    Vocabulary,
    byte_level_bytes,
    fallback_byte,
)
from lapilli.io.config import Config, damaged, read_json

Find = Callable[[str], Path | None]
# transformers adds those that a vocabulary lacks in this order.
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# The library takes no lone surrogate, so `LITERAL` reaches it as a noncharacter, and a text's own
# noncharacters are escaped. The normalizer, which runs after the added tokens have been found,
# undoes these in this order.
_BREAK = "\ufdd1"
_ESCAPES = {LITERAL: _BREAK, _BREAK: "\ufdd0\ufdd3", "\ufdd0": "\ufdd0\ufdd2"}


def from_folder(origin: str, find: Find, rule: ClassRule) -> tuple[Tokenizer, GenerationConfig]:
    """Return the tokenizer and the generation settings in the files that `find` gives by name."""
    folder = _Folder(origin, find)
    outer = folder.config("config.json")
    model = outer.over(outer.section("text_config"))
    generation = folder.config("generation_config.json")
    ends = set(token_ids(generation.over(model), "eos_token_id"))
    generation_config = from_json(generation if generation.keys() else model, ends)

    settings = folder.settings()
    loaded = folder.backend(settings, model, rule)
    if loaded is None:
        return Tokenizer(origin, None, ends), generation_config
    backend, settings = loaded
    named = {role: _content(token, settings) for role, token in _named_tokens(settings).items()}
    vocabulary = _FolderVocabulary(backend, settings, named)

    added = vocabulary.added
    ends |= end_tokens.ends_by_name(added, vocabulary.special, named.get("bos_token", ""))
    fills = end_tokens.fill_tokens_by_name(added)
    ends |= {fills[role] for role in end_tokens.ENDING_FILL_ROLES if role in fills}
    if "eos_token" in named:
        ends.add(added[named["eos_token"]])
    declared = settings.get("chat_control_tokens", list, [])
    controls = [token for name, token in added.items() if name in declared]
    source, tool_use = (folder.chat_template(settings, name) for name in ("default", "tool_use"))
    template = ChatTemplate(origin, source, named, tool_use) if source else None
    tokenizer = Tokenizer(origin, vocabulary, ends, template, controls, named_tokens=named)
    return tokenizer, generation_config


class _Folder:
    def __init__(self, origin: str, find: Find) -> None:
        self._origin, self._find = origin, find

    def config(self, name: str) -> Config:
        path = self._find(name)
        return Config({} if path is None else read_json(path), f"{self._origin}: {name}")

    def settings(self) -> Config:
        """Return tokenizer_config.json, with what older models keep in special_tokens_map.json."""
        config = self.config("tokenizer_config.json")
        if config.raw("fast_tokenizer_files"):
            raise UnsupportedError(f"{config.origin}: fast_tokenizer_files is not supported")
        values = dict(config.items())
        if not values.get("extra_special_tokens"):
            values["extra_special_tokens"] = values.pop("additional_special_tokens", None)
        if "added_tokens_decoder" not in values:
            older = dict(self.config("special_tokens_map.json").items())
            extra = older.pop("extra_special_tokens", None) or older.get(
                "additional_special_tokens"
            )
            values |= older
            values["extra_special_tokens"] = values["extra_special_tokens"] or extra
        return Config(values, config.origin)

    def chat_template(self, settings: Config, name: str) -> str:
        """Return the template of this name, or "" if the model has none."""
        is_default = name == "default"
        if is_default and (path := self._find("chat_template.jinja")):
            with _reading(path, "a text in UTF-8"):
                return path.read_text("utf-8-sig")
        saved = settings.raw("chat_template")
        if isinstance(saved, list):
            entries = [Config(entry, settings.origin) for entry in saved]
            saved = {entry.get("name", str): entry.raw("template") for entry in entries}
        if isinstance(saved, dict):
            return Config(saved, settings.origin).get(name, str, "")
        return settings.get("chat_template", str, "") if is_default else ""

    def backend(
        self, settings: Config, model: Config, rule: ClassRule
    ) -> tuple[Any, Config] | None:
        """Return a `tokenizers.Tokenizer` with all its added tokens, and its whole settings."""
        with needs("models"):
            import tokenizers
        listed = _added_tokens(settings, self.config)
        if path := self._find("tokenizer.json"):
            saved = Config(read_json(path), str(path))
            steps = json.dumps([saved.raw("pre_tokenizer"), saved.raw("decoder")])
            name = tokenizer_classes.class_name(settings, model, rule, '"ByteLevel"' in steps)
            # Beside this file, transformers leaves it to the post-processor to add tokens.
            settings = _with_defaults(settings, name, "add_bos_token", "add_eos_token")
            with _reading(path, "a tokenizer"):
                if settings.raw("added_tokens_decoder") is None:
                    listed |= {token["id"]: token for token in saved.get("added_tokens", list, [])}
                if name == GENERIC:
                    backend = tokenizers.Tokenizer.from_file(str(path))
                else:
                    parts = CLASSES[name].parts(settings)
                    if name != "GPTNeoXTokenizer" and settings.raw("add_bos_token") is None:
                        parts["post_processor"] = saved.raw("post_processor")
                    bpe = saved.get("model", dict)
                    backend = tokenizer_classes.built(parts, bpe["vocab"], bpe.get("merges", []))
        elif path := self._find("tokenizer.model"):
            name = tokenizer_classes.class_name(settings, model, rule, is_byte_level=False)
            with _reading(path, "a SentencePiece model"):
                backend, settings = _from_sentencepiece(path, name, settings, listed)
        elif (path := self._find("vocab.json")) and (merges := self._find("merges.txt")):
            name = tokenizer_classes.class_name(settings, model, rule, is_byte_level=True)
            if name == GENERIC:
                raise UnsupportedError(f"{settings.origin}: vocab.json needs a tokenizer_class")
            settings = _with_defaults(settings, name)
            with _reading(path, "a vocabulary that suits merges.txt"):
                files = tokenizers.models.BPE.read_file(str(path), str(merges))
                backend = tokenizer_classes.built(CLASSES[name].parts(settings), *files)
        else:
            return None
        _add_tokens(backend, listed, settings)
        if name == "Qwen2Tokenizer":  # it adds its special tokens again, without their flags
            backend.add_special_tokens(sorted(_special_names(settings)))
        if rule.takes_mistral_regex and settings.raw("fix_mistral_regex") is True:
            tokenizer_classes.fix_mistral_regex(backend)
        return backend, settings


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (LapilliError, OSError):
        raise
    except Exception as error:  # the tokenizers package raises nothing narrower
        raise damaged(path, kind, error) from None


def _with_defaults(settings: Config, name: str, *ignored: str) -> Config:
    defaults = CLASSES[name].defaults if name in CLASSES else {}
    values = {key: value for key, value in settings.items() if key not in ignored}
    return Config({**defaults, **values}, settings.origin)


def _from_sentencepiece(
    path: Path, name: str, settings: Config, listed: dict[int, Any]
) -> tuple[Any, Config]:
    file = SentencePieceFile(path)
    values = dict(_with_defaults(settings, name).items())
    if not values["extra_special_tokens"]:
        values["extra_special_tokens"] = file.added_tokens(user_defined=name != GENERIC)
    if name != GENERIC:
        settings = Config(values, settings.origin)
        parts = CLASSES[name].parts(settings)
        return tokenizer_classes.built(parts, file.vocab, file.merges_by_id()), settings
    for token in listed.values():
        token["normalized"] = False
    renamed = {token: _content(entry, settings) for token, entry in listed.items()}
    backend = file.generic_tokenizer(renamed, settings.get("legacy", bool, True))
    return backend, Config(file.named_tokens() | values, settings.origin)


def _content(token: Any, settings: Config) -> str:
    """Return the text of a token, which the files give alone or with its flags."""
    content = token.get("content") if isinstance(token, dict) else token
    if not isinstance(content, str):
        raise FormatError(f"{settings.origin}: expected a token, got {token!r:.80}")
    return content


def _named_tokens(settings: Config) -> dict[str, Any]:
    """Return the tokens that a template knows by name, such as `bos_token` or `image_token`."""
    named = {role: settings.raw(role) for role in _ROLES}
    for key, value in settings.items():
        if key.endswith("_token") and isinstance(value, str | dict):
            named[key] = value
    if isinstance(extra := settings.raw("extra_special_tokens"), dict):
        named |= extra
    return {role: token for role, token in named.items() if token}


def _unnamed_tokens(settings: Config) -> list[Any]:
    extra = settings.raw("extra_special_tokens")
    return extra if isinstance(extra, list) else []


def _special_names(settings: Config) -> set[str]:
    tokens = [*_named_tokens(settings).values(), *_unnamed_tokens(settings)]
    return {_content(token, settings) for token in tokens}


def _added_tokens(settings: Config, read: Callable[[str], Config]) -> dict[int, Any]:
    """Return the tokens by id that tokenizer_config.json adds, or else added_tokens.json."""
    if settings.raw("added_tokens_decoder") is not None:
        entries = settings.section("added_tokens_decoder")
        return {int(key): entries.get(key, dict) for key, _ in entries.items() if key.isdecimal()}
    older, special = read("added_tokens.json"), _special_names(settings)
    return {
        older.get(name, int): {"content": name, "special": name in special}
        for name, _ in older.items()
    }


def _add_tokens(backend: Any, listed: dict[int, Any], settings: Config) -> None:
    """Add the listed tokens in the order of their ids, and then any special ones still missing."""
    from tokenizers import AddedToken

    def added_token(token: Any, **overrides: bool) -> Any:
        entry = token if isinstance(token, dict) else {"special": True}
        flags = {flag: bool(entry[flag]) for flag in _FLAGS if flag in entry} | overrides
        flags.setdefault("normalized", not flags.get("special"))
        return AddedToken(_content(token, settings), **flags)

    named = _named_tokens(settings).values()
    names = {_content(token, settings) for token in named}
    tokens = [
        added_token(token, special=True)
        if _content(token, settings) in names
        else added_token(token)
        for _, token in sorted(listed.items())
    ]
    known = {token.content for token in (*tokens, *backend.get_added_tokens_decoder().values())}
    missing = [added_token(token, special=True) for token in named]
    missing += map(added_token, _unnamed_tokens(settings))
    backend.add_tokens(tokens + [token for token in missing if token.content not in known])


class _FolderVocabulary(Vocabulary):
    def __init__(self, backend: Any, settings: Config, named: dict[str, str]) -> None:
        from tokenizers import normalizers

        self._backend = backend
        self._names: dict[int, str] = {
            token: each.content for token, each in backend.get_added_tokens_decoder().items()
        }
        self.added = {name: token for token, name in self._names.items()}
        self.special = frozenset(
            token for token, each in backend.get_added_tokens_decoder().items() if each.special
        )
        self.size = max(backend.get_vocab().values(), default=-1) + 1
        self._unknown = self.added.get(named.get("unk_token", ""))
        # tokenizer.json keeps whatever padding and truncation it was last used with.
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = settings.get("split_special_tokens", bool, False)
        self.prefix, self.suffix = self._framing(settings, named)

        decoding = json.dumps(json.loads(backend.decoder.__getstate__()) if backend.decoder else {})
        self._is_byte_level = '"ByteLevel"' in decoding
        self._falls_back = '"ByteFallback"' in decoding
        self.strips_space = self._decoded(f"{SPACE}a") != self._decoded("a", f"{SPACE}a")[1:]
        unescapes = [
            normalizers.Replace(escaped, "" if plain == LITERAL else plain)
            for plain, escaped in _ESCAPES.items()
        ]
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence(unescapes + own)

    def encode(self, text: str, controls: Collection[int] = ()) -> list[int]:
        for plain, escaped in reversed(_ESCAPES.items()):
            text = text.replace(plain, escaped)
        try:  # unlike `encode`, `encode_batch` lets other threads run meanwhile
            (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
        except Exception as error:  # the package raises nothing narrower
            if type(error) is not Exception:
                raise
            raise FormatError(f"the model's tokenizer failed on this text: {error}") from None
        if not controls:
            return list(encoding.ids)
        ids: list[int] = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            ids += self._unless_forged(token, text, start, end) if token in controls else [token]
        return ids

    def token_bytes(self, token: int) -> bytes:
        piece = self._backend.id_to_token(token) or ""
        if token in self.special or (self._is_byte_level and token in self._names):
            return self._names[token].encode()
        if self._is_byte_level:
            return byte_level_bytes(piece)
        byte = fallback_byte(piece) if self._falls_back else None
        return byte or self._decoded("a", piece)[1:].encode()

    def _decoded(self, *pieces: str) -> str:
        decoder = self._backend.decoder
        return str(decoder.decode(list(pieces))) if decoder else " ".join(pieces)

    def _unless_forged(self, token: int, text: str, start: int, end: int) -> list[int]:
        """Spell out a control token that the normalizer or the merges made of other text."""
        name, source = self._names[token], text[start:end]
        if name in source and not text.startswith(name + _BREAK, start):
            return [token]
        plain = source.replace(_BREAK, "")
        return [token] if token == self._unknown and name not in plain else self.spelled_out(plain)

    def _framing(self, settings: Config, named: dict[str, str]) -> tuple[list[int], list[int]]:
        """Return the ids that go before and after a text."""
        from tokenizers import Tokenizer, models

        processor = self._backend.post_processor
        if processor is None:
            before, after = (
                [self.added[named[f"{role}_token"]]]
                if settings.get(f"add_{role}_token", bool, False) and f"{role}_token" in named
                else []
                for role in ("bos", "eos")
            )
            return before, after
        probe = Tokenizer(models.WordLevel({"a": 0}, "a"))
        probe.post_processor = processor
        framed = probe.encode("a")
        middle = framed.special_tokens_mask.index(0)
        self._backend.post_processor = None  # it would also trim the offsets
        return framed.ids[:middle], framed.ids[middle + 1 :]
