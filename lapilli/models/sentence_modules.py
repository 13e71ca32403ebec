"""sentence-transformers' files: its settings, and the modules that follow the encoder.

Those are a pooling, and any dense layers and norms. Each key of the files is honoured, known to be
harmless, or refused.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import lapilli as lp
from lapilli import Matrix, nn, ops
from lapilli.io.config import Config, read_json
from lapilli.models.encoder import EncoderConfig
from lapilli.models.files import ModelFiles
from lapilli.models.placement import Precision, fill

_FORMER_NAMES = ("roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_ARGUMENTS = "model_args model_kwargs tokenizer_args processor_kwargs config_args config_kwargs"
# These choose how PyTorch loads and runs a model, and not what it computes.
_LOADING = "attn_implementation torch_dtype dtype trust_remote_code device_map add_pooling_layer"
_USUAL_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
}
# Each pooling mode's flag in the older files, in the order in which their results are joined.
_MODE_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ON_SENTENCES = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
_DENSE_ACTIVATIONS: dict[str, Callable[[Matrix], Matrix]] = {
    "Identity": lambda x: x,
    "Tanh": ops.tanh,
    "ReLU": ops.relu,
    "GELU": ops.gelu,
}


def encoder_settings(files: ModelFiles, folder: str) -> Config:
    name = f"{folder}sentence_bert_config.json"
    if files.find("modules.json") and not files.find(name):
        former = (f"{folder}sentence_{kind}_config.json" for kind in _FORMER_NAMES)
        name = next(filter(files.find, former), name)
    settings = files.optional_config(name)
    task = settings.get("transformer_task", str, "feature-extraction")
    method, output = _USUAL_OUTPUTS.get(task, (None, None))
    usual = {"transformer_task": output and task, "module_output_name": output}
    text = {"modality_config": {"text": {"method": "forward", "method_output_name": method}}}
    settings.refuse_unknown(f"max_seq_length do_lower_case unpad_inputs {_ARGUMENTS}", usual | text)
    for key in ("model_args", "model_kwargs"):
        settings.section(key).refuse_unknown(_LOADING)
    return settings


def model_settings(files: ModelFiles) -> Config:
    settings = files.optional_config("config_sentence_transformers.json")
    settings.refuse_unknown(
        "__version__ model_type prompts default_prompt_name similarity_fn_name truncate_dim "
        "activation_fn keep_in_fp32_modules"
    )
    return settings


@dataclass(frozen=True)
class Modules:
    """A model's modules.json. Folders are empty or end in a slash."""

    encoder_folder: str = ""
    pooling: tuple[str, ...] = ("mean",)
    pools_prompt: bool = True
    after: tuple[tuple[str, str], ...] = ()  # kind and folder


def read_modules(files: ModelFiles) -> Modules:
    """A bare encoder has no list, and gets mean pooling, as in sentence-transformers."""
    path = files.find("modules.json")
    if path is None:
        return Modules()
    listed = read_json(path)
    if not isinstance(listed, list):
        raise lp.FormatError(f"{path}: expected a list of modules, got {listed!r:.60}")
    entries = [Config(entry, str(path)) for entry in listed]
    kinds = [e.get("type", str) for e in entries]
    kinds = [k.rpartition(".")[2] if k.startswith("sentence_transformers.") else k for k in kinds]
    if kinds[:2] != ["Transformer", "Pooling"] or not {"Dense", "Normalize"} >= set(kinds[2:]):
        raise lp.UnsupportedError(
            f"{files.name} has the modules {', '.join(kinds)}; TextEncoder knows a Transformer, "
            "then a Pooling, then any of Dense and Normalize"
        )
    folders = [f"{name}/" if (name := e.get("path", str, "")) else "" for e in entries]
    pooling = files.config(f"{folders[1]}config.json")
    flags = " ".join(_MODE_FLAGS.values())
    pooling.refuse_unknown(
        f"embedding_dimension word_embedding_dimension include_prompt pooling_mode {flags}"
    )
    after = tuple(zip(kinds[2:], folders[2:], strict=True))
    return Modules(
        folders[0], _read_modes(pooling), pooling.get("include_prompt", bool, True), after
    )


def _read_modes(config: Config) -> tuple[str, ...]:
    modes = config.raw("pooling_mode") or [m for m, flag in _MODE_FLAGS.items() if config.raw(flag)]
    modes = tuple(map(str, modes if isinstance(modes, list) else [modes])) or ("mean",)
    for mode in modes:
        if mode not in _MODE_FLAGS:
            raise lp.UnsupportedError(
                f"{config.origin}: TextEncoder does not know the pooling {mode!r}; "
                f"it knows {', '.join(_MODE_FLAGS)}"
            )
    return modes


class Head:
    """Token vectors to one float32 vector per text."""

    def __init__(
        self,
        files: ModelFiles,
        modules: Modules,
        encoder: EncoderConfig,
        engine: lp.Engine,
        precision: Precision,
    ) -> None:
        self._modes = modules.pooling
        self._ranks = engine.matrix(np.arange(1, encoder.max_length + 1).reshape(-1, 1), "float32")
        self._steps: list[Callable[[Matrix], Matrix]] = []
        self.dimension = encoder.hidden_size * len(self._modes)
        for kind, folder in modules.after:
            if kind == "Dense":
                dense = self._add_dense(files.config(f"{folder}config.json"))
                fill(dense, files.checkpoint(folder), engine, precision)
            else:
                if files.is_folder:
                    files.optional_config(f"{folder}config.json").refuse_unknown("", _ON_SENTENCES)
                self._steps.append(ops.normalize)

    def __call__(self, tokens: Matrix, mask: Matrix, skipped: int = 0) -> Matrix:
        """The first `skipped` tokens are a prompt's, and are left out."""
        with tokens.engine.scope("pooling"):
            tokens, keep = tokens[:, skipped:], mask[:, skipped:, None]
            pooled = [self._pool(mode, tokens, keep, skipped) for mode in self._modes]
            x = ops.concat(pooled, axis=1) if len(pooled) > 1 else pooled[0]
            for step in self._steps:
                x = step(x)
            return x

    def _pool(self, mode: str, tokens: Matrix, keep: Matrix, skipped: int) -> Matrix:
        if mode == "cls":
            return tokens[:, 0].astype("float32")
        if mode == "max":
            return ops.max(ops.where(keep, tokens, -np.inf), axis=1).astype("float32")
        shares = keep.astype("float32")
        ranks = self._ranks[: tokens.shape[1]]
        if mode == "weightedmean":
            shares = shares * self._ranks[skipped:][: len(ranks)]
        elif mode == "lasttoken":
            shares = (ranks == ops.sum(shares, axis=1, keepdims=True)).astype("float32")
        total = ops.sum(shares, axis=1)
        divisor = ops.sqrt(total) if mode == "mean_sqrt_len_tokens" else total
        return ops.sum(tokens * shares, axis=1) / divisor

    def _add_dense(self, config: Config) -> nn.Module:
        activation = config.get("activation_function", str, "Tanh").rpartition(".")[2]
        if activation not in _DENSE_ACTIVATIONS or config.raw("use_residual"):
            raise lp.UnsupportedError(
                f"{config.origin}: TextEncoder knows Dense modules with no residual and one of "
                f"{', '.join(_DENSE_ACTIVATIONS)}; this one has {activation} and "
                f"{'a' if config.raw('use_residual') else 'no'} residual"
            )
        known = "in_features out_features bias activation_function use_residual"
        config.refuse_unknown(known, _ON_SENTENCES)
        outputs, bias = config.count("out_features"), config.get("bias", bool, True)
        dense = nn.Sequential({"linear": nn.Linear(self.dimension, outputs, bias)})
        self._steps += [dense, _DENSE_ACTIVATIONS[activation]]
        self.dimension = outputs
        return dense
