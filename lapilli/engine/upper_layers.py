"""The functions that the engine calls in the layers above it.

`Matrix`'s operators call ops, and an `Engine` records traces and checks kernels on their first
use. Those layers import the engine, so it cannot import them while it loads. Each name is imported
here when it is first used. A name that is not in the table is a public op.
"""

import importlib
from typing import Any

_MODULES = {
    "assign": "ops.elementwise.copies",
    "convert": "ops.elementwise.copies",
    "to_engine": "ops.elementwise.copies",
    "zeros_of": "ops.elementwise.copies",
    "elementwise": "ops.elementwise.functions",
    "store_result": "ops.elementwise.in_place",
    "update": "ops.elementwise.in_place",
    "get_item": "ops.index.subscripts",
    "set_item": "ops.index.subscripts",
    "block_bytes": "ops.quantized.formats",
    "dequantize": "ops.quantized.unpack",
    "from_blocks": "ops.quantized.weights",
    "note_upload": "graph.tape",
    "refuse_host_use": "graph.tape",
    "observers": "trace.trace",
    "profile": "profiling.engines",
    "record": "trace.trace",
    "Verifier": "conformance.first_use",
}


def op_names() -> list[str]:
    return list(importlib.import_module("lapilli.ops").__all__)


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    module = importlib.import_module(f"lapilli.{_MODULES.get(name, 'ops')}")
    globals()[name] = getattr(module, name)  # later uses find it without this function
    return globals()[name]
