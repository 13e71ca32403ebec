"""What `TextEncoder` and `CrossEncoder` share: an encoder, its tokenizer, and its batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

import lapilli as lp
from lapilli.models.batching import Batch, batches, halving, overlapped
from lapilli.models.bert import Bert, bert_name, read_architecture
from lapilli.models.files import Config, ModelFiles
from lapilli.models.modern_bert import ModernBert
from lapilli.models.sentence_settings import encoder_settings
from lapilli.models.tokenizer import Tokenizer, Tokens
from lapilli.models.weights import Weights, check_engine, storage_type

Item = TypeVar("Item")
_WINDOW = 4096  # texts that are tokenized and sorted by length together


class Backbone:
    """`weights` is there until its owner has loaded a head and let go of it."""

    def __init__(
        self, files: ModelFiles, folder: str, engine: lp.Engine | None, dtype: DTypeLike
    ) -> None:
        check_engine(engine)
        self.dtype, saved = storage_type(dtype), files.config(f"{folder}config.json")
        read_architecture(saved)  # another kind of model is refused before anything else is asked
        settings = encoder_settings(files, folder)
        changed = settings.section("config_kwargs").over(settings.section("config_args"), saved)
        self.config = Config(dict(changed.items()), saved.origin)
        self.shape = read_architecture(self.config)
        self.tokenize = Tokenizer(files, folder, self.shape.max_length, settings)
        self.engine = engine or lp.default_engine()
        self.weights = Weights(files, folder, self.engine, self.dtype, bert_name)
        modern = self.shape.kind == "modernbert"
        self.network: Callable[..., lp.Matrix] = (
            ModernBert(self.weights, self.shape, self.config)
            if modern
            else Bert(self.weights, self.shape)
        )

    def launch(
        self, program: Callable[..., lp.Matrix], ids: ArrayLike, mask: ArrayLike, *types: ArrayLike
    ) -> lp.Matrix:
        """`program(ids, mask, positions, types)` of one batch. All are [texts, length]."""
        keep, padding, positions = np.asarray(mask, bool), self.shape.padding_id, None
        if padding is not None:
            counted = keep & (np.asarray(ids) != padding)
            positions = self.engine.matrix(counted.cumsum(axis=1) * counted + padding)
        kinds = map(self.engine.matrix, types)
        return program(self.engine.matrix(ids), self.engine.matrix(keep), positions, *kinds)

    def run(
        self,
        program: Callable[..., lp.Matrix],
        items: Sequence[Item],
        tokenize: Callable[[Sequence[Item]], list[Tokens]],
        batch_size: int | None,
    ) -> Iterator[tuple[list[int], NDArray[Any]]]:
        """For each batch, the places of its items and their rows."""

        def prepared() -> Iterator[tuple[list[int], list[NDArray[Any]]]]:
            for start in range(0, len(items), _WINDOW):
                rows = tokenize(items[start : start + _WINDOW])
                for batch in batches(
                    [len(row.ids) for row in rows], self.tokenize.max_length, batch_size
                ):
                    yield [start + member for member in batch.members], _padded(rows, batch)

        def launch(*arrays: NDArray[Any]) -> lp.Matrix:
            return self.launch(program, *arrays)

        for members, rows in overlapped(prepared(), lambda arrays: halving(launch, arrays)):
            yield members, rows[: len(members)]


def _padded(rows: list[Tokens], batch: Batch) -> list[NDArray[Any]]:
    """Ids and a mask, and for pairs the tokens' types."""
    ids, types = np.zeros((2, batch.rows, batch.length), np.int32)
    mask = np.zeros(ids.shape, bool)
    mask[:, 0] = True  # a row of padding alone would pool to 0 / 0
    for row, member in enumerate(batch.members):
        own = row, slice(len(rows[member].ids))
        ids[own], mask[own], types[own] = rows[member].ids, True, rows[member].types or 0
    return [ids, mask] + [types] * (rows[0].types is not None)


def check_count(value: Any, verb: str, name: str) -> None:
    if value is not None and (not isinstance(value, int | np.integer) or value < 1):
        raise lp.ArgumentError(f"{verb}: {name} is {value!r}; expected a positive whole number")


def checked_texts(texts: Iterable[str], verb: str) -> list[str]:
    if isinstance(texts, bytes) or not isinstance(texts, Iterable):
        raise lp.DTypeError(f"{verb}: expected a list of texts, got {texts!r:.60}")
    listed = [texts] if isinstance(texts, str) else list(texts)
    for index, text in enumerate(listed):
        if not isinstance(text, str):
            raise lp.DTypeError(f"{verb}: item {index} is {text!r:.60}, which is not a str")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise lp.ArgumentError(
                f"{verb}: text {index} is not valid Unicode: it has the lone surrogate "
                f"{text[error.start]!r} at {error.start}; was it decoded in the wrong encoding?"
            ) from None
    return listed
