"""The mixture-of-experts block that every family uses. `expert_tensors.py` loads its weights."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import lapilli as lp
from lapilli import Matrix, nn, ops
from lapilli.io.config import Config
from lapilli.models.activations import ACTIVATIONS
from lapilli.nn.parameters import Weight, constant, fan_in_uniform, parameter

# Where `ops.expert_glu` names an activation otherwise than transformers does.
_OP_ACTIVATIONS = {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
_FEW_TOKENS = 8  # for which a product is one matrix-vector kernel


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    hidden_size: int
    intermediate_size: int  # of one expert
    num_experts: int
    top_k: int
    hidden_act: str = "silu"
    normalize: bool = True  # whether a token's scores are rescaled to a sum of 1
    bias: bool = False  # of the experts' three projections, and of the router
    swiglu_limit: float | None = None  # with a limit, the activation is gpt-oss's clamped one
    swiglu_alpha: float = 1.702
    rounds_down_inputs: bool = True  # False where they can pass float16's range
    shared_intermediate_size: int = 0  # of an expert that every token goes through, if there is one

    def __post_init__(self) -> None:
        if not 0 < self.top_k <= self.num_experts:
            raise lp.FormatError(
                f"the model sends each token to {self.top_k} experts, but has {self.num_experts}"
            )

    @classmethod
    def from_gguf(
        cls, settings: Config, hidden_size: int, intermediate_size: int, **others: Any
    ) -> "ExpertsConfig":
        return cls(
            hidden_size=hidden_size,
            intermediate_size=intermediate_size,
            num_experts=settings.count("expert_count"),
            top_k=settings.count("expert_used_count"),
            **others,
        )


class Router(nn.Linear):
    """A linear layer that is kept exact, since a small change in a logit can change the expert."""

    def __init__(self, hidden_size: int, outputs: int, bias: bool = False) -> None:
        super().__init__(hidden_size, outputs, bias)


class ExpertStack(nn.Module):
    """One projection of all the experts, as one weight `[experts * out, in]`."""

    weight: Weight
    bias: Matrix | None

    def __init__(self, config: ExpertsConfig, in_features: int, out_features: int) -> None:
        rows, initial = config.num_experts * out_features, partial(fan_in_uniform, in_features)
        self.weight = parameter((rows, in_features), initial)
        self.bias = parameter((rows,), initial) if config.bias else None


class Experts(nn.Module):
    """Routes each token by its logits, and adds up the gated MLPs of the experts that it chose."""

    def __init__(self, config: ExpertsConfig) -> None:
        self.config = config
        self.gate_proj = ExpertStack(config, config.hidden_size, config.intermediate_size)
        self.up_proj = ExpertStack(config, config.hidden_size, config.intermediate_size)
        self.down_proj = ExpertStack(config, config.intermediate_size, config.hidden_size)

    def forward(
        self,
        x: Matrix,
        router_logits: Matrix,
        residual: Matrix | None = None,
        *,
        expert_scale: Matrix | None = None,
        scale: float = 1.0,
    ) -> Matrix:
        """Return `residual` plus the mixture. The two scales are those of `ops.route`."""
        config, gate, up, down = self.config, self.gate_proj, self.up_proj, self.down_proj
        scores, indices = ops.route(
            router_logits,
            config.top_k,
            normalize=config.normalize,
            expert_scale=expert_scale,
            scale=scale,
        )
        hidden = ops.expert_glu(  # [tokens, top_k, intermediate_size]
            x,
            gate.weight,
            up.weight,
            indices,
            gate.bias,
            up.bias,
            activation=_OP_ACTIVATIONS.get(config.hidden_act, config.hidden_act),
            limit=config.swiglu_limit,
            alpha=config.swiglu_alpha,
            num_experts=config.num_experts,
            round_inputs=_is_narrow(gate.weight),
        )
        return ops.expert_linear(
            hidden,
            down.weight,
            indices,
            down.bias,
            scores=scores,
            residual=residual,
            num_experts=config.num_experts,
            round_inputs=config.rounds_down_inputs and _is_narrow(down.weight),
        )


class SharedExpert(nn.Module):
    """A gated MLP that every token goes through, weighted by the sigmoid of a logit."""

    only_index: Matrix

    def __init__(self, config: ExpertsConfig) -> None:
        sizes = config.hidden_size, config.shared_intermediate_size
        self.gate_proj = nn.Linear(*sizes, bias=False, round_inputs=True)
        self.up_proj = nn.Linear(*sizes, bias=False, round_inputs=True)
        self.down_proj = nn.Linear(*sizes[::-1], bias=False, round_inputs=True)
        self.activation = ACTIVATIONS[config.hidden_act]
        self.only_index = constant((1, 1), np.zeros, lp.int32)

    def forward(self, x: Matrix, gate: nn.Module, residual: Matrix) -> Matrix:
        """Return `residual + sigmoid(gate(x)) * mlp(x)`."""
        # Capture fuses the products of x in their order: this pair, and then the two routers.
        hidden = self.activation(self.gate_proj(x)) * self.up_proj(x)
        logits = gate(x)
        has_adapter = type(self.down_proj) is not nn.Linear
        if len(x) > _FEW_TOKENS or has_adapter:
            result: Matrix = residual + ops.sigmoid(logits) * self.down_proj(hidden)
            return result
        # As a stack of one expert, the product, its weighting and the sum are one dispatch.
        return ops.expert_linear(
            hidden,
            self.down_proj.weight,
            ops.broadcast_to(self.only_index, logits.shape),
            scores=logits,
            sigmoid_scores=True,
            residual=residual,
            num_experts=1,
        )


class SparseMoeBlock(nn.Module):
    """A router and its experts, and any shared expert, in the place of a layer's MLP."""

    def __init__(self, config: ExpertsConfig) -> None:
        self.gate = Router(config.hidden_size, config.num_experts, config.bias)
        self.experts = Experts(config)
        has_shared = config.shared_intermediate_size > 0
        self.shared_expert = SharedExpert(config) if has_shared else None
        self.shared_expert_gate = Router(config.hidden_size, 1) if has_shared else None

    def forward(self, x: Matrix, residual: Matrix, scale: float = 1.0) -> Matrix:
        """Return `residual` plus the block's output, with the routed experts' part scaled.

        The experts' last kernel adds the residual, which saves a dispatch.
        """
        if self.shared_expert is not None:
            residual = self.shared_expert(x, self.shared_expert_gate, residual)
        result: Matrix = self.experts(x, self.gate(x), residual, scale=scale)
        return result


def expert_weights(model: nn.Module) -> set[str]:
    """The names of the routed experts' weights, of which a token reads only a small part."""
    return _weights_of(model, ExpertStack)


def router_weights(model: nn.Module) -> set[str]:
    """The names of the routers' weights, which `quantize=` leaves alone, as llama.cpp does."""
    return _weights_of(model, Router)


def _weights_of(model: nn.Module, kind: type[nn.Module]) -> set[str]:
    return {f"{path}.weight" for path, module in model.named_modules() if isinstance(module, kind)}


def _is_narrow(weight: Weight) -> bool:
    """Whoever loads weights of 16 bits or fewer has asked for that precision in products."""
    return not isinstance(weight, Matrix) or weight.dtype != lp.float32
