"""`grad` and its relatives: their arguments, their memory, capture, traces and errors."""

import dataclasses
import sys

import numpy as np
import pytest

import lapilli as lp
from lapilli import nn, ops


def square_sum(x):
    return (x * x).sum()


def test_gradients_have_the_form_of_their_arguments(one_engine):
    @dataclasses.dataclass
    class Pair:
        first: lp.Matrix
        second: None

    x, layer = one_engine.matrix([1.0, 2.0]), nn.Linear(2, 1, device=one_engine)
    layer.register_buffer("offset", one_engine.ones(1))

    def function(tree, scale, number, *, shift):
        loss = square_sum(tree["pair"].first) * scale + tree["layers"][0](x + shift).sum() * number
        return loss, {"note": "kept"}

    tree = {"pair": Pair(x, None), "layers": [layer], "unused": (x.astype("float16"),)}
    (grads, by_number), aux = lp.grad(function, (0, -1), has_aux=True)(tree, 3, 2.0, shift=1)
    assert aux == {"note": "kept"}
    assert grads["pair"].first.tolist() == [6, 12]
    assert {k: v.tolist() for k, v in grads["layers"][0].items()} == {
        "weight": [[4, 6]],
        "bias": [2],
    }
    assert (grads["unused"][0].tolist(), grads["unused"][0].dtype) == ([0, 0], lp.float16)
    assert by_number.item() == pytest.approx(layer(x + 1).item())


def test_other_uses_of_an_arguments_memory_are_constants(one_engine):
    x = one_engine.matrix([1.0, 2.0])
    assert lp.grad(lambda a: (a * x).sum())(x).tolist() == [1, 2]
    first, second = lp.grad(lambda a, b: (a * a * b).sum(), (0, 1))(x, x)
    assert (first.tolist(), second.tolist()) == ([2, 8], [1, 4])


def test_no_two_gradients_share_memory(one_engine):
    x, cotangent = one_engine.ones(3), one_engine.ones(3)
    _, pullback = lp.vjp(lambda a, b: a + b, x, x)
    first, second = pullback(cotangent)
    first += 1
    assert (second.tolist(), cotangent.tolist()) == ([1] * 3, [1] * 3)
    assert pullback(np.full(3, 5))[0].tolist() == [5] * 3


def test_a_write_to_an_argument_reaches_the_caller(one_engine):
    def function(x):
        x[0] *= 3
        return square_sum(x)

    x = one_engine.ones(2)
    assert (lp.grad(function)(x).tolist(), x.tolist()) == ([18, 2], [3, 1])


def test_a_function_may_read_values_outside_capture(one_engine):
    def function(x):
        while x.sum() < 10:
            x = x * 2
        return x[x > 5].sum()

    assert lp.grad(function)(one_engine.matrix([1.0, 2.0])).tolist() == [0, 4]
    with pytest.raises(lp.CaptureError, match="reads a value"):
        lp.capture(lp.grad(function))(one_engine.ones(2))


def test_numpy_may_take_the_constants_of_a_differentiated_function(one_engine, tmp_path):
    scale = one_engine.matrix([3.0, 4.0])

    def function(x):
        lp.save(tmp_path / "x.safetensors", {"x": x})
        factor = np.linalg.norm(scale) * np.max(x.numpy()) * np.min(lp.stop_gradient(x))
        return x.sum() * (factor * np.sum(x > 0) * np.shape(x)[0])

    assert lp.grad(function)(one_engine.matrix([2.0, 3.0])).tolist() == [120, 120]


@pytest.mark.parametrize("captures_first", [False, True])
def test_grad_and_capture_record_once_in_either_order_and_see_rebound_names(
    one_engine, captures_first
):
    calls, scale = [], one_engine.full((), 2.0)

    def function(x):
        calls.append(1)
        return square_sum(x) * scale

    gradient = lp.grad(lp.capture(function)) if captures_first else lp.capture(lp.grad(function))
    assert [gradient(one_engine.full((), float(n))).item() for n in (1, 2, 3)] == [4, 8, 12]
    assert len(calls) == 1
    scale = one_engine.full((), 5.0)
    assert gradient(one_engine.ones(())).item() == 10


@pytest.mark.parametrize("inner", [lambda f: f, lp.checkpoint])
@pytest.mark.parametrize("way", ["eager", "captured", "traced"])
def test_dropout_and_its_gradient_share_each_calls_new_mask(one_engine, way, inner):
    def function(x):
        y = inner(lambda a: ops.dropout(a, 0.5) * a)(x)
        return y.sum(), y

    gradient, x, masks = lp.grad(function, has_aux=True), one_engine.ones(64), set()
    gradient = gradient if way == "eager" else lp.capture(gradient)
    for _ in range(3):
        if way == "traced":
            with one_engine.record():
                grad, y = gradient(x)
        else:
            grad, y = gradient(x)
        assert grad.tolist() == (2 * y).tolist()
        masks.add(tuple(y.tolist()))
    assert len(masks) == 3


def test_a_checkpoint_moves_running_statistics_once(one_engine):
    x = one_engine.matrix(np.random.default_rng(0).normal(size=(4, 2, 3, 3)))
    plain, checked = (nn.BatchNorm2d(2, device=one_engine) for _ in range(2))
    wanted = lp.grad(lambda m: ops.exp(m(x)).sum())(plain)
    found = lp.grad(lambda m: ops.exp(lp.checkpoint(m)(x)).sum())(checked)
    for name, value in (wanted | plain.state_dict()).items():
        assert np.array_equal(value.numpy(), (found | checked.state_dict())[name].numpy())


def test_only_what_rules_read_is_kept_and_a_checkpoint_keeps_its_inputs(one_engine):
    x = one_engine.ones(2**14)

    def kept(function):
        before = one_engine.memory().live_bytes
        result, pullback = lp.vjp(function, x)
        return (one_engine.memory().live_bytes - before) // x.nbytes, pullback(result)[0].numpy()

    def block(a):
        for _ in range(4):
            a = ops.tanh(a * 2 + 1)
        return a

    (plain, wanted), (checked, found) = kept(block), kept(lp.checkpoint(block))
    assert (plain, checked) == (5, 2)  # the copy of x, and each tanh's result or only the last
    assert np.array_equal(found, wanted)


def test_a_gradient_follows_a_matrix_to_another_engine(one_engine, emulated):
    other, x = emulated("amd-rdna3"), one_engine.matrix([1.0, 2.0])
    assert lp.grad(lambda a: square_sum(a.to(other)))(x).tolist() == [2, 4]


def test_a_trace_blames_a_nan_gradient_on_the_forward_line(one_engine):
    class Length(nn.Module):
        def forward(self, x):
            self.line = sys._getframe().f_lineno + 1
            return ops.sqrt(x)

    model, x = nn.Sequential(nn.Tanh(), Length()), one_engine.matrix([0.0, 4.0])
    gradient = lp.grad(lambda a: (model(a) * 0).sum())
    for function in (gradient, lp.capture(gradient)):
        with one_engine.record() as trace, one_engine.scope("step"):
            function(x)
        report = trace.check()
        first = report.origins[0].op
        assert "the exact value" not in str(report)
        assert f"{__file__}:{model[1].line}" in str(report)
        assert "step/1" in [op.scope for op in (first, *first.parts)]


def test_mistakes_are_named_and_leave_the_engine_usable(one_engine):
    x, layer = one_engine.ones(2), nn.Linear(2, 2, device=one_engine)

    def after_a_write():
        y, pullback = lp.vjp(lambda m: m(m(x)), layer)
        layer.weight[...] = 0
        return pullback(y)

    for mistake, message in [
        (lambda: lp.grad(x), "expected a function"),
        (lambda: lp.grad(ops.exp)(x), r"one number, but has the shape \[2\]"),
        (lambda: lp.grad(lambda a: a.sum().item())(x), "not a float"),
        (lambda: lp.grad(lambda a: (a.sum(), a))(x), "has_aux=True"),
        (lambda: lp.grad(square_sum, has_aux=True)(x), "must return a pair"),
        (lambda: lp.grad(ops.argmax)(x), "must be floating"),
        (lambda: lp.grad(square_sum)(x.astype("int32")), "of type int32"),
        (lambda: lp.grad(square_sum, 1)(x), "argnums is 1"),
        (lambda: lp.grad(lambda a: one_engine.matrix([a, a]).sum())(x), "ops.stack"),
        (lambda: lp.grad(lambda a: one_engine.matrix([a[0], a[1]]).sum())(x), "ops.stack"),
        (lambda: lp.grad(lambda a: a.sum() + np.linalg.norm(a))(x), "lose its gradient"),
        (lambda: lp.grad(lambda a: a.sum() + np.mean(a * 2))(x), "lose its gradient"),
        (lambda: lp.grad(lambda a: (a * np.from_dlpack(a)).sum())(x), "lose its gradient"),
        (lambda: lp.vjp(ops.exp, x)[1](np.ones(3)), r"its gradient has \[3\]"),
        (lambda: lp.vjp(lambda a: {"y": a}, x)[1]({"z": x}), r"the keys \['y'\]"),
        (
            lambda: lp.grad(lambda _: layer(x).sum())(layer.trainable_parameters()),
            "pass the module",
        ),
        (lambda: lp.value_and_grad(layer, square_sum), "the function comes first"),
        (lambda: lp.stop_gradient(layer), "freeze"),
        (after_a_write, "written to after vjp returned"),
        (lp.capture(after_a_write), "written to after vjp returned"),
    ]:
        with pytest.raises(lp.LapilliError, match=message):
            mistake()
    assert lp.grad(square_sum)(x).tolist() == [2, 2]


def test_running_statistics_pass_on_no_gradient(one_engine):
    norm, x = nn.BatchNorm1d(1, device=one_engine), one_engine.matrix([[1.0], [3.0]])

    def function(a):
        norm.train()(a)
        return norm.eval()(x + 0).sum()

    assert lp.grad(function)(x * 2).tolist() == [[0], [0]]


def test_a_matrix_that_fills_a_padding_has_a_gradient(one_engine):
    x, fill = one_engine.ones(3), one_engine.full((), 2.0)
    loss = lp.value_and_grad(lambda value: square_sum(ops.pad(x, 1, constant_values=value)))
    assert [each.item() for each in loss(fill)] == [11, 8]


@pytest.mark.parametrize("wrap", [lp.checkpoint, lp.capture])
def test_a_wrapped_layer_is_not_overlooked(one_engine, wrap):
    model, layer = nn.Module(), nn.Linear(1, 1, device=one_engine)
    model.wrapped = wrap(layer)
    with pytest.raises(lp.DTypeError, match="wrapped wraps a Linear"):
        model.trainable_parameters()
    model.layer = layer
    assert list(model.trainable_parameters()) == ["layer.weight", "layer.bias"]
