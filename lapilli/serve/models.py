"""Which models are served, and loading them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import lapilli as lp
from lapilli.base.flags import with_flags
from lapilli.models import CrossEncoder, TextEncoder, TextGenerator


@dataclass(frozen=True)
class Source:
    open_engines: Callable[[], Sequence[lp.Engine]]  # the generator is split over them all
    encoder: str | None
    reranker: str | None
    generator: str | None
    options: Mapping[str, Any]  # the keywords of `TextGenerator.from_pretrained`
    speculate: bool = True

    def load(self) -> "Models":
        engines = self.open_engines()
        engine = engines[0]
        try:  # the encoders first, since the generator's context takes what memory is left
            encoder = TextEncoder.from_pretrained(self.encoder, engine) if self.encoder else None
            reranker = generator = None
            if self.reranker:
                reranker = CrossEncoder.from_pretrained(self.reranker, engine)
                reranker.rank("", [])  # this refuses a model with several labels
            if self.generator:
                generator = TextGenerator.from_pretrained(self.generator, engines, **self.options)
                generator.tokenizer.prepare_schemas(generator.vocab_size)
            return Models(engines, encoder, reranker, generator)
        except BaseException:
            for engine in engines:
                engine.close()
            raise

    def spell(self, message: str) -> str:
        """Put an error's advice in the words of the command that started the server."""
        return with_flags(message, self.options)


@dataclass(frozen=True)
class Models:
    engines: Sequence[lp.Engine]
    encoder: TextEncoder | None
    reranker: CrossEncoder | None
    generator: TextGenerator | None

    def close(self) -> None:
        for engine in self.engines:
            engine.close()


def names_of(model: str) -> list[str]:
    """Return a model's names: as it was given, its last part, and that without `.gguf`."""
    last = PurePath(model).name
    return [model, last, last.removesuffix(".gguf")]
