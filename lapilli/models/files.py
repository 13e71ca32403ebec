"""A model's files, from a folder or from the Hugging Face Hub."""

import os
import re
from pathlib import Path

from lapilli.base.errors import ArgumentError, DTypeError, FormatError
from lapilli.io.checkpoint import Checkpoint, MissingFileError, open_safetensors
from lapilli.io.config import Config, read_json
from lapilli.models.hub import HubRepository

# transformers applies these keys of config.json to a model of any family.
REFUSED_KEYS = (
    "quantization_config",
    "per_layer_config",
    "attention_chunk_size",
    "transformers_weights",
)
_REVISION = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class ModelFiles:
    """Finds a model's files by their names. The hub is asked only for what is not cached."""

    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(name_or_folder, str | os.PathLike):
            raise DTypeError(f"from_pretrained: expected a name or folder, not {name_or_folder!r}")
        self.name = os.fspath(name_or_folder)
        if not self.name:
            raise ArgumentError("from_pretrained: the model's name is empty")
        folder = self._folder = Path(os.path.expanduser(self.name))
        self.is_folder = folder.is_dir()
        if folder.is_file():
            raise ArgumentError(f"{self.name} is a file; give the folder that holds the model")
        named = isinstance(name_or_folder, str) and _HUB_NAME.fullmatch(self.name)
        if not self.is_folder and not named:
            raise MissingFileError(f"{self.name}: there is no such folder")
        if revision is not None and (self.is_folder or not _REVISION.fullmatch(str(revision))):
            raise ArgumentError(f"{self.name}: {revision!r} is no revision of a model on the hub")
        self._hub = None if self.is_folder else HubRepository(self.name, revision)

    def find(self, name: str) -> Path | None:
        """A file that the model need not have. None means that it is known not to exist."""
        self._check(name)
        return self._in_folder(name) if self._hub is None else self._hub.find(name)

    def find_newest(self, name: str) -> Path | None:
        """As `find`, but also a file that was added on the hub after the model was cached."""
        self._check(name)
        return self._in_folder(name) if self._hub is None else self._hub.find_newest(name)

    def require(self, name: str, advice: str = "") -> Path:
        path = self.find_newest(name)
        if path is None and self._hub is not None:
            self._hub.check_known()
        if path is None:
            raise MissingFileError(f"{self.name} has no {name}{advice}")
        return path

    def sizes(self) -> dict[str, int]:
        """Return the bytes of each file. For a model on the hub this takes a request."""
        return self.cached_sizes() if self._hub is None else self._hub.sizes()

    def cached_sizes(self) -> dict[str, int]:
        """Return the bytes of each file that is on this computer, one folder deep."""
        folder = self._folder if self._hub is None else self._hub.cached_folder()
        if folder is None:
            return {}
        paths = [path for path in (*folder.glob("*"), *folder.glob("*/*")) if path.is_file()]
        return {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}

    def config(self, name: str) -> Config:
        return Config(read_json(self.require(name)), f"{self.name}: {name}")

    def optional_config(self, name: str) -> Config:
        path = self.find(name)
        return Config({} if path is None else read_json(path), f"{self.name}: {name}")

    def checkpoint(self, folder: str = "") -> Checkpoint:
        """The tensors of model.safetensors, or of the shards that an index names."""
        single, index = f"{folder}model.safetensors", f"{folder}model.safetensors.index.json"
        has_cached_shards = self._hub and self._hub.cached(index) and not self._hub.cached(single)
        path = None if has_cached_shards else self.find(single)
        if path is None and self.find(index) is None:
            path = self.find_newest(single)
        if path is not None:
            return open_safetensors([path], f"{self.name}: {single}")
        advice = " and no model.safetensors; Lapilli never reads a pickle such as pytorch_model.bin"
        self.require(index, advice)
        shards = self.config(index).section("weight_map")
        names = sorted({shards.get(key, str) for key, _ in shards.items()})
        paths = [self.require(folder + name, f", which {index} names") for name in names]
        return open_safetensors(paths, self.name)

    def _check(self, name: str) -> None:
        if Path(name).anchor or ".." in Path(name).parts:
            raise FormatError(f"{self.name} refers to {name}, which is outside its folder")

    def _in_folder(self, name: str) -> Path | None:
        path = self._folder / name
        if path.is_symlink() and not path.exists():
            raise MissingFileError(f"{path} is a link to a file that does not exist")
        return path if path.is_file() else None
