"""What `TextEncoder` and `CrossEncoder` share: an encoder, its tokenizer, and its batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

import lapilli as lp
from lapilli.io.config import Config
from lapilli.models import registry
from lapilli.models.adapters import PEFT_CONFIG
from lapilli.models.batching import Batch, batches, halving, overlapped
from lapilli.models.encoder import Encoder, EncoderConfig
from lapilli.models.files import REFUSED_KEYS, ModelFiles
from lapilli.models.placement import Precision, fill, storage_type, without_unused
from lapilli.models.sentence_modules import encoder_settings
from lapilli.models.tokenizer import Tokenizer, Tokens

Item = TypeVar("Item")
_WINDOW = 4096  # texts that are tokenized and sorted by length together


class Backbone:
    """An encoder, and with `classifies` its head for sequence classification."""

    def __init__(
        self,
        files: ModelFiles,
        folder: str,
        engine: lp.Engine | None,
        dtype: DTypeLike,
        *,
        classifies: bool = False,
    ) -> None:
        self.precision, saved = Precision(storage_type(dtype)), files.config(f"{folder}config.json")
        _read_config(saved)  # another kind of model is refused before anything else is asked
        settings = encoder_settings(files, folder)
        changed = settings.section("config_kwargs").over(settings.section("config_args"), saved)
        self.config = Config(dict(changed.items()), saved.origin)
        family, config = _read_config(self.config)
        self.tokenize = Tokenizer(files, folder, config.max_length, settings)
        if files.find(folder + PEFT_CONFIG) is not None:
            raise lp.UnsupportedError(
                f"{files.name} has {PEFT_CONFIG}, and an encoder takes no adapter; merge it into "
                "the weights with PEFT's merge_and_unload"
            )
        tensors = files.checkpoint(folder).renamed(family.transformers_names)
        tensors = family.tensors_from_transformers(tensors, config)
        self.engine, self.network = engine or lp.default_engine(), family(config)
        if classifies:
            self.network.add_classifier(count_labels(self.config), self.config)
        tensors = without_unused(tensors, self.network, family.unused)
        fill(self.network, tensors, self.engine, self.precision)

    def launch(
        self, program: Callable[..., lp.Matrix], ids: ArrayLike, mask: ArrayLike, *types: ArrayLike
    ) -> lp.Matrix:
        """`program(ids, mask, positions, types)` of one batch. All are [texts, length]."""
        keep = np.asarray(mask, bool)
        counted = self.network.position_ids(np.asarray(ids), keep)
        positions = None if counted is None else self.engine.matrix(counted)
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


def count_labels(config: Config) -> int:
    return len(config.get("id2label", dict, {})) or config.count("num_labels", 2)


def _read_config(settings: Config) -> tuple[type[Encoder], EncoderConfig]:
    family = registry.encoder_for(settings)
    if settings.raw("is_decoder"):
        kind = settings.raw("model_type")
        raise lp.UnsupportedError(f"{settings.origin}: TextEncoder does not run a {kind} decoder")
    settings.refuse(*REFUSED_KEYS, "pruned_heads", "add_cross_attention", "is_causal")
    return family, family.config_from_transformers(settings)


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
