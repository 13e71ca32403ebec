"""How each engine runs a row, with its best settings, from host arrays to a host array.

Each function gives `run` and a note on what proves that the work went through Vulkan. Imports are
local, since each engine lives in its own process and some in another environment.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

Arrays = list[np.ndarray]
Run = Callable[[], np.ndarray]
Loaded = tuple[Run, str]


def lapilli(row: str, folder: Path, inputs: Arrays, binding: str, gpu: bool = False) -> Loaded:
    import lapilli as lp
    from lapilli import ops

    engine = lp.Engine(os.environ.get("LAPILLI_DEVICE", ""), binding)
    if gpu:
        from lapilli.bench.report import pose_as_gpu

        pose_as_gpu(engine)
    note = f"{engine.device.name}, {engine.device.driver}"
    if row == "minilm":
        encoder = lp.models.TextEncoder.from_pretrained(
            "sentence-transformers/all-MiniLM-L6-v2", engine
        )
        return lambda: encoder.encode_ids(inputs[0].reshape(8, 64), np.ones((8, 64), bool)), note
    if row == "resnet18":
        op = lp.models.ImageClassifier.from_pretrained("timm/resnet18.a1_in1k", engine)
    else:
        weights = [engine.matrix(w) for w in np.load(folder / f"{row}.weights.npz").values()]
        op = {
            "linear": lambda x: ops.linear(x, *weights),
            "linear_row": lambda x: ops.linear(x, *weights),
            "layer_norm": lambda x: ops.layer_norm(x, *weights),
            "group_norm": lambda x: ops.group_norm(x, 32, *weights),
            "conv2d": lambda x: ops.conv2d(x, *weights, padding=1),
            "attention": ops.attention,
        }[row]
    return lambda: op(*map(engine.matrix, inputs)).numpy(), note


def compiled(row: str, folder: Path, inputs: Arrays) -> Loaded:
    """The module that torchvulkan runs, through our back end."""
    import torch
    from workloads import Workload

    import lapilli as lp

    torch.set_grad_enabled(False)
    engine = lp.Engine(os.environ.get("LAPILLI_DEVICE", ""), "direct")
    module = Workload(row, folder).eval()
    module.compile(backend="lapilli", fullgraph=True, options={"engine": engine})
    return lambda: module(*map(torch.from_numpy, inputs)).numpy(), engine.device.name


def ncnn(row: str, folder: Path, inputs: Arrays) -> Loaded:
    import ncnn

    if not ncnn.get_gpu_count():
        raise RuntimeError("it sees no Vulkan device")
    net = ncnn.Net()
    net.opt.use_vulkan_compute = True
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage", "bf16_packed"):
        if hasattr(net.opt, f"use_{option}"):
            setattr(net.opt, f"use_{option}", False)
    stem = str(folder / f"{row}.ncnn")
    if net.load_param(f"{stem}.param") or net.load_model(f"{stem}.bin"):
        raise RuntimeError("it cannot load the converted model")
    # A layer with no Vulkan version runs on the CPU without a word.
    layers = [layer for layer in net.layers() if layer.type not in ("Input", "Split")]
    on_cpu = sorted({layer.type for layer in layers if not layer.support_vulkan})
    if not net.opt.use_vulkan_compute or set(on_cpu) - {"Embed"}:
        raise RuntimeError(f"it would run {', '.join(on_cpu) or 'everything'} on the CPU")

    def run_item(item: int) -> np.ndarray:
        with net.create_extractor() as extractor:
            for index, array in enumerate(inputs):
                extractor.input(f"in{index}", ncnn.Mat(array[item]).clone())
            return np.array(extractor.extract("out0")[1])

    note = ncnn.get_gpu_info(0).device_name() + (" (Embed on the CPU)" if on_cpu else "")
    return lambda: np.stack([run_item(item) for item in range(len(inputs[0]))]), note


def torchvulkan(row: str, folder: Path, inputs: Arrays) -> Loaded:
    import torch
    import torchvulkan  # noqa: F401 - registers the device
    from workloads import Workload

    torch.set_grad_enabled(False)
    module = Workload(row, folder).eval().to("vulkan")
    tensors = [torch.from_numpy(array) for array in inputs]

    def run() -> np.ndarray:
        result = module(*(tensor.to("vulkan") for tensor in tensors))
        if result.device.type != "vulkan":
            raise RuntimeError(f"its result is on {result.device}")
        return result.cpu().numpy()

    return run, "results on the vulkan device"


def onnxruntime(row: str, folder: Path, inputs: Arrays, webgpu: bool) -> Loaded:
    os.environ |= {"ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1", "ORT_DISABLE_TELEMETRY": "1"}
    import onnxruntime as ort

    options = ort.SessionOptions()
    # Threads that spin between runs would take a core from whichever engine is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if webgpu:
        import onnxruntime_ep_webgpu as provider

        ort.register_execution_provider_library("webgpu", provider.get_library_path())
        found = [device for device in ort.get_ep_devices() if "WebGpu" in device.ep_name]
        options.add_provider_for_devices(found[:1], {"validationMode": "disabled"})
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = ort.InferenceSession(folder / f"{row}.onnx", options)
    feeds = {wanted.name: x for wanted, x in zip(session.get_inputs(), inputs, strict=True)}
    note = session.get_providers()[0] + (", CPU fallback disabled" if webgpu else "")
    return lambda: session.run(None, feeds)[0], note


class Iree:
    """IREE's Python runtime cannot read results back on lavapipe, so its own tools run the module.

    They time it without transfers, which is in its favour.
    """

    def __init__(self, row: str, folder: Path, inputs: Arrays) -> None:
        module = folder / f"{row}.vmfb"
        if not module.exists() or not module.stat().st_size:
            raise RuntimeError("iree-compile fails on it")
        self._output = folder / f"{row}.iree.npy"
        self._arguments = ["--device=vulkan", f"--module={module}", "--function=main_graph"]
        for index, array in enumerate(inputs):
            np.save(folder / f"{row}.{index}.npy", array)
            self._arguments.append(f"--input=@{folder / f'{row}.{index}.npy'}")

    def __call__(self) -> np.ndarray:
        self._tool("iree-run-module", f"--output=@{self._output}")
        return np.load(self._output)

    def seconds(self) -> float:
        flags = ["--benchmark_format=json", "--benchmark_min_time=1x", "--benchmark_repetitions=2"]
        runs = json.loads(self._tool("iree-benchmark-module", *flags))["benchmarks"]
        return runs[1]["real_time"] * {"ns": 1e-9, "us": 1e-6, "ms": 1e-3}[runs[1]["time_unit"]]

    def _tool(self, name: str, *flags: str) -> str:
        command = [Path(sys.executable).parent / name, *self._arguments, *flags]
        run = subprocess.run(command, capture_output=True, text=True)
        if run.returncode:
            raise RuntimeError(re.sub(r"\s+", " ", run.stderr or f"{name} crashed")[:200])
        return run.stdout


ENGINES: dict[str, Callable[[str, Path, Arrays], Loaded]] = {
    "lapilli": lambda *row: lapilli(*row, "direct"),
    "lapilli-kompute": lambda *row: lapilli(*row, "kompute"),
    "lapilli-gpu-defaults": lambda *row: lapilli(*row, "direct", gpu=True),
    "lapilli-torch": compiled,
    "ncnn": ncnn,
    "torchvulkan": torchvulkan,
    "ort-webgpu": lambda *row: onnxruntime(*row, webgpu=True),
    "iree": lambda *row: (Iree(*row), "--device=vulkan; no transfers timed"),
    "ort-cpu": lambda *row: onnxruntime(*row, webgpu=False),
}
