"""Phi-3 and Phi-4: Llama with fused projections in its files, a window, and longrope."""

from collections.abc import Mapping
from typing import Any, ClassVar

from lapilli.io.checkpoint import Checkpoint
from lapilli.io.config import Config
from lapilli.models.families.llama import Llama, LlamaConfig, split_qkv, with_window
from lapilli.models.rope import rope_parameters


class Phi3(Llama):
    model_types: ClassVar[tuple[str, ...]] = ("phi3",)
    gguf_architectures: ClassVar[tuple[str, ...]] = ("phi3",)
    imposes_tokenizer_on: ClassVar[tuple[str, ...]] = ("phi3",)
    gguf_names: ClassVar[Mapping[str, str]] = {
        **Llama.gguf_names,
        r"\.up_proj\.": ".gate_up_proj.",
    }
    transformers_projections: ClassVar[Mapping[str, str]] = {
        **{f"self_attn.{part}_proj": "self_attn.qkv_proj" for part in "qkv"},
        **{f"mlp.{part}_proj": "mlp.gate_up_proj" for part in ("gate", "up")},
    }
    gguf_projections: ClassVar[Mapping[str, str]] = {
        **Llama.gguf_projections,
        **{f"self_attn.{part}_proj": "attn_qkv" for part in "qkv"},
        "mlp.gate_proj": "ffn_up",
    }
    gguf_interleaves_rope = False
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }

    @classmethod
    def config_from_transformers(cls, settings: Config) -> LlamaConfig:
        config = super().config_from_transformers(settings)
        return with_window(config, settings.get("sliding_window", int, 0))

    @classmethod
    def rope_parameters(cls, settings: Config) -> Config:
        """A part of each head may rotate, and early files call longrope "su" or "yarn"."""
        parameters = rope_parameters(settings)
        if (parameters.raw("rope_type") or parameters.raw("type")) in ("su", "yarn"):
            return Config({"rope_type": "longrope"}, settings.origin).over(parameters)
        return parameters

    @classmethod
    def biases(cls, settings: Config) -> frozenset[str]:
        return frozenset()

    @classmethod
    def tensors_from_transformers(cls, tensors: Checkpoint, config: LlamaConfig) -> Checkpoint:
        halves = dict.fromkeys(("gate_proj", "up_proj"), config.intermediate_size)
        return split_qkv(tensors, config).split("gate_up_proj", halves)

    @classmethod
    def tensors_from_gguf(cls, tensors: Checkpoint, config: LlamaConfig) -> Checkpoint:
        return cls.tensors_from_transformers(tensors, config)
