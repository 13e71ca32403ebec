"""ONNX Runtime's options and providers, for the programs that set them.

They tune its own threads, memory and optimiser, and change no result. One that would is refused.
"""

import enum
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lapilli.base.errors import ArgumentError, DTypeError, UnsupportedError
from lapilli.engine.engine import Engine

PROVIDER = "LapilliExecutionProvider"
_CPU = "CPUExecutionProvider"


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class _Logged:
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise ArgumentError(f"no configuration entry has the key {key!r}")
        return self._entries[key]


@dataclass(slots=True)
class SessionOptions(_Logged):
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    use_per_session_threads: bool = True
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""

    def add_session_config_entry(self, key: str, value: str) -> None:
        if not key.endswith("allow_spinning"):
            warnings.warn(f"SessionOptions: {key!r} has no effect in Lapilli", stacklevel=2)
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Every program is made for the sizes that it is given."""

    def add_free_dimension_override_by_denotation(self, name: str, size: int) -> None:
        """Likewise."""

    def add_initializer(self, *weights: Any) -> None:
        raise UnsupportedError(
            "SessionOptions: weights cannot be replaced here; put them in the model, or list them "
            "among its inputs and feed them"
        )

    add_external_initializers = add_initializer

    def register_custom_ops_library(self, path: str) -> None:
        raise UnsupportedError(f"SessionOptions: {path} is for ONNX Runtime, and cannot be used")


@dataclass(slots=True)
class RunOptions(_Logged):
    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        warnings.warn(f"RunOptions: {key!r} has no effect in Lapilli", stacklevel=2)
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)


def get_available_providers() -> list[str]:
    """Whichever a program names, its model runs on the Vulkan device."""
    return [PROVIDER, _CPU]


def get_device() -> str:
    return "GPU"


def set_default_logger_severity(severity: int) -> None:
    """There is no log."""


def _check_own(options: Any, wanted: type, what: str, advice: str = "") -> None:
    """ONNX Runtime's own objects are refused: they may hold weights that Python cannot read."""
    if options is not None and not isinstance(options, wanted):
        kind = type(options)
        raise DTypeError(
            f"{what} must be lapilli.onnx.{wanted.__name__} or None, not "
            f"{kind.__module__.partition('.')[0]}.{kind.__name__}{advice}"
        )


def check_run_options(options: RunOptions | None) -> None:
    _check_own(options, RunOptions, "run: run_options")
    if options is not None and options.terminate:
        raise ArgumentError("run: its RunOptions say to terminate")


def check_session_options(options: SessionOptions | None) -> None:
    advice = "; pass an engine as engine=" if isinstance(options, Engine) else ""
    _check_own(options, SessionOptions, "InferenceSession: its second argument", advice)
    for name, instead in (
        ("enable_profiling", "; record a trace"),
        ("optimized_model_filepath", ""),
    ):
        if getattr(options, name, None):
            warnings.warn(f"SessionOptions: {name} has no effect in Lapilli{instead}", stacklevel=3)


def chosen_device(providers: Any, provider_options: Any) -> Any:
    """The `device_id` among our own provider's options. Another provider's count other devices."""
    if isinstance(providers, str) or not isinstance(providers, Sequence | None):
        raise DTypeError(f"InferenceSession: providers must be a list, not {providers!r:.60}")
    pairs = [tuple(p) if isinstance(p, tuple | list) else (p, {}) for p in providers or ()]
    if provider_options is not None:
        if not isinstance(provider_options, Sequence) or len(provider_options) != len(pairs):
            raise ArgumentError(
                "InferenceSession: provider_options needs an entry for each provider"
            )
        pairs = [(pair[0], own) for pair, own in zip(pairs, provider_options, strict=True)]
    for pair in pairs:
        if (
            len(pair) != 2
            or not str(pair[0]).endswith("ExecutionProvider")
            or not isinstance(pair[1], dict)
        ):
            raise ArgumentError(f"InferenceSession: {pair!r:.80} is no provider with its options")
    ours = dict(pairs).get(PROVIDER, {})
    if unknown := ours.keys() - {"device_id"}:
        raise ArgumentError(f"InferenceSession: {PROVIDER} has device_id, and no {min(unknown)!r}")
    device = ours.get("device_id")
    return int(device) if str(device).isdecimal() else device
