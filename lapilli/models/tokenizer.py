"""Texts to token ids, cut to the model's length."""

from collections.abc import Sequence
from typing import Any

import lapilli as lp
from lapilli.base.extras import needs
from lapilli.models.files import ModelFiles, damaged

_CHARACTERS_PER_TOKEN = 16  # several times what prose has


class Tokenizer:
    def __init__(self, files: ModelFiles, folder: str, positions: int) -> None:
        settings = files.optional_config(f"{folder}sentence_bert_config.json")
        if settings.raw("max_seq_length") is None:
            config = files.optional_config(f"{folder}tokenizer_config.json")
            length = config.get("model_max_length", float, float(positions))  # may be 1e30
        else:
            length = settings.count("max_seq_length")
        self.max_length = int(min(length, positions))
        self._lowers = settings.get("do_lower_case", bool, False)
        self._backend = _load(files, folder)
        if self.max_length <= self._backend.num_special_tokens_to_add(False):
            raise lp.FormatError(f"{files.name}: a length of {self.max_length} holds no text")
        # tokenizer.json keeps whatever padding and truncation it was last used with.
        self._backend.no_padding()
        self._backend.enable_truncation(self.max_length)

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        if self._lowers:
            texts = [text.lower() for text in texts]
        openings = [self._opening(text) for text in texts]
        rows: list[list[int]] = [found.ids for found in self._backend.encode_batch(openings)]
        for index, (text, opening) in enumerate(zip(texts, openings, strict=True)):
            if len(opening) < len(text) and len(rows[index]) < self.max_length:
                rows[index] = self._backend.encode(text).ids
        return rows

    def _opening(self, text: str) -> str:
        """Whole words that probably fill the length: the library cuts only after tokenizing."""
        end = text.find(" ", self.max_length * _CHARACTERS_PER_TOKEN)
        return text if end < 0 else text[:end]


def _load(files: ModelFiles, folder: str) -> Any:
    with needs("models"):
        import tokenizers
    path = files.find(f"{folder}tokenizer.json")
    if path is not None:
        try:
            return tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise damaged(path, "a tokenizer", error) from None
    path = files.require(f"{folder}vocab.txt", " and no tokenizer.json")
    config = files.optional_config(f"{folder}tokenizer_config.json")
    options = {
        "lowercase": config.get("do_lower_case", bool, True),
        "handle_chinese_chars": config.get("tokenize_chinese_chars", bool, True),
        "strip_accents": config.raw("strip_accents"),
    }
    try:
        return tokenizers.BertWordPieceTokenizer(str(path), **options)
    except Exception as error:
        raise damaged(path, "a WordPiece vocabulary", error) from None
