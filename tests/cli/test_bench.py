import json

import pytest

from lapilli.cli.main import main


def test_the_report_relates_each_row_to_its_baseline_and_its_limit(capsys):
    assert main(["bench", "layer_norm", "--rounds", "1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    rows = {row["name"]: row for row in report["rows"]}
    norm, copy = rows["layer_norm 2048x768"], rows["copy 2048x768"]
    assert len(rows) == 4  # with the two limits
    assert norm["time_over_baseline"] == pytest.approx(norm["seconds"] / copy["seconds"])
    rate = 2 * 4 * 2048 * 768 / norm["seconds"]
    assert norm["share_of_limit"] == pytest.approx(rate / report["limits"]["bytes_per_second"])
    assert "uuid" not in report["device"]


def test_the_table_says_when_the_device_is_no_gpu(capsys, one_engine):
    assert main(["bench", "1x768x3072", "--rounds", "1"]) == 0
    text = capsys.readouterr().out
    assert ("not a GPU" in text) == one_engine.device.is_software
    assert "FLOP/byte" in text


@pytest.mark.parametrize(
    ("words", "message"), [(["--rounds", "0"], "at least 1"), (["no-such-row"], "layer_norm")]
)
def test_bad_usage_is_explained(capsys, words, message):
    assert main(["bench", *words]) == 2
    assert message in capsys.readouterr().err
