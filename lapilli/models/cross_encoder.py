"""`CrossEncoder`: pairs of texts to scores, as sentence-transformers' reranks them."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

import lapilli as lp
from lapilli import Matrix, ops
from lapilli.io.config import Config, read_json
from lapilli.models.backbone import Backbone, check_count, checked_texts, count_labels
from lapilli.models.batching import check_finite
from lapilli.models.files import ModelFiles
from lapilli.models.pretrained import Pretrained
from lapilli.models.progress import progress_bar
from lapilli.models.sentence_modules import model_settings

Step = Callable[[Matrix], Matrix]
_SCORINGS: dict[str, Step] = {"Identity": lambda x: x, "Sigmoid": ops.sigmoid, "Tanh": ops.tanh}


class CrossEncoder(Pretrained):
    """A model that reads a query and a document together, and scores how well they fit.

    model = CrossEncoder.from_pretrained("cross-encoder/ms-marco-MiniLM-L6-v2")
    best, *others = model.rank("What is lava?", ["Molten rock.", "A kind of lamp."])
    """

    max_length: int
    activation: str  # what makes a score of a logit: "Identity", "Sigmoid" or "Tanh"

    def _load(self, files: ModelFiles, engine: lp.Engine | None, dtype: DTypeLike) -> None:
        settings = model_settings(files)
        _check_kind(files, settings)
        backbone = self._backbone = Backbone(files, "", engine, dtype, classifies=True)
        network, self._labels = backbone.network, count_labels(backbone.config)
        self.engine, self.max_length = backbone.engine, backbone.tokenize.max_length
        self.activation = _activation(settings, backbone.config, self._labels)
        scoring = _SCORINGS[self.activation]

        def score(ids: Matrix, mask: Matrix, *others: Matrix | None) -> Matrix:
            return scoring(network.classify(network(ids, mask, *others), mask))

        self._score: Callable[..., Matrix] = lp.capture(score)

    def predict(
        self, pairs: Iterable[Any], *, batch_size: int | None = None, progress: bool | None = None
    ) -> NDArray[np.float32]:
        """A score for each pair of texts, or a row of them if the model has several labels."""
        listed = (
            list(pairs) if isinstance(pairs, Iterable) and not isinstance(pairs, str) else [pairs]
        )
        alone = len(listed) == 2 and all(isinstance(text, str) for text in listed)
        checked = [_pair(pair, index) for index, pair in enumerate([listed] if alone else listed)]
        check_count(batch_size, "predict", "batch_size")
        scores, backbone = np.empty((len(checked), self._labels), np.float32), self._backbone
        with progress_bar("pairs", len(checked), progress) as bar:
            for members, rows in backbone.run(
                self._score, checked, backbone.tokenize.pairs, batch_size
            ):
                scores[members] = rows
                bar.update(len(members))
        check_finite(scores, "score of pair")
        scores = scores[:, 0] if self._labels == 1 else scores
        return scores[0] if alone else scores

    def count_tokens(self, query: str, document: str) -> int | None:
        """Count a pair's tokens, or return None if `predict` would cut it to `max_length`."""
        return self._backbone.tokenize.pair_length(
            *checked_texts([query, document], "count_tokens")
        )

    def rank(
        self,
        query: str,
        documents: Iterable[str],
        top_k: int | None = None,
        return_documents: bool = False,
        *,
        batch_size: int | None = None,
    ) -> list[dict[str, Any]]:
        """`{"corpus_id", "score"}` for each document, the best first, with its "text" if asked."""
        if self._labels != 1:
            raise lp.UnsupportedError(f"rank: the model has {self._labels} labels; use predict")
        check_count(top_k, "rank", "top_k")
        texts = checked_texts(documents, "rank")
        scores = self.predict([(query, text) for text in texts], batch_size=batch_size)
        return [
            {
                "corpus_id": i,
                "score": float(scores[i]),
                **({"text": texts[i]} if return_documents else {}),
            }
            for i in np.argsort(-scores, kind="stable")[:top_k].tolist()
        ]


def _pair(pair: Any, index: int) -> tuple[str, str]:
    if not isinstance(pair, list | tuple | np.ndarray) or len(pair) != 2:
        raise lp.DTypeError(f"predict: item {index} is {pair!r:.60}, which is not a pair of texts")
    first, second = checked_texts(pair, f"predict: pair {index}")
    return first, second


def _check_kind(files: ModelFiles, settings: Config) -> None:
    path, kinds = files.find("modules.json"), files.config("config.json").raw("architectures")
    if "ForSequenceClassification" not in str(kinds) or (path and len(read_json(path)) != 1):
        raise lp.UnsupportedError(
            f"{files.name} is no lone model for sequence classification, which CrossEncoder runs; "
            "for vectors, use TextEncoder"
        )
    if settings.raw("default_prompt_name"):
        raise lp.UnsupportedError(f"{settings.origin}: CrossEncoder has no default_prompt_name")


def _activation(settings: Config, config: Config, labels: int) -> str:
    """Each release of sentence-transformers has had its own place for it."""
    named = (
        settings.raw("activation_fn")
        or config.section("sentence_transformers").raw("activation_fn")
        or config.raw("sbert_ce_default_activation_function")
    )
    name = str(named).rpartition(".")[2] if named else "Sigmoid" if labels == 1 else "Identity"
    if name not in _SCORINGS:
        raise lp.UnsupportedError(f"{config.origin}: the activation {named!r} is not supported")
    return name
