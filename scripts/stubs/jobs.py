"""What runs in a process that has a stub card. Values that it reads back mean nothing."""

import json
import sys
from dataclasses import asdict

import numpy as np

import lapilli as lp
from lapilli.base.tables import table
from lapilli.bench.models import CLASSIFIER, ENCODER
from lapilli.conformance.table import all_cases
from lapilli.engine.bindings import loader
from lapilli.models import ImageClassifier, TextEncoder
from scripts.stubs.pipelines import Built, build_defaults
from tests.engine.sizes import REAL_SIZES


def describe() -> None:
    (device,) = lp.devices()
    print(json.dumps(asdict(device) | {"features": sorted(device.features)}))


def check() -> None:
    with lp.Engine() as engine:
        require(engine.binding == "direct" and not engine.device.is_software, f"it is {engine!r}")
        require(_is_validating(), "the validation layer is not loaded")
        built = build_defaults(engine, [*REAL_SIZES, *all_cases()])
        spilling = [pipeline for pipeline in built if pipeline.spills]
        print(f"  {engine.device}: {len(built)} pipelines, {len(spilling)} with spills")
        for dtype in ("float32", "float16"):
            _run_models(engine, dtype)


def stats() -> None:
    with lp.Engine() as engine:
        print(_table(build_defaults(engine, REAL_SIZES)))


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


def _table(built: list[Built]) -> str:
    rows = [
        (p.kernel, p.lanes, p.registers, p.spills, p.occupancy, p.instructions, str(p.case)[:90])
        for p in sorted(built, key=lambda pipeline: pipeline.kernel)
    ]
    header = ("kernel", "lanes", "registers", "spills", "occupancy", "instructions", "first for")
    return table(header, rows, right=range(1, 6))


if __name__ == "__main__":
    {"describe": describe, "check": check, "stats": stats}[sys.argv[1]]()
