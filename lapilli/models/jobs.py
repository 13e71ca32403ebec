"""Running a model over more input than memory holds, a piece at a time."""

from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

import lapilli as lp
from lapilli.io.rows import Row, chunks
from lapilli.io.writers import Results
from lapilli.models.batching import check_finite
from lapilli.models.image_classifier import BATCH, ImageClassifier, Prediction, ranked
from lapilli.models.progress import progress_bar
from lapilli.models.text_encoder import TextEncoder, Vectors

Embedded = Generator[tuple[list[Row], Vectors], None, None]


def embed_rows(
    rows: Iterator[Row],
    advance: Callable[[int], object],
    *,
    model: str,
    dtype: str,
    device: str | None,
    binding: str | None,
) -> Embedded:
    pieces = chunks(rows)
    first = next(pieces)  # a wrong file is refused before the model is fetched
    with lp.Engine(device, binding) as engine:
        encoder = TextEncoder.from_pretrained(model, engine, dtype)
        for chunk in chain([first], pieces):
            yield chunk, encoder.encode_chunk([row.text for row in chunk], advance)


def only_finite(results: Results) -> Results:
    for rows, vectors in results:
        check_finite(vectors, "vector of row", [row.id for row in rows])
        yield rows, vectors


def classify_files(
    net: ImageClassifier, paths: Sequence[str], top: int, complain: Callable[[str], None]
) -> Iterator[tuple[str, list[Prediction]]]:
    """One unreadable file gets a complaint, and does not cost the others their results."""

    def prepared(
        advance: Callable[[int], object],
    ) -> Iterator[tuple[list[str], NDArray[np.float32]]]:
        for start in range(0, len(paths), BATCH):
            group = paths[start : start + BATCH]
            read, pixels = [], []
            for path in group:
                try:
                    pixels.append(net.preprocess([path]))
                    read.append(path)
                except (lp.FormatError, lp.LimitError) as error:
                    complain(str(error))
                except OSError as error:
                    complain(f"{path}: {error.strerror}")
            if read:
                yield read, np.concatenate(pixels)
            advance(len(group))

    with progress_bar("images", len(paths), shown=len(paths) > BATCH) as bar:
        yield from ranked(net, prepared(bar.update), top)
