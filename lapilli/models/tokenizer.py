"""Texts to token ids as transformers makes them, cut to the model's length."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import lapilli as lp
from lapilli.base.extras import needs
from lapilli.io.config import Config, damaged
from lapilli.models.files import ModelFiles

_CHARACTERS_PER_TOKEN = 16  # several times what prose has
_SURPLUS = 128  # tokens; a cut through a word changes none that is this far from it
_SPECIALS = ("unk_token", "sep_token", "cls_token", "pad_token", "mask_token")
_WORDPIECE = ("BertTokenizer", "DistilBertTokenizer", "MPNetTokenizer")
_GENERIC = ("PreTrainedTokenizer", "TokenizersBackend")  # they take tokenizer.json as it is
_CLASSES = (*_WORDPIECE, *_GENERIC, "RobertaTokenizer", "XLMRobertaTokenizer")
_HONOURED = (
    "added_tokens_decoder add_prefix_space do_lower_case max_len model_max_length strip_accents "
    "split_special_tokens tokenize_chinese_chars tokenizer_class truncation_side model_input_names "
    f"additional_special_tokens extra_special_tokens {' '.join(_SPECIALS)}"
)
# For decoding, for one call long ago, or of where the tokenizer came from.
_HARMLESS = (
    "backend bos_token chat_template clean_up_tokenization_spaces eos_token errors "
    "full_tokenizer_file spaces_between_special_tokens use_default_system_prompt "
    "is_local local_files_only max_length name_or_path pad_to_multiple_of pad_token_type_id "
    "padding_side processor_class special_tokens_map_file stride tokenizer_file trim_offsets "
    "truncation truncation_strategy use_fast vocab_file merges_file trust_remote_code"
)


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int] | None = None


class Tokenizer:
    """`settings` are sentence-transformers' own, which overrule the tokenizer's."""

    def __init__(self, files: ModelFiles, folder: str, positions: int, settings: Config) -> None:
        saved = files.optional_config(f"{folder}tokenizer_config.json")
        given = settings.section("processor_kwargs").over(settings.section("tokenizer_args"))
        config = Config(dict(given.over(saved).items()), saved.origin)
        config.refuse_unknown(f"{_HONOURED} {_HARMLESS}", {"do_basic_tokenize": True})
        length = config.get(
            "model_max_length", float, config.get("max_len", float, float(positions))
        )
        if settings.raw("max_seq_length") is not None and given.raw("model_max_length") is None:
            length = settings.count("max_seq_length")
        self.max_length = int(min(length, positions))  # a length may be 1e30
        self._backend = _load(files, folder, config, settings.get("do_lower_case", bool, False))
        if self.max_length <= self._backend.num_special_tokens_to_add(False):
            raise lp.FormatError(f"{files.name}: a length of {self.max_length} holds no text")
        self._from_end = config.get("truncation_side", str, "right") == "left"
        self._types = "token_type_ids" in config.get("model_input_names", list, ["token_type_ids"])
        # tokenizer.json keeps whatever padding and truncation it was last used with.
        self._backend.no_padding()
        self._backend.enable_truncation(
            self.max_length, direction="left" if self._from_end else "right"
        )

    def __call__(self, texts: Sequence[str]) -> list[Tokens]:
        found = self._backend.encode_batch([self._enough_of(text) for text in texts])
        return [Tokens(each.ids) for each in found]

    def pairs(self, pairs: Sequence[tuple[str, str]]) -> list[Tokens]:
        found = self._backend.encode_batch([tuple(map(self._enough_of, pair)) for pair in pairs])
        return [Tokens(each.ids, each.type_ids if self._types else None) for each in found]

    def lengths(self, texts: Sequence[str]) -> list[int | None]:
        """In tokens, or None for a text that would be cut."""
        found = self._backend.encode_batch([self._enough_of(text) for text in texts])
        return [None if each.overflowing else len(each.ids) for each in found]

    def pair_length(self, first: str, second: str) -> int | None:
        """Count a pair's tokens, or return None if it would be cut."""
        (found,) = self._backend.encode_batch([(self._enough_of(first), self._enough_of(second))])
        return None if found.overflowing else len(found.ids)

    def opening_length(self, prompt: str) -> int:
        """The tokens that a prompt puts before a text, the start token among them."""
        found = self._backend.encode(prompt)
        return len(found.ids) - sum(found.special_tokens_mask[-1:])

    def _enough_of(self, text: str) -> str:
        """As much as fills the length: the library cuts only after tokenizing it all."""
        count = (self.max_length + _SURPLUS) * _CHARACTERS_PER_TOKEN
        while count < len(text):
            part = text[-count:] if self._from_end else text[:count]
            found = self._backend.encode(part, add_special_tokens=False)
            if sum(len(more.ids) for more in found.overflowing) >= _SURPLUS:
                return part
            count *= 4
        return text


def _load(files: ModelFiles, folder: str, config: Config, lowers: bool) -> Any:
    with needs("models"):
        import tokenizers
    kind, steps = (
        config.get("tokenizer_class", str, _WORDPIECE[0]).removesuffix("Fast"),
        tokenizers.normalizers,
    )
    if kind not in _CLASSES:
        raise lp.UnsupportedError(f"{config.origin}: the tokenizer {kind} is not supported")
    if path := files.find(f"{folder}tokenizer.json"):
        try:
            backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise damaged(path, "a tokenizer", error) from None
        added = {}
    else:
        config = config.over(files.optional_config(f"{folder}special_tokens_map.json"))
        backend = _wordpiece(tokenizers, files, folder, config)
        listed = files.optional_config(f"{folder}added_tokens.json")
        added = {listed.get(text, int): {"content": text} for text, _ in listed.items()}
    if kind not in _GENERIC:
        _adjust(tokenizers, backend, config)
    entries = config.section("added_tokens_decoder")
    added |= {int(key): entries.get(key, dict) for key, _ in entries.items() if key.isdecimal()}
    _add_tokens(tokenizers, backend, added, config)
    if config.get("split_special_tokens", bool, False):
        backend.encode_special_tokens = True
    if lowers:  # after the special tokens have been found
        backend.normalizer = steps.Sequence(
            [steps.Lowercase(), *filter(None, [backend.normalizer])]
        )
    return backend


def _text(token: Any) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)


def _wordpiece(tokenizers: Any, files: ModelFiles, folder: str, config: Config) -> Any:
    path = files.require(f"{folder}vocab.txt", " and no tokenizer.json")
    specials = {key: _text(config.raw(key)) for key in _SPECIALS if config.raw(key)}
    try:
        built = tokenizers.BertWordPieceTokenizer(str(path), **specials)
        return tokenizers.Tokenizer.from_str(built.to_str())
    except Exception as error:
        raise damaged(path, "a WordPiece vocabulary", error) from None


def _adjust(tokenizers: Any, backend: Any, config: Config) -> None:
    """Where tokenizer_config.json and tokenizer.json disagree, transformers goes by the first."""
    normalizer, splitter = backend.normalizer, backend.pre_tokenizer
    if isinstance(normalizer, tokenizers.normalizers.BertNormalizer):
        backend.normalizer = tokenizers.normalizers.BertNormalizer(
            normalizer.clean_text,
            config.get("tokenize_chinese_chars", bool, normalizer.handle_chinese_chars),
            None if config.raw("strip_accents") is None else config.get("strip_accents", bool),
            config.get("do_lower_case", bool, normalizer.lowercase),
        )
    if isinstance(splitter, tokenizers.pre_tokenizers.ByteLevel):
        splitter.add_prefix_space = config.get("add_prefix_space", bool, splitter.add_prefix_space)


def _add_tokens(tokenizers: Any, backend: Any, added: dict[int, Any], config: Config) -> None:
    lists = (config.raw(f"{kind}_special_tokens") for kind in ("additional", "extra"))
    specials = [_text(token) for each in lists if isinstance(each, list) for token in each]
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    for number, entry in sorted(added.items()):
        text = _text(entry)
        if text not in known:
            special = bool(entry.get("special", text in specials))
            flags = {
                k: bool(entry[k])
                for k in ("lstrip", "rstrip", "single_word", "normalized")
                if k in entry
            }
            token = tokenizers.AddedToken(text, **{"normalized": not special, **flags})
            (backend.add_special_tokens if special else backend.add_tokens)([token])
        if backend.token_to_id(text) != number:
            raise lp.FormatError(
                f"{config.origin}: the added token {text!r} should have the id {number}, but the "
                f"vocabulary gives it {backend.token_to_id(text)}"
            )
    backend.add_special_tokens(
        [t for t in specials if t not in known and backend.token_to_id(t) is not None]
    )
