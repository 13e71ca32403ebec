"""A checkpoint as transformers saves it: config.json, safetensors files and tokenizer.json."""

import functools
import math
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

import lapilli as lp
from lapilli.base.extras import needs
from lapilli.models.files import Config, ModelFiles, damaged
from lapilli.models.generation.architecture import (
    Architecture,
    Floats,
    Rotary,
    layer_count,
    long_rope_gain,
)
from lapilli.models.generation.checkpoint import Checkpoint, Stored, without_stacks
from lapilli.models.generation.vocabulary import Vocabulary
from lapilli.models.weights import opened, safetensors_paths

# What each model type's class assumes where config.json is silent.
_GEMMA = {"rope_theta": 1e6, "head_dim": 256, "sliding_window": 4096, "vocab_size": 262208}
_GEMMA |= {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131072}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"sliding_window": 4096},
    "qwen2": {},
    "qwen3": {"head_dim": 128},
    "gemma3_text": _GEMMA | {"tie_word_embeddings": True},
    "phi3": {"rms_norm_eps": 1e-5},
}
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), "gelu_tanh")
_REFUSED = ("quantization_config", "attn_logit_softcapping", "use_bidirectional_attention")
_TYPES = {"F64": "float32", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_PREFIX = re.compile(r"(model\.)?(language_model\.)?(model\.)?")
_UNUSED = re.compile(r"^(vision_tower|multi_modal_projector)\.|rotary_emb\.inv_freq$")
# Those of generation_config.json that would change a text, and that `generate` has no argument for.
_UNAPPLIED = ("bad_words_ids", "suppress_tokens", "no_repeat_ngram_size", "min_new_tokens")


def read(files: ModelFiles) -> Checkpoint:
    files.require("config.json", "; for a GGUF file there, give its filename")
    outer = files.config("config.json")
    config = _text_config(outer)
    architecture = _architecture(config).check(config.origin)
    tensors = without_stacks(_tensors(files), architecture, files.name)
    if config.get("tie_word_embeddings", bool, False):
        head = tensors.pop("lm_head.weight", None)
        tensors |= (
            {"embed_tokens.weight": head} if head and "embed_tokens.weight" not in tensors else {}
        )
    elif "lm_head.weight" not in tensors:
        raise lp.FormatError(f"{files.name} has no lm_head.weight, and does not tie its embeddings")
    return Checkpoint(files.name, architecture, tensors, lambda: _vocabulary(files, outer, config))


def _text_config(outer: Config) -> Config:
    kind = outer.get("model_type", str)
    values = outer.section("text_config") if kind == "gemma3" else outer
    kind = "gemma3_text" if kind == "gemma3" else kind
    if kind not in _DEFAULTS:
        raise lp.UnsupportedError(
            f"{outer.origin}: the architecture {kind!r} is not supported; TextGenerator runs "
            f"{', '.join(_DEFAULTS)}"
        )
    for key in _REFUSED:
        if outer.raw(key) or values.raw(key):
            raise lp.UnsupportedError(f"{outer.origin}: its {key} is not supported")
    given = {key: values.raw(key) for key in list(values.keys())}
    return Config(_DEFAULTS[kind] | given | {"model_type": kind}, outer.origin)


def _architecture(config: Config) -> Architecture:
    name = config.get("model_type", str).removesuffix("_text")
    width, heads, gemma = (
        config.count("hidden_size"),
        config.count("num_attention_heads"),
        name == "gemma3",
    )
    head_width = config.count("head_dim", width // heads)
    context = config.count("max_position_embeddings", 4096)
    activation = config.get(
        *("hidden_activation", str, "gelu_new") if gemma else ("hidden_act", str, "silu")
    )
    if activation not in _ACTIVATIONS:
        raise lp.UnsupportedError(
            f"{config.origin}: the activation {activation!r} is not supported"
        )
    return Architecture(
        name=name,
        width=width,
        hidden=config.count("intermediate_size"),
        heads=heads,
        key_heads=config.count("num_key_value_heads", heads),
        head_width=head_width,
        vocabulary=config.count("vocab_size"),
        context=context,
        eps=config.get("rms_norm_eps", float, 1e-6),
        windows=_windows(config, name),
        rotary=_rotary(config, "full_attention", head_width, context),
        local_rotary=_rotary(config, "sliding_attention", head_width, context) if gemma else None,
        scale=config.count("query_pre_attn_scalar", 256) ** -0.5 if gemma else None,
        activation=_ACTIVATIONS[activation],
        norm_offset=float(gemma),
        logit_cap=config.get("final_logit_softcapping", float, 0.0) or None,
    )


def _windows(config: Config, name: str) -> tuple[int | None, ...]:
    layers = range(layer_count(config.count("num_hidden_layers"), config.origin))
    switched = not name.startswith("qwen") or config.get("use_sliding_window", bool, False)
    window = config.get("sliding_window", int, 0) if name != "llama" and switched else 0
    if kinds := config.get("layer_types", list, []):
        if len(kinds) != len(layers) or any(
            k not in ("full_attention", "sliding_attention") for k in kinds
        ):
            raise lp.UnsupportedError(f"{config.origin}: the layer_types {kinds!r:.80} do not suit")
        sliding = [kind == "sliding_attention" for kind in kinds]
    elif name == "gemma3":
        sliding = [(layer + 1) % config.count("sliding_window_pattern", 6) > 0 for layer in layers]
    else:
        first = config.get("max_window_layers", int, 28) if name.startswith("qwen") else 0
        sliding = [layer >= first for layer in layers]
    return tuple([window if slides and window > 0 else None for slides in sliding])


def _rotary(config: Config, layers: str, head_width: int, context: int) -> Rotary:
    """transformers 5 has all of it in `rope_parameters`, and earlier ones have several keys."""
    local, own = layers == "sliding_attention", config.section("rope_parameters")
    if own.raw(layers) is not None:
        own = own.section(layers)
    elif local or not own.keys():
        own = Config({}, config.origin) if local else config.section("rope_scaling")
    usual = config.get("rope_local_base_freq" if local else "rope_theta", float, 10000.0)
    share = own.get("partial_rotary_factor", float, config.get("partial_rotary_factor", float, 1.0))
    plain = Rotary(
        own.get("rope_theta", float, usual), int(head_width * share) if 0 < share <= 1 else 0
    )
    kind = own.get("rope_type", str, own.get("type", str, "default"))
    key = "original_max_position_embeddings"
    short = config.count(key, own.count(key, context))
    if kind == "default":
        return plain
    if kind == "linear":
        return Rotary(plain.base, plain.width, own.get("factor", float))
    if kind == "llama3":
        turns = short * plain.frequencies(0) / (2 * math.pi)  # within the original context
        band = [own.get(f"{end}_freq_factor", float) for end in ("low", "high")]
        kept = np.interp(turns, band, [0, 1])
        return Rotary(plain.base, plain.width, 1 / (kept + (1 - kept) / own.get("factor", float)))
    if kind in ("longrope", "su"):
        stretched = round(own.get("factor", float, context / short) * short)
        gain = own.get("attention_factor", float, long_rope_gain(max(stretched, 1), short))
        factors = (_numbers(own, f"{length}_factor") for length in ("short", "long"))
        return Rotary(plain.base, plain.width, next(factors), next(factors), short, gain)
    raise lp.UnsupportedError(
        f"{config.origin}: the rotary scaling {kind!r} is not supported; TextGenerator has linear, "
        "llama3 and longrope"
    )


def _numbers(config: Config, key: str) -> Floats:
    values = config.get(key, list)
    if not all(isinstance(value, int | float) for value in values):
        raise lp.FormatError(f"{config.origin}: {key!r} must be a list of numbers")
    return np.array(values, np.float64)


def _tensors(files: ModelFiles) -> dict[str, Stored]:
    tensors = {}
    for path in safetensors_paths(files):
        with opened(path) as file:
            for stored in list(file.keys()):
                name, header = _PREFIX.sub("", stored, 1), file.get_slice(stored)
                if _UNUSED.search(name):
                    continue
                if header.get_dtype() not in _TYPES:
                    raise lp.UnsupportedError(f"{path}: {stored} is stored as {header.get_dtype()}")
                kind, shape = _TYPES[header.get_dtype()], tuple(header.get_shape())
                nbytes = math.prod(shape) * np.dtype(kind).itemsize
                tensors[name] = Stored(
                    kind, shape, nbytes, functools.partial(_tensor, path, stored)
                )
    return tensors


def _tensor(path: Path, name: str) -> Any:
    """Each from a mapping of its own, so that the pages already read do not pile up."""
    with opened(path) as file:
        return file.get_tensor(name)


def _vocabulary(files: ModelFiles, outer: Config, config: Config) -> Vocabulary:
    with needs("models"):
        import tokenizers
    generation = files.optional_config("generation_config.json")
    if unapplied := [key for key in _UNAPPLIED if generation.raw(key)]:
        warnings.warn(
            f"{generation.origin}: {', '.join(unapplied)} will not be applied", stacklevel=1
        )
    named = [each.raw("eos_token_id") for each in (generation, outer, config)]
    ends = next((ids if isinstance(ids, list) else [ids] for ids in named if ids is not None), [])
    if not all(type(token) is int for token in ends):
        raise lp.FormatError(f"{files.name}: eos_token_id is {ends!r:.60}; expected ids")
    path = files.find("tokenizer.json")
    if path is None:
        return Vocabulary(files.name, None, [], ends, None, {})
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise damaged(path, "a tokenizer", error) from None
    backend.no_padding()
    backend.no_truncation()
    settings = files.optional_config("tokenizer_config.json")
    specials: dict[str, str] = {}
    for key in ("bos_token", "eos_token", "unk_token", "pad_token"):
        token = (
            settings.section(key).raw("content")
            if isinstance(settings.raw(key), dict)
            else settings.raw(key)
        )
        specials |= {key: token} if isinstance(token, str) else {}
    start, end = (backend.token_to_id(specials.get(key, "")) for key in ("bos_token", "eos_token"))
    framed = backend.encode("a")
    starts = framed.ids[: [*framed.special_tokens_mask, 0].index(0)]
    if not starts and settings.get("add_bos_token", bool, False) and start is not None:
        starts = [start]
    ends = ends or [end] * (end is not None)
    return Vocabulary(files.name, backend, starts, ends, _template(files, settings), specials)


def _template(files: ModelFiles, settings: Config) -> str | None:
    if path := files.find("chat_template.jinja"):
        return path.read_text("utf-8-sig", "replace")
    if isinstance(several := settings.raw("chat_template"), list):
        entries = [Config(entry, settings.origin) for entry in several]
        return next((e.get("template", str) for e in entries if e.raw("name") == "default"), None)
    return settings.get("chat_template", str, "") or None
