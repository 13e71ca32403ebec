"""What works on this machine, and what to do about the rest."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lapilli import ops
from lapilli.base import settings
from lapilli.base.errors import CheckError, CompileError, LapilliError
from lapilli.conformance import runner
from lapilli.conformance.table import all_cases
from lapilli.engine.bindings import asked_for, default_for, discovery, loader
from lapilli.engine.bindings.device import FEATURES, Device, disabled_features
from lapilli.engine.engine import Engine, core_of
from lapilli.engine.lowering.target import check_supported, withheld
from lapilli.engine.runtime import compiler
from lapilli.ops.case import Case

FAULTS_FOLDER = Path("lapilli-faults")
Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Finding:
    name: str
    ok: bool
    detail: str


@dataclass(frozen=True)
class Failure:
    case: str
    lowering: str
    fault: str
    trace: str | None


@dataclass
class Diagnosis:
    checks: list[Finding] = field(default_factory=list)
    device: Device | None = None
    features: dict[str, str | None] = field(default_factory=dict)  # why each is off; None if on
    failures: list[Failure] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)

    def check(self, name: str, probe: Callable[[], str]) -> bool:
        try:
            self.checks.append(Finding(name, True, probe()))
        except LapilliError as error:
            self.checks.append(Finding(name, False, str(error)))
        return self.checks[-1].ok


def examine(wanted: str | None, binding: str | None, full: Progress | None) -> Diagnosis:
    """With `full`, run the case table too, and tell it before each case how many are done."""
    report = Diagnosis()
    asked, disabled = asked_for(binding), disabled_features()
    has_driver = report.check("loader", _loader) and report.check("driver", _driver)
    has_modules = report.check("compiler", _compiler)
    if not has_driver:
        return report
    wanted = settings.text("DEVICE") if wanted is None else wanted
    device = report.device = discovery.choose(discovery.devices(), wanted)
    if not (report.check("device", lambda: _device(device)) and has_modules):
        return report

    binding, reason = asked or default_for(device)

    def open_binding() -> str:
        with Engine(device, binding) as engine:
            report.features = {name: _why_off(name, device, engine, disabled) for name in FEATURES}
        return f"{binding}, because {reason}"

    runs = report.check("binding", open_binding)
    if runs and report.check("kernel", lambda: _kernel(device, binding)) and full:
        report.check("cases", lambda: _cases(device, binding, report.failures, full))
    return report


def _loader() -> str:
    return "Vulkan {}.{}.{}".format(*loader.version())


def _driver() -> str:
    found = discovery.devices()
    discovery.choose(found, "")  # raises if there is none
    return "; ".join(f"{device.index}: {device.name}" for device in found)


def _compiler() -> str:
    found = compiler.Compiler()
    if found.path is not None:
        return f"glslang {found.version} at {found.path}"
    if not any(compiler.PREBUILT.glob("*.spv")):
        raise CompileError(found.absence)
    return (
        "none, so the built-in kernels run precompiled; for custom ops, all fusions and all "
        f"device features, {compiler.INSTALL_ADVICE}"
    )


def _device(device: Device) -> str:
    check_supported(device)
    return f"{device}, with {device.limits.storage_buffers} storage buffers per shader"


def _why_off(name: str, device: Device, engine: Engine, disabled: frozenset[str]) -> str | None:
    if name in engine.device.features:
        return None
    if name not in device.features:
        return "the device does not offer it"
    if name in disabled:
        return "LAPILLI_DISABLE names it"
    if reason := withheld(device).get(name) or core_of(engine).runtime.compiler.lacking().get(name):
        return reason
    if name not in device.without(disabled).features:
        return "it needs a feature that LAPILLI_DISABLE names"
    if name not in device.without(withheld(device)).features:
        return "it needs a feature that this driver cannot be trusted with"
    if engine.binding == "kompute":
        return "Kompute cannot use it; the direct binding can"
    return "the device has no fast memory that the host can read"


def _kernel(device: Device, binding: str) -> str:
    x = np.arange(-60, 60, dtype=np.float32).reshape(12, 10)
    with Engine(device, binding) as engine:
        y = ops.relu(ops.linear(engine.matrix(x), engine.matrix(x[:7]))).numpy()
    if not np.array_equal(y, np.maximum(x @ x[:7].T, 0)):
        raise CheckError("linear and relu gave a wrong result; please report this")
    return "linear and relu gave the right result"


def _cases(device: Device, binding: str, failures: list[Failure], progress: Progress) -> str:
    cases, lowerings = all_cases(), 0
    engine = Engine(device, binding)
    try:
        for number, case in enumerate(cases):
            progress(number, len(cases))
            lowerings += _run_case(engine, case, failures)
            if not core_of(engine).runtime.is_usable:
                engine.close()
                engine = Engine(device, binding)
    finally:
        engine.close()
    if failures:
        raise CheckError(f"{len(failures)} of {lowerings} lowerings failed; please report them")
    return f"all {lowerings} lowerings of {len(cases)} cases keep their contracts"


def _run_case(engine: Engine, case: Case, failures: list[Failure]) -> int:
    """Run each lowering, note those that fail, and give how many were tried."""
    tried, lowering = 0, ""
    try:
        request = runner.request_of(engine, case)
        expected = runner.expectation(request)
        for recipe in runner.recipes(request, core_of(engine).runtime.target, case.choices):
            tried, lowering = tried + 1, recipe.lowering
            if fault := runner.attempt(request, recipe, expected).fault:
                path = FAULTS_FOLDER / f"{len(failures) + 1}-{case.op}.lptrace"
                failures.append(
                    Failure(str(case), lowering, fault, runner.save_reduced(request, recipe, path))
                )
    except LapilliError as error:
        failures.append(Failure(str(case), lowering, str(error), None))
    return max(tried, 1)
