"""Fine-tuning a decoder with LoRA, on weights that stay quantised."""

from lapilli.finetune.run import DivergenceError, Progress, finetune

__all__ = ["DivergenceError", "Progress", "finetune"]
