"""A planted fault is reported, with its kind, its line and its invocations."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lapilli as lp
from lapilli import ops
from lapilli.engine.bindings.emulated import cards, races
from lapilli.engine.lowering.kernel import Kernel
from lapilli.ops.linear import cooperative
from tests import glslang
from tests.emulated.kernels import BODY_LINE, binding_of, launch
from tests.emulated.user_ops import define, mirror, racing_mirror

SHARED_RACE = "shared memory race between subgroups"
FAULTS = [
    ("y[i] = x[i + 1u];", "buffer read out of range"),
    ("y[i - 1u] = x[i];", "buffer write out of range"),
    ("s[l + 1985u] = 1.0;", "shared memory index out of range"),
    ("float a[4] = {1, 2, 3, 4}; y[i] = a[i % 5u];", "local index out of range"),
    ("s[l] = 1.0; barrier(); y[i] = s[l + 1u];", "read of unwritten shared memory"),
    ("atomicAdd(cells[0], 1u);", "read of unwritten shared memory"),
    ("s[l] = x[i]; y[i] = s[l ^ 1u];", "shared memory race inside a subgroup"),
    ("s[l] = x[i]; subgroupBarrier(); y[i] = s[l ^ 32u];", SHARED_RACE),
    ("s[l] = x[i]; barrier(); y[i] = s[l ^ 32u]; s[l] = 0.0;", SHARED_RACE),
    ("s[l] = x[i]; if (i < 192u) barrier(); y[i] = s[l ^ 32u];", SHARED_RACE),
    ("s[l] = x[i]; memoryBarrierShared(); y[i] = s[l ^ 32u];", SHARED_RACE),
    (
        "cells[l] = 0u; barrier(); if (l % 32u == 0u) atomicAdd(cells[0], 1u);"
        " if (l == 0u) y[i] = float(cells[0]);",
        SHARED_RACE,
    ),
    ("y[l] = x[i];", "buffer race between workgroups"),
    ("y[i] = x[i]; barrier(); s[l] = y[i ^ 32u];", "buffer race between subgroups"),
    (
        "y[i] = x[i]; memoryBarrierBuffer(); barrier(); s[l] = y[i ^ 64u];",
        "buffer race between workgroups",
    ),
    ("if (l < 40u) barrier();", "divergent barrier"),
    ("if (i == 70u) return; barrier();", "divergent barrier"),
    ("if (l % 2u == 0u) y[i] = subgroupShuffleXor(x[i], 1u);", "shuffle from an inactive lane"),
    ("A a; coopMatLoad(a, x, 2, 8, ROWS);", "misaligned cooperative load"),
    ("coopMatStore(C(1.0), s, gl_SubgroupID * 512u, 17, ROWS);", "misaligned cooperative store"),
    ("A a; if (l < 7u) coopMatLoad(a, x, 0, 8, ROWS);", "divergent cooperative matrix operation"),
    ("A a; coopMatLoad(a, x, 4u * (l % 2u), 8, ROWS);", "divergent cooperative matrix operation"),
    (
        "C c = C(1.0); uint at = gl_SubgroupID * 256u; coopMatStore(c, s, at, 16, ROWS);"
        " coopMatLoad(c, s, at, 16, ROWS);",
        "shared memory race inside a subgroup",
    ),
    ("y[i] = subgroupClusteredAdd(x[i], 64u);", "cluster larger than the subgroup"),
    ("y[i] = float(7u / l);", "division by zero"),
    ("y[i] = float(1u << l);", "undefined shift"),
]


def hazards_of(body, **options):
    with pytest.raises(lp.CheckError) as raised:
        launch(body, **options)
    return raised.value.hazards


@pytest.mark.parametrize(("body", "kind"), FAULTS)
def test_a_planted_fault_is_reported_at_its_line(body, kind):
    assert (kind, BODY_LINE) in [(hazard.kind, hazard.lines[0]) for hazard in hazards_of(body)]


def test_a_matrix_shape_that_the_card_lacks_is_reported():
    body = "C c = coopMatMulAdd(A(1.0), B(1.0), C(1.0)); y[i] = c[0];"
    (hazard,) = hazards_of(body, binding=binding_of("intel-arc-b"))
    assert "(16, 16, 16); the card has [(8, 16, 16)]" in str(hazard)


def test_a_race_names_both_invocations_and_both_lines():
    body = "s[l] = 0.0; barrier();\nif (i == 133u) s[9] = 1.0;\nif (i == 170u) y[i] = s[9];"
    (hazard,) = hazards_of(body)
    assert [(e.lines, e.workgroup, e.invocation, e.action) for e in hazard.events] == [
        (("test.comp:3",), 2, 42, "reads s"),
        (("test.comp:2",), 2, 5, "writes the same bytes"),
    ]


def test_a_race_is_still_found_after_a_long_loops_log_was_merged(monkeypatch):
    monkeypatch.setattr(races, "_COMPACT_FROM", 1000)
    loop = "s[l] = 0.0; barrier(); if (l == 3u) y[i] = s[40]; for (int j = 0; j < 50; j++) y[i]++;"
    reads = "float t = 0.0; for (int j = 0; j < 50; j++) t += s[l];"
    assert launch(f"{loop} {reads}").max() == 50
    (hazard,) = hazards_of(f"{loop} {reads} s[l] = t;")
    assert {event.invocation for event in hazard.events} == {3, 40}


def test_a_stray_write_changes_no_element():
    binding = binding_of()
    with binding.collecting_hazards() as hazards:
        y = launch("y[i + 128u] = 1.0;", binding=binding)
    assert [hazard.kind for hazard in hazards] == ["buffer write out of range"]
    assert_array_equal(y, np.arange(256) >= 128)


def test_a_custom_ops_race_is_raised_by_its_call_with_the_users_own_lines(emulated):
    engine = emulated("amd-rdna3")
    x = engine.matrix(np.arange(128.0))
    with pytest.raises(lp.CheckError) as raised:
        racing_mirror(x)
    assert str(raised.value).splitlines() == [
        "racing_mirror: shared memory race between subgroups in the kernel racing_mirror",
        "  body:3: invocation 0 of workgroup 0 reads tile",
        "      y_store(i, tile[127u - LANE]);",
        "  body:2: invocation 127 of workgroup 0 writes the same bytes",
        "      tile[LANE] = x_load(i);",
        "Found on emulated:amd-rdna3.",
    ]
    assert pickle.loads(pickle.dumps(raised.value)).hazards == raised.value.hazards
    assert_array_equal(mirror(x).numpy(), np.arange(128.0)[::-1])


def test_a_hazard_inside_lapillis_helpers_is_put_at_the_users_call(emulated):
    op = lp.define_op(
        "all_to_one",
        inputs=["x"],
        reference=lambda x: x,
        header="void keep(float v) { y_store(0, v); }",
        body="float v = x_load(i);\nkeep(v);",
    )
    with pytest.raises(lp.CheckError, match="buffer race") as raised:
        op(emulated("apple").matrix(np.ones(8)))
    assert raised.value.hazards[0].events[0].lines == ("header:1", "body:2")


@pytest.mark.parametrize("dtype", ["bool", "float16"])
def test_stores_that_share_a_word_race_only_if_they_share_an_element(dtype):
    card = cards.named("emulated:amd-rdna3")
    assert "storage16" in card.features
    x = np.arange(7) % 3 == 0
    with lp.Engine(card.without(["storage16"])) as engine:
        copy = define("keep", "y_store(i, x_load(i));")
        assert_array_equal(copy(engine.matrix(x, dtype)).numpy(), x)
        with pytest.raises(lp.CheckError, match=r"buffer race .*\n  body:1: .* writes y"):
            define("halve", "y_store(i / 2u, x_load(i));")(engine.matrix(x, dtype))


def test_a_captured_program_names_the_op_at_each_call(emulated):
    engine = emulated("nvidia-ampere")
    program = lp.capture(lambda x: ops.relu(racing_mirror(x + 1)))
    x = engine.matrix(np.arange(128.0))
    for _ in range(3):
        with pytest.raises(lp.CheckError, match=r"racing_mirror: shared memory race"):
            program(x)
    assert_array_equal((x + 1).numpy(), np.arange(1, 129))


def test_a_recorded_hazard_leaves_a_trace_with_its_op(emulated):
    engine = emulated("nvidia-ampere")
    x = engine.matrix(np.arange(128.0))
    with engine.record() as trace:
        with pytest.raises(lp.CheckError):
            racing_mirror(x)
        mirror(x)
    assert [op.contract.name for op in trace.ops] == ["racing_mirror", "mirror"]
    assert [op.index for op in trace.check().passed] == [1]


def test_a_read_past_a_matrix_is_reported_though_its_pooled_buffer_goes_on(monkeypatch):
    """The fault leaves the values right."""
    glslang.skip_if_any({"cooperative_matrix"} & set(glslang.missing_features()))
    clamp, source = "a_row_start(min(row, push.m - a_rows))", cooperative.COOPERATIVE.text
    assert clamp in source
    source = source.replace(clamp, "row * push.a_row")
    monkeypatch.setattr(cooperative, "COOPERATIVE", Kernel("planted", source=source))
    with lp.Engine("emulated:nvidia-ampere") as engine:
        x = engine.matrix(np.ones((63, 96)), "float16")  # its buffer has room for 64 rows
        with pytest.raises(lp.CheckError, match="reads byte 12096 of a, which has 12096") as raised:
            ops.linear(x, x)
    assert any(line.startswith("linear/staging.glsl:") for line in raised.value.hazards[0].lines)
