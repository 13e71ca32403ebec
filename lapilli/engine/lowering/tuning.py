"""The tuning file: which lowering won, by device, driver, op and class of shapes."""

import functools
import hashlib
import json
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from lapilli.base import settings
from lapilli.base.errors import FormatError
from lapilli.base.files import replacing
from lapilli.base.integers import power_of_two
from lapilli.engine.bindings.device import Device
from lapilli.engine.layout import Layout
from lapilli.engine.lowering import tuning_migration as migration
from lapilli.engine.lowering.kernel import SHADERS, without_comments
from lapilli.engine.lowering.recipe import Recipe

FORMAT = "lapilli-tuning"
VERSION = 1
_MOST_ENTRIES = 8192
_LARGEST_FILE = 16 * 2**20
Texts = dict[str, str]


class Entry(NamedTuple):
    choices: Texts
    kernels: Texts | None  # the digest of each folder of shaders that competed


Winners = dict[str, Entry]


class _NewerFormatError(FormatError):
    pass


def shape_class(recipe: Recipe) -> str:
    """Of a default recipe, the calls that should share a winner: sizes round to a power of two."""
    inputs = " ".join(_operand_class(view) for view in recipe.inputs)
    keyed = migration.key_attributes(recipe)
    attributes = [f"{k}={v}" for k, v in keyed.items() if not isinstance(v, float)]
    text = ",".join(sorted(attributes))
    if len(text) > 200:
        text = hashlib.sha256(text.encode()).hexdigest()[:16]
    return f"{recipe.op.contract.name} {inputs} {text}{migration.key_suffix(recipe)}".rstrip()


@functools.cache
def kernels_digest(folder: str) -> str:
    """Changes when a shader in this folder is added, removed or changed beyond its comments."""
    files = [f for f in sorted(SHADERS.glob("*/*")) if f.parent.name == folder]
    words = [without_comments(file.read_text("utf-8")).split() for file in files]
    return hashlib.sha256(repr(words).encode()).hexdigest()[:12]


def _operand_class(view: Layout | None) -> str:
    if view is None:
        return "-"
    sizes = "x".join(str(size and power_of_two(size)) for size in view.shape)
    return f"{view.dtype.name}[{sizes}]{'' if view.is_contiguous else 's'}"


def parse(data: bytes) -> Winners:
    """A tuning file's winners, or `FormatError`."""
    if len(data) > _LARGEST_FILE:
        raise FormatError(f"it is larger than {_LARGEST_FILE} bytes")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"it is cut or damaged ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise FormatError("it is not a tuning file")
    version, winners = document.get("version"), document.get("winners")
    if isinstance(version, int) and version > VERSION:
        raise _NewerFormatError(f"its version, {version}, is newer than this Lapilli's {VERSION}")
    kernels = document.get("kernels", {})
    if version != VERSION or not isinstance(winners, dict) or not isinstance(kernels, dict):
        raise FormatError("it is damaged (no version, or no winners)")
    for key, texts in [*winners.items(), *kernels.items()]:
        if not isinstance(texts, dict) or not all(isinstance(t, str) for t in texts.values()):
            raise FormatError(f"it is damaged (the entry {key[:80]!r})")
    return {key: Entry(choices, kernels.get(key)) for key, choices in winners.items()}


class TuningFile:
    """One device's results. A file that cannot be read is ignored with a warning."""

    def __init__(self, device: Device, binding: str) -> None:
        self._identity = {"device": device.name, "driver": device.driver, "binding": binding}
        digest = hashlib.sha256(json.dumps(self._identity).encode()).hexdigest()[:12]
        name = re.sub(r"[^a-z0-9]+", "-", device.name.lower()).strip("-")[:48]
        self.path = settings.cache_dir() / "tuning" / f"{name}-{digest}.json"

    def get(self, key: str, folders: Iterable[str]) -> Mapping[str, str] | None:
        """A winner, unless its rivals have changed since. `folders` has the default's shaders."""
        entry = self._winners.get(key)
        if entry is None:
            return None
        then = migration.first_kernels(folders) if entry.kernels is None else entry.kernels
        unchanged = all(kernels_digest(folder) == digest for folder, digest in then.items())
        return entry.choices if unchanged else None

    def put(self, key: str, choices: Mapping[str, str], folders: Iterable[str]) -> None:
        """Store a winner now, beside whatever other processes have stored."""
        entry = Entry(dict(choices), {folder: kernels_digest(folder) for folder in sorted(folders)})
        self._winners[key] = entry
        try:
            stored = self._read()
        except _NewerFormatError:
            return  # a later release's results are not ours to replace
        except FormatError:
            stored = {}
        merged = list({**self._winners, **stored, key: entry}.items())[-_MOST_ENTRIES:]
        document: dict[str, Any] = {"format": FORMAT, "version": VERSION, **self._identity}
        document["winners"] = {name: kept.choices for name, kept in merged}
        document["kernels"] = {name: kept.kernels for name, kept in merged if kept.kernels}
        text = json.dumps(document, indent=1)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self.path) as file:
                file.write(text.encode())
        except OSError as error:
            warnings.warn(f"tuning results were not stored: {error}", stacklevel=1)

    @functools.cached_property
    def _winners(self) -> Winners:
        try:
            return self._read()
        except FormatError as error:
            warnings.warn(f"the tuning file {self.path} is ignored: {error}", stacklevel=1)
            return {}

    def _read(self) -> Winners:
        try:
            with self.path.open("rb") as file:
                return parse(file.read(_LARGEST_FILE + 1))
        except OSError:
            return {}
