"""Trees of modules: state dicts, scopes, moves, and capture."""

import copy
import gc

import numpy as np
import pytest
import torch

import lapilli as lp
from lapilli import nn
from tests.conftest import BINDINGS

IDS = [[3, 0, 7]]


def make_model(library):
    """The same source builds the model in either library."""

    class Block(library.Module):
        def __init__(self):
            super().__init__()
            self.norm = library.LayerNorm(32)
            self.mlp = library.Sequential(
                library.Linear(32, 64), library.GELU(), library.Linear(64, 32), library.Dropout()
            )

        def forward(self, x):
            return x + self.mlp(self.norm(x))

    class Model(library.Module):
        def __init__(self):
            super().__init__()
            self.embed = library.Embedding(10, 32)
            self.blocks = library.ModuleList([Block(), Block()])
            self.head = library.Linear(32, 10)

        def forward(self, ids):
            x = self.embed(ids)
            for block in self.blocks:
                x = block(x)
            return self.head(x)

    return Model().eval()


@pytest.fixture
def theirs():
    torch.manual_seed(0)
    return make_model(torch.nn).requires_grad_(False)


@pytest.fixture
def ours(one_engine, theirs):
    model = make_model(nn).to(one_engine)
    model.load_state_dict(theirs.state_dict())
    return model


def assert_agree(call, engine, theirs, tolerance=1e-4):
    found = call(engine.matrix(IDS)).numpy()
    np.testing.assert_allclose(found, theirs(torch.tensor(IDS)).numpy(), atol=tolerance)


@pytest.mark.parametrize("form", ["tensors", "arrays", "matrices"])
def test_a_state_dict_ports_a_model(engine, theirs, form):
    convert = {"tensors": lambda t: t, "arrays": torch.Tensor.numpy, "matrices": engine.matrix}
    state = {name: convert[form](tensor) for name, tensor in theirs.state_dict().items()}
    ours = make_model(nn).to(engine)
    assert ours.load_state_dict(state) == ([], [])
    assert list(ours.state_dict()) == list(state)
    assert list(dict(ours.named_modules())) == list(dict(theirs.named_modules()))
    assert_agree(ours, engine, theirs)
    if form == "matrices":
        state["head.bias"][...] = 9  # the module has a copy
        assert_agree(ours, engine, theirs)


def test_a_key_or_shape_that_does_not_fit_is_named_and_nothing_changes(one_engine, ours, theirs):
    zeros = {name: np.zeros(tensor.shape) for name, tensor in theirs.state_dict().items()}
    renamed = {name.replace("head.bias", "tail.bias"): value for name, value in zeros.items()}
    with pytest.raises(lp.ArgumentError, match=r"lacks 'head\.bias'.*unexpected 'tail\.bias'"):
        ours.load_state_dict(renamed)
    with pytest.raises(lp.ShapeError, match=r"head\.bias has the shape \[1\].*needs \[10\]"):
        ours.load_state_dict(zeros | {"head.bias": np.zeros(1)}, strict=False)
    assert_agree(ours, one_engine, theirs)
    assert ours.load_state_dict(renamed, strict=False) == (["head.bias"], ["tail.bias"])
    assert not ours.head.weight.numpy().any()


def test_a_value_that_float16_cannot_hold_is_named(one_engine):
    layer = nn.Linear(1, 1, False, one_engine, "float16")
    with pytest.raises(lp.LimitError, match="weight reaches 70000"):
        layer.load_state_dict({"weight": [[70000.0]]})


def test_a_tree_takes_no_memory_until_it_is_filled_and_gives_it_back_at_once(theirs):
    with lp.Engine(binding=BINDINGS[-1]) as engine:
        ours = make_model(nn).to(engine, "float16")
        assert engine.memory().peak_bytes == 0
        ours.load_state_dict(theirs.state_dict())
        assert {matrix.dtype for matrix in ours.parameters()} == {lp.float16}
        assert engine.memory().live_bytes == engine.memory().peak_bytes > 0
        gc.disable()
        try:
            del ours
            assert engine.memory().live_bytes == 0
        finally:
            gc.enable()


def test_a_weight_may_be_quantised(one_engine, ours, theirs):
    captured = lp.capture(ours)
    assert_agree(captured, one_engine, theirs)
    rounded = {n: lp.quantize(w, "q4_0") for n, w in ours.named_parameters() if w.ndim == 2}
    ours.load_state_dict(rounded, strict=False)
    theirs.load_state_dict(
        {n: torch.tensor(w.dequantize().numpy()) for n, w in rounded.items()}, False
    )
    assert ours.state_dict()["head.weight"].format == "q4_0"
    assert_agree(captured, one_engine, theirs)
    assert set(ours.trainable_parameters()) == set(ours.state_dict()) - set(rounded)


def test_a_call_opens_its_path_as_the_scope(one_engine, ours):
    ids, inner = one_engine.matrix(IDS), ("norm", "mlp.0", "mlp.1", "mlp.2")
    blocks = [[*(f"blocks.{n}.{name}" for name in inner), f"blocks.{n}"] for n in range(2)]
    paths = ["embed", *blocks[0], *blocks[1], "head"]
    nn.Sequential(ours.head)  # another tree, which must not keep the head's path
    with one_engine.record("none") as trace:
        ours(ids)
        with one_engine.scope("step"):
            ours.forward(ids)
    assert [op.scope for op in trace.ops] == [*paths, *(f"step/{path}" for path in paths)]
    shown = trace.show(scope="blocks.1").splitlines()
    assert [line for line in shown if line.strip().startswith((".", "blocks"))] == [
        "blocks.1",
        *(f"  .{name}" for name in inner),
    ]


def test_a_captured_module_fuses_and_follows_every_change(one_engine, ours, theirs):
    captured, ids = lp.capture(ours), one_engine.matrix(IDS)
    with one_engine.record("none") as trace:
        captured(ids)
    fused = {op.scope: [part.contract.name for part in op.parts] for op in trace.ops}
    assert fused["blocks.1.mlp.0"] == ["linear", "gelu"]
    theirs.head.weight *= 2
    ours.load_state_dict(theirs.state_dict())
    assert_agree(captured, one_engine, theirs)
    theirs.head.bias += 1
    ours.head.bias = one_engine.matrix(theirs.head.bias)
    assert_agree(captured, one_engine, theirs)
    theirs.blocks[0].mlp[1], ours.blocks[0].mlp[1] = torch.nn.ReLU(), nn.ReLU()
    assert_agree(captured, one_engine, theirs)
    ours.train()
    assert not np.array_equal(captured(ids).numpy(), captured(ids).numpy())
    ours.eval()
    assert_agree(captured, one_engine, theirs)
    assert captured(ids).dtype == lp.float32
    ours.to("float16")
    assert captured(ids).dtype == lp.float16


def test_a_fresh_batch_norm_keeps_its_statistics_under_capture_and_records_once(one_engine):
    ours, theirs, recordings = nn.BatchNorm2d(3, device=one_engine), torch.nn.BatchNorm2d(3), []
    captured = lp.capture(lambda x: (recordings.append(1), ours(x))[1])
    for seed in range(3):
        x = torch.randn(2, 3, 4, 4, generator=torch.manual_seed(seed)) + 1
        captured(one_engine.matrix(x)), theirs(x)
    for name, tensor in theirs.state_dict().items():
        np.testing.assert_allclose(ours.state_dict()[name].numpy(), tensor.numpy(), rtol=1e-5)
    assert len(recordings) == 1


def test_tied_weights_stay_tied_through_loading_and_moving(one_engine, ours, theirs):
    ours.head.weight, theirs.head.weight = ours.embed.weight, theirs.embed.weight
    assert list(dict(ours.named_parameters())) == list(dict(theirs.named_parameters()))
    ours.load_state_dict(theirs.state_dict())
    ours.blocks[0].mlp[0].weight = lp.quantize(ours.blocks[0].mlp[0].weight, "q8_0")
    with lp.Engine(binding=BINDINGS[-1]) as other:
        ours.to(other)
        assert ours.head.weight is ours.embed.weight
        assert {weight.engine for weight in ours.parameters()} == {other}
        assert_agree(ours, other, theirs, tolerance=0.05)


def test_parameters_buffers_and_freezing(one_engine):
    module = nn.Module()
    module.scale, module._mask = one_engine.ones(2), one_engine.ones(2)
    module.register_buffer("count", one_engine.zeros((), "int32"))
    module.register_buffer("table", one_engine.ones(2), persistent=False)
    module.proj = nn.Linear(2, 2, device=one_engine).freeze()
    assert list(module.state_dict()) == ["scale", "count", "proj.weight", "proj.bias"]
    assert list(dict(module.named_buffers())) == ["_mask", "count", "table"]
    assert list(module.trainable_parameters()) == ["scale"]
    assert len(module.freeze(False).trainable_parameters()) == 3
    module.to("bfloat16")
    assert (module.table.dtype, module.count.dtype) == (lp.bfloat16, lp.int32)
    with pytest.raises(lp.DTypeError, match="scale must be a Matrix or None"):
        module.scale = np.ones(2)
    with pytest.raises(AttributeError, match="sclae"):
        _ = module.sclae


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda engine: nn.ReLU(), "ReLU.*ModuleList"),
        (lambda engine: (1, nn.Dropout()), "Dropout.*ModuleList"),
        (lambda engine: [{"a": None, "b": [nn.ReLU()]}], "ReLU.*ModuleList"),
        (lambda engine: engine.ones(2), "Matrix.*name it _held"),
        (lambda engine: [torch.nn.ReLU()], "ReLU of PyTorch's"),
    ],
)
def test_layers_and_weights_in_a_plain_container_are_refused(one_engine, make, words):
    parent, module = nn.Module(), nn.Module()
    parent.child, module.held = module, [None]
    module.held += [module.held]  # the search must end in a list that holds itself
    module.held.append(make(one_engine))
    for use in (parent.state_dict, parent.eval, parent):
        with pytest.raises(lp.DTypeError, match=rf"Module\.held is a list with a {words}"):
            use()


def test_a_container_may_hold_the_trees_own_parts_or_matrices_under_a_private_name(one_engine):
    module = nn.Module()
    module.mlp = nn.Sequential(nn.Linear(2, 2, False, one_engine))
    module.shortcuts, module._cache = [(module.mlp[0], module.mlp[0].weight)], [one_engine.ones(2)]
    module._reference = torch.nn.Linear(2, 2)
    assert list(module.eval().state_dict()) == ["mlp.0.weight"]


def test_a_layer_or_parameter_of_pytorchs_is_refused():
    for leftover in (torch.nn.Linear(2, 2), torch.nn.Parameter(torch.ones(2))):
        with pytest.raises(lp.DTypeError, match=r"Module\.left is a \w+ of PyTorch's.*lp\.matrix"):
            nn.Module().left = leftover


def test_a_module_loads_its_own_matrices_in_another_order(one_engine):
    pair = nn.Sequential(*(nn.Linear(3, 3, False, one_engine) for _ in range(2)))
    first, second = (weight.numpy().copy() for weight in pair.parameters())
    pair.load_state_dict({"0.weight": pair[1].weight, "1.weight": pair[0].weight.T})
    assert np.array_equal(pair[0].weight.numpy(), second)
    assert np.array_equal(pair[1].weight.numpy(), first.T)


def test_a_dict_of_modules_and_the_walks_of_a_tree_are_pytorchs(one_engine):
    def observe(library, device):
        shared, applied = library.Tanh(), []
        tree = library.ModuleDict({"z": shared, "norm": library.BatchNorm1d(2, device=device)})
        tree.update([("again", shared), ("gone", library.ReLU())])
        tree.add_module("row", library.Sequential(library.Identity(), shared))
        del tree["gone"]
        assert tree.apply(applied.append) is tree
        walks = (tree.children(), tree.modules(), tree.values(), applied)
        return (
            [[type(module).__name__ for module in walk] for walk in walks],
            [buffer.tolist() for buffer in tree.buffers()],
            (list(tree), len(tree), "z" in tree, "gone" in tree, list(tree.state_dict())),
        )

    assert observe(nn, one_engine) == observe(torch.nn, None)


def test_containers_index_and_slice_as_pytorchs(ours, theirs):
    for key in (slice(1, None), slice(None, None, -1)):
        assert list(ours.blocks[key].state_dict()) == list(theirs.blocks[key].state_dict())
        mlps = [model.blocks[-1].mlp[key] for model in (ours, theirs)]
        assert list(mlps[0].state_dict()) == list(mlps[1].state_dict())
    named = nn.Sequential({"first": nn.ReLU(), "second": nn.GELU()})
    assert (len(named), named[-1]) == (2, named.second)
    with pytest.raises(IndexError, match="has 2 modules"):
        named[2]


def test_a_copy_has_the_same_values_in_matrices_of_its_own(one_engine):
    layer = nn.Linear(3, 2, device=one_engine)
    twin = copy.deepcopy(layer)
    assert np.array_equal(twin.weight.numpy(), layer.weight.numpy())
    twin.weight[...] = 0
    assert layer.weight.numpy().all()
    assert copy.copy(layer).weight is layer.weight
