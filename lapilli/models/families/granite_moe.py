"""Granite MoE: Llama with experts for its MLPs, and with four constant multipliers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from lapilli import Matrix, nn
from lapilli.generate.step import Step
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.config import Config
from lapilli.models.expert_tensors import gguf_names, stack_experts
from lapilli.models.experts import ExpertsConfig, SparseMoeBlock
from lapilli.models.families.llama import Attention, Llama, LlamaConfig, positive


@dataclass(frozen=True, kw_only=True)
class GraniteMoeConfig(LlamaConfig):
    experts: ExpertsConfig
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0  # a divisor


class GraniteMoeLayer(nn.Module):
    def __init__(self, config: GraniteMoeConfig, layer: int) -> None:
        self.input_layernorm = config.norm()
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = config.norm()
        self.block_sparse_moe = SparseMoeBlock(config.experts)
        self.multiplier = config.residual_multiplier

    def forward(self, x: Matrix, step: Step) -> Matrix:
        x = x + self.self_attn(self.input_layernorm(x), step) * self.multiplier
        result: Matrix = self.block_sparse_moe(self.post_attention_layernorm(x), x, self.multiplier)
        return result


class GraniteMoe(Llama):
    model_types: ClassVar[tuple[str, ...]] = ("granitemoe",)
    imposes_tokenizer_on: ClassVar[tuple[str, ...]] = ("granitemoe",)
    gguf_architectures: ClassVar[tuple[str, ...]] = ("granitemoe",)
    transformers_names: ClassVar[Mapping[str, str]] = {
        **Llama.transformers_names,
        r"\.router\.(layer\.)?weight$": ".gate.weight",
        r"\.input_linear\.": ".experts.gate_up_proj.",
        r"\.output_linear\.": ".experts.down_proj.",
    }
    gguf_names: ClassVar[Mapping[str, str]] = {
        **Llama.gguf_names,
        **gguf_names("block_sparse_moe.experts", "block_sparse_moe.gate"),
    }

    config: GraniteMoeConfig

    def make_layer(self, layer: int) -> nn.Module:
        return GraniteMoeLayer(self.config, layer)

    def embed(self, tokens: Matrix, scale: float = 1.0) -> Matrix:
        return super().embed(tokens, scale * self.config.embedding_multiplier)

    def logits(self, hidden: Matrix) -> Matrix:
        logits = super().logits(hidden)
        with logits.engine.scope("lm_head"):
            return logits / self.config.logits_scaling

    @classmethod
    def config_from_transformers(cls, settings: Config) -> GraniteMoeConfig:
        llama = super().config_from_transformers(settings)
        llama = replace(llama, attention_scale=positive(settings, "attention_multiplier", 1.0))
        experts = ExpertsConfig(
            hidden_size=llama.hidden_size,
            intermediate_size=llama.intermediate_size,
            num_experts=settings.count("num_local_experts", 8),
            top_k=settings.count("num_experts_per_tok", 2),
            hidden_act=llama.hidden_act,
        )
        return GraniteMoeConfig(
            **vars(llama),
            experts=experts,
            embedding_multiplier=positive(settings, "embedding_multiplier", 1.0),
            residual_multiplier=positive(settings, "residual_multiplier", 1.0),
            logits_scaling=positive(settings, "logits_scaling", 1.0),
        )

    @classmethod
    def config_from_gguf(cls, settings: Config, tensors: Checkpoint) -> GraniteMoeConfig:
        llama = super().config_from_gguf(settings, tensors)
        attention_scale = positive(settings, "attention.scale", llama.head_dim**-0.5)
        return GraniteMoeConfig(
            **vars(replace(llama, attention_scale=attention_scale)),
            experts=ExpertsConfig.from_gguf(settings, llama.hidden_size, llama.intermediate_size),
            embedding_multiplier=positive(settings, "embedding_scale", 1.0),
            residual_multiplier=positive(settings, "residual_scale", 1.0),
            logits_scaling=positive(settings, "logit_scale"),
        )

    @classmethod
    def tensors_from_transformers(cls, tensors: Checkpoint, config: GraniteMoeConfig) -> Checkpoint:
        return stack_experts(tensors, config.experts)

    @classmethod
    def tensors_from_gguf(cls, tensors: Checkpoint, config: LlamaConfig) -> Checkpoint:
        assert isinstance(config, GraniteMoeConfig)
        return stack_experts(super().tensors_from_gguf(tensors, config), config.experts)
