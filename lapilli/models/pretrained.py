"""What the encoders and the image classifier share: how one is loaded by its name."""

import os
from abc import ABC, abstractmethod
from typing import Self

from numpy.typing import DTypeLike

import lapilli as lp
from lapilli.engine.engine import check_engine
from lapilli.models.files import ModelFiles


class Pretrained(ABC):
    """A model on one engine. Its constructor takes the files that `from_pretrained` has found."""

    engine: lp.Engine

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        engine: lp.Engine | None = None,
        dtype: DTypeLike = "float32",
        *,
        revision: str | None = None,
    ) -> Self:
        """Load a model from a folder or the Hugging Face Hub. `dtype` is the storage's type."""
        return cls(ModelFiles(name_or_folder, revision), engine, dtype)

    def __init__(self, files: ModelFiles, engine: lp.Engine | None, dtype: DTypeLike) -> None:
        if not isinstance(files, ModelFiles):
            name = type(self).__name__
            raise lp.DTypeError(f"{name}: load one with {name}.from_pretrained(...)")
        check_engine(engine, "from_pretrained")
        self._load(files, engine, dtype)

    @abstractmethod
    def _load(self, files: ModelFiles, engine: lp.Engine | None, dtype: DTypeLike) -> None:
        """Read the model's files, and put its weights on the engine."""
