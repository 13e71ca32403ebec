"""The first-use check: a pipeline that rests on an optional feature must first pass a probe."""

import functools
import itertools
import re
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lapilli.base import settings
from lapilli.base.errors import CheckError, CompileError, DeviceError, OutOfMemoryError
from lapilli.conformance import runner
from lapilli.conformance.probes import Pipeline, pipeline_of, probe_for
from lapilli.conformance.variants import is_cooperative
from lapilli.engine.bindings.verdicts import Verdicts, digest
from lapilli.engine.call import call_diverted
from lapilli.engine.contract import REGISTRY
from lapilli.engine.engine import Engine
from lapilli.engine.lowering.kernel import SHADERS, Variant
from lapilli.engine.lowering.recipe import Dispatch, Recipe
from lapilli.engine.lowering.target import Target
from lapilli.engine.runtime.compiler import source_key

# A call with several of these is put down to the first.
_FEATURE_OF_MACRO = {
    "BFLOAT16_OPERANDS": "cooperative_bfloat16",
    "COOPERATIVE": "cooperative_matrix",
    "INTEGER_DOTS": "integer_dot",
    "ADDRESSES": "buffer_addresses",
    "SUBGROUP_SHUFFLE": "subgroup_shuffle",
    "SUBGROUP_ARITHMETIC": "subgroup_arithmetic",
}
_UNBUILT = "it does not build"


@functools.lru_cache(maxsize=1024)
def feature_of(variant: Variant) -> str | None:
    """The optional feature that a built-in kernel rests on."""
    kernel = variant.kernel
    if not (SHADERS / kernel.file).is_file():
        return None
    macros = {
        *dict(variant.defines),
        *re.findall(r"^#define (\w+)", kernel.files[kernel.file], re.MULTILINE),
    }
    macros |= {"COOPERATIVE"} if is_cooperative(variant) else set()
    return next((feature for macro, feature in _FEATURE_OF_MACRO.items() if macro in macros), None)


def suspect_feature(recipe: Recipe) -> str | None:
    """The feature to blame if a call goes wrong."""
    used = {feature_of(dispatch.variant) for dispatch in recipe.dispatches}
    return next((feature for feature in _FEATURE_OF_MACRO.values() if feature in used), None)


def doubtful_dispatches(recipe: Recipe, target: Target) -> list[Dispatch]:
    """The dispatches that must not run before they have passed a probe.

    Besides those with a feature, these are the ones that index a code book on a GPU, and those that
    read a block format's tiny scales on a GPU that does not promise to keep them.
    """
    is_gpu = target.processor is None
    may_flush = is_gpu and "float16_denormals" not in target.features
    return [
        dispatch
        for dispatch in recipe.dispatches
        if feature_of(dispatch.variant)
        or (is_gpu and "CODE_BOOKS" in dict(dispatch.variant.defines))
        or (may_flush and _reads_blocks(dispatch))
    ]


def _reads_blocks(dispatch: Dispatch) -> bool:
    declared = dispatch.variant.kernel.interface.constants.get("FORMAT")
    return declared is not None and dispatch.constants[declared[0]] != 0


@contextmanager
def risking(engine: Engine, recipe: Recipe, subject: str) -> Iterator[None]:
    """A block that runs a recipe. If that kills the process or the device, `subject` is fatal."""
    runtime, device = engine.core.runtime, engine.device
    verdicts, trial = Verdicts(device.name, device.driver), f"a check of {_describe(recipe)}"
    # Neither earlier work nor the wait for glslang may be blamed on this recipe.
    with engine.core.using("check"):
        runtime.wait()
        runtime.compile_ahead([recipe])
    try:
        with verdicts.risking(subject, trial):
            yield
    except DeviceError as error:
        if runtime.is_usable:
            raise
        verdicts.condemn(subject, f"the device was lost during {trial}")
        raise DeviceError(f"{error}, which will not try {_describe(recipe)} again") from error


class Verifier:
    """An engine's `FirstUseCheck`. Verdicts are kept by device, driver, binding and pipeline."""

    def __init__(self, engine: Engine) -> None:
        self._engine = weakref.ref(engine)
        self._stored = Verdicts(engine.device.name, engine.device.driver)
        self._faults: dict[frozenset[Pipeline], str | None] = {}

    def __call__(self, recipe: Recipe, target: Target, is_fallback: bool) -> set[str]:
        """A fallback is checked whole, since the fault may not have been the feature's."""
        dispatches = recipe.dispatches if is_fallback else doubtful_dispatches(recipe, target)
        engine = self._engine()
        # A benchmark's own kernels are not registered, and their references take no random data.
        if not dispatches or engine is None or recipe.op.contract.name not in REGISTRY:
            return set()
        pipelines = frozenset(map(pipeline_of, dispatches))
        if pipelines not in self._faults:
            with engine.core.unobserved():
                self._faults[pipelines] = call_diverted(
                    None, lambda: self._fault(engine, recipe, target, dispatches)
                )
        if (fault := self._faults[pipelines]) is None:
            return set()
        if (feature := suspect_feature(recipe)) is not None:
            return {feature}
        raise CheckError(
            f"{fault}. There is no other way to run it here, so its result would be wrong. "
            "Try another driver, and please report this with the output of `lapilli doctor --full`"
        )

    def build_ahead(self, drafts: Sequence[Recipe]) -> None:
        """Build in parallel the pipelines of recipes that are about to be checked.

        Those with no verdict yet go one feature at a time, so that if the driver's compiler kills
        the process, the right one is blamed. Those that are known to be faulty are left out.
        """
        engine = self._engine()
        assert engine is not None
        runtime, target = engine.core.runtime, engine.core.planner.target
        trusted: list[Recipe] = []
        untried: dict[str, list[Recipe]] = defaultdict(list)
        for recipe in dict.fromkeys(drafts):
            dispatches, feature = doubtful_dispatches(recipe, target), suspect_feature(recipe)
            key = _key(engine, dispatches)
            if not dispatches or self._stored.has_passed(key):
                trusted.append(recipe)
            elif feature and not (self._stored.fault(key) or self._stored.fatal(feature)):
                untried[feature].append(recipe)
        runtime.compile_ahead(itertools.chain(trusted, *untried.values()))
        runtime.build_ahead(trusted)
        for feature, recipes in untried.items():
            runtime.wait()  # earlier work may not be blamed on this feature
            kernels = " or ".join(dict.fromkeys(map(_describe, recipes)))
            with self._stored.risking(feature, f"a check of {kernels}"):
                runtime.build_ahead(recipes)

    def _fault(
        self, engine: Engine, recipe: Recipe, target: Target, dispatches: Sequence[Dispatch]
    ) -> str | None:
        """The stored verdict on these dispatches, or else a new one."""
        key, feature = _key(engine, dispatches), suspect_feature(recipe)
        if self._stored.has_passed(key):
            return None
        if known := self._stored.fault(key) or self._stored.fatal(feature or key):
            return known
        probe = probe_for(recipe, target, dispatches)
        fault = _run(engine, probe, feature or key, has_fallback=feature is not None)
        if fault is None:
            self._stored.store(key, None)
            return None
        said = f"{_describe(recipe)} failed its first-use check on {engine.device}: {fault}"
        self._stored.store(key, said)  # at once, in case the process dies in making the trace
        if not fault.startswith(_UNBUILT):  # which leaves no run to record
            path = settings.cache_dir() / "faults" / f"{recipe.op.contract.name}-{key[:8]}.lptrace"
            if saved := runner.save_reduced(runner.sample_request(engine, probe), probe, path):
                said += f" (recorded in {saved})"
                self._stored.store(key, said)
        if feature is not None:
            warnings.warn(
                f"{said}. Such calls run without {feature} from now on. Please report this; "
                f"to try again, delete {self._stored.folder}",
                stacklevel=1,
            )
        return said


def _key(engine: Engine, dispatches: Sequence[Dispatch]) -> str:
    """Name the verdict on these dispatches."""
    sources = {(source_key(d.variant), d.constants, d.subgroup_size) for d in dispatches}
    return digest(engine.binding, sorted(sources))


def _run(engine: Engine, probe: Recipe, subject: str, *, has_fallback: bool) -> str | None:
    """Run a probe, and give its fault. With no fallback, a result within its bound must do."""
    request = runner.sample_request(engine, probe)
    expected = runner.expectation(request)
    expected.under(probe.arithmetic)  # before the risk, so that a process is seldom killed in it
    with risking(engine, probe, subject):
        try:
            engine.core.runtime.executable(probe)
        except OutOfMemoryError:  # which says nothing of the kernel
            raise
        except (CompileError, DeviceError) as error:
            if not has_fallback:
                raise
            return f"{_UNBUILT} ({error})"
        try:
            outcome = runner.attempt(request, probe, expected)
        except CheckError as error:  # an emulated card found a hazard
            return str(error)
    return outcome.fault if has_fallback or not outcome.is_within_bound else None


def _describe(recipe: Recipe) -> str:
    """Such as "the kernel gemm/tiled in linear [gemm=tiled-64x64]"."""
    main = max(recipe.dispatches, key=lambda d: (feature_of(d.variant) is not None, d.cost))
    choices = f" [{recipe.lowering}]" if recipe.lowering else ""
    return f"the kernel {main.variant.kernel.name} in {recipe.op.contract.name}{choices}"
