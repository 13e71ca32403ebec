"""The programs in examples/."""

import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.thorough
def test_the_convolutional_net_learns_to_read_digits_that_it_has_not_seen(capsys):
    np.random.seed(0)
    runpy.run_path(str(EXAMPLES / "train.py"), run_name="__main__")
    *_, right, _, held_out = capsys.readouterr().out.split()
    assert int(right) > 0.9 * int(held_out)
