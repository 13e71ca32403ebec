"""The shader around a custom op's body."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from lapilli.base.errors import ArgumentError
from lapilli.engine.lowering.kernel import Kernel, without_comments
from lapilli.engine.runtime.reports import fault_code

_PUSH_TYPES = {float: "float", int: "int", bool: "uint"}

# A user's index may be anything, so unlike those of elements.glsl these stay inside the matrix.
# "@" stands for the matrix's name.
_SIZES = """\
#define @_size push.@_count
uint @_left(uint quad) { return quad < ceil_div(@_size, 4u) ? @_size - 4u * quad : 0u; }"""
_LOADS = """\
float @_get(uint i) { return i < @_size ? @_load(i) : 0.0; }
int @_get_int(uint i) {
    return i >= @_size ? 0 : @_type >= INT32 ? @_int(i) : truncated(vec4(@_load(i))).x;
}
vec4 @_get4(uint quad) { return @_load4(4u * quad, 1u, @_left(quad)); }
#define @_load(i) @_get(uint(i))
#define @_load_int(i) @_get_int(uint(i))
#define @_load4(quad) @_get4(uint(quad))"""
_STORES = """\
void @_set(uint i, float v) { if (i < @_size) @_store(i, v); }
void @_set_int(uint i, int v) { if (i < @_size) @_put(i, as_bits(ivec4(v), @_type).x); }
void @_set4(uint quad, vec4 v) { @_store4(4u * quad, 1u, @_left(quad), v); }
#define @_store(i, v) @_set(uint(i), float(v))
#define @_store_int(i, v) @_set_int(uint(i), int(v))
#define @_store4(quad, v) @_set4(uint(quad), v)"""


# Once lavapipe has used up its cap, every loop ends after one round. This one needs two.
LOOP_REPORT = "loop_report"
_LOOP_CHECK = """\
void check_loops() {{
    uint rounds = 0u;
    for (uint left = push.invocations | 0x80000000u; left != 0u; left >>= 16) rounds++;
    if (rounds != 2u) atomicExchange(loop_report_words[push.loop_report_offset], {code}u);
}}"""


def has_loops(source: str) -> bool:
    return bool(re.search(r"\b(for|while)\b", without_comments(source)))


class AskedSize(NamedTuple):
    """A size that the source asks for, as in `x_shape(-1)`."""

    matrix: str
    axis: int

    @property
    def field(self) -> str:
        return f"{self.matrix}_axis{self.axis}".replace("-", "_minus")


def axes_in(op: str, source: str, matrices: Sequence[str]) -> list[AskedSize]:
    """Only these are pushed, since 128 bytes would not hold every shape."""
    found = []
    pattern = rf"\b({'|'.join(matrices)})_shape\s*\(([^)]*)\)"
    for matrix, axis in re.findall(pattern, without_comments(source)):
        if not re.fullmatch(r"\s*(0|-?[1-9]\d*)\s*", axis):
            raise ArgumentError(
                f"{op}: {matrix}_shape takes a literal axis, such as 0 or -1, not {axis.strip()!r}"
            )
        found.append(AskedSize(matrix, int(axis)))
    return list(dict.fromkeys(found))


def fields(matrices: Sequence[str], axes: Sequence[AskedSize]) -> list[str]:
    """The push constants besides the parameters."""
    own = [f"{matrix}_{field}" for matrix in matrices for field in ("offset", "count")]
    return ["first_group", "invocations", *own, *(axis.field for axis in axes)]


def kernel(
    op: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    parameters: Mapping[str, type],
    axes: Sequence[AskedSize],
    header: str,
    body: str,
    *,
    checks_loops: bool = False,
) -> Kernel:
    """The user's two texts count as files of their own, so a compile error shows their line.

    With `checks_loops`, the kernel has one more binding, where it reports loops that ended early.
    """
    words, check = fields([*inputs, *outputs], axes), ["void check_loops() {}"]
    if checks_loops:
        words.append(f"{LOOP_REPORT}_offset")
        check = [f"INOUT({len(inputs) + len(outputs)}, {LOOP_REPORT})"]
        check.append(_LOOP_CHECK.format(code=fault_code(op)))
    lines = [
        "#version 450",
        '#include "include/common.glsl"',
        "layout(push_constant) uniform Push {",
        f"    uint {', '.join(words)};",
        *(f"    {_PUSH_TYPES[kind]} {name};" for name, kind in parameters.items()),
        "} push;",
        '#include "include/elements.glsl"',
        '#include "include/functions.glsl"',
        *_matrices(inputs, outputs, axes),
        "void custom_body(uint i);",
        *check,
        "void main() { if (INVOCATION < push.invocations) custom_body(INVOCATION);",
        "    check_loops(); }",
        '#line 1 "header"',
        header,
        '#line 1 "parameters"',
        opening := " ".join(["void custom_body(uint i) {", *_locals(parameters), "{"]),
        '#line 1 "body"',
        body,
        "}}",
    ]
    result = Kernel(op, source="\n".join(lines))
    result.files.update(header=header, parameters=opening, body=body)
    return result


def _locals(parameters: Mapping[str, type]) -> Iterator[str]:
    for name, kind in parameters.items():
        yield f"{kind.__name__} {name} = {kind.__name__}(push.{name});"


def _matrices(
    inputs: Sequence[str], outputs: Sequence[str], axes: Sequence[AskedSize]
) -> Iterator[str]:
    for slot, name in enumerate([*inputs, *outputs]):
        yield f"{'INPUT' if name in inputs else 'OUTPUT'}({slot}, {name})"
        yield _SIZES.replace("@", name)
        yield (_LOADS if name in inputs else _STORES).replace("@", name)
        sizes = [f"axis == {a.axis} ? push.{a.field} : " for a in axes if a.matrix == name]
        yield f"uint {name}_shape(int axis) {{ return {''.join(sizes)}0u; }}"
