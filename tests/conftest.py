"""Every test runs under synchronization validation, and fails if the layer says anything.

docs/testing.md lists the LAPILLI_TEST_* variables.
"""

import gc
import os
import re
from contextlib import contextmanager
from pathlib import Path

import pytest

import lapilli as lp
from lapilli.engine.bindings import has_kompute, loader
from lapilli.engine.bindings.emulated import cards
from lapilli.engine.bindings.kompute import managers
from tests import turns
from tests.engine.profiles import PROFILES

BINDINGS = os.environ.get("LAPILLI_TEST_BINDINGS", "kompute,direct").split(",")
VALIDATING = os.environ.get("LAPILLI_TEST_VALIDATION") != "0"
VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
VALIDATION_MESSAGE = re.compile(r"Validation (Error|Warning)|SYNC-HAZARD|VUID-")
FORBIDDEN_SKIPS = os.environ.get("LAPILLI_TEST_FORBID_SKIPS")


def validation_settings():
    """Older layers know only one way to ask for synchronization checks, and newer ones scold it."""
    vk = loader.api()
    layers = loader.enumerate_all(vk.lib.vkEnumerateInstanceLayerProperties, "VkLayerProperties")
    versions = {loader.string(layer.layerName): layer.specVersion for layer in layers}
    if versions.get(VALIDATION_LAYER, 0) < vk.VK_MAKE_VERSION(1, 3, 280):
        return {"VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT"}
    return {
        "VK_KHRONOS_VALIDATION_VALIDATE_SYNC": "true",
        "VK_KHRONOS_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC": "true",
    }


if VALIDATING:
    os.environ.update(validation_settings(), VK_INSTANCE_LAYERS=VALIDATION_LAYER)
os.environ["LAPILLI_CACHE_DIR"] = str(Path(__file__).parent.parent / ".cache" / "tests")
# A faulty kernel must fail its tests, and not give way to another.
os.environ["LAPILLI_VERIFY"] = "off"


def require(binding):
    if binding == "kompute" and not has_kompute():
        pytest.skip("kp is not installed")


@pytest.fixture(scope="session")
def engines():
    """Gives the shared engine of a binding."""
    opened = {}

    def engine_of(binding):
        require(binding)
        if binding not in opened:
            opened[binding] = lp.Engine(binding=binding)
        return opened[binding]

    yield engine_of
    for engine in opened.values():
        engine.close()


@pytest.fixture(params=BINDINGS)
def binding(request):
    require(request.param)
    return request.param


@pytest.fixture
def engine(engines, binding):
    """A shared engine on each binding in turn. A test that closes or breaks one opens its own."""
    return engines(binding)


@pytest.fixture
def one_engine(engines):
    """A shared engine, for tests that do not depend on the binding."""
    return engines(BINDINGS[-1])


@pytest.fixture(scope="session")
def emulated():
    """Gives the shared engine of an emulated card, by the card's name."""
    opened = {}

    def engine_of(name):
        if name not in opened:
            opened[name] = lp.Engine(cards.emulate(PROFILES[name], name))
        return opened[name]

    yield engine_of
    for engine in opened.values():
        engine.close()


@contextmanager
def own_instances():
    """A block whose engines get Vulkan instances made from the environment as it then is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loader, "_instance", None)
        patch.setattr(managers, "_managers", {})
        yield
        managers.destroy_idle()
        if loader._instance:
            loader._instance.close()


@pytest.fixture
def new_instance():
    with own_instances():
        yield


@pytest.fixture
def forking(monkeypatch):
    """For a test whose subprocess forks. Newer layers hang at a child's exit, so they stay out."""
    if not hasattr(os, "fork"):
        pytest.skip("this system cannot fork")
    if "VK_LAYER_ENABLES" not in os.environ:
        monkeypatch.delenv("VK_INSTANCE_LAYERS", raising=False)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    left_out = turns.left_out(items)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    gc.freeze()  # or each full collection walks through all of PyTorch and transformers


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    said = "".join(text for name, text in report.sections if name.endswith(call.when))
    if report.passed and VALIDATION_MESSAGE.search(said):
        report.outcome = "failed"
        report.longrepr = f"the validation layer complained:\n{said[:4000]}"
    if report.skipped and FORBIDDEN_SKIPS and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if re.search(FORBIDDEN_SKIPS, reason):
            report.outcome = "failed"
            report.longrepr = f"LAPILLI_TEST_FORBID_SKIPS forbids this skip. {reason}"
    return report
