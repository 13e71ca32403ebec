"""What works on this machine, and what to do about the rest."""

import functools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lapilli import ops
from lapilli.base import settings
from lapilli.base.errors import CheckError, CompileError, LapilliError, LimitError
from lapilli.conformance import runner
from lapilli.conformance.first_use import risking, suspect_feature
from lapilli.conformance.model_calls import MODEL_CALLS
from lapilli.conformance.probes import probe_for
from lapilli.conformance.table import all_cases
from lapilli.engine import bindings
from lapilli.engine.bindings import discovery, loader
from lapilli.engine.bindings.device import FEATURES, Device, disabled_features, with_prerequisites
from lapilli.engine.bindings.emulated import cards
from lapilli.engine.bindings.verdicts import Verdicts
from lapilli.engine.call import Request, layouts
from lapilli.engine.contract import Expectations
from lapilli.engine.engine import Engine
from lapilli.engine.lowering.lower import lower
from lapilli.engine.lowering.recipe import Recipe
from lapilli.engine.lowering.target import check_supported, withheld
from lapilli.engine.runtime import compiler
from lapilli.engine.runtime.features import fatal_features
from lapilli.ops.case import Case

FAULTS_FOLDER = Path("lapilli-faults")
Progress = Callable[[int, int], None]
Trial = tuple[Request, Recipe, Expectations]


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
    avoided: dict[str, str] = field(default_factory=dict)  # kernels not for this driver, and why
    first_use_faults: list[str] = field(default_factory=list)  # found by earlier programs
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
    wanted, disabled = settings.text("DEVICE") if wanted is None else wanted, disabled_features()
    has_driver = cards.is_emulated(wanted) or (
        report.check("loader", _loader) and report.check("driver", _driver)
    )
    has_modules = report.check("compiler", _compiler)
    if not has_driver:
        return report
    device = report.device = discovery.find(wanted)
    if not (report.check("device", lambda: _device(device)) and has_modules):
        return report

    binding, reason = bindings.choose(device, binding)

    def open_binding() -> str:
        with Engine(device, binding) as engine:
            report.features = {name: _why_off(name, device, engine, disabled) for name in FEATURES}
        report.avoided = {
            name: why for name, why in withheld(device).items() if name not in FEATURES
        }
        report.first_use_faults = Verdicts(device.name, device.driver).faults()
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
        "none, so the built-in kernels run precompiled; for custom ops, all fusions and 16-bit "
        f"stores, {compiler.INSTALL_ADVICE}"
    )


def _device(device: Device) -> str:
    check_supported(device)
    return f"{device}, with {device.limits.storage_buffers} storage buffers per shader"


def _why_off(name: str, device: Device, engine: Engine, disabled: frozenset[str]) -> str | None:
    if name in engine.device.features:
        return None
    # The driver is not asked about a feature that is turned off, so these reasons come first.
    if name in disabled:
        return "LAPILLI_DISABLE names it"
    fatal = fatal_features(device)
    if name in fatal:
        return fatal[name]
    if name not in with_prerequisites(frozenset(FEATURES) - disabled):
        return "it needs a feature that LAPILLI_DISABLE names"
    if name not in with_prerequisites(frozenset(FEATURES).difference(fatal)):
        return "it needs a feature that has crashed here"
    if name not in device.features:
        return "the device does not offer it"
    if reason := withheld(device).get(name) or engine.core.runtime.compiler.lacking().get(name):
        return reason
    if name not in device.without(withheld(device)).features:
        return "it needs a feature that this driver cannot be trusted with"
    if engine.binding == "kompute":
        return "Kompute cannot use it; the direct binding can"
    return "no memory is fast both for this device and for the host to read"


def _kernel(device: Device, binding: str) -> str:
    x = np.arange(-60, 60, dtype=np.float32).reshape(12, 10)
    with Engine(device, binding) as engine:
        y = ops.relu(ops.linear(engine.matrix(x), engine.matrix(x[:7]))).numpy()
    if not np.array_equal(y, np.maximum(x @ x[:7].T, 0)):
        raise CheckError("linear and relu gave a wrong result; please report this")
    return "linear and relu gave the right result"


def _cases(device: Device, binding: str, failures: list[Failure], progress: Progress) -> str:
    """Run every lowering of the case table, and then the pipelines that real models get."""
    checks = [(_table_lowerings, case) for case in all_cases()]
    checks += [(_model_probe, case) for case in MODEL_CALLS]
    lowerings, engine = 0, Engine(device, binding)
    try:
        for number, (lowerings_of, case) in enumerate(checks):
            progress(number, len(checks))
            lowerings += _run_case(engine, case, lowerings_of(engine, case), failures)
            if not engine.core.runtime.is_usable:
                engine.close()
                engine = Engine(device, binding)
    finally:
        engine.close()
    if failures:
        raise CheckError(f"{len(failures)} of {lowerings} lowerings failed; please report them")
    return f"all {lowerings} lowerings of {len(checks)} cases keep their contracts"


def _table_lowerings(engine: Engine, case: Case) -> Iterator[Trial]:
    request = runner.request_of(engine, case)
    expected = runner.expectation(request)
    for recipe in runner.recipes(request, engine.core.runtime.target, case.choices):
        yield request, recipe, expected


def _model_probe(engine: Engine, case: Case) -> Iterator[Trial]:
    """The lowering that a call of a model's size gets here, tuned or not, cut down to a probe."""
    call, planner = runner.request_of(None, case), engine.core.planner
    build = functools.partial(lower, call.op, planner.target, layouts(call.inputs), call.attributes)
    try:
        recipe = build(choices=planner.stored_choices(build()))
    except LimitError:  # this device could not run such a model
        return
    probe = probe_for(recipe, planner.target, recipe.dispatches)
    request = runner.sample_request(engine, probe)
    yield request, probe, runner.expectation(request)


def _run_case(engine: Engine, case: Case, trials: Iterator[Trial], failures: list[Failure]) -> int:
    """Run each lowering, note those that fail, and give how many were tried."""
    tried, lowering = 0, ""
    try:
        for request, recipe, expected in trials:
            tried, lowering = tried + 1, recipe.lowering
            feature = suspect_feature(recipe)
            expected.under(recipe.arithmetic)
            with risking(engine, recipe, feature) if feature else nullcontext():
                fault = runner.attempt(request, recipe, expected).fault
            if fault:
                path = FAULTS_FOLDER / f"{len(failures) + 1}-{case.op}.lptrace"
                failures.append(
                    Failure(str(case), lowering, fault, runner.save_reduced(request, recipe, path))
                )
    except LapilliError as error:
        failures.append(Failure(str(case), lowering, str(error), None))
        return max(tried, 1)
    return tried
