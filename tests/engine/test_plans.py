"""`Engine.plan`, and running in the caller's memory."""

import numpy as np
import pytest

import lapilli as lp
from lapilli import Spec, ops
from lapilli.conformance import runner
from lapilli.conformance.table import all_cases
from lapilli.engine.call import layouts
from lapilli.engine.plan import PREFERENCES

OPTIONAL = {"SUBGROUP_ARITHMETIC", "SUBGROUP_SHUFFLE", "STORAGE16", "WIDE_ACCESS"}
LONG = 300_000  # every device splits a sum of this length, and so needs a workspace


# A plan's outputs are its own, so an op that updates a matrix has none.
PLANNED = [case for case in all_cases() if not runner.request_of(None, case).op.updates]


def planned(engine, case, **options):
    arguments, keywords = case.fill(lambda wanted, _: Spec(wanted.shape, wanted.dtype))
    return engine.plan(case.call, *arguments, **keywords, **options)


def test_every_case_is_planned_under_each_preference_with_no_buffer(one_engine):
    before = one_engine.memory().live_bytes
    for case in PLANNED:
        fastest, portable, least = (planned(one_engine, case, prefer=p) for p in PREFERENCES)
        assert fastest.outputs == portable.outputs == least.outputs, case
        assert least.workspace_size <= fastest.workspace_size, case
        assert one_engine.memory().live_bytes <= before, case
        for step in portable._lower(layouts(portable._request.inputs)).dispatches:
            assert not OPTIONAL & dict(step.variant.defines).keys(), case
            assert not step.subgroup_size, case


def test_the_workspace_of_every_case_does_for_inputs_at_any_offset(one_engine):
    for case in PLANNED:
        # `plan` takes no QuantizedMatrix. Only capture and the scheduler can call the others.
        inner = ("fused_projections", "fused_linears", "paged_attention")
        if any(name in str(case) for name in ("quantize", *inner)):
            continue
        plan = planned(one_engine, case)
        shifted = [view and view._replace(offset=1) for view in layouts(plan._request.inputs)]
        outputs = [view and view._replace(offset=1) for view in plan._lower(shifted).outputs]
        recipe = plan._lower(shifted, outputs=outputs, choices=plan._choices, workspace=0)
        assert recipe.scratch_bytes <= max(0, plan.workspace_size - 16), case


def test_planning_any_op_past_32_bits_is_refused(one_engine):
    huge = Spec((2**22, 2**11))
    for op, arguments in [
        (ops.relu, [huge]),
        (ops.sum, [huge]),
        (ops.softmax, [huge]),
        (ops.layer_norm, [huge]),
        (ops.linear, [huge, Spec((1, 2**11))]),
        (ops.linear, [Spec((2**22, 1)), Spec((2**11, 1))]),
        (ops.embedding, [Spec(1, "int32"), huge]),
        (ops.concat, [[huge]]),
    ]:
        with pytest.raises(lp.LimitError, match=f"{op.__name__}: .*32 bits"):
            one_engine.plan(op, *arguments)


def test_a_plan_describes_itself(one_engine):
    specs = Spec((8, 64, 100), "float16"), Spec((64,)), Spec((64,))
    plan = one_engine.plan(ops.instance_norm_with_stats, *specs, eps=1e-5)
    assert plan.outputs == (specs[0], Spec((8, 64)), Spec((8, 64)))
    assert (plan.precision.accumulator, plan.precision.deterministic) == (np.float32, True)
    assert "2^-24" in plan.precision.error_bound
    assert plan.sku.startswith("instance_norm_with_stats.v1:")
    assert plan.sku == one_engine.plan(ops.instance_norm_with_stats, *specs, eps=1e-3).sku
    assert plan.sku != one_engine.plan(ops.instance_norm_with_stats, Spec((8, 64, 100))).sku
    assert not one_engine.plan(ops.dropout, Spec(4), 0.5).precision.deterministic
    assert one_engine.plan(ops.dropout, Spec(4), 0.5, seed=1).precision.deterministic


def test_a_plan_given_its_memory_allocates_none_and_stays_inside_it(engine, monkeypatch):
    plan = engine.plan(ops.sum, Spec((2, LONG)), axis=1)
    assert plan.workspace_size > 0
    x, results = engine.matrix(np.ones((2, LONG))), engine.matrix([7.0] * 4)
    arena = engine.matrix(np.ones(plan.workspace_size + 64, bool))
    out, workspace = results[1:3], arena[33 : 33 + plan.workspace_size]
    with monkeypatch.context() as patch:
        patch.setattr(engine._runtime.pool, "lend", None)
        assert plan.run(x, out=out, workspace=workspace) is out
    assert results.numpy().tolist() == [7, LONG, LONG, 7]
    flags = arena.numpy().view(np.uint8)
    assert {*flags[:33], *flags[33 + plan.workspace_size :]} == {1}
    assert set(flags) != {1}
    assert plan.run(x).numpy().tolist() == [LONG, LONG]


def test_masked_outputs_are_none_and_absent_ones_are_allocated(one_engine):
    specs = Spec((4, 8)), Spec((4, 8)), Spec((4, 4))
    plan = one_engine.plan(ops.linear_backward, *specs, output_mask=(True, False, True))
    assert plan.outputs == (Spec((4, 8)), None, Spec(4))
    inputs, given = [one_engine.matrix(np.ones(spec.shape)) for spec in specs], one_engine.empty(4)
    dx, dweight, dbias = plan.run(*inputs, out=(None, None, given))
    assert (dweight, dbias is given) == (None, True)
    assert {*dx.numpy().flat, *dbias.numpy()} == {4}
    with pytest.raises(lp.ArgumentError, match="output 1 is masked out"):
        plan.run(*inputs, out=(None, dx, None))


def test_an_elementwise_plan_runs_in_place_and_in_a_captured_function(one_engine):
    plan, x = one_engine.plan(ops.relu, Spec(4)), one_engine.matrix([-1.0, 2, -3, 4])
    assert lp.capture(lambda x: plan.run(x))(x).numpy().tolist() == [0, 2, 0, 4]
    plan.run(x, out=x)
    assert x.numpy().tolist() == [0, 2, 0, 4]


def test_a_list_of_specs_is_run_on_a_list_of_matrices(one_engine):
    plan = one_engine.plan(ops.concat, [Spec(1), Spec(2)])
    parts = [one_engine.matrix([1.0]), one_engine.matrix([2.0, 3.0])]
    assert plan.run(parts).numpy().tolist() == [1, 2, 3]


BAD_RUNS = [
    (lambda p, e, x: p.run(), lp.ArgumentError, "got 0 inputs"),
    (lambda p, e, x: p.run(x[1:]), lp.ShapeError, r"input 0 is float32\[1, 300000\]"),
    (lambda p, e, x: p.run(e.empty(x.shape, "int32")), lp.DTypeError, "input 0 is int32"),
    (lambda p, e, x: p.run(x[:, ::-1]), lp.ShapeError, "strided view"),
    (lambda p, e, x: p.run(np.ones(2)), lp.DTypeError, "must be a Matrix"),
    (lambda p, e, x: p.run(x, out=e.empty(3)), lp.ShapeError, r"output 0 is float32\[3\]"),
    (lambda p, e, x: p.run(x, out=(None, None)), lp.ArgumentError, "out has 2 entries"),
    (lambda p, e, x: p.run(x, out=x[0, :2]), lp.ArgumentError, "output 0 overlaps input 0"),
    (lambda p, e, x: p.run(x, workspace=x[1]), lp.ArgumentError, "workspace overlaps input 0"),
    (
        lambda p, e, x: p.run(x, out=(w := e.empty(LONG))[:2], workspace=w),
        lp.ArgumentError,
        "workspace overlaps output 0",
    ),
    (
        lambda p, e, x: p.run(x, workspace=e.empty(p.workspace_size - 1, "bool")),
        lp.ShapeError,
        "the plan needs",
    ),
]


@pytest.mark.parametrize(("use", "error", "message"), BAD_RUNS, ids=[r[2] for r in BAD_RUNS])
def test_a_run_that_does_not_fit_its_plan_is_refused(one_engine, use, error, message):
    plan = one_engine.plan(ops.sum, Spec((2, LONG)), axis=1)
    one_engine.synchronize()
    with pytest.raises(error, match=f"sum: .*{message}"):
        use(plan, one_engine, one_engine.empty((2, LONG)))
    assert one_engine._runtime.queue.idle


def test_a_shifted_overlap_and_another_engine_are_refused(one_engine):
    plan, x = one_engine.plan(ops.relu, Spec(4)), one_engine.empty(5)
    with pytest.raises(lp.ArgumentError, match="overlaps"):
        plan.run(x[:4], out=x[1:])
    with lp.Engine(binding="direct") as other, pytest.raises(lp.EngineMismatchError):
        plan.run(other.empty(4))


def test_bad_requests_for_a_plan_are_refused(one_engine):
    for op, arguments, options, error, message in [
        (ops.relu, [Spec(1)], {"prefer": "best"}, lp.ArgumentError, "least-memory"),
        ("relu", [Spec(1)], {}, lp.DTypeError, "expected an op"),
        (ops.relu, [one_engine.empty(1)], {}, lp.DTypeError, "expected a Spec"),
        (lambda x: x + 1 + 1, [Spec(1)], {}, lp.ArgumentError, "not a single op"),
        (lambda x: ops.relu(x.T), [Spec((2, 2))], {}, lp.ArgumentError, "a part .* another order"),
        (lambda x: ops.relu(x[1:]), [Spec(2)], {}, lp.ArgumentError, "a part .* another order"),
        (lambda x: ops.relu(x[None])[0], [Spec(2)], {}, lp.ArgumentError, "a view of its result"),
        (ops.linear, [Spec((2, 3)), Spec((4, 5))], {}, lp.ShapeError, "linear: "),
    ]:
        with pytest.raises(error, match=message):
            one_engine.plan(op, *arguments, **options)
