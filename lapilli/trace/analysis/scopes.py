"""Scopes as the paths of modules, so that runs through different front ends can be paired."""

import re
from collections.abc import Container

_LATER_CALL = re.compile(r"_\d+$")
_UP_TO_NUMBER = re.compile(r".*?\d+(?=[./]|$)")


def module_path(scope: str, known: Container[str] = ()) -> str:
    """Spell a scope as PyTorch spells a module's path, with dots.

    Nested scopes are joined with "/". PyTorch's TorchScript exporter names an ONNX node in the same
    way, but with a leading "/" and the operator last, and it repeats the name of a `Sequential`:

        block/norm                              block.norm
        /encoder/layer.0/output/dense/MatMul    encoder.layer.0.output.dense
        /layer1/layer1.0/conv1/Conv             layer1.0.conv1

    That exporter also calls a module's second call "relu_1", which may as well be a module's own
    name. Such a number is dropped where only the path without it is among the `known` paths.
    """
    outer, is_onnx, node = f"/{scope}".partition("//")
    path = ".".join(filter(None, outer.split("/")))
    parent = ""
    for name in node.split("/")[:-1] if is_onnx else ():
        repeats_parent = re.fullmatch(rf"{re.escape(parent)}\.(\d.*)", name) if parent else None
        path = ".".join(filter(None, (path, repeats_parent[1] if repeats_parent else name)))
        parent = name
        if path not in known and (first_call := _LATER_CALL.sub("", path)) in known:
            path, parent = first_call, _LATER_CALL.sub("", name)
    return path


def layer_of(scope: str) -> str:
    """A scope up to its first number, such as "layers.3" for "layers.3.mlp"."""
    path = module_path(scope) if "//" in f"/{scope}" else scope
    return found[0] if (found := _UP_TO_NUMBER.match(path)) else path
