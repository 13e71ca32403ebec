"""The first-use check: a kernel that rests on an optional feature must first pass a small case."""

import functools
import hashlib
import re
import warnings
import weakref
from collections.abc import Mapping
from typing import NamedTuple

from lapilli.base import settings
from lapilli.base.errors import CompileError, DeviceError
from lapilli.base.files import BlobCache
from lapilli.conformance import runner
from lapilli.conformance.variants import FEATURE_DEFINES, is_cooperative
from lapilli.engine.call import diverted
from lapilli.engine.engine import Engine, core_of
from lapilli.engine.lowering.kernel import Variant
from lapilli.engine.lowering.recipe import Recipe
from lapilli.engine.lowering.target import Target
from lapilli.engine.runtime.compiler import source_key
from lapilli.ops.case import Case

# A kernel with several of these is put down to the first.
_FEATURE_OF_MACRO = {
    "BFLOAT16_OPERANDS": "cooperative_bfloat16",
    "COOPERATIVE": "cooperative_matrix",
    "INTEGER_DOTS": "integer_dot",
    "ADDRESSES": "buffer_addresses",
    "SUBGROUP_SHUFFLE": "subgroup_shuffle",
    "SUBGROUP_ARITHMETIC": "subgroup_arithmetic",
}
_PASSED = b"passed"
_UNBUILT = "it does not build"


class Probe(NamedTuple):
    case: Case
    recipe: Recipe


@functools.lru_cache(maxsize=1024)
def feature_of(variant: Variant) -> str | None:
    """The optional feature that a kernel rests on."""
    kernel = variant.kernel
    macros = {
        *dict(variant.defines),
        *re.findall(r"^#define (\w+)", kernel.files[kernel.file], re.MULTILINE),
    }
    macros |= {"COOPERATIVE"} if is_cooperative(variant) else set()
    return next((feature for macro, feature in _FEATURE_OF_MACRO.items() if macro in macros), None)


def _essence(variant: Variant) -> Variant:
    """Without the switches that only say how elements are stored, which share one verdict."""
    return variant._replace(
        defines=tuple(d for d in variant.defines if d[0] not in FEATURE_DEFINES)
    )


def probe_for(variant: Variant, target: Target, choices: Mapping[str, str]) -> Probe | None:
    """A small call that runs the kernel, with these choices as far as it can make them."""
    from lapilli.conformance import probes  # whose cases take a while to make

    for case in probes.for_kernel(variant.kernel.name):
        for recipe in runner.recipes(runner.request_of(None, case), target, choices):
            if any(_essence(d.variant) == _essence(variant) for d in recipe.dispatches):
                return Probe(case, recipe)
    return None


class Verifier:
    """An engine's `FirstUseCheck`. Verdicts are kept by device, driver, binding and source."""

    def __init__(self, engine: Engine) -> None:
        self._engine = weakref.ref(engine)
        device = engine.device
        self._identity = (device.name, device.driver, engine.binding)
        self._stored = BlobCache(settings.cache_dir() / "verdicts")
        self._passes: dict[Variant, bool] = {}

    def __call__(self, recipe: Recipe, target: Target) -> set[str]:
        return {
            feature
            for dispatch in recipe.dispatches
            if (feature := feature_of(dispatch.variant))
            and not self._passes_check(_essence(dispatch.variant), feature, target, recipe.choices)
        }

    def _passes_check(
        self, variant: Variant, feature: str, target: Target, choices: Mapping[str, str]
    ) -> bool:
        if variant not in self._passes:
            key = hashlib.sha256(repr((self._identity, source_key(variant))).encode()).hexdigest()[
                :32
            ]
            verdict, engine = self._stored.get(key), self._engine()
            probe = probe_for(variant, target, choices) if verdict is None else None
            if probe is None or engine is None:
                self._passes[variant] = verdict in (None, _PASSED)
            else:
                with diverted(None), core_of(engine).unobserved():
                    self._try(engine, key, variant, probe, target.without([feature]))
        return self._passes[variant]

    def _try(self, engine: Engine, key: str, variant: Variant, probe: Probe, plain: Target) -> None:
        fault = _fault(engine, probe)
        if fault is None:
            self._passes[variant] = True
            self._stored.put(key, _PASSED)
            return
        name, feature = variant.kernel.name, feature_of(variant)
        said = f"the kernel {name} failed its first-use check on {engine.device}: {fault}"
        other = next(runner.recipes(runner.request_of(None, probe.case), plain))
        if _fault(engine, Probe(probe.case, other)):
            self._passes[variant] = True  # there is nothing better, and the feature is not to blame
            warnings.warn(
                f"{said}. So does the way without {feature}; run `lapilli doctor --full`",
                stacklevel=1,
            )
            return
        self._passes[variant] = False
        path = settings.cache_dir() / "faults" / f"{name.replace('/', '-')}-{key[:8]}.lptrace"
        # Of a kernel that does not build there is no run to record, so the call goes the other way.
        recorded = other if fault.startswith(_UNBUILT) else probe.recipe
        saved = runner.save_reduced(runner.request_of(engine, probe.case), recorded, path)
        said += f". Its ops run without {feature} from now on. Please report this"
        said += f", with {saved}" if saved else ""
        self._stored.put(key, said.encode(errors="replace"))
        warnings.warn(said, stacklevel=1)


def _fault(engine: Engine, probe: Probe) -> str | None:
    request, runtime = runner.request_of(engine, probe.case), core_of(engine).runtime
    try:
        runtime.executable(probe.recipe)
    except (CompileError, DeviceError) as error:
        return f"{_UNBUILT} ({error})"
    return runner.attempt(request, probe.recipe, runner.expectation(request)).fault
