"""Which models are served, and loading them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath

import lapilli as lp
from lapilli.models import TextEncoder, TextGenerator
from lapilli.models.generation.generator import opened


@dataclass(frozen=True)
class Source:
    """`generator` and the fields after it are `TextGenerator.from_pretrained`'s arguments."""

    open_engine: Callable[[], lp.Engine]
    parallel: int
    encoder: str | None = None
    generator: str | None = None
    dtype: str | None = None
    quantize: str | None = None
    filename: str | None = None
    context: int | None = None
    revision: str | None = None

    def load(self) -> "Models":
        engine = self.open_engine()
        try:  # the encoder first, since the generator's context takes what memory is left
            encoder = TextEncoder.from_pretrained(self.encoder, engine) if self.encoder else None
            return Models(engine, encoder, self._generator(engine))
        except BaseException:
            engine.close()
            raise

    def _generator(self, engine: lp.Engine) -> TextGenerator | None:
        if not self.generator:
            return None
        options = self.dtype, self.quantize, self.filename, self.context, self.revision
        return TextGenerator(*opened(self.generator, engine, *options), rows=self.parallel)


@dataclass(frozen=True)
class Models:
    engine: lp.Engine
    encoder: TextEncoder | None
    generator: TextGenerator | None


def names_of(model: str) -> list[str]:
    """As it was given, which is its id; its last part; and that without `.gguf`."""
    last = PurePath(model).name
    return [model, last, last.removesuffix(".gguf")]
