"""The interpreter computes what NumPy and a real driver do, and finds no hazard where none is."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lapilli as lp
from lapilli.engine.bindings.emulated import cards
from tests.emulated.kernels import N, X, binding_of, launch

KERNELS = {
    "arithmetic": ("y[i] = fma(x[i], 2.0, exp(x[255u - i]));", 2 * X + np.exp(X[::-1])),
    "early return": (
        "if (i % 3u == 0u) return; y[i] = i > 9u && x[i] > 0.0 ? x[i] : -1.0;",
        np.where(N % 3, np.where((N > 9) & (X > 0), X, -1), 0),
    ),
    "break and continue": (
        "float t = 0.0;"
        "for (uint j = 0; ; j++) { if (j == i) break; if (j % 2u == 1u) continue; t += x[j]; }"
        "y[i] = t;",
        [X[:n:2].sum() for n in N],
    ),
    "return from a loop": ("y[i] = root(i);", np.ceil(np.sqrt(N))),
    "switch": (
        "switch (i % 4u) { case 0: y[i] = 1.0; case 1: y[i] += 2.0; break; default: y[i] = 7.0; }",
        np.array([3, 2, 7, 7])[N % 4],
    ),
    "local arrays": (
        "vec4 a[3] = {vec4(0), vec4(1), vec4(2)}; a[i % 3u][i % 4u] = x[i]; y[i] = a[i % 2u][1];",
        np.where((N % 3 == N % 2) & (N % 4 == 1), X, N % 2),
    ),
    "signed integers": (
        "y[i] = float((int(i) - 99) / 7 + (int(i) - 99 >> 2));",
        np.trunc((N - 99) / 7) + ((N - 99) >> 2),
    ),
    "other widths": (
        "y[i] = float(int8_t(i) >> 1) + float((uint64_t(i) << 40) / 3ul >> 38)"
        " + float(double(i) + 1e15lf - 1e15lf) + float(float16_t(2048u + i));",
        (N.astype("i1") >> 1) + (((N << 40) // 3) >> 38) + N + (2048 + N).astype("f2").astype("f4"),
    ),
    "barrier": ("s[l] = x[i]; barrier(); y[i] = s[63u - l];", X.reshape(4, 64)[:, ::-1].ravel()),
    "subgroup barrier": ("s[l] = x[i]; subgroupBarrier(); y[i] = s[l ^ 1u];", X[N ^ 1]),
    "buffer behind a memory barrier": (
        "y[i] = x[i]; memoryBarrierBuffer(); barrier(); float t = y[i ^ 32u]; barrier(); y[i] = t;",
        X[N ^ 32],
    ),
    "buffer behind a subgroup barrier": (
        "y[i] = x[i]; subgroupBarrier(); float t = y[i ^ 1u]; subgroupBarrier(); y[i] = t;",
        X[N ^ 1],
    ),
    "neighbouring halves of a word": (
        "halves[l] = uint16_t(i); barrier(); y[i] = float(halves[l ^ 1u]);",
        N ^ 1,
    ),
    "shuffle": ("y[i] = subgroupShuffleXor(x[i], 5u);", X[N ^ 5]),
    "scan that reads past the subgroup's end": (
        "float t = x[i]; for (uint d = 1; d < 32u; d *= 2u) {"
        " float u = subgroupShuffleUp(t, d); if (gl_SubgroupInvocationID >= d) t += u; } y[i] = t;",
        X.reshape(-1, 32).cumsum(1).ravel(),
    ),
    "float atomics": ("atomicAdd(y[i % 3u], x[i]);", np.bincount(N % 3, X, 256)),
    "atomic store and load": (
        "atomicStore(cells[l], i, gl_ScopeWorkgroup, 0, 0); barrier();"
        "y[i] = float(atomicLoad(cells[l ^ 33u], gl_ScopeWorkgroup, 0, 0));",
        N ^ 33,
    ),
    "undefined values that are discarded": (
        "int k = int(i) - 9, r = k % 4; uint u = uint(float(k)); y[i] = k < 0 ? 0 : r + u;",
        np.where(N < 9, 0, (N - 9) % 4 + N - 9),
    ),
    "a maximum with a NaN of arithmetic": ("y[i] = max(sqrt(x[i]), 0.0);", np.sqrt(X.clip(0))),
    "clusters": ("y[i] = subgroupClusteredAdd(x[i], 4u);", X.reshape(-1, 4).sum(1).repeat(4)),
    "compare and swap": (
        "cells[l] = 0u; barrier(); uint old = 0u, seen;"
        "while ((seen = atomicCompSwap(cells[l % 2u], old, old + l)) != old) old = seen;"
        "barrier(); y[i] = float(cells[l % 2u]);",
        np.where(N % 2, 32 * 32, 31 * 32),
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_sound_kernel_agrees_with_numpy(name):
    body, expected = KERNELS[name]
    assert_allclose(launch(body), expected, rtol=1e-5, atol=1e-5)


def test_atomics_hand_each_invocation_another_value():
    start = "cells[l] = 0u; barrier();"
    tickets = launch(f"{start} y[i] = float(atomicAdd(cells[l % 3u], 2u));")[:64]
    for cell in range(3):
        assert sorted(tickets[cell::3]) == list(range(0, 2 * len(tickets[cell::3]), 2))
    swap = "uint old = atomicExchange(cells[0], l + 1u); barrier();"
    seen = launch(f"{start} {swap} y[i] = float(old); y[64u + i] = float(cells[0]);", workgroups=1)
    assert sorted(seen[:65]) == list(range(65))


@pytest.mark.parametrize(("card", "size"), [("nvidia-ampere", 32), ("amd-gcn", 64)])
def test_a_subgroup_has_the_cards_size(card, size):
    y = launch("if (l % 2u == 1u) y[i] = subgroupAdd(x[i]);", binding=binding_of(card))
    assert_allclose(y[1::size], X.reshape(-1, size)[:, 1::2].sum(1), atol=1e-5)


@pytest.mark.parametrize(
    ("card", "reported", "running"),
    [
        ("intel-iris-xe", 32, 32),
        ("intel-iris-xe:8", 32, 8),
        ("amd-rdna3:32", 32, 32),
        ("apple:4", 4, 4),
    ],
)
def test_the_name_picks_a_subgroup_size_which_only_intel_overstates(card, reported, running):
    y = launch(
        "y[i] = 100.0 * float(gl_SubgroupSize) + subgroupAdd(1.0);", binding=binding_of(card)
    )
    assert set(y) == {100 * reported + running}


@pytest.mark.parametrize(
    "expression",
    [
        "max(unset, x[i])",
        "clamp(2.0 * unset, 0.0, 1.0)",
        "float(min(float16_t(x[i]), float16_t(unset)))",
        "subgroupMax(l % 2u == 0u ? unset : 1.0)",
        "max(x[i], subgroupShuffleDown(x[i], 32u))",
        "max(pow(-2.0 - abs(x[i]), 2.0), 0.0)",
        "float((-1 - int(i)) % 3)",
        "float(int(i) % -3)",
        "float(uint(-1.0 - abs(x[i])))",
        "float(int(3e9 + x[i]) / 2)",
        "float(int(sqrt(-1.0 - abs(x[i]))))",
        "(x[i] * vec2(1.0))[2u + l]",
    ],
)
def test_an_undefined_value_shows_in_the_result(expression):
    y = launch(f"float unset; y[i] = {expression};")
    assert (np.isnan(y) | np.isin(y, np.float32([0x7BADBEEF, 0x7BADBEEF // 2]))).all()


@pytest.mark.parametrize("card", ["nvidia-ampere", "amd-rdna3"])
def test_cooperative_matrices_agree_with_numpy(card):
    a, b = np.random.default_rng(1).standard_normal((2, 16, 16)).astype("f2")
    body = """A a; B b; coopMatLoad(a, x, 0, 8, ROWS); coopMatLoad(b, x, 128, 8, COLUMNS);
        if (gl_SubgroupID == 0u) coopMatStore(coopMatMulAdd(a, b, C(1.0)), y, 0, 16, COLUMNS);"""
    y = launch(body, np.concatenate([a, b]).ravel(), binding=binding_of(card), workgroups=1)
    assert_allclose(y.reshape(16, 16).T, a.astype("f4") @ b.T + 1, atol=1e-5)


def test_the_lanes_of_a_matrix_hold_its_elements_in_no_guessable_order():
    body = """C c; coopMatLoad(c, x, 0, 16, ROWS);
        if (l < 32u) for (int j = 0; j < c.length(); j++) y[8u * l + j] = c[j];"""
    y = launch(body, N.astype("f4"), workgroups=1)
    assert sorted(y) == list(N)
    assert (np.diff(y) == 1).sum() < 8


# `a`, `b` and `c` are floats between -1 and 1, `v` and `w` are vectors of them, `m` is a matrix
# that is far from singular, and `u`, `k` and `n` hold random bits.
FLOAT_EXPRESSIONS = """
    round(9.0 * a); roundEven(9.0 * a); trunc(9.0 * a); floor(9.0 * a); ceil(9.0 * a); fract(a)
    sign(a); abs(a); radians(a); degrees(a); sin(a); cos(a); tan(a); asin(a); acos(a); atan(a)
    atan(a, b); sinh(a); cosh(a); tanh(a); asinh(a); acosh(a + 3.0); atanh(0.9 * a)
    pow(a + 2.0, b); exp(a); log(a + 2.0); exp2(a); log2(a + 2.0); sqrt(a + 2.0)
    inversesqrt(a + 2.0); mod(9.0 * a, b + 2.0); modf(9.0 * a, t) + 3.0 * t
    frexp(99.0 * a, e) + float(e); ldexp(a, k >> 29); min(a, b); max(a, b); clamp(a, -0.5, 0.25)
    mix(a, b, c); step(a, b); smoothstep(-0.5, 0.7, a); fma(a, b, c); length(v); length(a)
    distance(v, w); dot(cross(v, w), vec3(1, 2, 3)); normalize(v).y; faceforward(v, w, v).z
    reflect(v, normalize(w)).x; refract(normalize(v), normalize(w), 0.6).y; determinant(m)
    determinant(mat4(m)); inverse(m)[0][1]; inverse(mat2(m))[1][0]; (m * transpose(m))[2][1]
    (m * v).y; (v * m).z; outerProduct(v, w)[0][2]; (m * a)[1][0]; v[u % 3u]
    unpackSnorm4x8(u).y; unpackUnorm4x8(u).z; unpackSnorm2x16(u).y; unpackUnorm2x16(u).x
    unpackHalf2x16(u & 0xBBFFBBFFu | 0x20002000u).y
"""
INTEGER_EXPRESSIONS = """
    abs(k); sign(k); min(k, n); max(k, n); clamp(k, -99, 1 << 29); min(u, uint(n))
    k / (n >> 20 | 1)
    abs(k) % (abs(n >> 20) + 1); u % 77u; k >> (u & 31u); bitCount(u); bitfieldReverse(u)
    findLSB(u << (i % 32u) & ~1u); findMSB(u >> (i % 32u) >> 1); findMSB(k >> (i % 32u))
    bitfieldExtract(u, int(i % 9u), int(i % 23u)); bitfieldExtract(k, int(i % 9u), int(i % 23u))
    bitfieldInsert(u, uint(n), int(i % 9u), int(i % 23u)); uaddCarry(u, uint(n), p) ^ p
    usubBorrow(u, uint(n), p) ^ p; (umulExtended(u, uint(n), p, q), p + 3u * q)
    (imulExtended(k, n, e, f), e + 3 * f); int(999.0 * a); uint(999.0 * abs(a))
    packSnorm4x8(vec4(1.2 * v, a)); packUnorm4x8(vec4(1.2 * v, a)); packSnorm2x16(v.xy)
    packUnorm2x16(v.xy); any(lessThan(v, w)); all(greaterThanEqual(v, w)); a != b
    shared_sum(); shared_bits()
"""
SUBGROUP_EXPRESSIONS = """
    subgroupElect(); subgroupAll(a > -0.9); subgroupAny(a > 0.9); subgroupAllEqual(u % 9u != 0u)
    subgroupBroadcastFirst(u); subgroupBallot(a > 0.0).x; subgroupInverseBallot(uvec4(0x5Au))
    subgroupBallotBitExtract(uvec4(u), 2u); subgroupBallotBitCount(subgroupBallot(a > 0.0))
    subgroupBallotInclusiveBitCount(subgroupBallot(a > 0.0)); gl_SubgroupLtMask.x
    subgroupBallotExclusiveBitCount(subgroupBallot(a > 0.0)); gl_SubgroupEqMask.x
    subgroupBallotFindLSB(subgroupBallot(true)); subgroupBallotFindMSB(subgroupBallot(true))
    subgroupAdd(u); subgroupMul(u | 1u); subgroupMin(u); subgroupMin(k); subgroupMax(u)
    subgroupMax(k); subgroupAnd(u); subgroupOr(u); subgroupXor(u); subgroupXor(a > 0.0)
    floatBitsToInt(subgroupMin(v).y); floatBitsToInt(subgroupMax(a)); subgroupInclusiveAdd(u)
    subgroupExclusiveAdd(u); subgroupExclusiveMin(k); subgroupInclusiveMax(u)
"""
SHUFFLE_EXPRESSIONS = """
    subgroupBroadcast(u, 1u); subgroupShuffle(u, u % 4u); subgroupShuffleXor(u, 3u)
    mix(0u, subgroupShuffleUp(u, 1u), gl_SubgroupInvocationID > 0u)
    mix(0u, subgroupShuffleDown(u, 1u), gl_SubgroupInvocationID < 3u)
    subgroupQuadBroadcast(u, 2u); subgroupQuadSwapHorizontal(u); subgroupQuadSwapVertical(u)
    subgroupQuadSwapDiagonal(u)
"""
HEADER = """
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_ballot : require
#extension GL_KHR_shader_subgroup_quad : require
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_KHR_shader_subgroup_shuffle_relative : require
#extension GL_KHR_shader_subgroup_vote : require
struct Cells { int least, most; uint sum, low, high, all_of, any_of, odd; };
shared Cells cells;
uint shared_sum() { return uint(cells.least + 3 * cells.most) + cells.sum + 5u * cells.low; }
uint shared_bits() { return cells.high + 3u * cells.all_of + 5u * cells.any_of + 7u * cells.odd; }
"""
OPERANDS = """
    float a = x_load(i), b = x_load(i + 64u), c = x_load(i + 128u), t;
    vec3 v = vec3(a, b, c), w = vec3(c, -a, 0.5);
    mat3 m = mat3(4.0) + mat3(v, w, v * w);
    int k = bits_load_int(i), n = bits_load_int(i + 64u), e, f;
    uint u = uint(bits_load_int(i + 128u)), p, q;
    if (i == 0u) cells = Cells(0, 0, 0u, ~0u, 0u, ~0u, 0u, 0u);
    barrier();
    atomicMin(cells.least, k); atomicMax(cells.most, k); atomicAdd(cells.sum, u);
    atomicMin(cells.low, u); atomicMax(cells.high, u); atomicXor(cells.odd, u);
    atomicAnd(cells.all_of, ~(1u << i % 20u)); atomicOr(cells.any_of, 1u << i % 24u);
    barrier();
"""


def on_driver_and_emulated(engine, listing, dtype, condition="true"):
    """Return the expressions, and the values of each on the engine and on its emulation."""
    expressions = [part.strip() for part in listing.strip().replace("\n", ";").split(";")]
    store = "y_store" if dtype == "float32" else "y_store_int"
    rows = [f"{store}({64 * row}u + i, {text});" for row, text in enumerate(expressions)]
    zeros = f"for (uint row = 0u; row < {len(rows)}u; row++) y_store(64u * row + i, 0.0);"
    op = lp.define_op(
        "expressions",
        inputs=["x", "bits"],
        shape=lambda x, bits: lp.Spec((len(rows), 64), dtype),
        reference=lambda x, bits: pytest.fail("the driver is the reference"),
        invocations=lambda x, bits: 64,
        group_size=64,
        header=HEADER,
        body="\n".join([OPERANDS, zeros, f"if ({condition}) {{", *rows, "}"]),
    )
    random = np.random.default_rng(2)
    arrays = random.uniform(-1, 1, 192), random.integers(-(2**31), 2**31, 192, np.int32)
    with lp.Engine(cards.emulate(engine.device)) as emulated:
        results = [op(*map(each.matrix, arrays)).numpy() for each in (engine, emulated)]
    return zip(expressions, *results, strict=True)


def test_glsls_functions_of_floats_agree_with_the_drivers(one_engine):
    # Vulkan lets a driver's sine be off by 2^-11, and its inverse functions by 4,096 units.
    for text, driver, ours in on_driver_and_emulated(one_engine, FLOAT_EXPRESSIONS, "float32"):
        assert_allclose(ours, driver, rtol=2**-11, atol=2**-11, err_msg=text)


def test_glsls_functions_of_integers_agree_with_the_drivers(one_engine):
    for text, driver, ours in on_driver_and_emulated(one_engine, INTEGER_EXPRESSIONS, "int32"):
        assert_array_equal(ours, driver, err_msg=text)


@pytest.mark.parametrize(
    ("listing", "active"),
    [(SUBGROUP_EXPRESSIONS, "i % 5u != 0u"), (SHUFFLE_EXPRESSIONS, "true")],
    ids=["votes and sums of some lanes", "shuffles"],
)
def test_subgroup_functions_agree_with_the_drivers(one_engine, listing, active):
    for text, driver, ours in on_driver_and_emulated(one_engine, listing, "int32", active):
        assert_array_equal(ours, driver, err_msg=text)
