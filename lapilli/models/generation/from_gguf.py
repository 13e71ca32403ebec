"""A checkpoint as llama.cpp saves it: one GGUF file, or several parts."""

import re
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

import lapilli as lp
from lapilli.io.checkpoint import open_gguf
from lapilli.io.stored import StoredTensor
from lapilli.models.files import Config
from lapilli.models.generation.architecture import (
    Architecture,
    Floats,
    Rotary,
    layer_count,
    long_rope_gain,
)
from lapilli.models.generation.checkpoint import Checkpoint, Stored, without_stacks
from lapilli.models.generation.gguf_tokenizer import vocabulary_of

_ARCHITECTURES = ("llama", "qwen2", "qwen3", "gemma3", "phi3")
_NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "qkv")},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_OWN_NAMES = {
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "gemma3": {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
}
_KNOWN_KEYS = re.compile(
    r"vocab_size|context_length|embedding_length|block_count|feed_forward_length|"
    r"final_logit_softcapping|expert_(used_)?count|rope\.(dimension_count|freq_base(_swa)?)|"
    r"rope\.scaling\.(type|factor|attn_factor|original_context_length|finetuned)|"
    r"attention\.(head_count(_kv)?|key_length|value_length|layer_norm_rms_epsilon|sliding_window)"
)
_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
_GEMMA_27B_LAYERS = 62  # the one size whose scores are not scaled by the heads' width


def read(name: str, find: Callable[[str], Path | None]) -> Checkpoint:
    """`find` gives the path of this file, or of another part."""
    opened = open_gguf(name, find)
    metadata, tensors = Config(dict(opened.metadata), name), dict(opened)
    architecture = _architecture(metadata, tensors).check(name)
    names = _NAMES | _OWN_NAMES.get(architecture.name, {})
    stored = {
        ".".join({"blk": "layers", **names}.get(word, word) for word in key.split(".")): Stored(
            tensor.type, tensor.shape, tensor.nbytes, tensor.read
        )
        for key, tensor in tensors.items()
        if not key.startswith("rope_")
    }
    stored = without_stacks(stored, architecture, name)
    return Checkpoint(name, architecture, stored, lambda: vocabulary_of(metadata))


def _architecture(metadata: Config, tensors: dict[str, StoredTensor]) -> Architecture:
    name, origin = metadata.get("general.architecture", str), metadata.origin
    if name not in _ARCHITECTURES:
        raise lp.UnsupportedError(
            f"{origin}: the architecture {name!r:.60} is not supported; TextGenerator runs "
            f"{', '.join(_ARCHITECTURES)}, and Mistral as llama"
        )
    keys = [key for key in list(metadata.keys()) if key.startswith(f"{name}.")]
    config = Config({key.partition(".")[2]: metadata.raw(key) for key in keys}, origin)
    if config.get("expert_count", int, 0):
        raise lp.UnsupportedError(f"{origin}: a mixture of experts is not supported")
    if unknown := [key for key in keys if not _KNOWN_KEYS.fullmatch(key.partition(".")[2])]:
        warnings.warn(f"{origin}: {unknown!r:.200} are not known, and not applied", stacklevel=1)
    if "token_embd.weight" not in tensors:
        raise lp.FormatError(f"{origin} has no token_embd.weight, so it is not a whole model")
    width, heads = config.count("embedding_length"), config.count("attention.head_count")
    head_width, gemma = config.count("attention.key_length", width // heads), name == "gemma3"
    layers = layer_count(config.count("block_count"), origin)
    window = max(config.get("attention.sliding_window", int, 0), 0) or None
    local = Rotary(config.get("rope.freq_base_swa", float, 10000.0), head_width)
    return Architecture(
        name=name,
        width=width,
        hidden=config.count("feed_forward_length"),
        heads=heads,
        key_heads=config.count("attention.head_count_kv", heads),
        head_width=head_width,
        vocabulary=tensors["token_embd.weight"].shape[0],
        context=config.count("context_length"),
        eps=config.get("attention.layer_norm_rms_epsilon", float),
        windows=tuple([None if gemma and layer % 6 == 5 else window for layer in range(layers)]),
        rotary=_rotary(config, tensors, head_width, interleaved=name == "llama"),
        local_rotary=local if gemma else None,
        scale=(width / heads) ** -0.5 if gemma and layers == _GEMMA_27B_LAYERS else None,
        activation="gelu_tanh" if gemma else "silu",
        logit_cap=config.get("final_logit_softcapping", float, 0.0) or None,
    )


def _rotary(
    config: Config, tensors: dict[str, StoredTensor], head_width: int, *, interleaved: bool
) -> Rotary:
    """Llama's rows of q and k are stored in the order that makes neighbours pairs."""
    kind, context = config.get("rope.scaling.type", str, "linear"), config.count("context_length")
    if kind not in ("none", "linear", "longrope"):
        raise lp.UnsupportedError(
            f"{config.origin}: the rotary scaling {kind!r:.60} is not supported"
        )
    factor = config.get("rope.scaling.factor", float, 0.0) * (kind == "linear") or 1.0

    def divisors(name: str) -> Floats | None:
        tensor = tensors.get(f"rope_{name}.weight")
        return None if tensor is None else factor * tensor.read().astype(np.float64)

    usual = next((d for d in map(divisors, ("freqs", "factors_short")) if d is not None), factor)
    long, short = (
        divisors("factors_long"),
        config.count("rope.scaling.original_context_length", context),
    )
    gain = 1.0 if long is None else long_rope_gain(context, short)
    return Rotary(
        config.get("rope.freq_base", float, 10000.0),
        config.count("rope.dimension_count", head_width),
        usual,
        long,
        short,
        config.get("rope.scaling.attn_factor", float, gain),
        interleaved,
    )
