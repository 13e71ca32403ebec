import json
from pathlib import Path

import numpy as np
import pytest

import lapilli as lp
from lapilli import ops
from lapilli.bench import rows
from lapilli.bench.rows import Row
from lapilli.cli.main import main
from lapilli.engine.lowering import tuner


def small_rows(engine):
    x, weight = engine.matrix(np.ones((12, 8))), engine.matrix(np.ones((16, 8)))
    works = [lambda: ops.softmax(x), lambda: ops.linear(x, weight), lambda: ops.linear(x, weight)]
    return [Row("small", work, 0, 0) for work in works]


@pytest.fixture(autouse=True)
def small_work(monkeypatch, tmp_path):
    monkeypatch.setenv("LAPILLI_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("LAPILLI_TUNE", "cached")
    monkeypatch.setattr(rows, "op_rows", small_rows)


def test_a_later_engine_uses_the_winners(capsys, monkeypatch):
    def slow_unless_tiled(trial, recipe):
        return 1.0 if "tiled" in recipe.lowering else 2.0

    monkeypatch.setattr(tuner._Trial, "time", slow_unless_tiled)
    assert main(["tune", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [result["calls"] for result in report["results"]] == [2, 1]
    with lp.Engine() as engine:
        assert "gemm/tiled" in engine.plan(ops.linear, lp.Spec((11, 7)), lp.Spec((15, 7))).sku
        if engine.device.is_software:
            assert report["gain"] == pytest.approx((2 * 2 + 2) / (2 * 1 + 2))


def test_an_interrupted_run_keeps_what_it_has(capsys, monkeypatch):
    real, done = tuner.tune, []

    def interrupted_at_the_second(*arguments):
        if done:
            raise KeyboardInterrupt
        done.append(real(*arguments))
        return done[0]

    monkeypatch.setattr(tuner, "tune", interrupted_at_the_second)
    assert main(["tune", "--json"]) == 130
    report = json.loads(capsys.readouterr().out)
    (result,) = report["results"]
    stored = json.loads(Path(report["file"]).read_text())["winners"]
    assert (stored, report["not_tuned"]) == ({result["key"]: result["choices"]}, 1)


def test_a_spent_budget_stops_the_tuning(capsys):
    assert main(["tune", "--budget", "1e-12"]) == 0
    assert "0 of 2 tuned" in capsys.readouterr().out
