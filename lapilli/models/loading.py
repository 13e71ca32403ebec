"""Opening a decoder: from a transformers folder, from a GGUF file, or with random weights."""

import functools
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

import lapilli as lp
from lapilli import nn
from lapilli.generate import text
from lapilli.io import float8
from lapilli.io.checkpoint import Checkpoint, MissingFileError, open_gguf
from lapilli.io.config import Config
from lapilli.io.stored import StoredTensor, random_blocks
from lapilli.models import adapters, registry, text_model
from lapilli.models.decoder import Decoder, DecoderConfig
from lapilli.models.distribution import CACHE, DENSE, EXPERTS, TABLES, Item, Share
from lapilli.models.experts import expert_weights, router_weights
from lapilli.models.families.llama import Llama
from lapilli.models.files import REFUSED_KEYS, ModelFiles
from lapilli.models.gguf_choice import only_file, split_tag, tagged_file
from lapilli.models.gguf_config import GgufConfig
from lapilli.models.placement import QUANTIZED_BITS, Precision, check_tensors, fill, storage_type
from lapilli.models.progress import progress_bar
from lapilli.nn.module import slots_of

Name = str | os.PathLike[str]
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class DecoderSource:
    """A decoder whose files are open and checked, and whose weights have not been read."""

    origin: str
    family: type[Decoder]
    config: DecoderConfig
    tensors: Checkpoint  # under the modules' names
    precision: Precision
    files: ModelFiles | None = None  # of a transformers folder
    gguf: Checkpoint | None = None  # a GGUF file's metadata, and its tensors under their own names
    adapter: adapters.Adapter | None = None

    @functools.cached_property
    def decoder(self) -> Decoder:
        """The tree of modules without weights, which can say what its layers will cache."""
        return self._build(self.config)

    @property
    def is_float32(self) -> bool:
        return all(self.precision.type_of(t) == "float32" for t in self.tensors.values())

    def weight_bytes(self, quantize: str | None = None) -> int:
        """The weights' bytes on the device: as they were asked for, or else under `quantize`."""
        precision = self.precision._replace(quantize=quantize or self.precision.quantize)
        return precision.nbytes(self.tensors.values())

    def weights(self) -> list[Item]:
        """List the weights that are to be placed. A tensor under two names is listed once."""
        modules, experts = dict(self.decoder.named_modules()), expert_weights(self.decoder)
        items: dict[StoredTensor, Item] = {}
        for name, tensor in self.tensors.items():
            path = name.split(".")
            layer = int(path[1]) if path[0] == "layers" else 0
            kind = EXPERTS if name in experts else DENSE
            if isinstance(modules.get(name.rpartition(".")[0]), nn.Embedding):
                kind = TABLES
            if tensor not in items or kind != TABLES:  # a table that is also the head is read whole
                items[tensor] = Item(name, layer, kind, self.precision.nbytes([tensor]))
        return list(items.values())

    def text_side(self) -> tuple[text.Tokenizer, text.GenerationConfig]:
        if self.files is not None:
            model_type = self.files.config("config.json").get("model_type", str, "")
            rule = self.family.tokenizer_rule(model_type)
            return text.from_folder(self.origin, self.files.find, rule)
        if self.gguf is not None:
            return text.from_gguf(self.origin, self.gguf.metadata)
        return text.ids_only(self.origin)

    def with_adapter(self, adapter: adapters.Adapter) -> "DecoderSource":
        tensors = _with_ties(adapter.applied_to(self.tensors), is_tied=False)
        in_float32 = self.precision.in_float32.union(adapter.matrices.values())
        precision = self.precision._replace(in_float32=in_float32)
        source = replace(self, tensors=tensors, precision=precision, adapter=adapter)
        check_tensors(source.decoder, source.tensors)
        return source

    def load(self, shares: Sequence[Share], context: int) -> Decoder:
        decoder = self._build(replace(self.config, context=context))
        elsewhere = {decoder.layers[i]: share.engine for share in shares[1:] for i in share.layers}
        spilled = (item for share in shares for item in share.on_host if item.kind != CACHE)
        on_host, engine = {self.tensors[item.name] for item in spilled}, shares[0].engine
        with progress_bar("tensors", len(self.tensors), None) as bar:
            fill(decoder, self.tensors, engine, self.precision, bar.update, elsewhere, on_host)
        return decoder

    def _build(self, config: DecoderConfig) -> Decoder:
        decoder = self.family(config)
        if self.adapter is not None:
            self.adapter.add_layers(decoder, self.tensors)
        return decoder


def open_decoder(
    name_or_path: Name,
    *,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    filename: str | None = None,
    revision: str | None = None,
    adapter: Name | None = None,
) -> DecoderSource:
    """Find a model by the arguments of `from_pretrained`, and check it against its family."""
    if quantize is not None and (quantize := str(quantize).lower()) not in QUANTIZED_BITS:
        raise lp.ArgumentError(f"quantize is {quantize!r}; expected 'q4_0', 'q8_0' or None")
    if not isinstance(adapter, str | os.PathLike | None):
        raise lp.DTypeError(f"adapter must be a name or a path, not {adapter!r:.60}")
    precision = Precision(None if dtype is None else storage_type(dtype), quantize)
    source = _find(name_or_path, filename, revision, precision)
    check_tensors(source.decoder, source.tensors)
    routers = frozenset(source.tensors[name] for name in router_weights(source.decoder))
    precision = source.precision._replace(in_float32=routers)
    source = replace(source, precision=precision)
    lora = _open_adapter(adapter, source)
    return source if lora is None else source.with_adapter(lora)


def random_decoder(
    config: DecoderConfig, format: str, family: type[Decoder] = Llama, in_q6_k: Collection[str] = ()
) -> DecoderSource:
    """A decoder with random weights in a block format. Those of one shape are drawn only once.

    As in GGUF files, vectors, convolutions and routers are float32. `in_q6_k` names the layers,
    such as "v_proj", that have that format instead.
    """
    decoder = family(config)
    slots, routers = slots_of(decoder), router_weights(decoder)

    @functools.cache
    def values(type: str, shape: tuple[int, ...]) -> NDArray[Any]:
        if type != "float32":
            return random_blocks(type, *shape)
        if len(shape) == 1:
            return np.ones(shape, np.float32)
        return np.random.default_rng(0).normal(0, shape[-1] ** -0.5, shape).astype(np.float32)

    def tensor(name: str, shape: tuple[int, ...]) -> StoredTensor:
        type = format if len(shape) == 2 and name not in routers else "float32"
        if type == format and name.split(".")[-2] in in_q6_k:
            type = "q6_k"
        return StoredTensor(name, type, shape, lambda start, end: values(type, shape)[start:end])

    tensors = [(name, tensor(name, s.shape)) for name, s in slots.items() if s.is_persistent]
    return DecoderSource("random", family, config, Checkpoint("random", tensors), Precision())


def _find(
    name: Name, filename: str | None, revision: str | None, precision: Precision
) -> DecoderSource:
    name, tag = split_tag(name) if isinstance(name, str) else (name, None)
    is_latest = tag == "latest"  # Ollama's word for no tag in particular
    tag = None if is_latest else tag
    if tag and filename:
        raise lp.ArgumentError(f"{name}:{tag} names a file already, so it takes no filename")
    if (path := _as_file(name, may_be_missing=not (filename or tag))) is not None:
        if filename or revision or tag:
            raise lp.ArgumentError(f"{path} is a file, so it takes no filename and no revision")
        return _from_gguf(_open_gguf_file(path), precision)
    files = ModelFiles(name, revision)
    filename = tagged_file(files, tag) if tag else filename
    if not filename:
        try:
            return _from_transformers(files, precision)
        except (MissingFileError, lp.UnsupportedError):  # GGUF files may come with a config.json
            if (filename := only_file(files, takes_default=is_latest)) is None:
                raise
    return _from_gguf(open_gguf(str(filename), files.find_newest), precision)


def _as_file(name_or_path: Any, *, may_be_missing: bool = True) -> Path | None:
    """The path, if it stands for one file and not for a folder or a repository on the hub."""
    if not isinstance(name_or_path, str | os.PathLike):
        return None
    path = Path(os.path.expanduser(name_or_path))
    is_missing_file = may_be_missing and path.suffix == ".gguf" and not path.is_dir()
    return path if path.is_file() or is_missing_file else None


def _open_gguf_file(path: Path) -> Checkpoint:
    return open_gguf(str(path), lambda name: Path(name) if os.path.isfile(name) else None)


def _from_gguf(stored: Checkpoint, precision: Precision) -> DecoderSource:
    metadata = Config(dict(stored.metadata), stored.origin)
    if metadata.get("general.type", str, "model") == "adapter":
        raise lp.ArgumentError(f"{stored.origin} is an adapter; give it as adapter= with its model")
    family = registry.decoder_for_gguf(metadata)
    architecture = metadata.get("general.architecture", str)
    stored = text_model.without_prediction_layers(stored, architecture)
    precision, stored = _for_float8(precision, stored), float8.widened_from_gguf(stored)
    settings = GgufConfig(stored, architecture)
    tensors = stored.renamed(family.gguf_names)
    config = family.config_from_gguf(settings, tensors)
    settings.refuse_unread()
    tensors = family.tensors_from_gguf(tensors.without(*family.unused), config)
    tensors = _with_ties(tensors, config.tie_word_embeddings)
    return DecoderSource(stored.origin, family, config, tensors, precision, gguf=stored)


def _from_transformers(files: ModelFiles, precision: Precision) -> DecoderSource:
    if files.find_newest("config.json") is None:
        adapters.refuse_lone_adapter(files)
    files.require("config.json", "; for a GGUF file there, give its filename")
    outer = files.config("config.json")
    family, settings = registry.decoder_for_transformers(outer), text_model.text_settings(outer)
    for each in (outer, settings):
        _refuse_keys(each, family)
    config = family.config_from_transformers(settings)
    stored = text_model.text_tensors(files.checkpoint())
    precision, stored = _for_float8(precision, stored), _as_quantized(stored, settings)
    tensors = stored.renamed(family.transformers_names).without(*family.unused)
    tensors = family.tensors_from_transformers(tensors, config)
    tensors = _with_ties(tensors, config.tie_word_embeddings)
    return DecoderSource(files.name, family, config, tensors, precision, files=files)


def _refuse_keys(settings: Config, family: type[Decoder]) -> None:
    applied = ("quantization_config", *family.applied_keys)
    settings.refuse(*(key for key in REFUSED_KEYS if key not in applied))
    if not settings.get("is_causal", bool, True):
        raise lp.UnsupportedError(f"{settings.origin}: is_causal is false, so it cannot generate")


def _as_quantized(stored: Checkpoint, settings: Config) -> Checkpoint:
    """Apply a folder's `quantization_config`. MXFP4's blocks are known by their tensors' names."""
    if not settings.raw("quantization_config"):
        return stored
    quantization = settings.section("quantization_config")
    method = quantization.choice("quant_method", ("fp8", "mxfp4"), "the quantization_config", "")
    if method == "mxfp4":
        return stored
    match quantization.raw("weight_block_size"):
        case None:
            return float8.widened_from_transformers(stored, None)
        case [int(rows), int(width)] if rows > 0 and width > 0:
            return float8.widened_from_transformers(stored, (rows, width))
        case other:
            raise lp.FormatError(
                f"{settings.origin}: weight_block_size is {other!r:.60}; expected two counts"
            )


def _for_float8(precision: Precision, stored: Checkpoint) -> Precision:
    """No kernel reads 8-bit floats, so by default they become bfloat16, as in transformers."""
    if precision.dtype is None and float8.has_float8(stored):
        return precision._replace(dtype="bfloat16")
    return precision


def _with_ties(tensors: Checkpoint, is_tied: bool) -> Checkpoint:
    """Give the head and the embedding one tensor, if one is absent under a tie or both are equal.

    A stored head that differs is used whatever the config says, as in transformers.
    """
    embedding, head = tensors.get(_EMBEDDING), tensors.get(_HEAD)
    if embedding and head:
        return tensors.updated({_HEAD: embedding}) if embedding.equals(head) else tensors
    if (only := embedding or head) and is_tied:
        return tensors.updated({_EMBEDDING: only, _HEAD: only})
    return tensors


def _open_adapter(adapter: Name | None, source: DecoderSource) -> adapters.Adapter | None:
    """The adapter that was asked for, or else the one that lies beside the weights."""
    if adapter is None:
        if source.files is None or source.files.find(adapters.PEFT_CONFIG) is None:
            return None
        return adapters.from_peft(source.files, source.family, source.config)
    path = _as_file(adapter)
    if path is None:
        return adapters.from_peft(ModelFiles(adapter), source.family, source.config)
    if path.name in (adapters.PEFT_CONFIG, adapters.PEFT_WEIGHTS):
        return adapters.from_peft(ModelFiles(path.parent), source.family, source.config)
    return adapters.from_gguf(_open_gguf_file(path), source.family, source.config)
