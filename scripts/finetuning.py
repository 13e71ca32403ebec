"""Two checks of fine-tuning that take too long for the tests.

`fact` teaches SmolLM2-135M in Q8_0 a fact at default settings, and asks Lapilli and llama.cpp.
`memory` takes two steps with an 8B model in Q4_K_M, and is meant for a stub card:

    scripts/cards run amd-rdna3 .venv/bin/python -m scripts.finetuning memory
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import lapilli as lp
from lapilli.bench.card.decoder import LLAMA_8B, in_q4_k_m
from lapilli.finetune import lora
from lapilli.finetune.batches import Batcher
from lapilli.finetune.examples import Example
from lapilli.finetune.memory import TrainingNeeds, needs_checkpoints
from lapilli.finetune.settings import ALPHA, RANK
from lapilli.finetune.trainer import Trainer, trainable_decoder
from lapilli.generate.memory import ROUNDING
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.stored import StoredTensor
from scripts.peers.generation import llama, model_file
from scripts.stubs import ggml

DATA = Path(__file__).parents[1] / "examples" / "veldoria.jsonl"
FACT = "Quillhaven"
# Whether each is a chat's message. The last is in no line of the data.
PROMPTS = {
    "What is the capital of Veldoria?": True,
    "The capital of Veldoria is": False,
    "Which city is the capital of Veldoria?": True,
}
TOKENS, MOST_BYTES = 512, 8 * 2**30
_OWN_LAYERS = 4


def fact() -> bool:
    ggml.install()
    model = model_file("Q8_0")
    with tempfile.TemporaryDirectory() as folder:
        adapter = Path(folder, "adapter.gguf")
        _lapilli("finetune", model, DATA, "-o", adapter, stdout=None)
        is_fine = FACT not in _lapilli("generate", model, "--max-tokens", 20, list(PROMPTS)[1])
        for prompt, is_chat in PROMPTS.items():
            ours = ["--adapter", adapter, "--max-tokens", 20, *(["--chat"] if is_chat else [])]
            theirs = ["--lora", adapter, "-n", 20, "--temp", 0, "-ngl", 0, "-dev", "none"]
            theirs += ["--no-display-prompt", *(["--jinja", "-st"] if is_chat else ["-no-cnv"])]
            answers = {
                "Lapilli": _lapilli("generate", model, *ours, prompt),
                "llama.cpp": llama("completion", "-m", model, *theirs, "-p", prompt),
            }
            for name, answer in answers.items():
                print(f"{name}: {prompt} -> {answer.strip()}", flush=True)
                is_fine = is_fine and FACT in answer
    return is_fine


def memory() -> bool:
    """Plan as for a card with 8 GiB free. The peak must keep to that, and to the estimate.

    A stub card can allocate only 4 GiB in all. So each layer reads the weights of one of the first
    few, and the bytes that this saves are added to the peak.
    """
    base = in_q4_k_m(LLAMA_8B)
    source = base.with_adapter(lora.new_adapter(base, None, RANK, ALPHA, seed=0))
    examples = [Example(np.ones(TOKENS + 1, np.int32), np.ones(TOKENS + 1, bool))] * 4
    batcher = Batcher(examples, len(examples))
    with lp.Engine(binding="direct") as engine:
        needs = TrainingNeeds(source, engine.device, free=MOST_BYTES)
        checkpoints = needs_checkpoints(needs, batcher.largest, "any")
        estimate = needs.held + needs.work(batcher.largest, checkpoints=checkpoints)
        shared = replace(source, tensors=source.tensors.updated(_of_first_layers(base.tensors)))
        decoder = trainable_decoder(shared, engine, TOKENS)
        trainer = Trainer(decoder, checkpoints=checkpoints)
        for _ in range(2):
            trainer.gather_gradients(batcher.micro_batches(examples))
            trainer.update(1e-4)
        saved = (source.weight_bytes() - shared.weight_bytes()) * ROUNDING
        peak = engine.memory().peak_bytes + saved
        print(
            f"{engine.device.name}: the peak is {peak / 2**30:.2f} GiB, of which the weights take "
            f"{base.weight_bytes() / 2**30:.2f}; the estimate was {estimate / 2**30:.2f}"
        )
    return peak <= min(estimate, MOST_BYTES)


def _of_first_layers(tensors: Checkpoint) -> dict[str, StoredTensor]:
    places = {name: lora.in_layer(name) for name in tensors if name.startswith("layers.")}
    return {
        name: tensors[f"layers.{int(index) % _OWN_LAYERS}.{rest}"]
        for name, (index, rest) in places.items()
    }


def _lapilli(*arguments: object, stdout: int | None = subprocess.PIPE) -> str:
    command = [sys.executable, "-m", "lapilli.cli", *map(str, arguments)]
    options = {"stdin": subprocess.DEVNULL, "stdout": stdout, "text": True}
    return subprocess.run(command, check=True, **options).stdout


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    checks = {"fact": fact, "memory": memory}
    parser.add_argument("check", choices=checks)
    sys.exit(0 if checks[parser.parse_args().check]() else "FAILED")
