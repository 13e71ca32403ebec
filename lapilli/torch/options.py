"""The `options` of `torch.compile`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import lapilli as lp
from lapilli.engine import dtypes
from lapilli.engine.dtypes import FLOAT32, FLOATS, DType

_NAMES = ("engine", "dtype", "fallback", "frozen")


@dataclass(frozen=True)
class Options:
    engine: lp.Engine | None = None
    dtype: DType = FLOAT32  # in which float32 weights are stored
    fallback: bool = False
    frozen: bool = False  # the user promises to change no weight behind PyTorch's back


def read_options(given: Mapping[str, Any], mode: str | None) -> Options:
    if mode is not None:
        raise lp.ArgumentError(f"torch.compile: the mode {mode!r} is Inductor's; leave it out")
    if unknown := [name for name in given if name not in _NAMES]:
        raise lp.ArgumentError(
            f"torch.compile: Lapilli has no option {unknown[0]!r}; it takes {', '.join(_NAMES)}"
        )
    engine, dtype = given.get("engine"), given.get("dtype")
    flags = {name: given.get(name, False) for name in ("fallback", "frozen")}
    if engine is not None and not isinstance(engine, lp.Engine):
        raise lp.DTypeError(f"torch.compile: engine must be an Engine or None, not {engine!r}")
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise lp.DTypeError(f"torch.compile: {name} must be True or False, not {flag!r}")
    named = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
    stored = dtypes.resolve(named, "torch.compile")
    if stored not in FLOATS:
        raise lp.DTypeError(
            f"torch.compile: dtype must be float32, float16 or bfloat16, not {dtype!r}"
        )
    return Options(engine, stored, **flags)
