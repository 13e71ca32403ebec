import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import lapilli as lp
from lapilli.cli.main import main
from tests.trace import programs

ROOT = Path(__file__).parent.parent.parent
BAD_CARD = """
import lapilli as lp
from tests.trace import faults, programs
engine = lp.default_engine()
with faults.broken(engine, faults.WRONG_EPS, contract="layer_norm"):
    programs.block(engine)
"""


@pytest.fixture
def trace(one_engine, tmp_path, monkeypatch, capsys):
    """Runs `lapilli trace` beside good.lptrace and bad.lptrace; gives its status and its output."""
    monkeypatch.chdir(tmp_path)
    programs.recorded(one_engine).save("good.lptrace")
    programs.faulty(one_engine).save("bad.lptrace")

    def run(line):
        return main(["trace", *line.split()]), *capsys.readouterr()

    return run


def test_from_wrong_numbers_on_one_machine_to_a_small_file_on_another_without_vulkan(tmp_path):
    def python(*words, **variables):
        options = {"cwd": ROOT, "env": os.environ | variables, "text": True}
        return subprocess.run([sys.executable, *words], capture_output=True, **options)

    run, bug = str(tmp_path / "run.lptrace"), str(tmp_path / "bug.lptrace")
    assert python("-c", BAD_CARD, LAPILLI_TRACE=run).returncode == 0
    nothing = str(tmp_path / "nothing")
    bare = dict.fromkeys(("VK_ICD_FILENAMES", "VK_DRIVER_FILES", "LAPILLI_GLSLANG"), nothing)
    checked = python("-m", "lapilli.cli", "trace", "check", run, **bare)
    assert (checked.returncode, checked.stderr) == (1, "")
    assert "First failure: op 1 layer_norm in block/norm" in checked.stdout
    reduced = python("-m", "lapilli.cli", "trace", "reduce", run, "-o", bug, **bare)
    assert (reduced.returncode, "slices of the recorded values" in reduced.stdout) == (0, True)
    assert main(["trace", "check", bug]) == 1
    assert main(["trace", "replay", bug, "--device", "0"]) == 0


def test_json_says_what_the_text_says(trace):
    status, out, _ = trace("check bad.lptrace --json")
    failure = json.loads(out)["first_failure"]
    assert (status, failure["index"], failure["scope"]) == (1, 1, "block/norm")
    assert f"{failure['worst']['actual']:.9g}" in trace("check bad.lptrace")[1]
    status, out, _ = trace("diff good.lptrace bad.lptrace --json")
    assert (status, json.loads(out)["first_failure"]["contract"]) == (1, "layer_norm")
    status, out, _ = trace("show good.lptrace --contract layer_* --json")
    assert [op["dispatches"][0]["kernel"] for op in json.loads(out)["ops"]] == ["norm"]


def test_a_replay_can_be_saved_and_compared(trace, one_engine):
    assert (
        trace(f"replay bad.lptrace --exact --binding {one_engine.binding} -o here.lptrace")[0] == 0
    )
    assert [trace(f"diff here.lptrace {other}.lptrace")[0] for other in ("good", "bad")] == [0, 1]


def test_a_replay_does_not_record_over_the_file_that_it_reads(trace, monkeypatch):
    monkeypatch.setenv("LAPILLI_TRACE", "bad.lptrace")
    assert trace("replay bad.lptrace")[0] == 0
    assert trace("check bad.lptrace")[0] == 1


def test_files_are_written_beside_the_trace(trace):
    for line in ("export", "view", "strip", "reduce --script bug.py"):
        status, out, _ = trace(f"{line} bad.lptrace --json")
        assert (status, Path(json.loads(out)["output"]).is_file()) == (0, True)
    assert "op 0 layer_norm in block/norm" in Path("bug.py").read_text()
    assert not lp.Trace.load("bad.stripped.lptrace").ops[0].inputs[1].has_value
    status, _, err = trace("check bad.stripped.lptrace")
    assert (status, "no op could be judged" in err) == (2, True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("show missing.lptrace", "missing.lptrace: No such file"),
        ("check .", "Is a directory"),
        (f"check {__file__}", "not a Lapilli trace"),
        ("reduce good.lptrace", "no op fails (4 passed, 0 unchecked); name one with --op"),
        ("reduce good.lptrace --op 9", "no op 9 among 4"),
        ("view good.lptrace -o good.lptrace", "would overwrite"),
        ("replay good.lptrace --device abacus", "abacus"),
    ],
    ids=["missing", "folder", "foreign", "healthy", "index", "overwrite", "device"],
)
def test_a_mistake_gets_a_message_and_status_2(trace, line, message):
    status, out, err = trace(line)
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(("verb", "name"), [("export", "good.json"), ("view", "good.html")])
def test_a_default_output_replaces_only_the_verbs_own_file(trace, verb, name):
    Path(name).write_text("mine")
    status, _, said = trace(f"{verb} good.lptrace")
    assert (status, "name an --output" in said, Path(name).read_text()) == (2, True, "mine")
    assert trace(f"{verb} good.lptrace -o {name}")[0] == 0
    assert trace(f"{verb} good.lptrace")[0] == 0


@pytest.mark.parametrize("verb", ["strip", "reduce"])
def test_a_trace_that_is_made_for_sharing_names_no_folder(trace, verb):
    assert trace(f"{verb} bad.lptrace -o shared.lptrace")[0] == 0
    assert {op.source.split(":")[0] for op in lp.Trace.load("shared.lptrace").ops} == {
        "programs.py"
    }
