"""A repository on the Hugging Face Hub, read through the hub's cache."""

import contextlib
import filecmp
import functools
import re
from collections.abc import Collection
from pathlib import Path
from urllib.parse import urlsplit

from lapilli.base.errors import FormatError, LapilliError
from lapilli.base.extras import needs
from lapilli.io.checkpoint import MissingFileError
from lapilli.io.config import Config, read_json

_COMMIT = re.compile("[0-9a-f]{40}")
_PROBE_SECONDS = 10


class DownloadError(LapilliError, OSError):
    """The hub did not answer, or refused."""


class HubRepository:
    """The files of one commit: the one in the cache, or else the revision's newest.

    The cache's layout is documented, and reading it spares a cached model the import of an HTTP
    client, and any request.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        with needs("models"):
            from huggingface_hub import constants
        self._name, self._revision = name, revision
        # The hub's client notes absent files, but not a mirror's. Those marks are kept here.
        self._own_marks = f".no_exist-{urlsplit(constants.ENDPOINT).hostname}"
        self._cache = Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))
        self._commit = revision if _COMMIT.fullmatch(revision or "") else self._cached_commit()
        self._answers: dict[str, Path | None] = {}  # all that `find` has given

    def cached(self, name: str) -> Path | None:
        path = self._entry("snapshots", name)
        return path if path is not None and path.is_file() else None

    def find(self, name: str) -> Path | None:
        if name not in self._answers:
            self._answers[name] = self.cached(name) or self._uncached(name)
        return self._answers[name]

    def find_newest(self, name: str) -> Path | None:
        """As `find`, but if the cached commit lacks the file, move on to the revision's newest."""
        is_movable = self._commit is not None and self._commit != self._revision
        path = self.find(name)
        if path is not None or not is_movable or not self._is_reachable:
            return path
        path = _download(self._name, name, self._revision)
        if path is None:
            return None
        del self._answers[name]
        earlier, self._answers, self._commit = self._answers, {}, _commit_of(path, name)
        for other, old in earlier.items():
            new = self.find(other)
            if not (filecmp.cmp(old, new) if old and new else old is new):
                raise DownloadError(
                    f"{self._name} has changed on the hub since its {other} was cached; load it "
                    "again to get the newer files"
                )
        return self.find(name)

    def cached_folder(self) -> Path | None:
        return self._entry("snapshots", "")

    def sizes(self) -> dict[str, int]:
        """Ask the hub for the bytes of each file of the revision."""
        from huggingface_hub import HfApi, errors
        from huggingface_hub.hf_api import RepoFile

        try:
            entries = HfApi().list_repo_tree(self._name, recursive=True, revision=self._revision)
            return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
        except errors.RepositoryNotFoundError as error:
            raise _unknown_model(self._name) from error
        except Exception as error:  # the hub's HTTP library, and so its errors, vary by version
            raise DownloadError(
                f"the Hugging Face Hub did not list the files of {self._name}, so name one by its "
                f"filename: {_first_line(error)}"
            ) from error

    def check_known(self) -> None:
        """Raise if the hub has given no file of this repository at all."""
        if self._commit is None and self._cached_commit() is None:
            raise _unknown_model(self._name)

    def _uncached(self, name: str) -> Path | None:
        if self._commit is None:
            path = _download(self._name, name, self._revision)
            self._commit = self._cached_commit() if path is None else _commit_of(path, name)
            for earlier in self._answers:  # all absent, or they would have told the commit
                self._mark_absent(earlier)
        elif self._is_known_absent(name):
            return None
        elif not (self._cache / "snapshots" / self._commit).is_dir() or self._is_reachable:
            path = _download(self._name, name, self._commit)
        elif self._is_whole_snapshot():
            return None
        else:
            raise DownloadError(
                f"{self._name} is cached only in part: {name} is not, and the hub cannot be "
                "reached; load the model once while it can, or give the model's folder"
            )
        if path is None:
            self._mark_absent(name)
        return path

    @functools.cached_property
    def _is_reachable(self) -> bool:
        """One request finds that out, where `hf_hub_download` would retry for each file."""
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self._name, "config.json", revision=self._commit)
        try:
            get_hf_file_metadata(url, timeout=min(constants.HF_HUB_ETAG_TIMEOUT, _PROBE_SECONDS))
        except TimeoutError:  # a signal's handler raised it, since the HTTP library has its own
            raise
        except Exception as error:  # that library, and so its errors, vary by version
            return _status_of(error) in range(400, 429)
        return True

    def _cached_commit(self) -> str | None:
        reference = self._cache / "refs" / (self._revision or "main")
        return (reference.read_text().strip() or None) if reference.is_file() else None

    def _entry(self, folder: str, name: str) -> Path | None:
        return None if self._commit is None else self._cache / folder / self._commit / name

    def _is_marked(self, folder: str, name: str) -> bool:
        mark = self._entry(folder, name)
        return mark is not None and mark.is_file()

    def _mark_absent(self, name: str) -> None:
        mark = self._entry(self._own_marks, name)
        if mark is not None and not self._is_marked(".no_exist", name):
            with contextlib.suppress(OSError):  # the cache may be read-only
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()

    def _listing(self) -> Collection[str] | None:
        """All the commit's files, where `snapshot_download` has left their list in the cache."""
        path = self._cache / "trees" / f"{self._commit}.json"
        try:
            tree = Config(read_json(path), str(path)) if path.is_file() else None
            return tree.get("files", dict) if tree and tree.raw("format_version") == 1 else None
        except FormatError:
            return None

    def _is_known_absent(self, name: str) -> bool:
        if self._is_marked(".no_exist", name) or self._is_marked(self._own_marks, name):
            return True
        listing = self._listing()
        return listing is not None and name not in listing

    def _is_whole_snapshot(self) -> bool:
        """Older clients leave no list. But only a download of everything takes .gitattributes."""
        is_unfinished = any((self._cache / "blobs").glob("*.incomplete"))
        return self._listing() is None and bool(self.cached(".gitattributes")) and not is_unfinished


def _commit_of(path: Path, name: str) -> str:
    return path.parents[len(Path(name).parts) - 1].name


def _download(model: str, name: str, revision: str | None) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, name, revision=revision))
    except errors.LocalEntryNotFoundError as error:
        if _status_of(error.__cause__) == 404:  # a mirror's, without the hub's headers
            return None
        raise DownloadError(
            f"{model} is not a folder, its {name} is not cached, and the Hugging Face Hub did not "
            f"give it: {_first_line(error.__cause__ or error)}"
        ) from error
    except errors.EntryNotFoundError:
        return None
    except errors.RevisionNotFoundError as error:
        raise MissingFileError(f"{model} has no revision {revision}") from error
    except errors.GatedRepoError as error:
        raise DownloadError(f"{model} is gated: ask for access, then `hf auth login`") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise _unknown_model(model) from error
    except Exception as error:  # the hub's HTTP library, and so its errors, vary by version
        raise DownloadError(f"{model}: could not download {name}: {_first_line(error)}") from error


def _status_of(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _unknown_model(name: str) -> MissingFileError:
    return MissingFileError(
        f"{name} is neither a folder nor a model that the Hugging Face Hub shows you; "
        "names there have the form owner/model"
    )


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
