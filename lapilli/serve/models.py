"""Which models are served, and loading them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import lapilli as lp
from lapilli.base.flags import with_flags
from lapilli.models import TextEncoder, TextGenerator


@dataclass(frozen=True)
class Source:
    open_engine: Callable[[], lp.Engine]
    encoder: str | None
    generator: str | None
    options: Mapping[str, Any]  # the keywords of `TextGenerator.from_pretrained`

    def load(self) -> "Models":
        engine = self.open_engine()
        try:  # the encoder first, since the generator's context takes what memory is left
            encoder = TextEncoder.from_pretrained(self.encoder, engine) if self.encoder else None
            generator = None
            if self.generator:
                generator = TextGenerator.from_pretrained(self.generator, engine, **self.options)
                generator.tokenizer.prepare_schemas(generator.vocab_size)
            return Models(engine, encoder, generator)
        except BaseException:
            engine.close()
            raise

    def spell(self, message: str) -> str:
        """Put an error's advice in the words of the command that started the server."""
        return with_flags(message, self.options)


@dataclass(frozen=True)
class Models:
    engine: lp.Engine
    encoder: TextEncoder | None
    generator: TextGenerator | None


def names_of(model: str) -> list[str]:
    """Return a model's names: as it was given, its last part, and that without `.gguf`."""
    last = PurePath(model).name
    return [model, last, last.removesuffix(".gguf")]
