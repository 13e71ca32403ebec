"""LoRA adapters, in PEFT's files or as GGUF.

An adapter runs beside its weights and is not merged into them. So it works on quantised weights,
and its small changes are not rounded away in 16-bit ones.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import lapilli as lp
from lapilli import Matrix, nn
from lapilli.engine.dtypes import Array
from lapilli.io.checkpoint import Checkpoint, open_safetensors
from lapilli.io.config import Config
from lapilli.io.stored import StoredTensor
from lapilli.models.decoder import Decoder, DecoderConfig
from lapilli.models.files import ModelFiles
from lapilli.models.text_model import text_tensors

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# PEFT's settings that are applied, that only concern training, or that the tensors show anyway.
_PEFT_KEYS = (
    "r lora_alpha use_rslora rank_pattern alpha_pattern peft_type init_lora_weights "
    "task_type auto_mapping peft_version base_model_name_or_path revision inference_mode "
    "lora_dropout eva_config megatron_core qalora_group_size runtime_config fan_in_fan_out "
    "target_modules exclude_modules layers_to_transform layers_pattern modules_to_save bias"
)
# The other ways to start an adapter also change the base model's weights.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")


class LoraLinear(nn.Linear):
    """A linear layer whose result gains `lora_B(lora_A(x)) * scaling`."""

    def __init__(self, base: nn.Linear, rank: int, scaling: float, *, bias: bool) -> None:
        super().__init__(base.in_features, base.out_features, bias, round_inputs=base.round_inputs)
        self.lora_A = nn.Linear(base.in_features, rank, bias=False)
        self.lora_B = nn.Linear(rank, base.out_features, bias=False)
        self.lora_dropout: nn.Dropout | None = None  # only training sets it
        self.scaling = scaling

    def forward(self, x: Matrix) -> Matrix:
        dropped = x if self.lora_dropout is None else self.lora_dropout(x)
        result: Matrix = super().forward(x) + self.lora_B(self.lora_A(dropped)) * self.scaling
        return result


class LoraEmbedding(nn.Embedding):
    """An embedding whose rows gain `lora_B(lora_A(indices)) * scaling`."""

    def __init__(self, base: nn.Embedding, rank: int, scaling: float) -> None:
        super().__init__(base.num_embeddings, base.embedding_dim)
        self.lora_A = nn.Embedding(base.num_embeddings, rank)
        self.lora_B = nn.Linear(rank, base.embedding_dim, bias=False)
        self.scaling = scaling

    def forward(self, indices: Matrix) -> Matrix:
        result: Matrix = super().forward(indices) + self.lora_B(self.lora_A(indices)) * self.scaling
        return result


@dataclass(frozen=True)
class Adapter:
    """An adapter's tensors, under the names and in the order of rows that the modules have."""

    origin: str
    matrices: dict[str, StoredTensor] = field(default_factory=dict)  # each lora_A and lora_B
    scalings: dict[str, float] = field(default_factory=dict)  # by the path of an adapted layer
    replacements: dict[str, StoredTensor] = field(default_factory=dict)  # whole weights
    dropout: float = 0.0  # the share of each lora_A's input that training drops

    def applied_to(self, base: Checkpoint) -> Checkpoint:
        """A replacement for one of two tied weights leaves the other as it was, as in PEFT."""
        tensors = {**base, **self.replacements, **self.matrices}
        return Checkpoint(f"{base.origin} with the adapter {self.origin}", tensors.items())

    def add_layers(self, decoder: nn.Module, tensors: Checkpoint) -> None:
        """Put a layer with the adapter's matrices in the place of each one that it adapts."""
        modules = dict(decoder.named_modules())
        for path, scaling in self.scalings.items():
            base, rank = modules.get(path), self.matrices[f"{path}.lora_B.weight"].shape[1]
            adapted: nn.Module
            if isinstance(base, nn.Linear):
                adapted = LoraLinear(base, rank, scaling, bias=f"{path}.bias" in tensors)
            elif isinstance(base, nn.Embedding):
                adapted = LoraEmbedding(base, rank, scaling)
            else:
                raise lp.FormatError(
                    f"{self.origin} adapts {path!r:.120}, which is no linear layer of this model"
                )
            parent, _, name = path.rpartition(".")
            setattr(modules[parent], name, adapted)


@dataclass(frozen=True)
class Arrangement:
    """How the tensors of an adapter's file, in one of its two forms, become those of modules."""

    family: type[Decoder]
    config: DecoderConfig
    is_gguf: bool

    def tensors(self, stored: Checkpoint) -> Checkpoint:
        """Rename, split and reorder tensors that have the names and the rows of weights."""
        family = self.family
        if self.is_gguf:
            renamed = stored.renamed(family.gguf_names).without(*family.unused)
            return family.tensors_from_gguf(renamed, self.config)
        renamed = text_tensors(stored).renamed(family.transformers_names).without(*family.unused)
        return family.tensors_from_transformers(renamed, self.config)

    def columns(self, path: str) -> Array | None:
        return self.family.adapter_columns(path, self.config, is_gguf=self.is_gguf)


def refuse_lone_adapter(files: ModelFiles) -> None:
    """For a folder without a model's config, say how to use the adapter that it may hold."""
    if files.find(PEFT_CONFIG) is not None:
        base = files.config(PEFT_CONFIG).get("base_model_name_or_path", str, "its base model")
        raise lp.ArgumentError(
            f"{files.name} is only an adapter; load {base:.200} with adapter={files.name!r}"
        )


def from_peft(files: ModelFiles, family: type[Decoder], config: DecoderConfig) -> Adapter:
    settings = files.config(PEFT_CONFIG)
    settings.choice("peft_type", ("LORA",), "the kind of adapter")
    if parameters := settings.raw("target_parameters"):  # PEFT's "all-linear" may add this itself
        raise lp.UnsupportedError(
            f"{settings.origin} adapts routed experts or other bare parameters (target_parameters "
            f"= {parameters!r:.120}); merge it into the weights with PEFT's merge_and_unload()"
        )
    Config({k: v for k, v in settings.items() if v is not False}, settings.origin).refuse_unknown(
        _PEFT_KEYS
    )
    if settings.raw("init_lora_weights") not in _PLAIN_STARTS:
        raise lp.UnsupportedError(
            f"{settings.origin}: init_lora_weights = {settings.raw('init_lora_weights')!r:.60} "
            "changes the base model's weights too; have PEFT convert it to a plain LoRA"
        )
    path = files.require(PEFT_WEIGHTS, "; Lapilli never reads a pickle such as adapter_model.bin")
    stored = open_safetensors([path], files.name).renamed({r"^base_model\.model\.": ""})
    stored = stored.transformed(r"\.lora_embedding_A$", _transposed).renamed(
        {
            r"\.lora_embedding_([AB])$": r".lora_\1.weight",
            r"\.lora_A\.weight$": ".weight.lora_a",
            r"\.lora_B\.weight$": ".weight.lora_b",
            r"\.base_layer\.": ".",
        }
    )

    def scaling(path: str, rank: int) -> float:
        expected = _for_module(settings, "rank_pattern", path, settings.count("r", 8))
        if rank != expected:
            raise lp.FormatError(f"{settings.origin}: r is {expected:g}, but {path} has {rank}")
        alpha = _for_module(settings, "alpha_pattern", path, settings.get("lora_alpha", float, 8.0))
        return alpha / (math.sqrt(rank) if settings.get("use_rslora", bool, False) else rank)

    adapter = _adapter(stored, Arrangement(family, config, is_gguf=False), scaling)
    return replace(adapter, dropout=settings.get("lora_dropout", float, 0.0))


def from_gguf(stored: Checkpoint, family: type[Decoder], config: DecoderConfig) -> Adapter:
    metadata = Config(dict(stored.metadata), stored.origin)
    if metadata.get("general.type", str, "model") != "adapter":
        raise lp.ArgumentError(f"adapter is {stored.origin}, which is a model and no adapter")
    metadata.choice("adapter.type", ("lora",), "the kind of adapter")
    architecture = metadata.get("general.architecture", str)
    if architecture not in family.gguf_architectures:
        raise lp.ArgumentError(
            f"{stored.origin} is an adapter for {architecture!r:.60}, but the model is a "
            f"{family.__name__}"
        )
    known = ("adapter.type", "adapter.lora.alpha", "adapter.lora.task_name")
    for key in stored.metadata:
        if key.startswith("adapter.") and key not in known:
            raise lp.UnsupportedError(f"{stored.origin}: its {key:.80} is not supported")
    alpha = metadata.get("adapter.lora.alpha", float, 0.0)
    arrangement = Arrangement(family, config, is_gguf=True)
    return _adapter(stored, arrangement, lambda path, rank: alpha / rank if alpha else 1.0)


def _adapter(
    stored: Checkpoint,
    arrangement: Arrangement,
    scaling: Callable[[str, int], float],
) -> Adapter:
    """From tensors named `X.weight.lora_a` and `X.weight.lora_b`, and whole ones beside them.

    A B matrix has a row for each row of its weight, so the family renames, splits and reorders it
    just as it does that weight. Each part of a split B keeps the whole A.
    """
    a_suffix, b_suffix = r"\.lora_a$", r"\.lora_b$"
    pairs: dict[str, tuple[str, StoredTensor]] = {}  # by the name of B in the file
    matrices = [name for name in stored if name.endswith((".lora_a", ".lora_b"))]
    if routed := [name for name in matrices if re.search(r"\.experts\.|_exps\.", name)]:
        raise lp.UnsupportedError(
            f"{stored.origin} adapts routed experts ({routed[0]:.120}); merge it into the weights"
        )
    for weight in {name.rpartition(".")[0] for name in matrices}:
        a, b = (stored.require(f"{weight}.lora_{which}", 2) for which in "ab")
        pairs[b.name] = weight.removesuffix(".weight"), a
    if not pairs:
        raise lp.FormatError(f"{stored.origin} holds no LoRA matrices")
    arranged, columns = arrangement.tensors, arrangement.columns
    whole = arranged(stored.without(a_suffix, b_suffix))
    adapter = Adapter(stored.origin)
    for name, tensor in whole.items():
        adapter.replacements[name] = with_columns(tensor, columns(name.removesuffix(".weight")))
    b_matrices = stored.only(lambda name: name.endswith(".lora_b")).renamed({b_suffix: ""})
    for name, b in arranged(b_matrices).items():
        path, (stored_path, a) = name.removesuffix(".weight"), pairs[b.name]
        a = with_columns(a, columns(path))
        adapter.matrices.update({f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b})
        adapter.scalings[path] = scaling(stored_path, b.shape[1])
        if not math.isfinite(adapter.scalings[path]):
            raise lp.FormatError(f"{stored.origin}: its alpha is not finite")
    return adapter


def with_columns(tensor: StoredTensor, order: Array | None) -> StoredTensor:
    if order is None or tensor.shape[1:] != order.shape:  # a wrong shape is refused by name later
        return tensor
    return tensor.mapped(lambda values: values[:, order])


def _transposed(tensor: StoredTensor) -> StoredTensor:
    return tensor.mapped(lambda values: values.T, tensor.shape[::-1])


def _for_module(settings: Config, key: str, path: str, usual: float) -> float:
    """PEFT gives a module the value of the first pattern that matches the end of its path."""
    patterns: Mapping[str, Any] = settings.get(key, dict, {})
    for pattern in patterns:
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", path):
                return settings.section(key).get(pattern, float)
        except re.error as error:
            raise lp.FormatError(f"{settings.origin}: {pattern!r:.80} in {key}: {error}") from None
    return usual
