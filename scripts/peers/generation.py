"""Text generation beside llama.cpp, on the same GGUF files and the same driver."""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import lapilli as lp
from lapilli.base.tables import table
from lapilli.models import TextGenerator
from lapilli.models.files import ModelFiles
from lapilli.models.loading import open_decoder
from scripts.stubs import drivers, ggml

FILES = drivers.CACHE / "peers" / "gguf"
TIMED = ("Q8_0", "Q4_0")
PROMPT, TOKENS, CONTEXT = 64, 32, 512
_ON_THE_DEVICE = ("-ngl", "99", "-dev", "Vulkan0")
_ENVIRONMENT = {"GGML_VK_VISIBLE_DEVICES": "0"}
_STUB_TOKENS = 400


def llama(tool: str, *arguments: object, card: str | None = None) -> str:
    command, environment = [str(ggml.HOME / f"bin/llama-{tool}"), *map(str, arguments)], os.environ
    if card:
        command, environment = drivers.command(card, command)
    # It looks for its back ends in the working folder too, which a stub card's loader needs.
    options = {"cwd": next(ggml.HOME.glob("*/libggml-vulkan.so")).parent, "errors": "replace"}
    done = subprocess.run(command, env=environment | _ENVIRONMENT, capture_output=True, **options)
    if done.returncode:
        sys.exit(f"llama-{tool} failed:\n{done.stderr[-2000:]}")
    return done.stdout or done.stderr


def model_file(kind: str) -> Path:
    from tests.models import decoders

    path = FILES / f"{kind}.gguf"
    if not path.exists():
        FILES.mkdir(parents=True, exist_ok=True)
        part = path.with_suffix(".part")
        if kind == "F16":
            names = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
            files = [ModelFiles(decoders.SMOL).require(name) for name in names]
            decoders.to_gguf(files[0].parent, part, kind)
        else:
            llama("quantize", model_file("F16"), part, kind)
        part.rename(path)
    return path


def our_rates(path: Path, tokens: int) -> dict[str, float]:
    """In a process of its own, as llama.cpp's are."""
    start = time.perf_counter()
    model = TextGenerator.from_pretrained(path, context=CONTEXT)
    model.generate("The capital of France is", max_tokens=1)
    found = {"first": time.perf_counter() - start}
    for first in (100, 101):  # the first round records the program
        start = time.perf_counter()
        model.generate(list(range(first, first + PROMPT)), max_tokens=1)
    found["prompt"], start = PROMPT / (time.perf_counter() - start), time.perf_counter()
    model.tokenizer.end_tokens = frozenset()  # llama-bench does not stop early either
    made = model.generate([504], max_tokens=tokens).tokens
    found["generation"] = len(made) / (time.perf_counter() - start)
    config = open_decoder(path).config
    cache = 2 * config.num_layers * CONTEXT * config.num_kv_heads * config.head_dim * 2
    return found | {"memory": (model.engine.memory().peak_bytes - cache) / path.stat().st_size}


def rates(path: Path, tokens: int, card: str | None) -> dict[str, float]:
    command = [sys.executable, "-m", "scripts.peers.generation", "--alone", str(path), str(tokens)]
    command, environment = drivers.command(card, command) if card else (command, os.environ)
    ours = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
    options = ("-p", PROMPT, "-n", tokens, "-r", 1, "-o", "jsonl", *_ON_THE_DEVICE)
    lines = llama("bench", "-m", path, *options, card=card).splitlines()
    prompt, generation = (json.loads(line)["avg_ts"] for line in lines if line.startswith("{"))
    return ours | {"their prompt": prompt, "their generation": generation}


def speeds(rounds: int, cards: list[str]) -> str:
    rows = []
    for kind, card in [*((kind, None) for kind in TIMED), *(("Q4_0", card) for card in cards)]:
        runs = [
            rates(model_file(kind), _STUB_TOKENS if card else TOKENS, card) for _ in range(rounds)
        ]
        got = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        cells = [
            f"{got[what]:.1f} / {got[f'their {what}']:.1f} = {got[what] / got[f'their {what}']:.1f}"
            for what in ("prompt", "generation")
        ]
        where = f"stub {card}, the host's cost alone" if card else lp.default_engine().device.name
        rows.append((where, kind, *cells, f"{got['first']:.1f} s", f"{got['memory']:.2f}"))
    header = ("tokens a second, ours / llama.cpp's", "", f"prompt of {PROMPT}", "generation")
    return table((*header, "load and first token", "memory / file"), rows, right=range(2, 6))


def agreement(kind: str) -> tuple[str, ...]:
    """llama-perplexity scores the second half of each chunk. Here it runs on the processor."""
    from tests.models.decoders import TEXTS

    path, text = model_file(kind), FILES / "text.txt"
    model, same = TextGenerator.from_pretrained(path, context=CONTEXT), 0
    for sample in TEXTS:
        text.write_bytes(sample.encode())
        ids = llama("tokenize", "-m", path, "-f", text, "--ids", "--log-disable", "--no-escape")
        same += json.loads(ids.splitlines()[-1]) == model.tokenize(sample)
    text.write_bytes((Path(__file__).parents[2] / "LICENSE").read_bytes())
    chunks, losses = np.reshape(model.tokenize(text.read_text())[: 3 * CONTEXT], (3, -1)), []
    for chunk in chunks:
        logits = model.logits(chunk)[CONTEXT // 2 : -1].astype(np.float64)
        right = logits[np.arange(len(logits)), chunk[CONTEXT // 2 + 1 :]]
        losses.append(np.log(np.exp(logits).sum(1)) - right)
    options = ("-c", CONTEXT, "--chunks", len(chunks), "-dev", "none")
    said = llama("perplexity", "-m", path, "-f", text, *options)
    ours, theirs = math.exp(np.mean(losses)), float(re.findall(r"\[\d+\]([\d.]+)", said)[-1])
    return (
        kind,
        f"{same} of {len(TEXTS)}",
        f"{ours:.4f}",
        f"{theirs:.4f}",
        f"{ours / theirs - 1:+.2%}",
    )


def report(rounds: int, cards: list[str]) -> str:
    ggml.install()
    if cards:
        drivers.install()
    header = ("", "texts with the same ids", "perplexity", "llama.cpp's", "difference")
    rows = [agreement(kind) for kind in (*TIMED, "Q4_K_M")]
    return f"{speeds(rounds, cards)}\n\n{table(header, rows, right=range(1, 5))}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/bench --peers generation", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--cards", nargs="*", default=[], choices=drivers.CARDS, help="stub cards too"
    )
    parser.add_argument("--alone", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.alone:
        print(json.dumps(our_rates(Path(given.alone[0]), int(given.alone[1]))))
    else:
        print(report(given.rounds, given.cards))
