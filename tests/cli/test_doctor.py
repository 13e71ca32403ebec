"""`lapilli devices` and `lapilli doctor`."""

import dataclasses
import json

import pytest

import lapilli as lp
from lapilli.cli.main import main
from lapilli.conformance import doctor
from lapilli.engine.bindings import discovery, verdicts
from lapilli.engine.bindings.device import FEATURES
from lapilli.engine.runtime import compiler
from lapilli.ops.case import Case, Input
from lapilli.ops.elementwise.functions import FUNCTIONS
from lapilli.ops.linear.cooperative import COOPERATIVE

WITH_PREREQUISITES = {"cooperative_matrix", "float16", "subgroup_size_control"}


@pytest.fixture
def examine(capsys):
    def run(*options):
        status = main(["doctor", "--json", *options])
        report = json.loads(capsys.readouterr().out)
        assert status == (0 if report["ok"] else 1)
        failed = {c["name"]: c["detail"] for c in report["checks"] if not c["ok"]}
        return report, failed

    return run


def test_devices_are_listed_as_a_table_and_as_json(capsys):
    first = lp.devices()[0]
    assert main(["devices"]) == 0
    assert first.name in capsys.readouterr().out.splitlines()[1]
    assert main(["devices", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)[0]
    assert (listed["name"], set(listed["features"])) == (first.name, first.features)
    assert listed["limits"]["storage_range"] == first.limits.storage_range


def test_a_healthy_machine_passes_and_each_feature_that_is_off_says_why(
    examine, binding, monkeypatch
):
    monkeypatch.setenv("LAPILLI_DISABLE", "coherent_memory")
    report, failed = examine("--binding", binding)
    names = [check["name"] for check in report["checks"]]
    assert (names, failed) == (["loader", "driver", "compiler", "device", "binding", "kernel"], {})
    assert report["checks"][4]["detail"] == f"{binding}, because it was asked for"
    reasons = report["features"]
    assert list(reasons) == list(FEATURES)
    assert reasons["coherent_memory"] == "LAPILLI_DISABLE names it"
    assert reasons["buffer_offsets"] == (
        None if binding == "direct" else "Kompute cannot use it; the direct binding can"
    )


def pose(monkeypatch, change):
    found = [change(device) for device in lp.devices()]
    monkeypatch.setattr(discovery, "devices", lambda: found)


def test_an_old_glslang_is_named_as_the_reason_for_no_matrix_hardware(examine, monkeypatch):
    pose(monkeypatch, lambda d: dataclasses.replace(d, features=frozenset(FEATURES)))
    monkeypatch.setattr(compiler.Compiler, "version", "12.0.0")
    monkeypatch.setenv("LAPILLI_DISABLE", " ".join(set(FEATURES) - WITH_PREREQUISITES))
    report, _ = examine("--binding", "direct")
    assert "glslang 12.0.0 predates" in report["features"]["cooperative_matrix"]


def test_too_few_storage_buffers_fail(examine, monkeypatch):
    limits = dataclasses.replace(lp.devices()[0].limits, storage_buffers=4)
    pose(monkeypatch, lambda device: dataclasses.replace(device, limits=limits))
    assert "binds 4 storage buffers" in examine()[1]["device"]


def test_a_bare_machine_is_told_all_that_it_lacks(tmp_path, monkeypatch, capsys, new_instance):
    for name in ("VK_ICD_FILENAMES", "VK_DRIVER_FILES", "LAPILLI_GLSLANG"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    monkeypatch.setattr(compiler, "PREBUILT", tmp_path)
    assert main(["doctor"]) == 1
    failed = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert [line.split()[0] for line in failed] == ["driver", "compiler"]
    assert "install" in failed[0]
    assert "get glslang" in failed[1]
    assert main(["devices"]) == 2


def test_a_device_that_is_not_there_is_bad_usage(capsys):
    assert main(["doctor", "--device", "no such card"]) == 2
    assert "no device matches" in capsys.readouterr().err


@pytest.fixture
def few_cases(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases = [Case("relu", Input((33, 8))), Case("sigmoid", Input((33, 8)))]
    monkeypatch.setattr(doctor, "all_cases", lambda: cases)
    monkeypatch.setattr(doctor, "MODEL_CALLS", [])


def test_the_full_check_of_a_good_card_leaves_nothing(examine, few_cases, tmp_path):
    report, failed = examine("--full", "--binding", "direct")
    assert report["checks"][-1]["detail"].startswith("all 2 lowerings of 2 cases")
    assert (failed, list(tmp_path.iterdir())) == ({}, [])


def test_the_full_check_leaves_a_reduced_trace_of_a_wrong_kernel(examine, few_cases, monkeypatch):
    monkeypatch.setattr(FUNCTIONS["sigmoid"], "expression", FUNCTIONS["relu"].expression)
    report, failed = examine("--full", "--binding", "direct")
    assert failed["cases"].startswith("1 of 2 lowerings failed")
    (failure,) = report["failures"]
    assert "break the bound" in failure["fault"]
    op = lp.Trace.load(failure["trace"]).check().first_failure
    assert op.contract.name == "sigmoid"
    assert op.inputs[0].shape < (33, 8)


def test_the_full_check_runs_the_tile_that_a_large_product_gets(examine, few_cases, monkeypatch):
    if compiler.Compiler().too_old_for():
        pytest.skip("this glslang predates cooperative matrices")
    calls = [Case("linear", *[Input((rows, 64), "float16")] * 2) for rows in (64, 4096)]
    monkeypatch.setattr(doctor, "MODEL_CALLS", calls)
    monkeypatch.setattr(doctor.runner, "save_reduced", lambda *given: None)  # slow to emulate
    faulty = COOPERATIVE.text.replace("void main() {", "void main() { if (TILE_N == 128u) return;")
    monkeypatch.setitem(vars(COOPERATIVE), "text", faulty)
    report, failed = examine("--full", "--device", "emulated:amd-rdna3")
    assert failed["cases"].startswith("1 of 4 lowerings failed")
    assert report["failures"][0]["lowering"] == "gemm=cooperative-128x128"


def test_avoided_kernels_and_earlier_faults_are_listed(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("LAPILLI_CACHE_DIR", str(tmp_path))
    card = discovery.find("emulated:amd-windows")
    stored = verdicts.Verdicts(card.name, card.driver)
    stored.store("key", "the kernel softmax failed")
    stored.condemn("integer_dot", "the device was lost")
    assert main(["doctor", "--device", card.name]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    for start in (
        "cooperative_128x128 llama.cpp",
        "Earlier, the kernel softmax failed",
        "integer_dot off the device was lost; to try it again, delete",
    ):
        assert any(line.startswith(start) for line in lines), start
