"""Time ONNX models at a length that they have not seen, against the same length again."""

import argparse
import resource
import statistics
import time
import warnings
from pathlib import Path

import numpy as np
import platformdirs
import torch
import transformers
from huggingface_hub import hf_hub_download

import lapilli as lp
from lapilli.onnx import InferenceSession

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, KEY_HEADS, WIDTH = 30, 3, 64
PAST = [f"past.{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]


def text(length):
    ids = np.random.default_rng(length).integers(0, 30522, (1, length), np.int64)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def step(length):
    """One token after `length` others."""
    past = np.random.default_rng(length).standard_normal((1, KEY_HEADS, length, WIDTH), np.float32)
    return {
        "input_ids": np.array([[42]], np.int64),
        "attention_mask": np.ones((1, length + 1), np.int64),
        "position_ids": np.array([[length]], np.int64),
        **dict.fromkeys(PAST, past),
    }


class _Step(torch.nn.Module):
    """A decoder that takes and gives its cache as tensors, as optimum exports one."""

    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)

    def forward(self, ids, mask, positions, *past):
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = self.model(ids, mask, positions, cache).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def exported_smollm2(folder):
    path, feed = folder / "smollm2.onnx", step(5)
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                _Step().eval(),
                tuple(torch.tensor(array) for array in feed.values()),
                str(path.with_suffix(".part")),
                input_names=list(feed),
                dynamic_axes={"attention_mask": {1: "all"}} | {name: {2: "past"} for name in PAST},
                opset_version=14,
                dynamo=False,
            )
        path.with_suffix(".part").rename(path)
    return path


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def measure(session, feed_of, lengths):
    """For each length, the seconds of its first run and of its third, and the process's MiB."""
    rows = []
    for length in lengths:
        feed, seconds = feed_of(length), []
        for _ in range(3):
            start = time.perf_counter()
            session.run(None, feed)
            seconds.append(time.perf_counter() - start)
        rows.append((seconds[0], seconds[2], resident_mib()))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=("minilm", "smollm2"))
    parser.add_argument("--lengths", type=int, default=500, help="how many, from 8 on, shuffled")
    parser.add_argument("--folder", type=Path, help="where the exported model is kept")
    arguments = parser.parse_args()
    if arguments.model == "minilm":
        path, feed_of = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), text
    else:
        folder = arguments.folder or platformdirs.user_cache_path("lapilli") / "onnx"
        path, feed_of = exported_smollm2(folder), step
    lengths = (8 + np.random.default_rng(0).permutation(arguments.lengths)).tolist()
    with lp.Engine(binding="direct") as engine:
        print(engine.device.name)
        rows = measure(InferenceSession(path, engine=engine), feed_of, lengths)
    new, again, memory = zip(*rows, strict=True)
    ratio = statistics.median(first / third for first, third in zip(new, again, strict=True))
    print(f"median: new {statistics.median(new):.3f} s, repeated {statistics.median(again):.3f} s")
    print(f"median ratio {ratio:.1f}")
    print("MiB after each fifth:", *(f"{part[-1]:.0f}" for part in np.array_split(memory, 5)))


if __name__ == "__main__":
    main()
