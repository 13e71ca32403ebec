"""Small random decoders, transformers' logits for any, and a converter to GGUF."""

import json
from collections.abc import Callable
from typing import NamedTuple

import gguf
import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from tests.models import qwen3_5

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = np.random.default_rng(0).integers(3, 260, 14).tolist()
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:"
)
TEXTS = [
    "x  12, and it's 3.14159\t\tor\n\n 1,000,000?!  ",
    "Größe, naïve café; Привет, мир! Ελλάδα",
    "日本語のテキスト、中文。한국어 ٣٤٥ مرحبا नमस्ते ไทย",
    "🌋👩\u200d👩\u200d👧 def f(x):\r\n    return x**2  # I'LL",
]
_SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONG = {"short_factor": [1.0, 1.5] * 6, "long_factor": [2.0, 3.0] * 6}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}
_YARN |= {"original_max_position_embeddings": 64}
_GEMMA4 = {"vocab_size": 280, "head_dim": 32, "global_head_dim": 56, "sliding_window": 5}
_GEMMA4 |= {"final_logit_softcapping": 9.0}
# No two of these are equal, nor are the widths of all queries (192) and of all keys (64).
DISTINCT_SIZES = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 3}
DISTINCT_SIZES |= {"vocab_size": 280}  # with room for the tokens that a tokenizer class adds
DISTINCT_SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 32}


def byte_tokenizer():
    """Three control tokens, and then a token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    places = {token: i for i, token in enumerate(["<pad>", "<s>", "</s>", *alphabet, "ab"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(places, [("a", "b")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<pad>", "<s>", "</s>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    return backend


def fallback_tokenizer():
    """As Gemma's: characters, with a token for each byte of those that it lacks."""
    bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
    tokens = ["<pad>", "<s>", "</s>", *bytes_, "a", "b", "ab", "\u2581"]
    tokens += [f"<unused{index}>" for index in range(DISTINCT_SIZES["vocab_size"] - len(tokens))]
    places = {token: i for i, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(places, [("a", "b")], byte_fallback=True))
    backend.normalizer = tokenizers.normalizers.Replace(" ", "\u2581")
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence(
        [steps.Replace("\u2581", " "), steps.ByteFallback(), steps.Fuse()]
    )
    backend.add_special_tokens(tokens[:3])
    return backend


def _with_experts_apart(metadata, tensors):
    """A rewrite that gives the experts' gate and up a tensor each."""
    for name in [name for name in tensors if ".ffn_gate_up_exps." in name]:
        for part, half in zip(("gate", "up"), np.split(tensors.pop(name), 2, axis=1), strict=True):
            tensors[name.replace("gate_up", part)] = half


def _without_keys(*endings):
    """A rewrite that drops the keys that older converters did not write."""

    def change(metadata, tensors):
        for ending in endings:
            (key,) = [key for key in metadata if key.endswith(ending)]
            del metadata[key]

    return change


def fuse_gate_and_up(metadata, tensors):
    for name in [name for name in tensors if "ffn_gate_exps" in name]:
        gate, up = tensors.pop(name), tensors.pop(name.replace("gate", "up"))
        tensors[name.replace("gate", "gate_up")] = np.concatenate([gate, up], 1)


class Kind(NamedTuple):
    """A small random model of one family. `test_families.py` holds each to transformers."""

    model_type: str
    settings: dict  # what sets it apart; it goes before the common sizes
    conversions: tuple = ((),)  # for each GGUF file to try, the flags of llama.cpp's converter
    rewrites: tuple = ()  # for each other form of the first file, a function for `rewritten`
    tokenizer: Callable = byte_tokenizer
    publish: Callable | None = None  # changes the saved folder to the form that is published


# The windows are far shorter than the tests' texts.
KINDS = {
    "llama": Kind("llama", {"tie_word_embeddings": True}, ((), ("--fuse-qkv",))),
    "llama3": Kind(
        "llama",
        {
            "rope_parameters": _LLAMA3
            | {"rope_type": "llama3", "rope_theta": 5e5, "original_max_position_embeddings": 64}
        },
    ),
    "mistral": Kind("mistral", {"sliding_window": 5}, ()),  # the converter drops the window
    "qwen2": Kind("qwen2", _SLIDING, ()),  # GGUF has no place for which layers have windows
    "qwen3": Kind("qwen3", {"head_dim": 64, "num_attention_heads": 4}),
    "qwen3_moe": Kind(
        "qwen3_moe",
        {"num_experts": 7, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
        | {"norm_topk_prob": True},
        rewrites=(fuse_gate_and_up,),  # the converter does that for newer families only
    ),
    "qwen3_moe-mixed": Kind(
        "qwen3_moe",
        {"num_experts": 9, "num_experts_per_tok": 4, "moe_intermediate_size": 40}
        | {"mlp_only_layers": [1], **_SLIDING},
        (),  # GGUF has no place for scores that are not normalised
    ),
    "granitemoe": Kind(
        "granitemoe",
        {"num_local_experts": 7, "num_experts_per_tok": 4, "head_dim": 16}
        | {"embedding_multiplier": 3.0, "attention_multiplier": 0.125, "logits_scaling": 1.5}
        | {"residual_multiplier": 0.6, "tie_word_embeddings": True},
    ),
    "gemma3": Kind(
        "gemma3_text",
        {"head_dim": 32, "sliding_window": 5, "query_pre_attn_scalar": 32, "num_hidden_layers": 6}
        | {"vocab_size": 263},  # its converter drops the rows that have no token
    ),
    # Two layers of each kind have keys, so that it shows whose keys the last two share.
    "gemma4": Kind(
        "gemma4_text",
        _GEMMA4
        | {"layer_types": ["sliding_attention", "full_attention"] * 3, "num_hidden_layers": 6}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 40, "vocab_size_per_layer_input": 290},
        ((), ("--fuse-qkv",)),
        tokenizer=fallback_tokenizer,
    ),
    "gemma4-experts": Kind(
        "gemma4_text",
        _GEMMA4
        | {"layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 512}
        | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3}
        | {"moe_intermediate_size": 48, "hidden_size_per_layer_input": 0},
        ((), ("--fuse-qkv",)),
        rewrites=(_with_experts_apart,),
        tokenizer=fallback_tokenizer,
    ),
    "gpt-oss": Kind(
        "gpt_oss",
        {"sliding_window": 5, "num_local_experts": 7, "num_experts_per_tok": 4}
        | {"rope_parameters": _YARN | {"truncate": False, "beta_fast": 4.0}, "hidden_size": 288},
        ((), ("--fuse-qkv",)),
        rewrites=(_without_keys("yarn_truncate"),),
    ),
    "qwen3-yarn": Kind("qwen3", {"rope_parameters": _YARN | {"beta_fast": 4.0, "beta_slow": 0.5}}),
    "smollm3": Kind(
        "smollm3",
        {"num_hidden_layers": 5, "rope_parameters": _YARN},
        rewrites=(_without_keys("rope_pattern"),),
    ),
    "ministral3": Kind(
        "ministral3",
        {
            "rope_parameters": _YARN
            | {"factor": 32.0, "original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.3}
            | {"mscale": 1.0, "mscale_all_dim": 0.5}
        },
    ),
    "qwen3.5": Kind(
        "qwen3_5_text",
        qwen3_5.SETTINGS | {"tie_word_embeddings": True},
        ((), ("--no-mtp", "--fuse-qkv")),
        (qwen3_5.older_form,),
        publish=qwen3_5.publish,
    ),
    "qwen3.5-moe": Kind(
        "qwen3_5_moe_text",
        qwen3_5.SETTINGS | qwen3_5.EXPERTS | {"linear_conv_kernel_dim": 5},
        ((), ("--no-mtp", "--fuse-gate-up-exps")),
        (qwen3_5.older_form,),
        publish=qwen3_5.publish,
    ),
    "lfm2": Kind(
        "lfm2",
        {"num_hidden_layers": 4, "full_attn_idxs": [2], "norm_eps": 0.01}
        | {"intermediate_size": 200, "block_multiple_of": 32, "block_ffn_dim_multiplier": 1.1},
        ((), ("--fuse-qkv",)),
    ),
    "phi3": Kind("phi3", {"sliding_window": 7, "hidden_size": 128, "num_attention_heads": 4}),
    "phi3-long": Kind(
        "phi3",
        {
            "hidden_size": 128,
            "num_attention_heads": 4,
            "original_max_position_embeddings": 128,
            "rope_parameters": _LONG
            | {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75},
        },
    ),
}


def tiny_decoder(folder, kind="llama", shard="1GB", sizes=None, **changes):
    """Save a random model. `sizes` yield to the kind's own settings, and those to `changes`."""
    torch.manual_seed(0)
    kind = KINDS[kind]
    common = {"vocab_size": 260, "hidden_size": 128, "intermediate_size": 160}
    common |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    common |= {"max_position_embeddings": 256, "pad_token_id": 0, "bos_token_id": 1}
    options = common | {"eos_token_id": 2} | (sizes or {}) | kind.settings | changes
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind.model_type, **json.loads(json.dumps(options)))
    )
    # As made, matrices are too small for attention to matter, and the rest are constants.
    saved = model.state_dict()
    buffers = [b for name, b in model.named_buffers() if name in saved and b.is_floating_point()]
    for tensor in (*model.parameters(), *buffers):
        tensor.data += 0.15 * torch.randn_like(tensor)
    model.save_pretrained(folder, max_shard_size=shard)
    kind.tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if kind.publish:
        kind.publish(folder)
    return folder


def reference(name):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(name, dtype=torch.float32, attn_implementation="eager").eval()


def logits(name, tokens):
    with torch.no_grad():
        return reference(name)(torch.tensor([tokens])).logits[0].numpy()


def assert_near(found, expected, share=1e-3):
    np.testing.assert_allclose(found, expected, atol=share * np.abs(expected).max())


def greedy(name, tokens, count):
    made = reference(name).generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False)
    return made[0, len(tokens) :].tolist()


def to_gguf(folder, path, stored="F32", *, pre="smollm", edit=None, **splitting):
    """An older family, without the converter's start-up. `edit` gets the writer before it saves."""
    config = transformers.AutoConfig.from_pretrained(folder)
    name = {"mistral": "llama", "gemma3_text": "gemma3"}.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, name, **splitting)
    _add_sizes(writer, config)
    _add_tokenizer(writer, folder, config, pre)
    arch = next(arch for arch, known in gguf.MODEL_ARCH_NAMES.items() if known == name)
    names = gguf.get_tensor_name_map(arch, config.num_hidden_layers)
    for key, tensor in load_file(folder / "model.safetensors").items():
        values = tensor.float().numpy()
        if name in ("llama", "granite") and key.split(".")[-2] in ("q_proj", "k_proj"):
            values = interleaved(values, _head_dim(config))
        if name == "gemma3" and key.endswith("norm.weight"):
            values = values + 1
        kind = gguf.GGMLQuantizationType[stored if values.ndim == 2 else "F32"]
        own = names.get_name(key, (".weight", ".bias"))
        writer.add_tensor(own, gguf.quantize(values, kind), raw_dtype=kind)
    if edit:
        edit(writer)
    write(writer)
    return path


def rewritten(source, path, change, stored="F32"):
    """Copy a float32 GGUF file. `change(metadata, tensors)` edits the two dicts in place.

    The matrices then get the type `stored`.
    """
    reader = gguf.GGUFReader(source)
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    metadata = {key: field.contents() for key, field in fields.items()}
    tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    change(metadata, tensors)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"))
    for key, value in metadata.items():
        types = fields[key].types if key in fields else [gguf.GGUFValueType.get_type(value)]
        writer.add_key_value(key, value, *types)
    for name, values in tensors.items():
        kind = gguf.GGMLQuantizationType[stored if values.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    write(writer)
    return path


def interleaved(values, head_dim):
    """The rows of q or k in the order that llama.cpp's converter gives Llama's."""
    halves = values.reshape(-1, 2, head_dim // 2, *values.shape[1:])
    return halves.swapaxes(1, 2).reshape(values.shape)


def write(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _head_dim(config):
    return getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)


def _add_sizes(writer, config):
    width = _head_dim(config)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(width * rope.get("partial_rotary_factor", 1)))
    if getattr(config, "sliding_window", None):
        writer.add_sliding_window(config.sliding_window)
    if rope["rope_type"] == "llama3":
        scaled, _ = transformers.ROPE_INIT_FUNCTIONS["llama3"](config)
        plain = rope["rope_theta"] ** (-np.arange(0, width, 2) / width)
        writer.add_tensor("rope_freqs.weight", np.float32(plain / scaled.numpy()))
    if rope["rope_type"] == "longrope":
        writer.add_rope_scaling_orig_ctx_len(config.original_max_position_embeddings)
        for length in ("long", "short"):
            factors = np.float32(rope[f"{length}_factor"])
            writer.add_tensor(f"rope_factors_{length}.weight", factors)


def _add_tokenizer(writer, folder, config, pre):
    saved = json.loads((folder / "tokenizer.json").read_text())
    places, controls = saved["model"]["vocab"], {token["id"] for token in saved["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(sorted(places, key=places.get))
    writer.add_token_types([3 if i in controls else 1 for i in range(len(places))])
    merges = saved["model"]["merges"]
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token((saved["post_processor"] or {}).get("type") == "TemplateProcessing")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    writer.add_chat_template(settings["chat_template"])
