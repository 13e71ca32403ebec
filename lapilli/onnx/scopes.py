"""The scopes of a model's nodes: their modules' names, where PyTorch's exporter has left those."""

import re
from collections.abc import Sequence

from onnx import NodeProto

from lapilli.onnx.graph import Node, Tensor


def module_of(proto: NodeProto) -> str | None:
    """It lists the modules from the outermost in, and then the call. The outermost has no name."""
    listed = (p.value for p in proto.metadata_props if p.key == "pkg.torch.onnx.name_scopes")
    names = re.findall(r"'([^']*)'", next(listed, ""))
    return names[-2] if len(names) > 1 else None


def fill_in(nodes: Sequence[Node]) -> None:
    """A node that the exporter's optimiser made belongs where its result is first used."""
    wanted: dict[Tensor, str | None] = {}
    for node in reversed(nodes):
        if node.module is None:
            node.module = next(filter(None, (wanted.get(t) for t in node.outputs if t)), None)
        wanted |= dict.fromkeys(node.reads, node.module)
