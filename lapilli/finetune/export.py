"""Writing an adapter as PEFT's files or as GGUF, whichever kind of file the model came from.

A file may fuse several projections into one weight, and order its rows otherwise than the modules
do. To learn where each row goes, the family's own loader is run on the rows' numbers.
"""

import json
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

import lapilli as lp
from lapilli.base.extras import needs
from lapilli.base.files import replacing
from lapilli.engine.dtypes import Array
from lapilli.finetune.lora import in_layer, matrix_names, projections
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.stored import in_memory
from lapilli.models.adapters import PEFT_CONFIG, PEFT_WEIGHTS, Arrangement
from lapilli.models.loading import DecoderSource

RUN_KEY = "lapilli.finetune.run"  # in an adapter's metadata: the run that wrote it


class _Part(NamedTuple):
    """An adapted module, and where it lies in a file's weight."""

    path: str
    rows: Array  # for each of the module's rows, the weight's
    columns: Array | None  # the same for its columns, if they are in another order


class _Pair(NamedTuple):
    """The adapter of one weight in a file. It adds `scaling * b @ a` to that weight."""

    a: Array
    b: Array
    scaling: float


class AdapterWriter:
    """Writes the adapter of a source. What cannot be written is refused when this is made."""

    def __init__(self, source: DecoderSource, *, is_gguf: bool) -> None:
        assert source.adapter is not None
        self._source, self._is_gguf, self._scalings = source, is_gguf, source.adapter.scalings
        self._dropout = source.adapter.dropout
        self._architecture = _gguf_architecture(source) if is_gguf else None
        self._row_counts = _gguf_weights(source) if is_gguf else _transformers_weights(source)
        numbers = [
            (f"{name}.weight", in_memory(name, np.arange(count)[:, None]))
            for name, count in self._row_counts.items()
        ]
        arrangement = Arrangement(source.family, source.config, is_gguf)
        arranged = arrangement.tensors(Checkpoint(source.origin, numbers))
        self._parts: dict[str, list[_Part]] = {}  # by the name of the weight in the file
        for path in self._scalings:
            if (rows := arranged.get(f"{path}.weight")) is None:
                kind = "gguf" if is_gguf else "transformers"
                raise lp.UnsupportedError(
                    f"{source.family.__name__}.{kind}_projections does not name {path}, so its "
                    "adapter cannot be written in that form"
                )
            part = _Part(path, rows.read()[:, 0], arrangement.columns(path))
            self._parts.setdefault(rows.name, []).append(part)

    def write(self, path: Path, matrices: Mapping[str, Array], run: str) -> None:
        """Write the modules' matrices to a GGUF file, or into a folder that exists."""
        pairs = {name: self._pair(name, matrices) for name in self._parts}
        kinds = Counter((len(pair.a), pair.scaling) for pair in pairs.values())
        rank, scaling = kinds.most_common(1)[0][0]
        if self._is_gguf:
            self._write_gguf(path, pairs, scaling * rank or 1.0, run)
        else:
            self._write_peft(path, pairs, rank, scaling * rank, run)

    def _pair(self, name: str, matrices: Mapping[str, Array]) -> _Pair:
        """Fused projections stack their As, and each B takes its own rows and columns."""
        parts, a_blocks, b_blocks = self._parts[name], [], []
        scaling = max((self._scalings[part.path] for part in parts), key=abs) or 1.0
        for path, rows, columns in parts:
            a, b = (matrices[each] for each in matrix_names(path))
            a_blocks.append(a if columns is None else a[:, np.argsort(columns)])
            b_blocks.append(np.zeros((self._row_counts[name], len(a)), np.float32))
            b_blocks[-1][rows] = b * (self._scalings[path] / scaling)
        a, b = np.concatenate(a_blocks), np.concatenate(b_blocks, axis=1)
        return _Pair(np.ascontiguousarray(a), b, scaling)

    def _write_gguf(self, path: Path, pairs: Mapping[str, _Pair], alpha: float, run: str) -> None:
        """llama.cpp scales each pair by one alpha over its own rank, so B makes up the rest."""
        with needs("models"):
            import gguf
        with tempfile.TemporaryDirectory() as folder:  # the library writes only to a path
            written = Path(folder, "adapter.gguf")
            writer = gguf.GGUFWriter(written, str(self._architecture))
            writer.add_type(gguf.GGUFType.ADAPTER)
            writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
            writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
            writer.add_string(RUN_KEY, run)
            for name, (a, b, scaling) in pairs.items():
                writer.add_tensor(f"{name}.weight.lora_a", a)
                writer.add_tensor(f"{name}.weight.lora_b", b * (scaling * len(a) / alpha))
            try:
                writer.write_header_to_file()
                writer.write_kv_data_to_file()
                writer.write_tensors_to_file()
            finally:
                writer.close()
            with written.open("rb") as stream, replacing(path) as target:
                shutil.copyfileobj(stream, target)

    def _write_peft(
        self, folder: Path, pairs: Mapping[str, _Pair], rank: int, alpha: float, run: str
    ) -> None:
        tensors, ranks, alphas = dict[str, Array](), {}, {}
        for name, (a, b, scaling) in pairs.items():
            tensors |= dict(zip(matrix_names(f"base_model.model.{name}"), (a, b), strict=True))
            if (len(a), scaling * len(a)) != (rank, alpha):
                ranks[re.escape(name)], alphas[re.escape(name)] = len(a), scaling * len(a)
        files = self._source.files
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": files and files.name,
            "r": rank,
            "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
            "rank_pattern": ranks,
            "alpha_pattern": alphas,
            "target_modules": list(pairs),
            "lora_dropout": self._dropout,
            "bias": "none",
            "inference_mode": True,
        }
        # Both files are whole before either takes its place.
        with replacing(folder / PEFT_CONFIG) as settings, replacing(folder / PEFT_WEIGHTS) as file:
            settings.write(json.dumps(config, indent=2).encode() + b"\n")
            settings.flush()
            file.write(safetensors.numpy.save(tensors, {"format": "pt", RUN_KEY: run}))


def _gguf_architecture(source: DecoderSource) -> str:
    if source.gguf is not None:
        return str(source.gguf.metadata["general.architecture"])
    if not source.family.gguf_architectures:
        raise lp.UnsupportedError(f"{source.family.__name__} has no GGUF form; write a folder")
    return source.family.gguf_architectures[0]


def _gguf_weights(source: DecoderSource) -> Mapping[str, int]:
    """Return the rows of each weight that holds projections. A GGUF model's file is followed."""
    if source.gguf is None:
        return _named_weights(source, "blk", source.family.gguf_projections)
    names = (source.tensors[f"{path}.weight"].name for path in projections(source.decoder))
    return {name.removesuffix(".weight"): source.gguf[name].shape[0] for name in names}


def _transformers_weights(source: DecoderSource) -> Mapping[str, int]:
    has_text_config = None
    if source.files is not None:
        has_text_config = source.files.config("config.json").raw("text_config") is not None
    is_wrapped = source.family.is_wrapped_in_transformers(source.config, has_text_config)
    prefix = "model.language_model.layers" if is_wrapped else "model.layers"
    return _named_weights(source, prefix, source.family.transformers_projections)


def _named_weights(source: DecoderSource, prefix: str, names: Mapping[str, str]) -> Counter[str]:
    rows = Counter[str]()
    for path, layer in projections(source.decoder).items():
        index, name = in_layer(path)
        rows[f"{prefix}.{index}.{names.get(name, name)}"] += layer.out_features
    return rows
