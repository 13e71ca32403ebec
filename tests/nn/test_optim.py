"""The optimisers against PyTorch's, eagerly and in a captured step."""

import copy

import numpy as np
import pytest
import torch

import lapilli as lp
from lapilli import nn, ops

SETTINGS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True, "maximize": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.02, "betas": (0.8, 0.5), "eps": 1e-3, "amsgrad": True}),
]


def twins(engine, dtype="float32"):
    torch.manual_seed(0)
    theirs = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.GELU(), torch.nn.Linear(7, 3))
    ours = nn.Sequential(nn.Linear(5, 7), nn.GELU(), nn.Linear(7, 3)).to(engine, dtype)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def batches(count):
    random = np.random.default_rng(1)
    return [random.normal(size=(6, 5)).astype("float32") for _ in range(count)]


def loss_of(model, x):
    return (model(x) ** 2).mean()


def assert_same(ours, theirs):
    for name, value in theirs.state_dict().items():
        np.testing.assert_allclose(ours.state_dict()[name].numpy(), value, rtol=2e-5, atol=1e-6)


@pytest.mark.thorough(binding="kompute")
@pytest.mark.parametrize(("kind", "settings"), SETTINGS)
def test_a_captured_step_follows_pytorch_while_the_rate_changes(engine, kind, settings):
    ours, theirs = twins(engine)
    optimizer = getattr(lp.optim, kind)(ours, **settings)
    reference = getattr(torch.optim, kind)(theirs.parameters(), **settings)
    recordings = []

    @lp.capture
    def step(x):
        recordings.append(1)
        grads, norm = lp.optim.clip_grad_norm(lp.grad(loss_of)(ours, x), 0.1)
        optimizer.step(grads)
        return norm

    for x in batches(6):
        norm = step(engine.matrix(x))
        reference.zero_grad()
        loss_of(theirs, torch.tensor(x)).backward()
        wanted = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
        reference.step()
        assert norm.item() == pytest.approx(wanted.item(), rel=1e-5)
        optimizer.lr *= 0.8
        reference.param_groups[0]["lr"] *= 0.8
    assert_same(ours, theirs)
    assert len(recordings) == 1


def test_a_step_is_one_dispatch_for_each_parameter_and_one_for_the_count(one_engine):
    ours, _ = twins(one_engine)
    optimizer = lp.optim.AdamW(ours)
    grads = lp.grad(loss_of)(ours, one_engine.matrix(batches(1)[0]))
    with one_engine.record() as trace:
        optimizer.step(grads)
    assert sum(len(op.dispatches) for op in trace.ops) == len(grads) + 1
    assert trace.check().ok


def test_a_parameter_without_a_gradient_keeps_its_own_count(one_engine):
    ours, theirs = twins(one_engine)
    optimizer, reference = lp.optim.AdamW(ours, 0.1), torch.optim.AdamW(theirs.parameters(), 0.1)
    for index, x in enumerate(batches(4)):
        ours[0].freeze(index < 2)
        theirs[0].requires_grad_(index >= 2)
        optimizer.step(lp.grad(loss_of)(ours, one_engine.matrix(x)))
        reference.zero_grad()
        loss_of(theirs, torch.tensor(x)).backward()
        reference.step()
    assert_same(ours, theirs)


def test_a_rate_that_the_captured_function_changes_counts_in_each_replay(one_engine):
    weights = {"w": [one_engine.zeros((2, 3)).T]}
    optimizer = lp.optim.SGD(weights, lr=1.0)

    @lp.capture
    def step():
        optimizer.step({"w": [ops.ones_like(weights["w"][0])]})
        optimizer.lr *= 0.5

    for _ in range(3):
        step()
    assert optimizer.lr == 0.125
    assert (weights["w"][0].numpy() == -1.75).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_steps_below_a_16_bit_weights_spacing_add_up(one_engine, dtype):
    weight = one_engine.ones(5, dtype)
    optimizer = lp.optim.SGD(weight, lr=2.0**-13)
    for _ in range(64):
        optimizer.step(ops.ones_like(weight))
    assert (weight.numpy() == 1 - 2.0**-7).all()
    assert {matrix.dtype for matrix in optimizer.state_dict().values()} == {lp.float32}
    weight[:2] = 3  # as load_state_dict would
    optimizer.step(ops.zeros_like(weight))
    assert weight.tolist() == [3, 3] + [1 - 2.0**-7] * 3


def test_a_saved_state_resumes_to_the_same_bits(one_engine, tmp_path):
    def train(model, optimizer, data):
        for x in data:
            optimizer.step(lp.grad(loss_of)(model, one_engine.matrix(x, "bfloat16")))

    (first, _), (second, _) = twins(one_engine, "bfloat16"), twins(one_engine, "bfloat16")
    optimizer, resumed = lp.optim.AdamW(first, lr=3e-3), lp.optim.AdamW(second)
    train(first, optimizer, batches(2))
    lp.save(tmp_path / "state", optimizer.state_dict())
    second.load_state_dict(first.state_dict())
    saved = lp.load(tmp_path / "state", engine=one_engine)
    kinds = ["step", "exp_avg", "exp_avg_sq", "float32"]  # users' files have these names
    assert set(saved) == {
        "lr",
        *(f"{name}.{kind}" for name in first.state_dict() for kind in kinds),
    }
    resumed.load_state_dict(saved)
    assert resumed.lr == 3e-3
    train(first, optimizer, batches(3))
    train(second, resumed, batches(3))
    for name, matrix in optimizer.state_dict().items():
        assert np.array_equal(matrix.numpy(), resumed.state_dict()[name].numpy())


def test_a_weight_that_is_tied_by_its_transpose_takes_one_step(one_engine):
    model = nn.Module()
    model.weight = one_engine.ones((2, 3))
    model.head = model.weight.T
    optimizer = lp.optim.SGD(model, lr=1.0)
    optimizer.step(lp.grad(lambda m: m.weight.sum() + 2 * m.head.sum())(model))
    assert (model.head.numpy() == -2).all()


@pytest.mark.parametrize("norm_type", [1, float("inf")])
def test_other_norms_clip_as_in_pytorch(one_engine, norm_type):
    tensors = [torch.nn.Parameter(torch.tensor(x)) for x in batches(2)]
    for tensor in tensors:
        tensor.grad = tensor.detach().clone()
    grads, norm = lp.optim.clip_grad_norm(list(map(one_engine.matrix, batches(2))), 1, norm_type)
    wanted = torch.nn.utils.clip_grad_norm_(tensors, 1, norm_type)
    assert norm.item() == pytest.approx(wanted.item(), rel=1e-5)
    np.testing.assert_allclose(grads[1].numpy(), tensors[1].grad, rtol=1e-5)


def test_mistakes_are_named_and_change_nothing(one_engine):
    ours, theirs = twins(one_engine)
    optimizer = lp.optim.AdamW(ours)
    grads = lp.grad(loss_of)(ours, one_engine.matrix(batches(1)[0]))
    state = optimizer.state_dict()
    for mistake, message in [
        (lambda: lp.optim.SGD(ours.parameters()), "pass the module itself"),
        (lambda: lp.optim.SGD(ours, lr=-1), "lr must be"),
        (lambda: lp.optim.SGD(ours, nesterov=True), "needs a momentum"),
        (lambda: lp.optim.AdamW(ours, betas=(0.9, 1)), "below 1"),
        (lambda: lp.optim.AdamW(nn.Linear(1, 1, device=one_engine).freeze()), "no trainable"),
        (lambda: optimizer.step(grads | {"3.bias": grads["2.bias"]}), "'3.bias'"),
        (lambda: optimizer.step(grads | {"2.bias": grads["0.bias"]}), r"float32\[3\]"),
        (lambda: lp.optim.SGD([{"params": [], "lr": 1}]), "no parameter groups"),
        (lambda: optimizer.step(ours), "not the module"),
        (lambda: optimizer.load_state_dict({"lr": 1}), "lacks '0.weight.step'"),
        (lambda: optimizer.load_state_dict(state | {"2.bias.exp_avg": [1.0]}), r"needs \[3\]"),
        (lp.capture(lambda: lp.optim.SGD(ours)), "outside the captured function"),
    ]:
        with pytest.raises(lp.LapilliError, match=message):
            mistake()
    with pytest.raises(AttributeError, match=r"optimizer\.lr"):
        _ = optimizer.param_groups
    with pytest.raises(AttributeError):
        optimizer.weight_decay = 0
    assert_same(ours, theirs)
    assert state["0.weight.step"].item() == 0


@pytest.mark.parametrize("as_one_argument", [True, False])
def test_a_weight_that_two_modules_share_takes_one_step(one_engine, as_one_argument):
    first, second = nn.Module(), nn.Module()
    first.weight = second.weight = one_engine.ones(2)
    optimizer = lp.optim.SGD((first, second), lr=1.0)

    def loss(*modules):
        return first.weight.sum() + 2 * second.weight.sum()

    if as_one_argument:
        grads = lp.grad(loss)((first, second))
        assert lp.optim.clip_grad_norm(grads, 9, 1)[1].item() == 6
    else:
        grads = lp.grad(loss, (0, 1))(first, second)
    optimizer.step(grads)
    assert first.weight.tolist() == [-2, -2]


def test_a_deep_copy_of_a_model_and_its_optimizer_trains_alike(one_engine):
    model, x = twins(one_engine)[0], one_engine.matrix(batches(1)[0])
    pair = model, lp.optim.AdamW(model)
    twin = copy.deepcopy(pair)
    for each, optimizer in (pair, twin):
        optimizer.lr = 0.1
        optimizer.step(lp.grad(loss_of)(each, x))
    assert twin[0][0].weight.tolist() == model[0].weight.tolist()


def test_a_captured_step_follows_a_matrix_that_is_put_into_its_dict(one_engine):
    weights = {"w": one_engine.zeros(())}
    optimizer = lp.optim.SGD(weights, lr=1.0)
    step = lp.capture(lambda grad: optimizer.step({"w": grad}))
    step(one_engine.ones(()))
    weights["w"] = one_engine.full((), 5.0)
    step(one_engine.ones(()))
    assert weights["w"].item() == 4
