"""Run real ONNX models on Lapilli and on ONNX Runtime, and compare their outputs.

MiniLM and the voices are used as published. The others are exported from their Hugging Face
weights, or made by ONNX Runtime's tools, once, into Lapilli's cache folder. The exit status is 1 if
an output is off by more than 1e-3 of its scale.
"""

import argparse
import functools
import logging
import statistics
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import platformdirs
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnx.helper import make_tensor_value_info
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import optimizer

import lapilli as lp
from lapilli.onnx import InferenceSession

TOLERANCE = 1e-3
MINILM = ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
FUSED = ("attention", "layer_norm", "rms_norm", "softmax")


def tokens(batch, length, vocabulary, *, left_padded=False, types=False):
    """Random ids, with the last row half padding."""
    ids = np.random.default_rng(length).integers(0, vocabulary, (batch, length), np.int64)
    mask = np.ones_like(ids)
    mask[-1, slice(length // 2) if left_padded else slice(length // 2 + 1, None)] = 0
    extra = {"token_type_ids": np.zeros_like(ids)} if types else {}
    return {"input_ids": ids, "attention_mask": mask, **extra}


def noise(name, *shape):
    return {name: np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)}


class Model(NamedTuple):
    load: Callable | None  # gives the PyTorch module, unless the ONNX file is published
    feeds: list[dict]  # the first is the example to export with; axes that differ are dynamic
    published: tuple[str, str] = MINILM  # the repository and the file
    convert: Callable | None = None  # writes another form of the published file
    touchy: Callable | None = None  # names a node's tensors that `compare` should cut the graph at


def _pretrained(kind, name, **options):
    return lambda: getattr(transformers, kind).from_pretrained(name, **options)


def _whisper_encoder():
    return transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder


def _optimised(source, target):
    optimizer.optimize_model(str(source), num_heads=12, hidden_size=384).save_model_to_file(target)


def _four_bit(source, target):
    quantizer = MatMulNBitsQuantizer(str(source), block_size=32)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def _spoken():
    """Piper's feed for "Lava is hot.", with its noise off. A blank follows each phoneme."""
    phonemes = [1, 24, 120, 51, 122, 34, 59, 3, 74, 38, 3, 20, 120, 51, 122, 32, 10]
    ids = [each for phoneme in phonemes for each in (phoneme, 0)] + [2]
    return {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        "scales": np.array([0, 1, 0], np.float32),
    }


def _before_rounding(node):
    """One last bit that rounds the other way changes every later rounding."""
    return node.input if node.op_type == "DynamicQuantizeLinear" else []


def _before_phases(node):
    """Kokoro takes the sine of thousands of radians, and the angle of bins that hold only noise."""
    if node.name.endswith("l_sin_gen/Sin"):
        return node.input
    return node.output if node.op_type == "STFT" else []


TEXTS = [tokens(2, 16, 30522, types=True), tokens(3, 37, 30522, types=True)]
MODELS = {
    "minilm": Model(None, TEXTS),
    "minilm-int8": Model(
        None, TEXTS, (MINILM[0], "onnx/model_quantized.onnx"), touchy=_before_rounding
    ),
    "minilm-optimised": Model(None, TEXTS, convert=_optimised),
    "minilm-4-bit": Model(None, TEXTS, convert=_four_bit),
    "piper": Model(
        None,
        [_spoken()],
        ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    ),
    "kokoro": Model(
        None,
        [
            {
                "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 0]], np.int64),
                "style": 0.1 * noise("style", 1, 256)["style"],
                "speed": np.ones(1, np.float32),
            }
        ],
        ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
        touchy=_before_phases,
    ),
    "resnet-50": Model(
        _pretrained("ResNetForImageClassification", "microsoft/resnet-50"),
        [noise("pixel_values", 2, 3, 224, 224), noise("pixel_values", 1, 3, 161, 200)],
    ),
    "vit-base": Model(
        _pretrained("ViTForImageClassification", "google/vit-base-patch16-224"),
        [noise("pixel_values", 2, 3, 224, 224), noise("pixel_values", 1, 3, 224, 224)],
    ),
    "distilgpt2": Model(
        _pretrained("GPT2LMHeadModel", "distilbert/distilgpt2", use_cache=False),
        [tokens(2, 12, 50257), tokens(3, 21, 50257, left_padded=True)],
    ),
    "whisper-tiny": Model(_whisper_encoder, [noise("input_features", 1, 80, 3000)]),
    "wav2vec2-base": Model(
        _pretrained("Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h"),
        [noise("input_values", 2, 16000), noise("input_values", 1, 23456)],
    ),
}


class _FirstOutput(torch.nn.Module):
    def __init__(self, module, names):
        super().__init__()
        self.module, self.names = module, names

    def forward(self, *inputs):
        return self.module(**dict(zip(self.names, inputs, strict=True)))[0]


def export(module, feeds, path, *, opset=14, dynamo=False):
    """Before opset 17 the exporter spells out LayerNorm, as in most published models."""
    first = feeds[0]
    dynamic = {
        name: {
            axis: f"axis{axis}"
            for axis, size in enumerate(array.shape)
            if any(feed[name].shape[axis] != size for feed in feeds)
        }
        for name, array in first.items()
    }
    axes = {"dynamic_shapes": (tuple(dynamic.values()),)} if dynamo else {"dynamic_axes": dynamic}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            _FirstOutput(module, list(first)).eval(),
            tuple(map(torch.from_numpy, first.values())),
            str(path),
            input_names=list(first),
            output_names=["output"],
            opset_version=opset,
            dynamo=dynamo,
            verbose=False,
            **axes,
        )
    return path


def model_file(name, folder, *, dynamo=False):
    model = MODELS[name]
    if model.load is None and model.convert is None:
        return Path(hf_hub_download(*model.published))
    place = folder / (f"{name}-dynamo" if dynamo else name)
    if not place.exists():
        partial = place.with_suffix(".part")
        partial.mkdir(parents=True, exist_ok=True)
        if model.convert:
            model.convert(hf_hub_download(*model.published), partial / "model.onnx")
        else:
            opset = 18 if dynamo else 14
            export(model.load(), model.feeds, partial / "model.onnx", opset=opset, dynamo=dynamo)
        partial.rename(place)
    return place / "model.onnx"


def _cut(path, touchy):
    """The model with its touchy tensors as outputs, and the same with their users fed instead."""
    model = onnx.load(path)
    graph, kind = model.graph, onnx.TensorProto.FLOAT
    names = list(dict.fromkeys(name for node in graph.node for name in touchy(node)))
    known = {output.name for output in graph.output}
    graph.output.extend(make_tensor_value_info(n, kind, None) for n in names if n not in known)
    whole = model.SerializeToString()
    for node in graph.node:
        node.input[:] = [f"{name}, fed" if name in names else name for name in node.input]
    graph.input.extend(make_tensor_value_info(f"{name}, fed", kind, None) for name in names)
    return whole, model.SerializeToString(), names


def compare(path, feeds, engine, touchy=None):
    """The worst error as a share of its output's largest value, and the ops of one run.

    Touchy tensors are compared too, and then both runtimes go on from ONNX Runtime's values.
    """
    whole, path, cuts = _cut(path, touchy) if touchy else (None, path, [])
    ours = InferenceSession(path, engine=engine)
    theirs = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    errors = []
    for feed in feeds:
        if cuts:
            fed = onnxruntime.InferenceSession(whole).run(cuts, feed)
            feed = feed | {f"{name}, fed": value for name, value in zip(cuts, fed, strict=True)}
        with engine.record(values="none") as trace:
            results = ours.run(None, feed)
        for result, expected in zip(results, theirs.run(None, feed), strict=True):
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
            errors.append(np.abs(result - expected).max() / np.abs(expected).max())
    names = Counter(part.contract.name for op in trace.ops for part in op.parts or [op])
    return float(np.max(errors)), names


def time_minilm(engine, rounds=7):
    """Seconds from texts to vectors, through ONNX and through `TextEncoder`, taken in turns."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    encoder = lp.models.TextEncoder.from_pretrained(name, engine=engine)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    session = InferenceSession(model_file("minilm", None), engine=engine)
    texts = [" ".join([word] * 62) for word in ("ash", "rock", "fire", "smoke")] * 2

    def through_onnx():
        (states,) = session.run(None, dict(tokenizer(texts, return_tensors="np")))
        means = states.mean(1)
        return means / np.linalg.norm(means, axis=1, keepdims=True)

    runs = (through_onnx, functools.partial(encoder.encode, texts))
    np.testing.assert_allclose(runs[0](), runs[1](), atol=1e-4)
    seconds = ([], [])
    for _ in range(rounds):
        for run, taken in zip(runs, seconds, strict=True):
            start = time.perf_counter()
            run()
            taken.append(time.perf_counter() - start)
    return tuple(map(statistics.median, seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}; by default all")
    parser.add_argument("--folder", type=Path, help="where the exported models are kept")
    parser.add_argument("--dynamo", action="store_true", help="export by torch.export (onnxscript)")
    parser.add_argument("--time", action="store_true", help="time MiniLM against TextEncoder")
    parser.add_argument("--binding", default="direct", choices=("kompute", "direct"))
    arguments = parser.parse_args()
    logging.disable(logging.INFO)  # ONNX Runtime's tools switch it on for everyone
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"there is no model {', '.join(sorted(unknown))}")
    folder = arguments.folder or platformdirs.user_cache_path("lapilli") / "onnx"
    with lp.Engine(binding=arguments.binding) as engine:
        print(f"{engine.device.name}, {engine.binding} binding")
        if arguments.time:
            imported, native = time_minilm(engine)
            print(f"8 texts of 64 tokens: ONNX {imported:.3f} s, TextEncoder {native:.3f} s")
            print(f"ratio {imported / native:.2f}")
            return 0
        errors = []
        for name in arguments.models or MODELS:
            path = model_file(name, folder, dynamo=arguments.dynamo)
            error, names = compare(path, MODELS[name].feeds, engine, MODELS[name].touchy)
            errors.append(error)
            counts = ", ".join(f"{names[op]} {op}" for op in FUSED if names[op])
            print(f"{name:16} error {error:.1e}  {names.total()} ops  {counts}", flush=True)
    return 0 if all(error <= TOLERANCE for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
