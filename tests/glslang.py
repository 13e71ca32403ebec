"""What the installed glslang is too old for, and the skip that says so."""

import functools

import pytest

from lapilli.conformance import variants
from lapilli.engine.runtime.compiler import Compiler


@functools.cache
def compiler():
    return Compiler()


def missing_features():
    """Return the features that it cannot compile for, each with the reason."""
    return compiler().too_old_for()


def can_compile(variant):
    defines = dict(variant.defines)
    needs = {
        "cooperative_matrix": variants.is_cooperative(variant),
        "cooperative_bfloat16": "BFLOAT16_OPERANDS" in defines,
        "integer_dot": "#define INTEGER_DOTS" in variant.text,
    }
    return not any(needs[feature] for feature in missing_features())


def skip_if_any(not_run):
    """Skip the test if it had to leave anything out, and name that. In CI this is a failure."""
    __tracebackhide__ = True
    if not_run:
        reason = next(iter(missing_features().values()))
        pytest.skip(f"{reason}, which leaves out {', '.join(sorted(not_run))}")
