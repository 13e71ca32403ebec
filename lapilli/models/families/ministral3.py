"""Ministral 3: Mistral with YaRN, whose queries grow with each original context that has passed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import lapilli as lp
from lapilli import Matrix, ops
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.config import Config
from lapilli.models.families.llama import (
    Attention,
    DecoderLayer,
    LlamaConfig,
    Mistral,
    finite,
)


@dataclass(frozen=True, kw_only=True)
class Ministral3Config(LlamaConfig):
    llama_4_scaling_beta: float
    original_context: int


class ScaledAttention(Attention):
    """A query is multiplied by `1 + beta * log(1 + position // original_context)`."""

    def __init__(self, config: Ministral3Config, layer: int) -> None:
        super().__init__(config, layer)
        self.beta, self.original_context = config.llama_4_scaling_beta, config.original_context

    def rotate(self, q: Matrix, k: Matrix, positions: Matrix) -> tuple[Matrix, Matrix]:
        q, k = super().rotate(q, k, positions)
        contexts = (positions[:, None] // self.original_context).astype(lp.float32)
        return q * (ops.log(contexts + 1) * self.beta + 1), k


class Ministral3(Mistral):
    """GGUF gives this architecture to the text model of Mistral Small 3 too, with no scaling."""

    model_types: ClassVar[tuple[str, ...]] = ("ministral3",)
    gguf_architectures: ClassVar[tuple[str, ...]] = ("mistral3",)
    imposes_tokenizer_on: ClassVar[tuple[str, ...]] = ("ministral3",)
    defaults: ClassVar[Mapping[str, Any]] = {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    }

    config: Ministral3Config

    def make_layer(self, layer: int) -> DecoderLayer:
        config = self.config
        is_scaled = config.llama_4_scaling_beta and config.context > config.original_context
        return DecoderLayer(config, (ScaledAttention if is_scaled else Attention)(config, layer))

    @classmethod
    def config_from_transformers(cls, settings: Config) -> Ministral3Config:
        config = super().config_from_transformers(settings)
        parameters = cls.rope_parameters(cls.with_defaults(settings))
        original = parameters.count("original_max_position_embeddings", config.max_context)
        beta = finite(parameters, "llama_4_scaling_beta", 0.0)
        return Ministral3Config(
            **vars(config), llama_4_scaling_beta=beta, original_context=original
        )

    @classmethod
    def is_wrapped_in_transformers(cls, config: Any, has_text_config: bool | None) -> bool:
        return has_text_config is not False

    @classmethod
    def config_from_gguf(cls, settings: Config, tensors: Checkpoint) -> Ministral3Config:
        config = super().config_from_gguf(settings, tensors)
        return Ministral3Config(
            **vars(config),
            llama_4_scaling_beta=finite(settings, "attention.temperature_scale", 0.0),
            original_context=config.rope_of(0).original_context,
        )
