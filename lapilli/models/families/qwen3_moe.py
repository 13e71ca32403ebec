"""Qwen3-MoE: Qwen3 with experts in the place of the MLP, in all layers or in some."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from lapilli import Matrix, nn
from lapilli.generate.step import Step
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.config import Config
from lapilli.models.expert_tensors import GGUF_NAMES, stack_experts
from lapilli.models.experts import ExpertsConfig, SparseMoeBlock
from lapilli.models.families.llama import LlamaConfig, with_window
from lapilli.models.families.qwen import NormedAttention, Qwen3


@dataclass(frozen=True, kw_only=True)
class Qwen3MoeConfig(LlamaConfig):
    experts: ExpertsConfig
    dense_layers: frozenset[int] = frozenset()  # those that keep Qwen3's MLP


class Qwen3MoeLayer(nn.Module):
    def __init__(self, config: Qwen3MoeConfig, layer: int) -> None:
        self.input_layernorm = config.norm()
        self.self_attn = NormedAttention(config, layer)
        self.post_attention_layernorm = config.norm()
        self.mlp = SparseMoeBlock(config.experts)

    def forward(self, x: Matrix, step: Step) -> Matrix:
        x = x + self.self_attn(self.input_layernorm(x), step)
        result: Matrix = self.mlp(self.post_attention_layernorm(x), x)
        return result


class Qwen3Moe(Qwen3):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_moe",)
    gguf_architectures: ClassVar[tuple[str, ...]] = ("qwen3moe",)
    gguf_names: ClassVar[Mapping[str, str]] = {**Qwen3.gguf_names, **GGUF_NAMES}
    defaults: ClassVar[Mapping[str, Any]] = {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
    }

    config: Qwen3MoeConfig

    def make_layer(self, layer: int) -> nn.Module:
        if layer in self.config.dense_layers:
            return super().make_layer(layer)
        return Qwen3MoeLayer(self.config, layer)

    @classmethod
    def config_from_transformers(cls, settings: Config) -> Qwen3MoeConfig:
        qwen = super().config_from_transformers(settings)
        qwen = with_window(qwen, qwen.sliding_window or 0)  # unlike Qwen3's, it is in every layer
        experts = ExpertsConfig(
            hidden_size=qwen.hidden_size,
            intermediate_size=settings.count("moe_intermediate_size", 768),
            num_experts=settings.count("num_local_experts", settings.count("num_experts", 128)),
            top_k=settings.count("num_experts_per_tok", 8),
            hidden_act=qwen.hidden_act,
            normalize=settings.get("norm_topk_prob", bool, False),
        )
        listed = settings.get("mlp_only_layers", list, [])
        step = settings.count("decoder_sparse_step", 1)
        dense = [i for i in range(qwen.num_layers) if i in listed or (i + 1) % step]
        return Qwen3MoeConfig(**vars(qwen), experts=experts, dense_layers=frozenset(dense))

    @classmethod
    def config_from_gguf(cls, settings: Config, tensors: Checkpoint) -> Qwen3MoeConfig:
        """GGUF has no key for `norm_topk_prob`. As llama.cpp does, this takes it to be true."""
        qwen = super().config_from_gguf(settings, tensors)
        share = qwen.intermediate_size // settings.count("expert_used_count")
        width = settings.count("expert_feed_forward_length", share)
        dense = [i for i in range(qwen.num_layers) if f"layers.{i}.mlp.up_proj.weight" in tensors]
        return Qwen3MoeConfig(
            **vars(qwen),
            experts=ExpertsConfig.from_gguf(settings, qwen.hidden_size, width),
            dense_layers=frozenset(dense),
        )

    @classmethod
    def tensors_from_transformers(cls, tensors: Checkpoint, config: Qwen3MoeConfig) -> Checkpoint:
        return stack_experts(tensors, config.experts)

    @classmethod
    def tensors_from_gguf(cls, tensors: Checkpoint, config: LlamaConfig) -> Checkpoint:
        assert isinstance(config, Qwen3MoeConfig)
        return stack_experts(super().tensors_from_gguf(tensors, config), config.experts)
