"""A user's GGUF file, timed in Lapilli and in llama.cpp's `llama-bench`."""

import json
import shutil
import statistics
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from lapilli import Engine
from lapilli.bench.card.loads import BATCH, LONG, PROMPT, TOKEN, Load
from lapilli.bench.card.trials import Ready, Trial
from lapilli.models.loading import DecoderSource

PROGRAM, TYPE = "llama-bench", "GGUF"
SECONDS = 80.0  # for all of its runs
_TOKENS = 32
# All layers go on one card, with flash attention. Only with -v does it say why it failed.
_OPTIONS = ("-ngl", "99", "-sm", "none", "-fa", "1", "-r", "3", "-o", "jsonl", "-v")
_TESTS = {  # it has no test of several rows
    TOKEN: ("-p", "0", "-n", str(_TOKENS)),
    PROMPT: ("-p", str(PROMPT.depth), "-n", "0"),
    LONG: ("-p", "0", "-n", str(_TOKENS), "-d", str(LONG.depth)),
}


class Measured(NamedTuple):
    """What `llama-bench` gave."""

    seconds: Mapping[Load, float]
    said: str  # its build and its device, and why a test is missing


def loads_for(source: DecoderSource) -> list[Load]:
    longest = source.config.max_context
    return [load for load in (TOKEN, PROMPT, BATCH, LONG) if load.rows * load.context <= longest]


def measure(path: Path, loads: list[Load], seconds: float = SECONDS) -> Measured:
    """Run each test that the program has for these loads, until one fails or the time is up."""
    if (program := shutil.which(PROGRAM)) is None:
        return Measured({}, f"{PROGRAM} was not found on the PATH")
    deadline, times, build, trouble = time.monotonic() + seconds, {}, PROGRAM, ""
    for load in (load for load in loads if load in _TESTS):
        try:
            output = subprocess.run(
                [program, "-m", str(path), *_OPTIONS, *_TESTS[load]],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=deadline - time.monotonic(),
                check=True,
            ).stdout
            row = json.loads(output[output.index("{") :].splitlines()[0])
            times[load] = statistics.median(row["samples_ns"]) / 1e9 / (row["n_gen"] or 1)
            device = row["gpu_info"] or row["cpu_info"]
            build = f"llama.cpp {row['build_number']} ({row['backends']}) on {device}"
        except subprocess.TimeoutExpired:
            trouble = f"it did not finish {load.name} within {seconds:.0f} s"
        except subprocess.CalledProcessError as error:
            cause = _cause(error.stderr)
            trouble = f"it failed on {load.name} with status {error.returncode}: {cause:.200}"
        except (OSError, ValueError, KeyError, TypeError) as error:
            trouble = f"it gave no result for {load.name}: {error!r:.200}"
        if trouble:
            return Measured(times, f"{build}; {trouble}")
    return Measured(times, build)


def _cause(log: str) -> str:
    if "(available devices: 0)" in log:
        return "it found no GPU"
    lines = log.strip().splitlines() or [""]
    return next((line for line in lines if "error" in line.lower()), lines[-1])


def file_trial(path: Path, source: DecoderSource, load: Load) -> Trial:
    """A whole model's float64 reference would take hours, so its result is not checked."""

    def prepare(engine: Engine) -> Ready:
        return Ready(load.work(source, engine), None, None)

    name, setup = f"{path.name}, {load.name}", (load.setup_flops(source), source.weight_bytes())
    return Trial(name, TYPE, *load.cost(source), prepare, *setup)
