"""The settings of small Qwen3.5 models, and the forms in which their files are published."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file

# Keys take 40 channels, and values 288. An interval of 4 would give other layers the attention.
SETTINGS = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 24,
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.375}
    | {"mrope_section": [2, 2, 2], "mrope_interleaved": True},
}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
EXPERTS |= {"shared_expert_intermediate_size": 224}


def publish(folder):
    """Nest the text model beside a vision tower and a multi-token head, as Qwen's files do."""
    text = json.loads((folder / "config.json").read_text()) | {"mtp_num_hidden_layers": 1}
    config = {
        "architectures": [text["architectures"][0].replace("CausalLM", "ConditionalGeneration")],
        "model_type": text["model_type"].removesuffix("_text"),
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": {key: value for key, value in text.items() if key != "architectures"},
    }
    (folder / "config.json").write_text(json.dumps(config))

    size, tensors = text["hidden_size"], {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        name = name.replace("model.language_model.", "model.")
        # As made, a state all but vanishes at each token, which would hide a wrong one.
        tensor = tensor - 5 if name.endswith("A_log") else tensor
        tensors[name.replace("model.", "model.language_model.")] = tensor
        if name.startswith("model.layers.1."):
            tensors[name.replace("model.layers.1.", "mtp.layers.0.")] = -tensor
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{norm}.weight"] = torch.ones(size)
    tensors["mtp.fc.weight"] = torch.ones(size, 2 * size)
    tensors["model.visual.merger.norm.weight"] = torch.ones(8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def older_form(metadata, tensors):
    """Older converters keep a delta net's inputs apart, and give the layers by an interval."""
    prefix = metadata["general.architecture"]
    del metadata[f"{prefix}.attention.recurrent_layers"]
    metadata[f"{prefix}.full_attention_interval"] = 2
    values, heads = (metadata[f"{prefix}.ssm.{key}"] for key in ("inner_size", "time_step_rank"))
    for fused, parts, last_rows in [
        ("attn_qkv_gate", ("attn_qkv", "attn_gate"), values),
        ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), heads),
    ]:
        for name in [name for name in tensors if f".{fused}." in name]:
            for part, rows in zip(parts, np.split(tensors.pop(name), [-last_rows]), strict=True):
                tensors[name.replace(fused, part)] = rows
