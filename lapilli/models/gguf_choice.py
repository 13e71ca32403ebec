"""Choosing among the GGUF files of a repository or a folder, by a tag such as `Q4_K_M`."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

from lapilli.base.errors import ArgumentError
from lapilli.io.checkpoint import MissingFileError
from lapilli.models.files import ModelFiles
from lapilli.models.hub import DownloadError

_DEFAULT_TAG = "Q4_K_M"
_TAGGED = re.compile(r"(?P<name>..+):(?P<tag>[\w.-]+)")
_HUB_PREFIX = re.compile(r"^(https://)?(hf|huggingface)\.co/")  # as Ollama spells a hub's name
_PART = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")
_NOT_A_MODEL = re.compile(r"mmproj|(^|/)imatrix|\.imatrix\.gguf$|(^|/)mtp-", re.IGNORECASE)
_FORMAT = re.compile(r"(?<![a-z0-9])(UD-)?(I?Q\d\w*|B?F16|F32|MXFP4\w*)(?=[-.])", re.IGNORECASE)


def split_tag(name: str) -> tuple[str, str | None]:
    """Split `OWNER/NAME:TAG`. A path that exists is left alone."""
    if os.path.exists(os.path.expanduser(name)):
        return name, None
    name = _HUB_PREFIX.sub("", name)
    found = _TAGGED.fullmatch(name)
    return (found["name"], found["tag"]) if found else (name, None)


def tagged_file(files: ModelFiles, tag: str) -> str:
    """Return the name of the one GGUF file with this tag. A cached one needs no request."""
    cached = _matching(_models(files.cached_sizes()), tag)
    if len(cached) == 1 and not _is_variant(cached[0], tag):
        return cached[0]
    try:
        models = _models(files.sizes())
    except DownloadError:
        if len(cached) == 1:
            return cached[0]
        raise
    matches = _matching(models, tag)
    if not matches:
        others = f"; it has:{_listing(models)}" if models else ", nor any other"
        raise MissingFileError(f"{files.name} has no GGUF file tagged {tag}{others}")
    if len(matches) > 1:
        listing = _listing({name: models[name] for name in matches})
        raise ArgumentError(
            f"{files.name} has several files tagged {tag}; give filename=:{listing}"
        )
    return matches[0]


def only_file(files: ModelFiles, *, takes_default: bool = False) -> str | None:
    """Return the GGUF file of a repository that has no other weights.

    If it has several, this raises, unless `takes_default` is set and one has the default tag.
    """
    sizes = files.cached_sizes()
    with suppress(DownloadError, MissingFileError):
        sizes = files.sizes()
    models = _models(sizes)
    if not models or any(name.endswith(".safetensors") for name in sizes):
        return None
    if len(models) == 1:
        return next(iter(models))
    if takes_default and len(defaults := _matching(models, _DEFAULT_TAG)) == 1:
        return defaults[0]
    tags = [found[0] for name in models if (found := _FORMAT.search(name))]
    example = _DEFAULT_TAG if _DEFAULT_TAG in map(str.upper, tags) else next(iter(tags), None)
    how = f"name one as in {files.name}:{example}, or by" if example else "choose one by"
    raise ArgumentError(
        f"{files.name} has {len(models)} GGUF files; {how} its filename:{_listing(models)}"
    )


def _models(sizes: Mapping[str, int]) -> dict[str, int]:
    """Return each model's first file, with the bytes of all its parts."""
    models = Counter[str]()
    for name, size in sizes.items():
        if name.endswith(".gguf") and not _NOT_A_MODEL.search(name):
            models[_PART.sub("-00001", name)] += size
    return dict(models)


def _matching(models: Mapping[str, int], tag: str) -> list[str]:
    pattern = re.compile(rf"(^|[-._/]){re.escape(tag)}($|[-./])", re.IGNORECASE)
    matches = [name for name in models if pattern.search(name)]
    return [name for name in matches if not _is_variant(name, tag)] or matches


def _is_variant(name: str, tag: str) -> bool:
    """Unsloth publishes `UD-Q4_K_M`, with other formats for some tensors, beside `Q4_K_M`."""
    return f"ud-{tag.lower()}" in name.lower()


def _listing(models: Mapping[str, int]) -> str:
    by_size = sorted(models.items(), key=lambda item: item[1])
    return "".join(f"\n  {size / 1e9:7.2f} GB  {name}" for name, size in by_size)
