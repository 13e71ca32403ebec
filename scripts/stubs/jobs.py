"""What runs in a process that has a stub card. Values that it reads back mean nothing."""

import json
import sys
from dataclasses import asdict, replace

import numpy as np

import lapilli as lp
from lapilli.base.tables import table
from lapilli.bench.card.decoder import FORMAT, LLAMA_7B, QWEN3_5_35B, Shape
from lapilli.bench.models import CLASSIFIER, ENCODER
from lapilli.conformance import runner
from lapilli.conformance.model_calls import MODEL_CALLS
from lapilli.conformance.table import all_cases
from lapilli.engine.bindings import loader
from lapilli.models import ImageClassifier, TextEncoder, TextGenerator
from lapilli.models.loading import random_decoder
from scripts.stubs import ggml, targets
from scripts.stubs.pipelines import Built, build_defaults, statistics

_LAYER_DISPATCHES = 9
_QWEN_LAYER_DISPATCHES = 20
_INTEL_SPILLS = 4  # as many as ggml's kernels have there


def describe() -> None:
    (device,) = lp.devices()
    print(json.dumps(asdict(device) | {"features": sorted(device.features)}))


def check() -> None:
    with lp.Engine() as engine:
        require(engine.binding == "direct" and not engine.device.is_software, f"it is {engine!r}")
        require(_is_validating(), "the validation layer is not loaded")
        built = build_defaults(engine, [*MODEL_CALLS, *all_cases()])
        most = max(pipeline.spills for pipeline in built)
        print(f"  {engine.device}: {len(built)} pipelines, with at most {most} spills")
        allowed = _INTEL_SPILLS if engine.device.vendor == "Intel" else 0
        # An array that lives in memory is as bad, and no compiler counts it as a spill.
        spilling = [p for p in built if p.spills > allowed or (p.scratch and not p.spills)]
        require(not spilling, f"these spill:\n{_table(spilling)}")
        for dtype in ("float32", "float16"):
            _run_models(engine, dtype)
        _generate(engine)
        _generate_with_experts(engine)


def stats() -> None:
    with lp.Engine() as engine:
        print(_table(build_defaults(engine, MODEL_CALLS)))


def our_kernel(name: str) -> None:
    """Build the costliest pipeline of a case, and print its statistics as ggml prints its own."""
    with lp.Engine() as engine:
        runtime, case = engine.core.runtime, targets.CASES.get(name, targets.CONVOLUTION)
        recipe = next(runner.recipes(runner.request_of(None, case), runtime.target))
        dispatch = max(recipe.dispatches, key=lambda dispatch: dispatch.flops)
        (said,) = statistics(engine, [runtime.source(dispatch)])
    print(f"pipeline stats for {dispatch.variant.kernel.name}")
    print("\n".join(f"lapilli:   {figure}: {value}" for figure, value in said.items()))


def their_kernel(name: str) -> None:
    graph = ggml.Graph()
    if name == "attention":
        graph.attention(*targets.ATTENTION)
    elif name in targets.QUANTIZED:
        blocks, m, k, n = targets.QUANTIZED[name]
        graph.product(m, k, n, blocks)
    else:
        graph.product(*targets.PRODUCT if name == "product" else targets.MATRIX_VECTOR)


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        sys.exit(f"  {otherwise}")


def _is_validating() -> bool:
    function = loader.api().lib.vkEnumerateDeviceLayerProperties
    layers = loader.enumerate_all(
        function, "VkLayerProperties", *loader.instance().physical_devices
    )
    return any("validation" in loader.string(layer.layerName) for layer in layers)


def _run_models(engine: lp.Engine, dtype: str) -> None:
    encoder = TextEncoder.from_pretrained(ENCODER, engine, dtype)
    classifier = ImageClassifier.from_pretrained(CLASSIFIER, engine, dtype)
    pixels = np.zeros((2, 3, 224, 224), np.float32)

    def shapes() -> list[tuple[int, ...]]:
        return [encoder.encode(["A cat sleeps. " * 14] * 8).shape, classifier(pixels).numpy().shape]

    for _ in range(2):  # a recording, then a replay
        require(shapes() == [(8, 384), (2, 1000)], "a model's result has the wrong shape")
    with engine.record("none") as trace:
        shapes()
    kernels = {dispatch.kernel for op in trace.ops for dispatch in op.dispatches}
    products = sorted(name for name in kernels if name.startswith(("gemm/", "attention/")))
    require(bool(kernels & {"gemm/tiled", "gemm/cooperative"}), f"it ran only {products}")
    print(f"  MiniLM and ResNet-18 in {dtype}: {', '.join(products)}")


def _generate(engine: lp.Engine) -> None:
    """Two layers of a small decoder: a prompt, and then tokens."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_kv_heads": 8, "vocab_size": 999}
    source = random_decoder(replace(LLAMA_7B, num_layers=2, **sizes), FORMAT)
    for cache_dtype in ("float16", "q8_0"):
        model = TextGenerator(source, engine, context=4096, cache_dtype=cache_dtype)
        model.generate_batch([[1] * 40, [2]], max_tokens=2, temperature=1, top_k=40)
        with engine.record("none") as trace:
            model.generate([1], max_tokens=1)
        count = sum(len(op.dispatches) for op in trace.ops if op.scope.startswith("layers.1"))
        require(0 < count <= _LAYER_DISPATCHES, f"a layer takes {count} dispatches for a token")
        print(f"  a quantised decoder, cached in {cache_dtype}: {count} dispatches for a layer")


def _generate_with_experts(engine: lp.Engine) -> None:
    """A layer of each kind in Qwen3.5-35B-A3B's shape: a prompt, and then tokens."""
    config = replace(QWEN3_5_35B, num_layers=2, recurrent_layers=frozenset({0}), vocab_size=999)
    model = TextGenerator(Shape("Qwen3.5", config).source(), engine, context=4096)
    model.generate_batch([[1] * 40, [2]], max_tokens=2)
    with engine.record("none") as trace:
        model.generate([1], max_tokens=1)
    for layer, kind in enumerate(("the delta net", "attention")):
        count = sum(len(op.dispatches) for op in trace.ops if f"layers.{layer}" in op.scope)
        require(0 < count <= _QWEN_LAYER_DISPATCHES, f"Qwen3.5 takes {count} dispatches in {kind}")
        print(f"  Qwen3.5-35B-A3B: {count} dispatches for a layer with {kind}")


def _table(built: list[Built]) -> str:
    rows = [
        (
            p.kernel,
            p.lanes,
            p.registers,
            p.spills,
            p.scratch,
            p.occupancy,
            p.instructions,
            str(p.case)[:90],
        )
        for p in sorted(built, key=lambda pipeline: pipeline.kernel)
    ]
    header = (
        "kernel",
        "lanes",
        "registers",
        "spills",
        "scratch",
        "occupancy",
        "instructions",
        "first for",
    )
    return table(header, rows, right=range(1, 7))


if __name__ == "__main__":
    _JOBS = {
        "describe": describe,
        "check": check,
        "stats": stats,
        "lapilli": our_kernel,
        "ggml": their_kernel,
    }
    _JOBS[sys.argv[1]](*sys.argv[2:])
