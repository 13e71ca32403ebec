"""The roofline as text: each op's rate against its operations per byte, under the two limits."""

import math
import string
from collections.abc import Mapping, Sequence
from typing import Any

_WIDTH, _HEIGHT = 64, 14
_LEFT, _RIGHT = -1.0, 3.0  # powers of ten of operations per byte
_DECADES = 2.0  # of rate, below the arithmetic limit


def marks(rows: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """A letter for each row that has a place in the picture."""
    placed = [row["name"] for row in rows if row["flops"] and row["bytes"]]
    return dict(zip(placed, string.ascii_lowercase, strict=False))


def draw(limits: Mapping[str, float], rows: Sequence[Mapping[str, Any]]) -> str:
    peak, bandwidth = limits["flops_per_second"], limits["bytes_per_second"]
    grid = [[" "] * _WIDTH for _ in range(_HEIGHT)]

    def line_of(rate: float) -> int:
        return max(0, round(math.log10(peak / rate) / _DECADES * (_HEIGHT - 1)))

    for column in range(_WIDTH):
        fed = bandwidth * 10 ** (_LEFT + (_RIGHT - _LEFT) * column / _WIDTH)
        if line_of(fed) < _HEIGHT:
            grid[line_of(fed)][column] = "=" if fed >= peak else "/"
    letters = marks(rows)
    for row in rows:
        if row["name"] in letters:
            place = (math.log10(row["flops"] / row["bytes"]) - _LEFT) / (_RIGHT - _LEFT)
            cells = grid[min(line_of(row["flops"] / row["seconds"]), _HEIGHT - 1)]
            free = [column for column in range(_WIDTH) if not cells[column].isalpha()]
            cells[min(free, key=lambda column: abs(column - place * _WIDTH))] = letters[row["name"]]

    lines = [
        f"{peak / 1e9 / 10 ** (_DECADES * index / (_HEIGHT - 1)):9.1f} |{''.join(cells)}".rstrip()
        for index, cells in enumerate(grid)
    ]
    powers = range(int(_LEFT), int(_RIGHT))
    ticks = "".join(f"{10.0**power:g}".ljust(_WIDTH // len(powers)) for power in powers)
    return "\n".join(["  GFLOP/s", *lines, f"{'':10}+{'-' * _WIDTH}", f"{'':11}{ticks}FLOP/byte"])
