"""`TextEncoder`: texts to vectors, with a sentence-transformers model."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

import lapilli as lp
from lapilli.models.batching import Batch, batches, overlapped
from lapilli.models.bert import Bert, bert_name, read_architecture
from lapilli.models.files import ModelFiles
from lapilli.models.progress import progress_bar
from lapilli.models.sentence_modules import Head, Modules, read_modules
from lapilli.models.tokenizer import Tokenizer
from lapilli.models.weights import Weights, check_engine, storage_type

Vectors = NDArray[np.float32]
_WINDOW = 4096  # texts that are tokenized and sorted by length together


class TextEncoder:
    """A BERT-family model with its own tokenizer, pooling, normalisation and maximum length.

    encoder = TextEncoder.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    vectors = encoder.encode(["A cat sleeps.", "Markets fell."])
    """

    engine: lp.Engine
    dimension: int
    max_length: int

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        engine: lp.Engine | None = None,
        dtype: DTypeLike = "float32",
    ) -> "TextEncoder":
        """Load a model from a folder or the Hugging Face Hub. `dtype` is the storage's type."""
        return cls(ModelFiles(name_or_folder), engine, dtype)

    def __init__(self, files: ModelFiles, engine: lp.Engine | None, dtype: DTypeLike) -> None:
        if not isinstance(files, ModelFiles):
            raise lp.DTypeError("TextEncoder: load one with TextEncoder.from_pretrained(...)")
        check_engine(engine)
        stored = storage_type(dtype)
        modules = read_modules(files)
        folder = modules.encoder_folder
        shape = read_architecture(files.config(f"{folder}config.json"))
        self._prompt = _default_prompt(files, modules)
        self._tokenize = Tokenizer(files, folder, shape.max_length)
        self._padding_id = shape.padding_id
        self.max_length = self._tokenize.max_length
        self.engine = engine or lp.default_engine()
        bert = Bert(Weights(files, folder, self.engine, stored, bert_name), shape)
        head = Head(files, modules, self.engine, stored, shape.width, shape.max_length)
        self.dimension = head.dimension

        def embed(ids: lp.Matrix, mask: lp.Matrix, positions: lp.Matrix | None) -> lp.Matrix:
            return head(bert(ids, mask, positions), mask)

        self._embed: Callable[..., lp.Matrix] = lp.capture(embed)

    def encode(self, texts: Iterable[str], *, progress: bool | None = None) -> Vectors:
        """One float32 row per text, in their order. Texts are cut at `max_length` tokens.

        Long work shows its progress on standard error: by default, only if that is a terminal.
        """
        listed = _checked(texts)
        with progress_bar("texts", len(listed), progress) as bar:
            return self._encode(listed, bar.update)

    def _encode(self, texts: Sequence[str], advance: Callable[[int], object]) -> Vectors:
        vectors = np.empty((len(texts), self.dimension), np.float32)
        for members, batch in overlapped(self._prepared(texts), lambda pair: self._launch(*pair)):
            vectors[members] = batch[: len(members)]
            advance(len(members))
        return vectors

    def _prepared(
        self, texts: Sequence[str]
    ) -> Iterator[tuple[list[int], tuple[ArrayLike, ArrayLike]]]:
        for start in range(0, len(texts), _WINDOW):
            rows = self._tokenize([self._prompt + text for text in texts[start : start + _WINDOW]])
            for batch in batches([len(row) for row in rows], self.max_length):
                yield [start + member for member in batch.members], _pad(rows, batch)

    def _launch(self, ids: ArrayLike, mask: ArrayLike) -> lp.Matrix:
        """Embeddings of one batch, from token ids and a mask that are both [texts, length]."""
        keep = np.asarray(mask, bool)
        positions = None
        if self._padding_id is not None:
            counted = keep & (np.asarray(ids) != self._padding_id)
            positions = self.engine.matrix(counted.cumsum(axis=1) * counted + self._padding_id)
        return self._embed(self.engine.matrix(ids), self.engine.matrix(keep), positions)


# The inner API. These are functions so that the class has no public name besides the documented.


def encode_counting(
    encoder: TextEncoder, texts: Sequence[str], advance: Callable[[int], object]
) -> Vectors:
    """`advance` is told the number of texts in each finished batch."""
    return encoder._encode(texts, advance)  # noqa: SLF001


def embed_tokens(encoder: TextEncoder, ids: ArrayLike, mask: ArrayLike) -> Vectors:
    return encoder._launch(ids, mask).numpy()  # noqa: SLF001


def _default_prompt(files: ModelFiles, modules: Modules) -> str:
    config = files.optional_config("config_sentence_transformers.json")
    name = config.get("default_prompt_name", str, "")
    prompt = config.section("prompts").get(name, str) if name else ""
    if prompt and not modules.pools_prompt:
        raise lp.UnsupportedError(
            f"{files.name} leaves its default prompt out of the pooling, which TextEncoder cannot"
        )
    return prompt


def _checked(texts: Iterable[str]) -> list[str]:
    if isinstance(texts, bytes) or not isinstance(texts, Iterable):
        raise lp.DTypeError(f"encode: expected a list of texts, got {texts!r:.60}")
    listed = [texts] if isinstance(texts, str) else list(texts)
    for index, text in enumerate(listed):
        if not isinstance(text, str):
            raise lp.DTypeError(f"encode: item {index} is {text!r:.60}, which is not a str")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise lp.ArgumentError(
                f"encode: text {index} is not valid Unicode: it has the lone surrogate "
                f"{text[error.start]!r} at {error.start}; was it decoded in the wrong encoding?"
            ) from None
    return listed


def _pad(rows: list[list[int]], batch: Batch) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
    ids = np.zeros((batch.rows, batch.length), np.int32)
    mask = np.zeros(ids.shape, bool)
    mask[:, 0] = True  # a row of padding alone would pool to 0 / 0
    for row, member in enumerate(batch.members):
        ids[row, : len(rows[member])] = rows[member]
        mask[row, : len(rows[member])] = True
    return ids, mask
