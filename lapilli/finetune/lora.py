"""The adapter that training starts from: which projections it adapts, and with what values."""

from collections.abc import Sequence

import numpy as np

import lapilli as lp
from lapilli import nn
from lapilli.generate.sampling import check_number
from lapilli.io.stored import in_memory
from lapilli.models.adapters import Adapter
from lapilli.models.decoder import Decoder
from lapilli.models.experts import Router
from lapilli.models.loading import DecoderSource
from lapilli.nn.module import listed


def projections(decoder: Decoder) -> dict[str, nn.Linear]:
    """Return the layers' linear modules by path. Routers and routed experts are not among them."""
    return {
        path: module
        for path, module in decoder.named_modules()
        if path.startswith("layers.") and isinstance(module, nn.Linear)
        if not isinstance(module, Router) and ".lora_" not in path
    }


def new_adapter(
    source: DecoderSource, targets: Sequence[str] | None, rank: int, alpha: float, seed: int
) -> Adapter:
    """Start as PEFT does: A is uniform as a linear layer's weight is, and B is zero."""
    layers = projections(source.decoder)
    if targets is not None:
        layers = {path: layers[path] for path in _chosen(source, list(layers), targets)}
    adapter, random = Adapter("to be trained"), np.random.default_rng(seed)
    for path, layer in layers.items():
        bound = layer.in_features**-0.5
        a = random.uniform(-bound, bound, (rank, layer.in_features)).astype(np.float32)
        b = np.zeros((layer.out_features, rank), np.float32)
        for name, values in zip(matrix_names(path), (a, b), strict=True):
            adapter.matrices[name] = in_memory(name, values)
        adapter.scalings[path] = alpha / rank
    return adapter


def check_trainable(adapter: Adapter, decoder: Decoder) -> None:
    """Refuse to go on from an adapter that has more than could be written again."""
    check_number(adapter.dropout, f"lora_dropout of {adapter.origin}", 0, 1)
    layers = projections(decoder)
    others = [*(path for path in adapter.scalings if path not in layers), *adapter.replacements]
    if others:
        raise lp.UnsupportedError(
            f"the adapter {adapter.origin} changes {listed(others)}; only one that keeps to the "
            "layers' projections can be trained further"
        )


def matrix_names(path: str) -> tuple[str, str]:
    return f"{path}.lora_A.weight", f"{path}.lora_B.weight"


def in_layer(path: str) -> tuple[str, str]:
    """Split a path such as "layers.3.mlp.up_proj" into "3" and "mlp.up_proj"."""
    _, index, name = path.split(".", 2)
    return index, name


def _chosen(source: DecoderSource, paths: list[str], targets: Sequence[str]) -> list[str]:
    """A target is the end of a projection's path, here or in transformers, as it is in PEFT."""

    def matches(target: str, path: str) -> bool:
        index, name = in_layer(path)
        names = (name, source.family.transformers_projections.get(name, name))
        return any(f".model.layers.{index}.{each}".endswith(f".{target}") for each in names)

    for target in targets:
        if not any(matches(target, path) for path in paths):
            known = dict.fromkeys(path.rpartition(".")[2] for path in paths)
            raise lp.ArgumentError(
                f"targets has {target!r:.60}, but the projections of {source.origin} that can be "
                f"adapted are {', '.join(known)}"
            )
    return [path for path in paths if any(matches(target, path) for target in targets)]
