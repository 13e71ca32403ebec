"""`TextEncoder`: texts to vectors, with a sentence-transformers model."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

import lapilli as lp
from lapilli.models.backbone import Backbone, check_count, checked_texts
from lapilli.models.batching import check_finite
from lapilli.models.files import ModelFiles
from lapilli.models.pretrained import Pretrained
from lapilli.models.progress import progress_bar
from lapilli.models.sentence_modules import Head, Modules, model_settings, read_modules

Vectors = NDArray[np.float32]


class _Form(NamedTuple):
    """Of the vectors that a call wants."""

    dimension: int
    normalized: bool = False
    skipped: int = 0  # tokens that are not pooled


class TextEncoder(Pretrained):
    """A BERT-family model with its own tokenizer, pooling, normalisation and maximum length.

    encoder = TextEncoder.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    vectors = encoder.encode(["A cat sleeps.", "Markets fell."])
    """

    dimension: int
    max_length: int

    def _load(self, files: ModelFiles, engine: lp.Engine | None, dtype: DTypeLike) -> None:
        settings = model_settings(files)
        reranks = settings.raw("model_type") == "CrossEncoder"
        modules = Modules() if reranks else read_modules(files)
        backbone = self._backbone = Backbone(files, modules.encoder_folder, engine, dtype)
        if reranks or (
            modules == Modules() and "ForSequenceClass" in str(backbone.config.raw("architectures"))
        ):
            warnings.warn(
                f"{files.name} is trained to score texts, not to embed them, so its vectors mean "
                "little; to rerank with it, use CrossEncoder",
                stacklevel=4,
            )
        self.engine, self.max_length = backbone.engine, backbone.tokenize.max_length
        network = backbone.network
        head = Head(files, modules, network.config, self.engine, backbone.precision)
        self._whole_dimension, self._pools_prompt = head.dimension, modules.pools_prompt
        self.dimension = min(settings.count("truncate_dim", head.dimension), head.dimension)
        self._prompts, default = (
            settings.section("prompts"),
            settings.get("default_prompt_name", str, ""),
        )
        self._prompt = self._prompts.get(default, str) if default else ""

        def embed(
            form: _Form, ids: lp.Matrix, mask: lp.Matrix, positions: lp.Matrix | None
        ) -> lp.Matrix:
            vectors = head(network(ids, mask, positions), mask, form.skipped)[:, : form.dimension]
            return lp.ops.normalize(vectors) if form.normalized else vectors

        self._embed: Callable[..., lp.Matrix] = lp.capture(embed)

    def encode(
        self,
        texts: Iterable[str],
        *,
        progress: bool | None = None,
        batch_size: int | None = None,
        normalize_embeddings: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate_dim: int | None = None,
    ) -> Vectors:
        """One float32 row per text, in their order. Texts are cut at `max_length` tokens.

        Long work shows its progress on standard error: by default, only if that is a terminal. The
        other keywords are sentence-transformers'.
        """
        listed = checked_texts(texts, "encode")
        check_count(batch_size, "encode", "batch_size")
        check_count(truncate_dim, "encode", "truncate_dim")
        (opening,) = checked_texts(
            [self._named(prompt_name) if prompt is None else prompt], "prompt"
        )
        form = _Form(
            min(int(truncate_dim or self.dimension), self._whole_dimension),
            bool(normalize_embeddings),
        )
        with progress_bar("texts", len(listed), progress) as bar:
            vectors = self._encode(listed, bar.update, opening, form, batch_size)
        check_finite(vectors, "vector of text")
        return vectors

    def encode_chunk(self, texts: Sequence[str], advance: Callable[[int], object]) -> Vectors:
        """Encode checked texts for a long job. `advance` gets the size of each finished batch."""
        return self._encode(texts, advance, self._prompt, _Form(self.dimension))

    def encode_ids(self, ids: ArrayLike, mask: ArrayLike) -> Vectors:
        """Encode one batch of token ids `[texts, length]`, as the benchmarks do."""
        program = functools.partial(self._embed, _Form(self.dimension))
        return self._backbone.launch(program, ids, mask).numpy()

    def token_counts(self, texts: Sequence[str]) -> list[int | None]:
        """Count each text's tokens. A text that `encode` would cut gets None."""
        prompted = [self._prompt + text for text in checked_texts(texts, "input")]
        return self._backbone.tokenize.lengths(prompted)

    def _named(self, name: str | None) -> str:
        known = [key for key, _ in self._prompts.items()]
        if name is not None and name not in (*known, "query", "document"):
            raise lp.ArgumentError(
                f"encode: there is no prompt named {name!r}; the model has {known}"
            )
        return self._prompt if name is None else self._prompts.get(name, str, "")

    def _encode(
        self,
        texts: Sequence[str],
        advance: Callable[[int], object],
        prompt: str,
        form: _Form,
        batch_size: int | None = None,
    ) -> Vectors:
        tokenize = self._backbone.tokenize
        if prompt and not self._pools_prompt:
            form = form._replace(skipped=tokenize.opening_length(prompt))
        vectors, program = (
            np.empty((len(texts), form.dimension), np.float32),
            functools.partial(self._embed, form),
        )
        for members, rows in self._backbone.run(
            program, texts, lambda some: tokenize([prompt + text for text in some]), batch_size
        ):
            vectors[members] = rows
            advance(len(members))
        return vectors
