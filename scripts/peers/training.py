"""A captured step beside its forward pass and torchvulkan's: scripts/bench --peers training."""

import argparse

import numpy as np
import prepare
import torch
from compare import FILES, HOME, compare_row
from trainers import CLASSES, NETS, TRAINERS

from lapilli.base.tables import table


def make_files(row: str) -> None:
    build, shape = NETS[row]
    random = np.random.default_rng(0)
    torch.manual_seed(0)
    x, labels = random.standard_normal(shape, np.float32), random.integers(CLASSES, size=shape[0])
    FILES.mkdir(parents=True, exist_ok=True)
    np.savez(FILES / f"{row}.inputs.npz", x, labels.astype(np.int32))
    np.savez(FILES / f"{row}.weights.npz", **build(torch.nn).state_dict())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    prepare.install(HOME / "venv")
    rows, notes = [], []
    for row in NETS:
        make_files(row)
        cells = compare_row(row, list(TRAINERS), rounds)
        step, forward, peer = (cells[engine].get("seconds", np.nan) * 1e3 for engine in TRAINERS)
        rows.append(
            (row, *(f"{n:.3g}" for n in (step, forward, peer, step / forward, step / peer)))
        )
        notes += [f"{e}, {row}: {cell['error']}" for e, cell in cells.items() if "error" in cell]
    header = ("median ms", "step", "forward", "torchvulkan", "step / forward", "step / torchvulkan")
    print("\n".join([table(header, rows, right=range(1, len(header))), *notes]))


if __name__ == "__main__":
    main()
