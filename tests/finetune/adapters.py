"""Adapters with random values, and PEFT's view of what is written of them."""

import warnings

import numpy as np
import peft

from lapilli.finetune import lora
from lapilli.finetune.export import AdapterWriter
from lapilli.io.stored import in_memory
from lapilli.models.loading import open_decoder
from tests.models import decoders


def with_random_adapter(model, targets=None, **options):
    """A new adapter's Bs are zero, which would hide a wrong row, and each A's gradient."""
    base, random = open_decoder(model, **options), np.random.default_rng(1)
    adapter = lora.new_adapter(base, targets, rank=4, alpha=6, seed=0)
    for name, tensor in adapter.matrices.items():
        if ".lora_B." in name:
            adapter.matrices[name] = in_memory(
                name, np.float32(random.normal(0, 0.1, tensor.shape))
            )
    return base.with_adapter(adapter)


def written(source, path, matrices=None):
    """Write the source's adapter, or other values in the place of its matrices."""
    if not (is_gguf := path.suffix == ".gguf"):
        path.mkdir()
    matrices = matrices or {name: each.read() for name, each in source.adapter.matrices.items()}
    AdapterWriter(source, is_gguf=is_gguf).write(path, matrices, "run")
    return path


def in_peft(folder, adapter):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return peft.PeftModel.from_pretrained(
            decoders.reference(folder), adapter, is_trainable=True
        )
