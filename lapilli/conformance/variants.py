"""The SPIR-V modules that the built-in ops can ask for, which a wheel carries."""

import itertools
import re
from collections.abc import Collection, Iterator

from lapilli.base.errors import DTypeError
from lapilli.engine.dtypes import FLOATS
from lapilli.engine.layout import Spec
from lapilli.engine.lowering.kernel import SHADERS, Kernel, Variant
from lapilli.ops.elementwise import strided
from lapilli.ops.elementwise.functions import FUNCTIONS, Function
from lapilli.ops.fused import products

# The builder adds these by itself, and never where there is no compiler.
FEATURE_DEFINES = ("STORAGE16", "WIDE_ACCESS", "PINNED")
_SWITCH = re.compile(r"^#ifn?def (\w+)", re.MULTILINE)
_COMMON = "include/common.glsl"  # it mentions every switch, but only to enable its extension


def wheel_variants(without: Collection[str] = ()) -> list[Variant]:
    """All that an engine can need and may be unable to compile, but for the features `without`.

    An old glslang lets the builder add `FEATURE_DEFINES`, and cannot build the kernels for matrix
    hardware. So those kernels are carried with each combination of them.
    """
    carried = common_variants()
    for variant in built_in_variants():
        features = _matrix_features(variant)
        if features and features.isdisjoint(without):
            carried += switched(variant, FEATURE_DEFINES)
    return carried


def common_variants() -> list[Variant]:
    """All that a device without matrix hardware can need where there is no compiler."""
    return [v for v in built_in_variants() if not _matrix_features(v) and not is_addressed(v)]


def built_in_variants() -> Iterator[Variant]:
    """Each kernel with each setting of its own switches, and each elementwise expression."""
    for file in sorted(SHADERS.rglob("*.comp")):
        path = file.relative_to(SHADERS).as_posix()
        kernel = Kernel(path.removesuffix(".comp"))
        if path == strided.ELEMENTWISE.file:
            yield from (Variant(kernel, (("EXPRESSION", text),)) for text in _expressions())
        else:
            yield from filter(_is_possible, switched(Variant(kernel), _switches(kernel)))


def switched(variant: Variant, names: tuple[str, ...]) -> Iterator[Variant]:
    """A variant with each subset of `names` defined."""
    for count in range(len(names) + 1):
        for chosen in itertools.combinations(names, count):
            defines = (*variant.defines, *((name, "1") for name in chosen))
            yield variant._replace(defines=tuple(sorted(defines)))


def is_cooperative(variant: Variant) -> bool:
    return "GL_KHR_cooperative_matrix" in variant.kernel.text


def is_addressed(variant: Variant) -> bool:
    return "#define ADDRESSES" in variant.text


def _matrix_features(variant: Variant) -> set[str]:
    uses = {
        "cooperative_matrix": is_cooperative(variant),
        "cooperative_bfloat16": "BFLOAT16_OPERANDS" in dict(variant.defines),
        "integer_dot": "#define INTEGER_DOTS" in variant.text,
    }
    return {feature for feature, used in uses.items() if used}


def _is_possible(variant: Variant) -> bool:
    """A kernel that also takes plain weights needs code books only for quantised ones.

    A kernel's form with integer dot products has its own reduction.
    """
    defined = dict(variant.defines)
    if "INTEGER_DOTS" in defined and "SUBGROUP_ARITHMETIC" in defined:
        return False
    is_plain = "QUANTIZED" in _switches(variant.kernel) and "QUANTIZED" not in defined
    return not (is_plain and "CODE_BOOKS" in defined)


def _switches(kernel: Kernel) -> tuple[str, ...]:
    mentions = _SWITCH.findall(kernel.text)
    for name in _SWITCH.findall(kernel.files.get(_COMMON, "")):
        mentions.remove(name)
    unused = set() if "software/addresses.glsl" in kernel.files else {"ADDRESSES"}
    return tuple(sorted(set(mentions) - set(FEATURE_DEFINES) - unused))


def _expressions() -> list[str]:
    copies = (strided.COPY, strided.FROM_FLOATS, strided.FROM_INTS, strided.ZEROS, strided.FILL)
    folds = (products.FOLDED_SCALE, products.FOLDED_SHIFT)
    functions = (text for function in FUNCTIONS.values() for text in _forms(function))
    return sorted({*copies, *folds, *functions})


def _forms(function: Function) -> Iterator[str]:
    """A function of floats and of integers, with each operand a matrix or a number."""
    for dtype, kind in (("float32", "float"), ("int32", "int")):
        for kinds in itertools.product((None, kind), repeat=function.arity):
            specs = [None if number else Spec(1, dtype) for number in kinds]
            if function.types == "select":
                specs[0] = Spec(1, "bool")
            if all(kinds) or (function.types == "select" and kinds[0]):
                continue
            try:
                function.infer(*specs, kinds=kinds)
            except DTypeError:
                continue
            yield function.source(kinds, function.common_type(specs, kinds) in FLOATS)
