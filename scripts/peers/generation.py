"""Text generation beside llama.cpp, on the same GGUF files and the same driver.

SmolLM2-135M is the dense model. Granite is the mixture of experts, and is also timed beside
SmolLM2-360M, which reads about as many weights for a token.
"""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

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
_STUB_TOKENS, _STUB_PROMPTS = 400, 51
_MIXED = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s")
# The repository of each Q8_0 file, and llama.cpp's name for its pre-tokenizer.
PUBLISHED = {
    "granite": ("ibm-granite/granite-3.1-1b-a400m-instruct", "refact"),
    "smollm2-360m": ("HuggingFaceTB/SmolLM2-360M-Instruct", "smollm"),
}
_MOST_COST = {"generation": 1.7, "prompt": 2.5}  # Granite's time over SmolLM2-360M's, on lavapipe
_LEAST_LEAD = 2.0  # our rate over llama.cpp's, for Granite on a stub card
_PERPLEXITY_TOLERANCE = 0.01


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
        elif kind == "mixed":
            quantize_mixed(model_file("F16"), part)
        else:
            llama("quantize", model_file("F16"), part, kind)
        part.rename(path)
    return path


def quantize_mixed(source: Path, target: Path) -> None:
    """Write a Q8_0 file that also holds MXFP4 and each format with a code book.

    Of SmolLM2's weights only ffn_down has rows of whole blocks of 256, so those go there.
    """
    importance, licence = FILES / "importance.gguf", Path(__file__).parents[2] / "LICENSE"
    options = ("-c", CONTEXT, "--chunks", 1, "-dev", "none")
    llama("imatrix", "-m", source, "-f", licence, "-o", importance, *options)
    kinds = [rf"blk\.{layer}\.ffn_down={name}" for layer, name in enumerate(_MIXED * 2, 12)]
    arguments = [word for kind in (*kinds, "ffn_up=mxfp4") for word in ("--tensor-type", kind)]
    llama("quantize", "--imatrix", importance, *arguments, source, target, "Q8_0")


def published_file(name: str) -> Path:
    """Return a model's Q8_0 file, which llama.cpp's converter makes the first time."""
    from huggingface_hub import snapshot_download

    from tests.models import converter

    path = FILES / f"{name}-Q8_0.gguf"
    if not path.exists():
        FILES.mkdir(parents=True, exist_ok=True)
        repository, pre = PUBLISHED[name]
        folder = snapshot_download(
            repository, allow_patterns=["*config.json", "tokenizer.json", "model*.safetensors*"]
        )
        part = converter.convert(folder, path.with_suffix(".part"), "--outtype", "q8_0", pre=pre)
        part.rename(path)
    return path


def _prompts_for(tokens: int) -> int:
    """A stub card takes a millisecond for a prompt, so there both sides give a median of many."""
    return _STUB_PROMPTS if tokens == _STUB_TOKENS else 1


def measure_rates(path: Path, tokens: int, clock: Callable[[], float]) -> dict[str, float]:
    start = clock()
    model = TextGenerator.from_pretrained(path, context=CONTEXT)
    model.generate("The capital of France is", max_tokens=1)
    found = {"first": clock() - start}
    seconds = []
    for first in range(100, 101 + _prompts_for(tokens)):
        start = clock()
        model.generate(list(range(first, first + PROMPT)), max_tokens=1)
        seconds.append(clock() - start)
    found["prompt"] = PROMPT / statistics.median(seconds[1:])  # the first records the program
    start = clock()
    model.tokenizer.end_tokens = frozenset()  # llama-bench does not stop early either
    made = model.generate([504], max_tokens=tokens, speculate=False).tokens
    found["generation"] = len(made) / (clock() - start)
    config = open_decoder(path).config
    cache = 2 * config.num_layers * CONTEXT * config.num_kv_heads * config.head_dim * 2
    return found | {"memory": (model.engine.memory().peak_bytes - cache) / path.stat().st_size}


def our_rates(
    path: Path, tokens: int, card: str | None, cpu_time: bool = False
) -> dict[str, float]:
    """Measure in a process of its own, as llama.cpp is."""
    command = [sys.executable, "-m", "scripts.peers.generation", "--alone", str(path), str(tokens)]
    command += ["--cpu-time"] if cpu_time else []
    command, environment = drivers.command(card, command) if card else (command, os.environ)
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def their_rates(path: Path, tokens: int, card: str | None) -> dict[str, float]:
    def rate(*test: object) -> float:
        lines = llama("bench", "-m", path, *test, "-o", "jsonl", *_ON_THE_DEVICE, card=card)
        (line,) = (line for line in lines.splitlines() if line.startswith("{"))
        return statistics.median(json.loads(line)["samples_ts"])

    return {
        "their prompt": rate("-p", PROMPT, "-n", 0, "-r", _prompts_for(tokens)),
        "their generation": rate("-p", 0, "-n", tokens, "-r", 1),
    }


def rates(path: Path, tokens: int, card: str | None) -> dict[str, float]:
    return our_rates(path, tokens, card) | their_rates(path, tokens, card)


def medians(runs: Sequence[dict[str, float]]) -> dict[str, float]:
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def beside_theirs(got: dict[str, float], what: str) -> str:
    ours, theirs = got[what], got[f"their {what}"]
    return f"{ours:.1f} / {theirs:.1f} = {ours / theirs:.1f}"


def speeds(rounds: int, cards: list[str]) -> str:
    rows = []
    for kind, card in [*((kind, None) for kind in TIMED), *(("Q4_0", card) for card in cards)]:
        runs = [
            rates(model_file(kind), _STUB_TOKENS if card else TOKENS, card) for _ in range(rounds)
        ]
        got = medians(runs)
        cells = [beside_theirs(got, what) for what in ("prompt", "generation")]
        where = f"stub {card}, the host's cost alone" if card else lp.default_engine().device.name
        rows.append((where, kind, *cells, f"{got['first']:.1f} s", f"{got['memory']:.2f}"))
    header = ("tokens a second, ours / llama.cpp's", "", f"prompt of {PROMPT}", "generation")
    return table((*header, "load and first token", "memory / file"), rows, right=range(2, 6))


def expert_speeds(rounds: int, cards: list[str], cpu_time: bool) -> str:
    """Hold Granite to its targets. llama.cpp has no CPU time to report, so that leaves it out."""
    granite, dense = map(published_file, PUBLISHED)
    runs = [
        [our_rates(path, TOKENS, None, cpu_time) for path in (granite, dense)]
        for _ in range(rounds)
    ]
    ours, theirs = map(medians, zip(*runs, strict=True))
    device, rows = lp.default_engine().device.name, []
    for what, most in _MOST_COST.items():
        cost = statistics.median(second[what] / first[what] for first, second in runs)
        figures = f"{theirs[what]:.1f} / {ours[what]:.1f} = {cost:.2f}"
        rows.append((device, what, "SmolLM2-360M's / Granite's", figures, f"at most {most}"))
    if not cpu_time:
        ours |= their_rates(granite, TOKENS, None)  # once, since it takes minutes on lavapipe
        rows += [
            (device, what, "ours / llama.cpp's", beside_theirs(ours, what), "")
            for what in _MOST_COST
        ]
    for card in cards:
        got = medians([rates(granite, _STUB_TOKENS, card) for _ in range(rounds)])
        for what, target in (("generation", f"at least {_LEAST_LEAD}"), ("prompt", "")):
            where = f"stub {card}, the host's cost alone"
            rows.append((where, what, "ours / llama.cpp's", beside_theirs(got, what), target))
    unit = "tokens a CPU second" if cpu_time else "tokens a second"
    return table(("Granite in Q8_0", "", "", unit, "target"), rows, right=[3])


class Agreement(NamedTuple):
    name: str
    same_ids: list[bool]  # for each text
    perplexity: float
    their_perplexity: float

    @property
    def difference(self) -> float:
        return self.perplexity / self.their_perplexity - 1

    @property
    def holds(self) -> bool:
        return all(self.same_ids) and abs(self.difference) <= _PERPLEXITY_TOLERANCE

    def row(self) -> tuple[str, ...]:
        texts = f"{sum(self.same_ids)} of {len(self.same_ids)}"
        figures = f"{self.perplexity:.4f}", f"{self.their_perplexity:.4f}"
        return self.name, texts, *figures, f"{self.difference:+.2%}"


def agreement(path: Path) -> Agreement:
    """llama-perplexity scores the second half of each chunk. Here it runs on the processor."""
    from tests.models.decoders import TEXTS

    text = FILES / "text.txt"
    model, same = TextGenerator.from_pretrained(path, context=CONTEXT), []
    for sample in TEXTS:
        text.write_bytes(sample.encode())
        ids = llama("tokenize", "-m", path, "-f", text, "--ids", "--log-disable", "--no-escape")
        same.append(json.loads(ids.splitlines()[-1]) == model.tokenize(sample))
    text.write_bytes((Path(__file__).parents[2] / "LICENSE").read_bytes())
    chunks, losses = np.reshape(model.tokenize(text.read_text())[: 3 * CONTEXT], (3, -1)), []
    for chunk in chunks:
        logits = model.logits(chunk)[CONTEXT // 2 : -1].astype(np.float64)
        right = logits[np.arange(len(logits)), chunk[CONTEXT // 2 + 1 :]]
        losses.append(np.log(np.exp(logits).sum(1)) - right)
    options = ("-c", CONTEXT, "--chunks", len(chunks), "-dev", "none")
    said = llama("perplexity", "-m", path, "-f", text, *options)
    ours, theirs = math.exp(np.mean(losses)), float(re.findall(r"\[\d+\]([\d.]+)", said)[-1])
    return Agreement(path.stem, same, ours, theirs)


def report(given: argparse.Namespace) -> None:
    """Print the tables, and fail if a file's ids or perplexity are not llama.cpp's."""
    ggml.install()
    if given.cards:
        drivers.install()
    paths = []
    if "dense" in given.models:
        paths += map(model_file, (*TIMED, "Q4_K_M", "mixed"))
        if "speed" in given.checks:
            print(speeds(given.rounds, given.cards), end="\n\n", flush=True)
    if "experts" in given.models:
        paths.append(published_file("granite"))
        if "speed" in given.checks:
            print(expert_speeds(given.rounds, given.cards, given.cpu_time), end="\n\n", flush=True)
    if "agreement" in given.checks:
        header = ("", "texts with the same ids", "perplexity", "llama.cpp's", "difference")
        results = list(map(agreement, paths))
        print(table(header, [result.row() for result in results], right=range(1, 5)))
        if failed := [result.name for result in results if not result.holds]:
            sys.exit(f"these do not agree with llama.cpp: {', '.join(failed)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/bench --peers generation", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--cards", nargs="*", default=[], choices=drivers.CARDS, help="stub cards too"
    )
    for name, all_of_them in (("models", ("dense", "experts")), ("checks", ("speed", "agreement"))):
        parser.add_argument(f"--{name}", nargs="+", default=all_of_them, choices=all_of_them)
    parser.add_argument(
        "--cpu-time", action="store_true", help="compare Granite with SmolLM2-360M by CPU time"
    )
    parser.add_argument("--alone", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.alone:
        clock = time.process_time if given.cpu_time else time.perf_counter
        print(json.dumps(measure_rates(Path(given.alone[0]), int(given.alone[1]), clock)))
    else:
        report(given)
