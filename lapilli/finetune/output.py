"""Where a run saves its adapter, and the state from which it can resume.

The state is one safetensors file that holds the adapter's matrices too. A save writes the state and
the adapter in full before either replaces its older file, so a save that fails leaves the last one.
Both name the run that wrote them.

Users keep state files, so each later release must resume those of `_STATE_VERSION`.
"""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
import xxhash

import lapilli as lp
from lapilli.base.files import replacing
from lapilli.engine.dtypes import Array
from lapilli.finetune.examples import Line
from lapilli.finetune.export import RUN_KEY, AdapterWriter
from lapilli.io import gguf
from lapilli.models.adapters import PEFT_CONFIG, PEFT_WEIGHTS
from lapilli.models.loading import DecoderSource

Identity = dict[str, Any]  # all that decides a run's steps, as JSON
_STATE_KEY, _STATE_VERSION = "lapilli.finetune.state", 2
_STATE_IN_FOLDER, _STATE_SUFFIX = "training.state", ".state"
# These keys of an identity hold digests, so a difference is told in words.
_DIGESTS = {
    "model": "another model",
    "adapter": "another adapter to start from",
    "data": "other data, or another tokenizer or chat template",
}
_START_AGAIN = "name another output, or start again with overwrite=True"


class Saved(NamedTuple):
    step: int
    tensors: dict[str, Array]


class Output:
    """A GGUF file with its state beside it, or a folder of PEFT's files with the state in it."""

    def __init__(self, name: str | os.PathLike[str], *, overwrite: bool) -> None:
        """Refuse a place that cannot be written, or that holds anything but an adapter."""
        if not isinstance(name, str | os.PathLike) or not os.fspath(name):
            raise lp.DTypeError(f"output must be a path, not {name!r:.60}")
        self.path, self._overwrite = Path(name).expanduser(), overwrite
        self.is_gguf = self.path.suffix.lower() == ".gguf"
        if self.is_gguf:
            self._weights, self._state = self.path, Path(f"{self.path}{_STATE_SUFFIX}")
            self._check_gguf()
        else:
            self._weights, self._state = self.path / PEFT_WEIGHTS, self.path / _STATE_IN_FOLDER
            self._check_folder()
        self._header = self._read_header() if self._state.exists() and not overwrite else None
        if self._state.exists() and _STATE_KEY not in _metadata(self._state):
            raise lp.ArgumentError(
                f"{self._state} is in the way of the training state; delete it, or name another "
                "output"
            )
        # A template may write the date. A run keeps its first day, so its tokens stay the same.
        self.day = date.today()
        if self._header is not None and self._weights.exists():
            self.day = date.fromisoformat(self._header["day"])
        folder = next(each for each in self._state.absolute().parents if each.exists())
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise type(error)(error.errno, error.strerror, str(self.path)) from None

    def holds(self, path: Path) -> bool:
        """Whether a path names this adapter, or one of its files."""
        own = (self.path, self._weights, self.path / PEFT_CONFIG)
        return path.resolve() in [each.resolve() for each in own]

    def check_and_load_state(self, identity: Identity) -> Saved | None:
        """Return the state to resume from, or None to start anew.

        Unless it is to be overwritten, whatever is there must be a whole run with this identity:
        an adapter, and the undamaged state that belongs to it. Anything else is refused.
        """
        if self._overwrite:
            return None
        if (header := self._header) is None:
            if self._weights.exists() or (self.path / PEFT_CONFIG).exists():
                raise lp.ArgumentError(
                    f"{self.path} is an adapter with no training state; {_START_AGAIN}"
                )
            return None
        if not self._weights.exists():
            raise lp.ArgumentError(
                f"{self._weights} is gone, but {self._state} still holds a run of "
                f"{header['step']} steps; put the adapter back to resume it, or {_START_AGAIN}"
            )
        if differences := _differences(header["identity"], identity):
            raise lp.ArgumentError(
                f"{self.path} was trained with {', '.join(differences)}, so this run cannot resume "
                f"it; {_START_AGAIN}"
            )
        if self._adapter_metadata().get(RUN_KEY) != _digest(header["identity"]):
            raise lp.ArgumentError(
                f"{self.path} is not the adapter that {self._state} belongs to; {_START_AGAIN}"
            )
        tensors = safetensors.numpy.load_file(self._state)
        if _checksum(tensors) != header["checksum"]:
            raise lp.FormatError(f"{self._state} is damaged; {_START_AGAIN}")
        return Saved(header["step"], tensors)

    def save(self, saved: Saved, identity: Identity, writer: AdapterWriter) -> None:
        header = {"version": _STATE_VERSION, "step": saved.step, "identity": identity}
        header |= {"day": self.day.isoformat(), "checksum": _checksum(saved.tensors)}
        self._state.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self._state) as file:
            file.write(safetensors.numpy.save(saved.tensors, {_STATE_KEY: json.dumps(header)}))
            file.flush()  # a full disk must show before the adapter is replaced
            writer.write(self.path, saved.tensors, _digest(identity))

    def _check_gguf(self) -> None:
        if self.path.exists() and self._adapter_metadata().get("general.type") != "adapter":
            raise lp.ArgumentError(
                f"output is {self.path}, which exists and is no adapter; name another file"
            )

    def _check_folder(self) -> None:
        if not self.path.exists():
            if self.path.suffix.lower() in (".safetensors", ".bin", ".pt", ".json", ".jsonl"):
                raise lp.ArgumentError(
                    f"output is {self.path}; expected a folder's name, or one that ends in .gguf"
                )
            return
        if not self.path.is_dir():
            raise lp.ArgumentError(
                f"output is {self.path}, which is a file; expected a folder, or a name that ends "
                "in .gguf"
            )
        names = {each.name for each in self.path.iterdir() if not each.name.startswith(".")}
        # An adapter beside a model's weights is applied whenever that model is loaded.
        if "config.json" in names or (names and not names & {PEFT_CONFIG, _STATE_IN_FOLDER}):
            raise lp.ArgumentError(
                f"output is {self.path}, a folder that holds other files; name a new or empty one"
            )

    def _adapter_metadata(self) -> Mapping[str, Any]:
        if not self.is_gguf:
            return _metadata(self._weights)
        if not self.path.is_file():
            return {}
        try:
            with self.path.open("rb") as stream:
                return gguf.read_header(self.path, stream).metadata
        except lp.LapilliError:
            return {}

    def _read_header(self) -> dict[str, Any]:
        header: dict[str, Any] = json.loads(_metadata(self._state).get(_STATE_KEY, "{}"))
        if not header:
            raise lp.FormatError(
                f"{self._state} is damaged, or is no training state; delete it, or name another "
                "output"
            )
        if header["version"] != _STATE_VERSION:
            raise lp.FormatError(
                f"{self._state} is from another version of Lapilli; {_START_AGAIN}"
            )
        return header


def identity_of(source: DecoderSource, lines: Sequence[Line], settings: Identity) -> Identity:
    """The model counts by its weights and its config, and the data by the tokens that it gives.

    So either may be moved or saved anew.
    """
    start = source.adapter
    model, adapter = xxhash.xxh3_128(_as_json(_without_defaults(source.config))), xxhash.xxh3_128()
    for name, tensor in sorted(source.tensors.items()):
        digest = adapter if start is not None and name in start.matrices else model
        digest.update(f"{name} {source.precision.type_of(tensor)}".encode())
        digest.update(_bytes_of(tensor.read()))
    if start is not None:
        adapter.update(_as_json(start.scalings))
        if start.dropout:
            adapter.update(_as_json(start.dropout))
    data = xxhash.xxh3_128()
    for line in lines:
        data.update(_as_json([len(example.tokens) for example in line.examples]))
        for tokens, is_learnt in line.examples:
            data.update(_bytes_of(tokens))
            data.update(_bytes_of(is_learnt))
    identity: Identity = json.loads(_as_json(settings))
    digests = {"model": model, "adapter": adapter, "data": data}
    return identity | {key: digest.hexdigest() for key, digest in digests.items()}


def _without_defaults(config: Any) -> Any:
    """Leave out the fields that have their defaults, so that a release can add one to a config."""
    if not is_dataclass(config):
        return config
    values = ((field, getattr(config, field.name)) for field in fields(config))
    return {
        field.name: _without_defaults(value)
        for field, value in values
        if isinstance(value, np.ndarray) or value != field.default
    }


def _differences(saved: Identity, wanted: Identity) -> list[str]:
    def described(key: str) -> str:
        if key in _DIGESTS:
            return _DIGESTS[key]
        old, new = (
            ",".join(value) if isinstance(value, list) else value
            for value in (saved.get(key), wanted[key])
        )
        return f"{key}={old} (not {new})"

    keys = [key for key in wanted if saved.get(key) != wanted[key]]
    if "adapter" in keys:  # which brings these settings with it
        keys = [key for key in keys if key not in ("rank", "alpha", "targets")]
    return [described(key) for key in keys]


def _metadata(path: Path) -> Mapping[str, str]:
    """Return a safetensors file's metadata, or nothing for any other file."""
    if not path.is_file():
        return {}
    try:
        opened: Any = safetensors.safe_open(path, framework="numpy")  # type: ignore[no-untyped-call,unused-ignore]
    except safetensors.SafetensorError:
        return {}
    with opened:
        return dict(opened.metadata() or {})


def _as_json(value: Any) -> bytes:
    def plain(item: Any) -> Any:
        if isinstance(item, np.ndarray | np.generic):
            return item.tolist()
        return sorted(item) if isinstance(item, frozenset | set) else vars(item)

    return json.dumps(value, default=plain, sort_keys=True).encode()


def _digest(identity: Identity) -> str:
    return xxhash.xxh3_128_hexdigest(_as_json(identity))


def _checksum(tensors: Mapping[str, Array]) -> str:
    digest = xxhash.xxh3_128()
    for name, values in sorted(tensors.items()):
        digest.update(name.encode())
        digest.update(_bytes_of(values))
    return digest.hexdigest()


def _bytes_of(values: Array) -> memoryview:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
