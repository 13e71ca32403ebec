"""Whether training fits its device, and whether it must recompute. This runs before loading."""

import bisect
import math
from dataclasses import dataclass, replace
from functools import cached_property

import lapilli as lp
from lapilli import nn
from lapilli.engine.bindings.device import Device
from lapilli.finetune.batches import BatchShape
from lapilli.finetune.step import logit_rows
from lapilli.generate.memory import ROUNDING, mebibytes
from lapilli.models.adapters import LoraLinear
from lapilli.models.experts import Experts
from lapilli.models.loading import DecoderSource

# Each of the adapter's values has a sum of gradients and two moments. Its new gradient is work.
_STATES = 3
_SHORTEST_ADVISED = 16


@dataclass(frozen=True)
class TrainingNeeds:
    """An estimate of the memory that training takes, in bytes."""

    source: DecoderSource
    device: Device
    free: int
    quantize: str | None = None  # for advice

    @cached_property
    def held(self) -> int:
        """The weights, the adapter and the optimiser's state."""
        total = self.source.weight_bytes(self.quantize) + _STATES * self._adapter_bytes
        return math.ceil(total * ROUNDING)

    def work(self, shape: BatchShape, *, checkpoints: bool) -> int:
        """The activations, their gradients, and the kernels' scratch."""
        config, layers = self.source.config, self._layer_widths
        kept = len(layers) * config.hidden_size + max(layers) if checkpoints else sum(layers)
        words = shape.tokens * (kept + max(layers))
        words += 4 * min(shape.targets, logit_rows(config.vocab_size)) * config.vocab_size
        if self.device.is_software:  # its products may work on a float32 copy of their weight
            words += config.hidden_size * config.intermediate_size
        return 4 * words + 2 * self._adapter_bytes

    @cached_property
    def _adapter_bytes(self) -> int:
        assert self.source.adapter is not None
        return 4 * sum(math.prod(each.shape) for each in self.source.adapter.matrices.values())

    @cached_property
    def _layer_widths(self) -> list[int]:
        """For each layer, about how many values a token leaves there for the backward pass."""
        drops = self.source.adapter is not None and self.source.adapter.dropout > 0

        def width(module: nn.Module) -> int:
            if isinstance(module, Experts):
                sizes = module.config
                return sizes.top_k * (3 * sizes.intermediate_size + sizes.hidden_size)
            if not isinstance(module, nn.Linear):
                return 0
            copies = 2 if drops and isinstance(module, LoraLinear) else 1
            return copies * module.in_features + module.out_features

        def own_modules(layer: nn.Module) -> list[nn.Module]:
            return [module for path, module in layer.named_modules() if ".lora_" not in path]

        return [sum(map(width, own_modules(layer))) for layer in self.source.decoder.layers]


def needs_checkpoints(needs: TrainingNeeds, shape: BatchShape, longest_line: str) -> bool:
    """Return whether layers must be recomputed, or refuse a model that does not fit even then.

    The activations are kept only if they take at most half of the spare memory.
    """
    free = needs.free
    if needs.held + (work := needs.work(shape, checkpoints=True)) <= free:
        return needs.held + 2 * needs.work(shape, checkpoints=False) > free
    ways = []
    for quantize in ("q8_0", "q4_0"):
        if replace(needs, quantize=quantize).held + work <= free:
            ways.append(f"quantize={quantize!r}")

    def is_too_long(length: int) -> bool:
        return needs.held + needs.work(BatchShape(1, length, length), checkpoints=True) > free

    length = bisect.bisect_left(range(8, shape.length + 1, 8), True, key=is_too_long) * 8
    if length >= _SHORTEST_ADVISED:
        cut = f" and max_length={length} and truncate=True" if length < shape.length else ""
        ways.append(f"batch_size=1{cut}")
    advice = f"it would fit with {', or '.join(ways)}" if ways else "take a smaller model"
    raise lp.OutOfMemoryError(
        f"{needs.source.origin} cannot be trained on {needs.device.name}: its weights, the adapter "
        f"and the optimiser take {mebibytes(needs.held)}, and {shape.tokens} tokens at a time take "
        f"{mebibytes(work)} (the longest example is {longest_line}), but {mebibytes(max(free, 0))} "
        f"are free; {advice}"
    )
