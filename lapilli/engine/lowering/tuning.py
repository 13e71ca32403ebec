"""The tuning file: which lowering won, by device, driver, op and class of shapes."""

import functools
import hashlib
import json
import re
import warnings
from collections.abc import Mapping

from lapilli.base import settings
from lapilli.base.errors import FormatError
from lapilli.base.files import replacing
from lapilli.engine.bindings.device import Device
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.recipe import Recipe

FORMAT = "lapilli-tuning"
VERSION = 1
_MOST_ENTRIES = 8192
_LARGEST_FILE = 16 * 2**20
Winners = dict[str, dict[str, str]]


class _NewerFormatError(FormatError):
    pass


def shape_class(recipe: Recipe) -> str:
    """Calls that should get the same lowering: sizes round up to a power of two."""
    inputs = " ".join(_operand_class(view) for view in recipe.inputs)
    attributes = [f"{k}={v}" for k, v in recipe.attributes.items() if not isinstance(v, float)]
    text = ",".join(sorted(attributes))
    if len(text) > 200:
        text = hashlib.sha256(text.encode()).hexdigest()[:16]
    return f"{recipe.op.contract.name} {inputs} {text}".rstrip()


def _operand_class(view: Layout | None) -> str:
    if view is None:
        return "-"
    sizes = "x".join(str(1 << (size - 1).bit_length() if size else 0) for size in view.shape)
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
    if version != VERSION or not isinstance(winners, dict):
        raise FormatError("it is damaged (no version, or no winners)")
    for key, choices in winners.items():
        if not isinstance(choices, dict) or not all(isinstance(c, str) for c in choices.values()):
            raise FormatError(f"it is damaged (the entry {key[:80]!r})")
    return winners


class TuningFile:
    """One device's results. A file that cannot be read is ignored with a warning."""

    def __init__(self, device: Device, binding: str) -> None:
        self._identity = {"device": device.name, "driver": device.driver, "binding": binding}
        digest = hashlib.sha256(json.dumps(self._identity).encode()).hexdigest()[:12]
        name = re.sub(r"[^a-z0-9]+", "-", device.name.lower()).strip("-")[:48]
        self.path = settings.cache_dir() / "tuning" / f"{name}-{digest}.json"

    def get(self, key: str) -> Mapping[str, str] | None:
        return self._winners.get(key)

    def put(self, key: str, choices: Mapping[str, str]) -> None:
        """Store a winner now, beside whatever other processes have stored."""
        self._winners[key] = dict(choices)
        try:
            stored = self._read()
        except _NewerFormatError:
            return  # a later release's results are not ours to replace
        except FormatError:
            stored = {}
        merged = list({**self._winners, **stored, key: dict(choices)}.items())
        document = {"format": FORMAT, "version": VERSION, **self._identity}
        text = json.dumps({**document, "winners": dict(merged[-_MOST_ENTRIES:])}, indent=1)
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
