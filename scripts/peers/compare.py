"""Lapilli beside other Vulkan engines, interleaved in one run. Run it as scripts/bench --peers."""

import argparse
import atexit
import json
import math
import os
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import prepare
from engines import ENGINES

from lapilli.base import settings
from lapilli.base.tables import table

OURS = "lapilli"
VULKAN_PEERS = ("ncnn", "torchvulkan", "ort-webgpu", "iree")
STARTS = ("start_cold", "start_warm")
MODELS = ("resnet18", "minilm")
HOME = settings.cache_dir() / "peers"
FILES = HOME / "rows"
_AGREEMENT = 1e-3  # of the result's scale
_SLOW_SECONDS = 2.0  # an engine this slow is timed only three times
_PATIENCE_SECONDS = 90
_RESERVE = 0.25  # of the machine's memory, which is also a software driver's device memory
Cell = dict[str, Any]


def _free_share() -> float:
    sizes = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return int(sizes["MemAvailable:"]) / int(sizes["MemTotal:"])


class Worker:
    """A `worker.py` process. A peer that crashes takes only its own cell with it."""

    def __init__(self, engine: str, row: str, environment: dict[str, str] | None = None) -> None:
        python = sys.executable if engine.startswith(OURS) else HOME / "venv/bin/python"
        start = time.perf_counter()
        with (FILES / f"{row}.{engine}.log").open("w") as log:
            self._process = subprocess.Popen(
                [python, Path(__file__).with_name("worker.py"), engine, row, FILES],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | (environment or {}),
                start_new_session=True,  # so that the tools it starts end with it
            )
        atexit.register(self._kill)
        self.cell = self._answer()
        self.start_seconds = time.perf_counter() - start
        if "error" not in self.cell and engine != "ort-cpu" and not self._loaded_vulkan(engine):
            self.cell = {"error": "it never loaded Vulkan"}

    def time(self) -> Cell:
        print(file=self._process.stdin, flush=True)
        return self._answer()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._process.communicate(timeout=20)  # a clean exit lets it save its caches
        except subprocess.TimeoutExpired:
            self._kill()

    def _kill(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _answer(self) -> Cell:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not select.select([self._process.stdout], [], [], 0.05)[0]:
            if _free_share() < _RESERVE:
                self._kill()
                return {"error": "it was about to use up the machine's memory"}
            if time.monotonic() > deadline:
                self._kill()
                return {"error": f"it gave no answer in {_PATIENCE_SECONDS} s"}
        line = self._process.stdout.readline()
        return json.loads(line) if line else {"error": f"it crashed ({self._process.wait()})"}

    def _loaded_vulkan(self, engine: str) -> bool:
        # IREE runs in tools of its own, which fail if their Vulkan device does not open.
        return (
            engine == "iree" or "libvulkan" in Path(f"/proc/{self._process.pid}/maps").read_text()
        )


def compare_row(row: str, engines: list[str], rounds: int) -> dict[str, Cell]:
    with ExitStack() as stack:
        workers = {engine: stack.enter_context(Worker(engine, row)) for engine in engines}
        cells = {engine: worker.cell for engine, worker in workers.items()}
        if "error" in cells[OURS]:
            raise SystemExit(f"Lapilli failed on {row}: {cells[OURS]['error']}")
        ours = np.load(FILES / f"{row}.{OURS}.result.npy").ravel()
        for engine, cell in cells.items():
            if "error" not in cell:
                theirs = np.load(FILES / f"{row}.{engine}.result.npy").ravel()
                gap = np.abs(theirs - ours).max() if theirs.shape == ours.shape else math.inf
                share = gap / np.abs(ours).max()
                if not share <= _AGREEMENT:
                    # One that is only a little off still counts against us, with a note.
                    said = f"its {row} differs from ours by {share:.2g} of the scale"
                    cell["note" if share <= 10 * _AGREEMENT else "error"] = said
        samples: dict[str, list[float]] = {e: [] for e in engines if "error" not in cells[e]}
        for _ in range(rounds + 1):
            for engine, taken in samples.items():
                if "error" not in cells[engine] and (len(taken) < 4 or taken[-1] < _SLOW_SECONDS):
                    cells[engine] |= workers[engine].time()
                    taken.append(cells[engine].pop("seconds", math.nan))
    for engine, taken in samples.items():
        if "error" not in cells[engine]:
            cells[engine]["seconds"] = statistics.median(taken[1:])
    return cells


def compare_starts(engines: list[str], rounds: int) -> dict[str, dict[str, Cell]]:
    """From process start to ResNet-18's first result, with empty shader caches and then full."""
    samples: dict[str, dict[str, list[Cell]]] = {row: {} for row in STARTS}
    for _ in range(rounds):
        for engine in engines:
            with tempfile.TemporaryDirectory() as cache:
                caches = (
                    "LAPILLI_CACHE_DIR",
                    "MESA_SHADER_CACHE_DIR",
                    "__GL_SHADER_DISK_CACHE_PATH",
                )
                for row in STARTS:
                    with Worker(engine, "resnet18", dict.fromkeys(caches, cache)) as worker:
                        cell = (
                            worker.cell
                            if "error" in worker.cell
                            else {"seconds": worker.start_seconds}
                        )
                        samples[row].setdefault(engine, []).append(cell)

    def middle(cells: list[Cell]) -> Cell:
        return sorted(cells, key=lambda cell: cell.get("seconds", math.inf))[len(cells) // 2]

    return {row: {e: middle(cells) for e, cells in samples[row].items()} for row in STARTS}


def lead(cells: dict[str, Cell], ours: str = OURS) -> float | None:
    """The fastest Vulkan peer's time over ours."""
    peers = [cells[peer]["seconds"] for peer in VULKAN_PEERS if "seconds" in cells.get(peer, {})]
    return min(peers) / cells[ours]["seconds"] if peers and "seconds" in cells[ours] else None


def text(results: dict[str, dict[str, Cell]], engines: list[str]) -> str:
    rows, notes = [], {}
    for row, cells in results.items():
        times = [
            f"{cells[e]['seconds'] * 1e3:.4g}" if "seconds" in cells[e] else "-" for e in engines
        ]
        rows.append((row, *times, f"{lead(cells):.2f}" if lead(cells) else "-"))
        for engine, cell in cells.items():
            said = f"cannot run {row}: {cell['error']}" if "error" in cell else cell.get("note")
            notes[f"{engine}: {said}"] = said
    header = ("median ms", *engines, "fastest Vulkan peer / lapilli")
    lines = [table(header, rows, right=range(1, len(header))), ""]
    leads = [lead(cells) for row, cells in results.items() if row not in MODELS + STARTS]
    if leads and all(leads):
        lines += [f"geometric mean over the op rows: {statistics.geometric_mean(leads):.2f}", ""]
    return "\n".join([*lines, *sorted(note for note, said in notes.items() if said)])


def main() -> None:
    every = [*prepare.SHAPES, "start"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", default=every, choices=every)
    parser.add_argument("--engines", nargs="+", default=list(ENGINES), choices=list(ENGINES))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers end too
    engines = list(dict.fromkeys([OURS, *arguments.engines]))

    prepare.install(HOME / "venv")
    needed = {"resnet18" if row == "start" else row for row in arguments.rows}
    prepare.make_files(sorted(needed), FILES, HOME / "venv/bin")
    results: dict[str, dict[str, Cell]] = {}
    for row in arguments.rows:
        print(f"timing {row}", file=sys.stderr)
        if row == "start":
            results |= compare_starts(engines, min(3, arguments.rounds))
        else:
            results[row] = compare_row(row, engines, arguments.rounds)
    print(json.dumps(results, indent=2) if arguments.json else text(results, engines))


if __name__ == "__main__":
    main()
