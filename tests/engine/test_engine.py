"""Opening and closing engines, choosing devices, and what a bare system is told."""

import dataclasses
import gc
import shutil
import sys
import warnings
import weakref

import pytest

import lapilli as lp
from lapilli.engine.bindings import asked_for, default_for, discovery
from lapilli.engine.bindings.device import FEATURES, Limits
from tests.conftest import require

FOUND = [
    lp.Device(0, "llvmpipe (LLVM 15.0.6)", "Mesa", "cpu", "llvmpipe", Limits(), frozenset()),
    lp.Device(1, "Iris Xe 1", "Intel", "integrated", "anv", Limits(), frozenset()),
    lp.Device(3, "GeForce RTX 4090", "NVIDIA", "discrete", "560", Limits(), frozenset()),
]


@pytest.mark.parametrize(
    ("wanted", "index"),
    [(None, 3), (0, 0), ("1", 1), ("rtx", 3), ("4090", 3), (" INTEL ", 1), (FOUND[1], 1)],
)
def test_a_device_is_chosen_by_kind_index_or_name(wanted, index):
    assert discovery.choose(FOUND, wanted).index == index


@pytest.mark.parametrize("wanted", [2, -1, "5", 4090, "radeon"])
def test_a_device_that_is_not_there_lists_those_that_are(wanted):
    with pytest.raises(lp.DeviceError, match=r"no device matches .*1: Iris Xe 1; 3: GeForce"):
        discovery.choose(FOUND, wanted)


def test_falling_back_on_software_warns_once_at_the_callers_line(monkeypatch, one_engine):
    software = dataclasses.replace(lp.devices()[one_engine.device.index], type="cpu")
    monkeypatch.setattr(discovery, "devices", lambda: [software])
    monkeypatch.setattr(discovery, "_warned_of_software", False)
    monkeypatch.delenv("LAPILLI_DEVICE", raising=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lp.Engine(software.index, "direct").close()
        assert not caught
        lp.Engine(binding="direct").close()
        lp.Engine(binding="direct").close()
    assert [(w.filename, "no GPU" in str(w.message)) for w in caught] == [(__file__, True)]


def test_a_device_from_another_process_is_found_by_its_uuid():
    here = [dataclasses.replace(device, uuid=f"{device.index}" * 32) for device in FOUND]
    here.append(dataclasses.replace(here[1], index=4, driver="other"))
    assert discovery.choose(here, dataclasses.replace(here[2], index=0)) is here[2]
    assert discovery.choose(here, dataclasses.replace(here[3], index=1)) is here[3]
    with pytest.raises(lp.DeviceError, match=r"no device matches Iris Xe 1 \(UUID ff\)"):
        discovery.choose(here, dataclasses.replace(here[1], uuid="ff"))


def test_the_binding_is_the_arguments_then_the_variables(monkeypatch):
    monkeypatch.delenv("LAPILLI_BINDING", raising=False)
    assert asked_for(None) is None
    monkeypatch.setenv("LAPILLI_BINDING", "Kompute")
    assert (asked_for(None).name, asked_for("direct").name) == ("kompute", "direct")


@pytest.mark.parametrize(
    ("kind", "driver", "installed", "name"),
    [
        ("discrete", "NVIDIA 560", True, "direct"),
        ("integrated", "radv Mesa 22.3.6", True, "direct"),
        ("cpu", "llvmpipe Mesa 26.2.3", True, "direct"),
        ("cpu", "llvmpipe Mesa 22.3.6", True, "kompute"),
        ("cpu", "SwiftShader driver", True, "kompute"),
        ("cpu", "llvmpipe Mesa 22.3.6", False, "direct"),
    ],
)
def test_kompute_is_the_default_only_where_it_gives_up_nothing(
    monkeypatch, kind, driver, installed, name
):
    monkeypatch.setattr("lapilli.engine.bindings.has_kompute", lambda: installed)
    assert default_for(dataclasses.replace(FOUND[0], type=kind, driver=driver)).name == name


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("BINDING", "metal"),
        ("DEVICE", "no such card"),
        ("TUNE", "maybe"),
        ("DISABLE", "float16,warp_drive"),
        ("MEMORY_LIMIT", "lots"),
        ("MEMORY_LIMIT", "nan"),
    ],
)
def test_a_bad_setting_is_named_and_leaves_nothing_open(layer, monkeypatch, name, value):
    monkeypatch.setenv(f"LAPILLI_{name}", value)
    with pytest.raises(lp.LapilliError, match=value.split(",")[-1]):
        lp.Engine()


def test_bad_arguments_are_refused():
    with pytest.raises(lp.ArgumentError, match="'kompute' or 'direct'"):
        lp.Engine(binding="metal")
    for device in (True, 1.0):
        with pytest.raises(lp.DTypeError, match="an index or a part of a name"):
            lp.Engine(device)


def test_every_feature_can_be_left_unused(binding, monkeypatch):
    assert all(device.features <= set(FEATURES) for device in lp.devices())
    monkeypatch.setenv("LAPILLI_DISABLE", "all")
    with lp.Engine(binding=binding) as engine:
        assert (engine.binding, engine.device.features) == (binding, set())
        assert (engine.matrix([1, 2, 3], "float16") + 1).numpy().tolist() == [2, 3, 4]


def test_a_closed_engine_says_so_whatever_is_tried(layer, binding):
    with lp.Engine(binding=binding) as engine:
        x = engine.matrix([1.0, 2.0]) + 1
        plan = engine.plan(lp.ops.relu, lp.Spec(2))
    engine.close()
    for use in (
        x.numpy,
        x[:0].numpy,
        lambda: x + 1,
        lambda: x.assign(0),
        lambda: plan.run(x),
        lambda: engine.matrix([1]),
        lambda: engine.zeros(1),
        lambda: engine.empty(1),
        lambda: engine.plan(lp.ops.relu, lp.Spec(2)),
        engine.synchronize,
    ):
        with pytest.raises(lp.DeviceError, match="the engine is closed"):
            use()
    assert repr(x.storage.region)  # as a debugger would show it: no view of freed memory


def test_a_matrix_keeps_its_engine_open_and_then_lets_it_go(layer, binding):
    lp.Engine(binding=binding).close()  # the instance stays
    before = layer.objects
    x = lp.Engine(binding=binding).matrix([1.0]) + 1
    engine = weakref.ref(x.engine)
    gc.collect()
    assert x.numpy() == 2
    del x
    assert (engine(), layer.objects) == (None, before)


def test_matrices_of_two_engines_do_not_meet(one_engine):
    with lp.Engine(binding="direct") as other:
        ours, theirs = one_engine.matrix([1.0]), other.matrix([2.0])
        for use in (lambda: ours + theirs, lambda: ours.assign(theirs)):
            with pytest.raises(lp.EngineMismatchError, match="engine"):
                use()
        assert (ours + one_engine.matrix(theirs)).numpy() == 3


def test_scopes_nest_and_unwind(one_engine):
    x = one_engine.matrix([1.0])
    with one_engine.record("none") as trace, one_engine.scope("outer"):
        with one_engine.scope("inner"):
            x + 1
        with pytest.raises(lp.DTypeError), one_engine.scope("failed"):
            x + "1"
        x + 1
    assert [op.scope for op in trace.ops] == ["outer/inner", "outer"]


def test_no_driver_is_an_error_with_advice(binding, monkeypatch, tmp_path, new_instance):
    for name in ("VK_ICD_FILENAMES", "VK_DRIVER_FILES"):
        monkeypatch.setenv(name, str(tmp_path / "absent.json"))
    with pytest.raises(
        lp.DeviceError, match=r"no Vulkan driver was found; install.*libegl1 libxext6"
    ):
        lp.Engine(binding=binding)


def test_no_loader_is_an_error_with_advice(python):
    said = python("""
        import importlib.abc, sys, lapilli as lp

        class NoLoader(importlib.abc.MetaPathFinder):
            def find_spec(self, name, *rest):
                if name == "vulkan":
                    raise OSError("Cannot find Vulkan SDK version.")

        sys.meta_path.insert(0, NoLoader())
        try:
            lp.Engine()
        except lp.DeviceError as error:
            print(error)
    """)
    assert said.startswith("the Vulkan loader was not found; install")


def test_a_missing_kompute_names_the_other_binding(monkeypatch):
    monkeypatch.setitem(sys.modules, "kp", None)
    with pytest.raises(lp.UnsupportedError, match=r"Kompute cannot be imported.*binding='direct'"):
        lp.Engine(binding="kompute")


def test_importing_loads_no_heavy_library(python):
    loaded = set(python("import sys, lapilli; print(*sys.modules)").split())
    heavy = "kp vulkan cffi onnx torch ray PIL tokenizers safetensors huggingface_hub tqdm"
    assert "lapilli.ops" in loaded
    assert not loaded & {
        *heavy.split(),
        "lapilli.models",
        "lapilli.onnx",
        "lapilli.conformance.table",
    }


def test_kompute_leaves_logging_alone(python):
    require("kompute")
    said = python("""
        import logging, lapilli as lp
        lp.Engine(binding="kompute").zeros(1).numpy()
        print(logging.root.handlers, logging.root.level == logging.WARNING)
    """)
    assert said == "[] True\n"


@pytest.mark.skipif(sys.platform != "linux", reason="poses as macOS with Linux's loader")
def test_on_macos_the_loader_is_opened_from_homebrews_folder(python, tmp_path, one_engine):
    with open("/proc/self/maps") as maps:
        loader = next(line.split()[-1] for line in maps if "/libvulkan.so" in line)
    (tmp_path / "lib").mkdir()
    shutil.copy(loader, tmp_path / "lib" / "libvulkan.dylib")
    said = python(
        """
        import types, lapilli as lp
        from lapilli.engine.bindings import loader
        loader.sys = types.SimpleNamespace(platform="darwin", modules=loader.sys.modules)
        print((lp.Engine(binding="direct").zeros(1) + 1).numpy())
        print("/lib/libvulkan.dylib" in open("/proc/self/maps").read())
        """,
        HOMEBREW_PREFIX=str(tmp_path),
    )
    assert said == "[1.]\nTrue\n"


def test_a_process_makes_no_more_instances_for_more_engines(layer, binding):
    before = layer.instances
    for _ in range(3):
        with lp.Engine(binding=binding) as engine, lp.Engine(binding=binding) as other:
            assert (engine.zeros(1) + 1).numpy() == (other.zeros(1) + 1).numpy() == 1
        lp.devices()
    assert layer.instances - before == (2 if binding == "kompute" else 1)  # Kompute has its own
