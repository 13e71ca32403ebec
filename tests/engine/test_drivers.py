"""What the binding asks of a driver, and what it avoids asking."""

import os
import subprocess
import sys
import textwrap

import pytest

import lapilli as lp
from lapilli.engine.bindings import loader, properties
from lapilli.engine.bindings.direct.memory import is_mapped
from tests.engine.fault_layer import INTEGRATED

GRAPHICS, COMPUTE, TRANSFER = 1, 2, 4
ALL = GRAPHICS | COMPUTE | TRANSFER


@pytest.mark.parametrize(
    ("families", "best"),
    [
        ([ALL, TRANSFER, COMPUTE | TRANSFER, COMPUTE], 2),
        ([GRAPHICS, ALL, ALL], 1),
        ([GRAPHICS, TRANSFER], -1),
    ],
)
def test_work_goes_to_a_queue_that_does_not_draw_if_there_is_one(families, best):
    assert properties.best_family(families) == best


def test_an_integrated_gpus_matrices_are_not_in_memory_that_the_host_caches(layer):
    layer.device_type = INTEGRATED
    with lp.Engine(binding="direct") as engine:
        x = engine.matrix([1.0, 2.0])
        assert not is_mapped(x.storage.region.buffer)
        assert (x + 1).numpy().tolist() == [2, 3]


@pytest.mark.parametrize(
    ("disabled", "absent"),
    [
        ("integer_dot", {"integer_dot"}),
        ("cooperative_matrix", {"cooperative_matrix"}),
        ("float16", {"float16", "cooperative_matrix"}),
    ],
)
def test_a_disabled_feature_is_never_queried(monkeypatch, disabled, absent):
    structures = {
        "integer_dot": "VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES",
        "float16": "VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_FLOAT16_INT8_FEATURES",
        "cooperative_matrix": "VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR",
    }
    offered, chained = lp.devices()[0].features, set()

    def chain(*structs):
        chained.update(each.sType for each in structs)
        return loader.chain(*structs)

    def queried():
        chained.clear()
        lp.devices()
        return {
            name for name, kind in structures.items() if getattr(loader.api().lib, kind) in chained
        }

    monkeypatch.setattr(properties, "chain", chain)
    before = queried()
    assert before >= offered & structures.keys()
    monkeypatch.setenv("LAPILLI_DISABLE", disabled)
    if "cooperative_matrix" in absent:
        monkeypatch.setattr(properties, "_matrix_shapes", None)
    assert queried() == before - absent


def test_a_query_of_matrix_shapes_that_kills_the_process_is_not_repeated(tmp_path):
    script = """
        import os, lapilli as lp
        from lapilli.engine.bindings import loader, properties

        # This driver claims matrix hardware, and crashes when it is asked for the shapes.
        features, function = properties._shader_features, loader.Instance.function
        properties._shader_features = lambda *given: (
            features(*given) | ({"cooperative_matrix"} & given[-1])
        )
        loader.Instance.function = lambda self, name: (
            (lambda *_: os._exit(99)) if "CooperativeMatrix" in name else function(self, name)
        )
        print((lp.Engine(binding="direct").ones(1) + 1).numpy())
    """

    def start(**variables):
        command = [sys.executable, "-c", textwrap.dedent(script)]
        variables = {**os.environ, "LAPILLI_CACHE_DIR": str(tmp_path), **variables}
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    assert start(LAPILLI_DISABLE="cooperative_matrix").stdout == "[2.]\n"
    assert start().returncode == 99
    later = start()
    assert (later.returncode, later.stdout) == (0, "[2.]\n")
    assert "died during the query of the driver's matrix shapes" in later.stderr
