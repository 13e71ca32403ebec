"""A model's files, from a folder or from the Hugging Face Hub."""

import json
import os
import re
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from lapilli.base.errors import (
    ArgumentError,
    DTypeError,
    FormatError,
    LapilliError,
    UnsupportedError,
)
from lapilli.base.extras import needs

T = TypeVar("T")
_REVISION = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class MissingFileError(LapilliError, FileNotFoundError):
    """A model, or one of its files, does not exist."""


class DownloadError(LapilliError, OSError):
    """The hub did not answer, or refused."""


class Config:
    """A JSON object whose values are checked as they are asked for."""

    def __init__(self, values: Any, origin: str) -> None:
        if not isinstance(values, dict):
            raise FormatError(f"{origin}: expected a JSON object, got {values!r:.60}")
        self._values = values
        self.origin = origin

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """The value of `key`, which is required unless there is a default."""
        value = self._values.get(key)
        if value is None:
            if default is None:
                raise FormatError(f"{self.origin}: {key!r} is missing")
            return default
        if kind is float and type(value) is int:
            value = float(value)
        if not isinstance(value, kind):
            raise FormatError(f"{self.origin}: {key!r} is {value!r:.60}; expected {kind.__name__}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, int, default)
        if value < 1:
            raise FormatError(f"{self.origin}: {key!r} is {value}; expected a positive number")
        return value

    def section(self, key: str) -> "Config":
        return Config(self.get(key, dict, {}), self.origin)

    def items(self) -> list[tuple[str, Any]]:
        return list(self._values.items())

    def keys(self) -> list[str]:
        return list(self._values)

    def over(self, *weaker: "Config") -> "Config":
        """With the others' values where it has none."""
        given = (item for c in (*weaker[::-1], self) for item in c.items() if item[1] is not None)
        return Config(dict(given), self.origin)

    def unknown(self, known: str, usual: Mapping[str, Any] = {}) -> list[str]:
        """The keys that are set, but neither among the words `known` nor at their `usual` value."""
        return [
            key
            for key, value in self._values.items()
            if key not in known.split() and value not in (None, {}, [], usual.get(key))
        ]

    def refuse_unknown(self, known: str, usual: Mapping[str, Any] = {}) -> None:
        if keys := self.unknown(known, usual):
            settings = ", ".join(f"{key} = {self._values[key]!r:.60}" for key in keys)
            raise UnsupportedError(f"{self.origin}: Lapilli cannot honour {settings}")

    def raw(self, key: str) -> Any:
        return self._values.get(key)


class ModelFiles:
    """Finds a model's files by their names. The hub is asked only for what is not cached.

    With `guesses`, a cached model's optional file is taken not to exist when the hub is silent.
    """

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        revision: str | None = None,
        *,
        guesses: bool = False,
    ) -> None:
        self._guesses = guesses
        if not isinstance(name_or_folder, str | os.PathLike):
            raise DTypeError(f"from_pretrained: expected a name or folder, not {name_or_folder!r}")
        self.name = os.fspath(name_or_folder)
        if not self.name:
            raise ArgumentError("from_pretrained: the model's name is empty")
        folder = Path(os.path.expanduser(self.name))
        self._folder = folder if folder.is_dir() else None
        if folder.is_file():
            raise ArgumentError(f"{self.name} is a file; give the folder that holds the model")
        named = isinstance(name_or_folder, str) and _HUB_NAME.fullmatch(self.name)
        if self._folder is None and not named:
            raise MissingFileError(f"{self.name}: there is no such folder")
        if revision is not None and (self._folder or not _REVISION.fullmatch(str(revision))):
            raise ArgumentError(f"{self.name}: {revision!r} is no revision of a model on the hub")
        self._revision, self.is_folder = revision, self._folder is not None

    def find(self, name: str, *, has_substitute: bool = False) -> Path | None:
        """A file that the model need not have.

        `has_substitute` says that the caller then requires another that gives the same result.
        """
        try:
            return self.locate(name)
        except DownloadError as error:
            if not self._is_cached():
                raise
            if not (has_substitute or self._guesses):
                raise DownloadError(
                    f"{self.name} is cached only in part: {name} is not, and the hub does not say "
                    "whether there is one; try again, or give the model's folder"
                ) from error
        if not has_substitute:
            warnings.warn(
                f"{self.name}: the hub cannot be reached, so {name}, which is not cached, is "
                "taken not to exist",
                stacklevel=2,
            )
        return None

    def require(self, name: str, advice: str = "") -> Path:
        path = self.locate(name)
        if path is None and self._folder is None and self._cache()[1] is None:
            raise _unknown_model(self.name)
        if path is None:
            raise MissingFileError(f"{self.name} has no {name}{advice}")
        return path

    def config(self, name: str) -> Config:
        return Config(read_json(self.require(name)), f"{self.name}: {name}")

    def optional_config(self, name: str) -> Config:
        path = self.find(name)
        return Config({} if path is None else read_json(path), f"{self.name}: {name}")

    def locate(self, name: str) -> Path | None:
        """None only if the file is known not to exist."""
        if Path(name).anchor or ".." in Path(name).parts:
            raise FormatError(f"{self.name} refers to {name}, which is outside its folder")
        if self._folder is not None:
            return self._folder / name if (self._folder / name).is_file() else None
        # The cache's layout is documented, and reading it spares the import of an HTTP client.
        cache, commit = self._cache()
        if commit and (cache / "snapshots" / commit / name).is_file():
            return cache / "snapshots" / commit / name
        if commit and (cache / ".no_exist" / commit / name).is_file():
            return None
        listed = _listed_files(cache / "trees" / f"{commit}.json")
        if listed is not None and name not in listed:
            return None
        return _download(self.name, name, commit or self._revision)

    def _cache(self) -> tuple[Path, str | None]:
        """The model's place in the hub's cache, and the commit that is kept there."""
        with needs("models"):
            from huggingface_hub import constants
        cache = Path(constants.HF_HUB_CACHE, "models--" + self.name.replace("/", "--"))
        if re.fullmatch("[0-9a-f]{40}", self._revision or ""):
            return cache, self._revision
        try:
            return cache, (cache / "refs" / (self._revision or "main")).read_text().strip() or None
        except OSError:
            return cache, None

    def _is_cached(self) -> bool:
        cache, commit = self._cache()
        return commit is not None and any((cache / "snapshots" / commit).glob("*.safetensors"))


def _listed_files(path: Path) -> Collection[str] | None:
    """All the files of a commit, where `snapshot_download` has left their list in the cache."""
    try:
        tree = Config(read_json(path), str(path)) if path.is_file() else None
        return tree.get("files", dict) if tree and tree.raw("format_version") == 1 else None
    except FormatError:
        return None


def _download(model: str, name: str, commit: str | None) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, name, revision=commit))
    except errors.LocalEntryNotFoundError as error:
        response = getattr(error.__cause__, "response", None)
        if getattr(response, "status_code", None) == 404:  # a mirror's, without the hub's headers
            return None
        raise DownloadError(
            f"{model} is not a folder, its {name} is not cached, and the Hugging Face Hub did not "
            f"give it: {_first_line(error.__cause__ or error)}"
        ) from error
    except errors.EntryNotFoundError:
        return None
    except errors.RevisionNotFoundError as error:
        raise MissingFileError(f"{model} has no revision {commit}") from error
    except errors.GatedRepoError as error:
        raise DownloadError(f"{model} is gated: ask for access, then `hf auth login`") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise _unknown_model(model) from error
    except Exception as error:  # the hub's HTTP library, and so its errors, vary by version
        raise DownloadError(f"{model}: could not download {name}: {_first_line(error)}") from error


def _unknown_model(name: str) -> MissingFileError:
    return MissingFileError(
        f"{name} is neither a folder nor a model that the Hugging Face Hub shows you; "
        "names there have the form owner/model"
    )


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, "JSON", error) from None


def damaged(path: Path, kind: str, error: Exception) -> FormatError:
    """The error for a file that its parser refused."""
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            return FormatError(f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`")
    return FormatError(f"{path} is cut, damaged or not {kind}: {error}")
