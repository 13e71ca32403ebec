"""Real models through `torch.compile(backend="lapilli")`, against eager PyTorch.

python -m scripts.torch_models [NAME...]
python -m scripts.torch_models --time      compiled MiniLM beside `TextEncoder`
python -m scripts.torch_models --weights   what noticing changes costs for each GiB of weights
python -m scripts.torch_models --trainer   transformers' `Trainer` fine-tunes MiniLM
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
import transformers

import lapilli as lp

TOLERANCE = 1e-3  # of the output's largest value
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["Lava is molten rock that has reached the surface.", "The capital of France is"]


def _encoder(name):
    model = transformers.AutoModel.from_pretrained(name)
    given = transformers.AutoTokenizer.from_pretrained(name)(
        TEXTS, padding=True, return_tensors="pt"
    )
    return model, lambda: model(**given).last_hidden_state


def _classifier(name):
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    pixels = torch.randn(1, 3, 224, 224)
    return model, lambda: model(pixels).logits


def _generating(model, **given):
    """The logits of each step, which part at once if a token differs."""
    wanted = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    wanted |= {"min_new_tokens": 6, "max_new_tokens": 6}
    return model, lambda: torch.stack(model.generate(**given, **wanted).logits)


def distilgpt2():
    name = "distilbert/distilgpt2"
    given = transformers.AutoTokenizer.from_pretrained(name)(TEXTS[1], return_tensors="pt")
    return _generating(transformers.AutoModelForCausalLM.from_pretrained(name), **given)


def whisper():
    name, seconds = "openai/whisper-tiny", np.arange(32000) / 16000
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    given = extract(np.sin(2000 * seconds**2), sampling_rate=16000, return_tensors="pt")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    return _generating(model, **given, language="en")


def unet():
    """With random weights."""
    import diffusers

    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=32,
    )
    latents, text = torch.randn(2, 4, 16, 16), torch.randn(2, 7, 32)
    return model, lambda: model(latents, torch.tensor([500, 20]), text).sample


MODELS = {
    "minilm": lambda: _encoder(MINILM),
    "bert": lambda: _encoder("google-bert/bert-base-uncased"),
    "vit": lambda: _classifier("google/vit-base-patch16-224"),
    "resnet50": lambda: _classifier("microsoft/resnet-50"),
    "distilgpt2": distilgpt2,
    "whisper": whisper,
    "unet": unet,
}


def compare(name, engine):
    """The error, and how many ops ran on the device."""
    torch.manual_seed(0)
    torch.compiler.reset()
    model, run = MODELS[name]()
    with torch.no_grad():
        model.eval()
        expected = run()
        # `generate` calls the model itself, and its encoder apart from it.
        for part in [model, *([model.get_encoder()] if name == "whisper" else [])]:
            part.compile(backend="lapilli", options={"engine": engine})
        with engine.record(values="none") as trace:
            found = run()
    return float((found - expected).abs().max() / expected.abs().max()), len(trace.ops)


def _in_turn(runs, rounds):
    seconds = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    for name, taken in seconds.items():
        print(f"{name}: {statistics.median(taken) * 1e3:.1f} ms")
    return seconds


def time_minilm(engine, rounds=21):
    """From 8 x 64 ids on the host to their vectors on the host, in turn."""
    bert = transformers.AutoModel.from_pretrained(MINILM).eval()
    encoder = lp.models.TextEncoder.from_pretrained(MINILM, engine)
    ids, mask = torch.randint(1000, 20000, (8, 64)), torch.ones(8, 64, dtype=torch.long)

    @torch.no_grad()
    @torch.compile(backend="lapilli", options={"engine": engine})
    def embed(ids, mask):
        states = bert(ids, mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1))

    runs = {
        "torch.compile": lambda: embed(ids, mask).numpy(),
        "TextEncoder": lambda: encoder.encode_ids(ids.numpy(), mask.bool().numpy()),
    }
    np.testing.assert_allclose(*(run() for run in runs.values()), atol=1e-5)
    seconds = _in_turn(runs, rounds)
    print(f"median ratio: {np.median(np.divide(*seconds.values())):.2f}, on {engine.device.name}")


@torch.no_grad()
def time_weights(engine, rounds=21):
    """On a stub card, which executes nothing, a call's time is the host's alone."""
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(64)))
    x, runs = torch.randn(1, 2048), {}
    for name, frozen in ("a call with 1 GiB of weights", False), ("the same, frozen", True):
        options = {"engine": engine, "frozen": frozen}
        runs[name] = partial(torch.compile(model, backend="lapilli", options=options), x)
        runs[name]()
    arrays = [weight.detach().numpy().view(np.int64) for weight in model.parameters()]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runs["NumPy reads them on every core"] = lambda: list(pool.map(np.max, arrays))
        checked, frozen, read = map(np.array, _in_turn(runs, rounds).values())
    ratio = np.median((checked - frozen) / read)
    print(f"the check takes {ratio:.2f} times the read, on {engine.device.name}")


def trainer_losses(name, rows, engine, **settings):
    """Give each step's loss, with `Trainer` at its defaults but for `settings`.

    With no engine, eager PyTorch computes them.
    """
    transformers.set_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )
    if engine:
        model.compile(backend="lapilli", options={"engine": engine})
    quiet = {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, **quiet, **settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def compare_trainer(engine):
    animals, rocks = ["cat", "dog", "horse", "owl"], ["basalt", "granite", "pumice", "slate"]
    forms = "I saw the {}.", "Here is some {}.", "The {} was grey.", "Look at that {}!"
    pairs = [(f.format(word), int(word in rocks)) for f in forms for word in animals + rocks]
    texts, labels = zip(*pairs, strict=True)
    tokens = transformers.AutoTokenizer.from_pretrained(MINILM)(list(texts), padding=True)
    rows = [
        {name: column[row] for name, column in tokens.items()} | {"labels": label}
        for row, label in enumerate(labels)
    ]
    expected, found = (trainer_losses(MINILM, rows, each) for each in (None, engine))
    error = np.abs(np.divide(found, expected) - 1).max()
    print(f"{len(found)} steps take the loss from {found[0]:.4f} to {found[-1]:.4f}")
    print(f"the largest relative difference from eager PyTorch's is {error:.1e}")
    return int(not (error <= TOLERANCE and engine.memory().peak_bytes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MODELS)}")
    for flag in ("--time", "--weights", "--trainer"):
        parser.add_argument(flag, action="store_true")
    arguments, engine, errors = parser.parse_args(), lp.Engine(binding="direct"), []
    if arguments.time:
        return time_minilm(engine)
    if arguments.weights:
        return time_weights(engine)
    if arguments.trainer:
        return compare_trainer(engine)
    for name in arguments.names or MODELS:
        error, count = compare(name, engine)
        print(f"{name}: error {error:.1e}, {count} ops", flush=True)
        errors.append(error if count else np.inf)
    return int(not np.max(errors) <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
