"""One engine on one row: `worker.py ENGINE ROW FOLDER`.

It answers with a line of JSON after its first result, and then with one timed run for each line
that it reads.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
from engines import ENGINES, Iree
from trainers import NETS, TRAINERS


def main() -> None:
    engine, row, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # engines print as they please
    try:
        inputs = list(np.load(folder / f"{row}.inputs.npz").values())
        run, note = (TRAINERS if row in NETS else ENGINES)[engine](row, folder, inputs)
        np.save(folder / f"{row}.{engine}.result.npy", run())
    except Exception as error:
        print(json.dumps({"error": str(error).strip().split("\n")[0][:200]}), file=answers)
        return
    print(json.dumps({"note": note}), file=answers)
    for _ in sys.stdin:
        start = time.perf_counter()
        seconds = (
            run.seconds() if isinstance(run, Iree) else (run(), time.perf_counter() - start)[1]
        )
        print(json.dumps({"seconds": seconds}), file=answers)


if __name__ == "__main__":
    main()
