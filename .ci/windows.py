"""What `.ci/windows` runs on Windows CPython, in a folder with `model/` and `linux.npy`."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import lapilli as lp


def lapilli(*words, **variables):
    command = [sys.executable, "-m", "lapilli.cli", *words]
    # Into a file: Wine's desktop process can inherit a pipe, which then never closes.
    with open("log", "wb") as log:
        done = subprocess.run(
            command, env=os.environ | variables, input=b"", stdout=log, stderr=log
        )
    print("lapilli", *words, "->", done.returncode, flush=True)
    assert done.returncode == 0, Path("log").read_text(errors="replace")


assert sys.platform == "win32"
lapilli("doctor")
lapilli("embed", "A cat sleeps.", "Rates rose.", "--model", "model", "--output", "windows.npy")
np.testing.assert_allclose(np.load("windows.npy"), np.load("linux.npy"), atol=1e-5)

lapilli("doctor", LAPILLI_TRACE="run.lptrace")
lapilli("trace", "replay", "run.lptrace", "--output", "again.lptrace")
lapilli("trace", "replay", "run.lptrace", "--exact")
lapilli("trace", "diff", "run.lptrace", "again.lptrace")
lapilli("trace", "reduce", "run.lptrace", "--op", "0")
for verb in ("show", "check", "export", "view", "strip"):
    lapilli("trace", verb, "run.lptrace")

loaded = lp.Trace.load("run.lptrace")
loaded.save("run.lptrace")
assert len(loaded.check().passed) == len(lp.Trace.load("run.lptrace").check().passed) == 2
print("the wheel works on Windows")
