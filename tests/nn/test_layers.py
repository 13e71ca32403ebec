"""Each layer against PyTorch's of the same name and arguments."""

import inspect

import numpy as np
import pytest
import torch

import lapilli as lp
from lapilli import nn

IMAGES = (2, 4, 7, 6)
CASES = [
    ("Linear", (6, 5), {}, (3, 6)),
    ("Linear", (6, 5, False), {}, (2, 3, 6)),
    ("Conv1d", (4, 6, 3, 2, (1,)), {"groups": 2}, (2, 4, 9)),
    ("Conv1d", (4, 3, 4), {"padding": "same", "padding_mode": "circular"}, (4, 9)),
    ("Conv2d", (4, 6, (3, 2), (2, 1), (1, 0), (1, 2), 2, False), {}, IMAGES),
    ("Conv2d", (4, 3, 2), {"padding": "same", "padding_mode": "replicate"}, IMAGES),
    ("Conv2d", (4, 3, 3), {"padding": (2, 1), "padding_mode": "reflect"}, IMAGES[1:]),
    ("LayerNorm", ((7, 6), 0.1), {}, IMAGES),
    ("LayerNorm", (6,), {"bias": False}, IMAGES),
    ("RMSNorm", ([7, 6], 0.1), {}, IMAGES),
    ("RMSNorm", (6,), {"elementwise_affine": False}, IMAGES),
    ("GroupNorm", (2, 4, 0.1), {}, IMAGES),
    ("BatchNorm2d", (4, 0.1, 0.3), {}, IMAGES),
    ("BatchNorm2d", (4,), {"momentum": None, "affine": False}, IMAGES),
    ("BatchNorm2d", (4,), {"track_running_stats": False}, IMAGES),
    ("InstanceNorm2d", (4,), {}, IMAGES[1:]),
    ("InstanceNorm2d", (4, 0.1, 0.3, True, True), {}, IMAGES),
    ("MaxPool2d", (2,), {}, IMAGES),
    ("MaxPool2d", ((3, 2), 2, 1, (1, 2)), {"ceil_mode": True}, IMAGES),
    ("AvgPool2d", (3, 2, 1, True, False), {}, IMAGES),
    ("AvgPool2d", ((3, 2), 2, 1, True), {"divisor_override": 5}, IMAGES),
    ("BatchNorm1d", (4,), {}, (5, 4)),
    ("BatchNorm1d", (4, 0.1, None), {}, (2, 4, 9)),
    ("AdaptiveAvgPool2d", (1,), {}, IMAGES),
    ("AdaptiveAvgPool2d", ((3, 2),), {}, IMAGES),
    ("AdaptiveAvgPool2d", ((None, 8),), {}, IMAGES[1:]),
    ("Identity", (4,), {"unused": True}, (3, 6)),
    ("Flatten", (), {}, IMAGES),
    ("Flatten", (0, -2), {}, IMAGES),
    ("Tanh", (), {}, (3, 6)),
    ("Sigmoid", (), {}, (3, 6)),
    ("Softmax", (-2,), {}, IMAGES),
    ("LeakyReLU", (0.2, True), {}, (3, 6)),
    ("ReLU", (), {}, (3, 6)),
    ("SiLU", (True,), {}, (3, 6)),
    ("GELU", (), {}, (3, 6)),
    ("GELU", ("tanh",), {}, (3, 6)),
]


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours.numpy(), theirs.detach().numpy(), rtol=1e-5, atol=1e-5)


@pytest.mark.turns(3)
@pytest.mark.parametrize(("name", "arguments", "keywords", "shape"), CASES, ids=lambda x: str(x))
def test_a_layer_gives_pytorchs_results_and_state(one_engine, name, arguments, keywords, shape):
    torch.manual_seed(0)
    theirs, ours = (getattr(library, name)(*arguments, **keywords) for library in (torch.nn, nn))
    for parameter in theirs.parameters():
        parameter.data.normal_()
    ours.to(one_engine).load_state_dict(theirs.state_dict())
    for training in (True, True, False):
        their_x = torch.randn(shape) * 2 + 1
        our_x = one_engine.matrix(their_x)
        assert_close(ours.train(training)(our_x), theirs.train(training)(their_x))
        assert_close(our_x, their_x)  # which `inplace` writes
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert list(dict(ours.named_parameters())) == list(dict(theirs.named_parameters()))
    for key, tensor in theirs.state_dict().items():
        assert_close(ours.state_dict()[key], tensor)


@pytest.mark.parametrize(
    "name",
    sorted(set(nn.__all__) - {"Module", "Sequential", "Sigmoid", "Tanh", "chunked_cross_entropy"}),
)
def test_a_constructor_has_pytorchs_arguments_and_defaults(name):
    def arguments(library):
        listed = inspect.signature(getattr(library, name).__init__).parameters.values()
        return [(each.name, each.default) for each in listed if not each.name.startswith("_")]

    assert [each for each in arguments(nn) if each[0] != "round_inputs"] == arguments(torch.nn)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_rms_norms_default_epsilon_is_pytorchs(one_engine, dtype):
    x = torch.full((1, 8), 3e-4, dtype=getattr(torch, dtype))
    ours = nn.RMSNorm(8, device=one_engine, dtype=dtype)(one_engine.matrix(x))
    theirs = torch.nn.RMSNorm(8, dtype=x.dtype)(x)
    np.testing.assert_allclose(ours.numpy(), theirs.detach().numpy(), rtol=1e-3)


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("shape", [(3, 6), (2, 3, 6)])
def test_a_softmax_without_dim_takes_pytorchs_axis(one_engine, shape):
    x = torch.randn(shape, generator=torch.manual_seed(0))
    assert_close(nn.Softmax()(one_engine.matrix(x)), torch.nn.Softmax()(x))


def test_an_embedding_reads_rows_and_starts_with_zeros_for_padding(one_engine):
    table = nn.Embedding(50, 40, padding_idx=-1, device=one_engine)
    rows = table(one_engine.matrix([[49, 3]])).numpy()
    assert np.array_equal(rows, table.weight.numpy()[None, [49, 3]])
    assert not rows[0, 0].any()
    assert table.weight.numpy()[:49].std() == pytest.approx(1, abs=0.1)


def test_an_embeddings_padding_row_gets_no_gradient(one_engine):
    theirs = torch.nn.Embedding(4, 3, padding_idx=1)
    table = nn.Embedding(4, 3, padding_idx=1, device=one_engine)
    table.load_state_dict(theirs.state_dict())
    indices = [[1, 2], [2, 1]]
    theirs(torch.tensor(indices)).sum().backward()
    grads = lp.grad(lambda table: table(one_engine.matrix(indices)).sum())(table)
    assert np.array_equal(grads["weight"].numpy(), theirs.weight.grad.numpy())


def test_initial_weights_are_spread_as_pytorchs_and_follow_numpys_seed(one_engine):
    def weight():
        np.random.seed(0)
        return nn.Conv2d(8, 64, 3, groups=2, device=one_engine).weight.numpy()

    theirs = torch.nn.Conv2d(8, 64, 3, groups=2).weight.detach().numpy()
    assert np.abs(weight()).max() == pytest.approx(np.abs(theirs).max(), rel=0.02)
    assert np.array_equal(weight(), weight())


def test_dropout_drops_only_in_training(one_engine):
    dropout, x = nn.Dropout(0.75), one_engine.ones(2000)
    dropped = dropout(x).numpy()
    assert set(dropped.tolist()) == {0, 4}
    assert dropped.mean() == pytest.approx(1, abs=0.25)
    assert dropout.eval()(x).numpy().min() == 1


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: nn.Linear(4, 2.5), "out_features must be a whole number"),
        (lambda: nn.Linear(4, 2, device="cuda"), "must be an Engine"),
        (lambda: nn.Linear(4, 2, dtype="int32"), "dtype must be float32"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "must divide 3 and 4"),
        (lambda: nn.Conv2d(3, 4, (1, 2, 3)), "kernel_size must be one number or 2"),
        (lambda: nn.Conv2d(3, 4, 3, 2, "same"), "stride of 1"),
        (lambda: nn.Embedding(4, 2, max_norm=1), "max_norm"),
        (lambda: nn.MaxPool2d(2, return_indices=True), "return_indices"),
        (lambda: nn.Linear(4, 2).to("cpu"), r"not 'cpu'.*lp\.Engine\(\)"),
        (lambda: nn.Linear(4, 2).to(torch.device("cuda"), "float16"), r"lp\.Engine\(\)"),
        (lambda: nn.AdaptiveAvgPool2d((1, 0)), "output_size must be a whole number"),
        (lambda: nn.ModuleDict({"a.b": nn.ReLU()}), "without dots"),
        (lambda: nn.GroupNorm(3, 4), "3 groups do not divide 4"),
        (lambda: nn.Sequential(torch.nn.ReLU()), r"got a torch\.nn"),
    ],
)
def test_a_bad_argument_is_named(make, words):
    with pytest.raises(lp.LapilliError, match=words):
        make()


def test_an_input_of_another_shape_is_refused_even_with_no_weight_to_show_it(one_engine):
    with pytest.raises(lp.ShapeError, match=r"ends in \[5\], got \[2, 4\]"):
        nn.LayerNorm(5, elementwise_affine=False)(one_engine.ones((2, 4)))
    with pytest.raises(lp.ShapeError, match="more than one value for each channel"):
        nn.BatchNorm2d(4, device=one_engine)(one_engine.ones((1, 4, 1, 1)))
