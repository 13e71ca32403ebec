"""Installing the peers apart from the project, and making each row's files for them."""

import subprocess
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from workloads import Workload

from lapilli.bench.models import CLASSIFIER, ENCODER

PACKAGES = [
    "iree-base-compiler",
    "iree-base-runtime",
    "ncnn",
    "onnx",
    "onnxruntime==1.32",
    "onnxruntime-ep-webgpu",
    "pnnx",
    "torchvulkan==0.2.1",
]
# row -> the shapes of its inputs, and of its weight if that is random
SHAPES: dict[str, tuple[list[tuple[int, ...]], tuple[int, ...]]] = {
    "linear": ([(1, 512, 768)], (768, 768)),
    "linear_row": ([(1, 768)], (3072, 768)),
    "layer_norm": ([(1, 2048, 768)], (768,)),
    "group_norm": ([(2, 320, 32, 32)], (320,)),
    "conv2d": ([(1, 64, 56, 56)], (64, 64, 3, 3)),
    "attention": ([(1, 12, 1024, 64)] * 3, ()),
    "resnet18": ([(1, 3, 224, 224)], ()),
    "minilm": ([(1, 8 * 64)], ()),
}


def install(environment: Path) -> None:
    stamp = environment / "installed"
    packages = [*PACKAGES, f"torch=={torch.__version__.split('+')[0]}"]
    if not stamp.exists() or stamp.read_text() != repr(packages):
        print(f"installing the peers into {environment}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([environment / "bin/pip", "install", "-q", *packages], check=True)
        stamp.write_text(repr(packages))


def make_files(rows: Iterable[str], folder: Path, tools: Path) -> None:
    """Inputs, weights, and the converted models. A converter that fails leaves its log."""
    folder.mkdir(parents=True, exist_ok=True)
    for row in rows:
        done = folder / f"{row}.done"
        if done.exists():
            continue
        print(f"converting {row}", file=sys.stderr)
        inputs, weights = _arrays(row)
        np.savez(folder / f"{row}.inputs.npz", *inputs)
        np.savez(folder / f"{row}.weights.npz", **weights)
        _export(row, folder, tuple(map(torch.from_numpy, inputs)))
        _convert(row, folder, tools, inputs)
        done.touch()


def _arrays(row: str) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    random = np.random.default_rng(0)
    shapes, weight_shape = SHAPES[row]
    inputs = [random.standard_normal(shape, np.float32) for shape in shapes]
    if row in ("resnet18", "minilm"):
        name = CLASSIFIER if row == "resnet18" else ENCODER
        weights = load_file(hf_hub_download(name, "model.safetensors"))
        weights = {key: array for key, array in weights.items() if array.dtype == np.float32}
        if row == "minilm":
            inputs = [random.integers(1000, 20000, shapes[0], np.int32)]
            places = weights["embeddings.position_embeddings.weight"][:64]
            places = places + weights["embeddings.token_type_embeddings.weight"][0]
            weights["places"] = np.tile(places, (1, 8, 1))
        return inputs, weights
    shapes = {"weight": weight_shape, "bias": weight_shape[:1]} if weight_shape else {}
    return inputs, {name: random.standard_normal(s, np.float32) / 8 for name, s in shapes.items()}


def _export(row: str, folder: Path, inputs: tuple[torch.Tensor, ...]) -> None:
    module = Workload(row, folder).eval()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, inputs, folder / f"{row}.onnx", opset_version=20, dynamo=False)
        # ncnn has no batch axis, so it takes a batch one item at a time.
        torch.jit.trace(module, tuple(x[:1] for x in inputs)).save(folder / f"{row}.pt")


def _convert(row: str, folder: Path, tools: Path, inputs: list[np.ndarray]) -> None:
    kinds = {"float32": "f32", "int32": "i32"}
    shapes = ",".join(f"{[1, *x.shape[1:]]}{kinds[x.dtype.name]}".replace(" ", "") for x in inputs)
    # From O2 on, a norm that IREE 3.14 compiled does not finish in minutes.
    level = "O0" if row in ("layer_norm", "group_norm", "minilm") else "O3"
    iree = ["--iree-hal-target-device=vulkan", f"--iree-opt-level={level}"]
    commands = [
        ["pnnx", f"{row}.pt", f"inputshape={shapes}", "fp16=0"],
        ["iree-import-onnx", f"{row}.onnx", "-o", f"{row}.mlir"],
        ["iree-compile", *iree, f"{row}.mlir", "-o", f"{row}.vmfb"],
    ]
    for tool, *arguments in commands:
        with (folder / f"{row}.{tool}.log").open("w") as log:
            subprocess.run([tools / tool, *arguments], cwd=folder, stdout=log, stderr=log)
    (folder / f"{row}.mlir").unlink(missing_ok=True)
