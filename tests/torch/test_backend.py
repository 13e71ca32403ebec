"""What `torch.compile(backend="lapilli")` does around the ops: tensors, weights and errors."""

import copy
import inspect
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

import lapilli as lp
from tests.torch.comparing import assert_alike, contracts


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(8), nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8))

    def forward(self, x):
        return x + self.mlp(self.norm(x)).tanh()


class Net(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.blocks, self.breaks = nn.ModuleList([Block(), Block()]), breaks

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
            if self.breaks:
                torch._dynamo.graph_break()
        return x


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def test_pytorch_finds_the_back_end_with_no_import_of_ours():
    program = """
import sys, torch
assert torch.compile(torch.relu, backend="lapilli")(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]
assert sys.modules["lapilli"].default_engine().memory().peak_bytes
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_model_runs_on_each_binding(compiled, engine):
    net, x = Net(), torch.randn(3, 8)
    with engine.record() as trace:
        assert_alike(compiled(net, engine=engine)(x), net(x))
    assert {"linear", "layer_norm"} <= contracts(trace)
    assert trace.check().ok


@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "bool", "uint8", "int8", "int16", "int32", "int64"]
)
def test_tensors_keep_their_types(compiled, dtype):
    def function(x):
        return x * x, x.sum(0), x > 1, x.argmax() if x.dtype != torch.bool else x.any(), x.T

    x = torch.tensor([[3, 100], [0, 20]]).to(getattr(torch, dtype))
    assert_alike(compiled(function)(x), function(x), 0)


@pytest.mark.parametrize(
    ("function", "value"),
    [
        (lambda x: x + 1, 2**40),
        (lambda x: x * x, 2**20),
        (lambda x: x.expand(4).sum(), 2**30),
        (lambda x: (x * 1e6).long(), 2**20),
        (lambda x: (x * 1e6).sum(dtype=torch.int64), 2**20),
        (lambda x: x.expand(4).cumsum(0), 2**30),
        (lambda x: 1 << x, 40),
        (lambda x: -x, -(2**31)),
        (lambda x: x // -1, -(2**31)),
        (lambda x: x.index_add(0, torch.zeros_like(x), x), 2**30),
        (lambda x: torch.where(x < 9, 0, (x * 1e6).long() + 1), 2**20),
    ],
)
def test_int64_past_int32_is_an_error(compiled, function, value):
    run = compiled(function)
    with pytest.raises(lp.LapilliError, match="int32"):
        run(torch.tensor([value]))
    assert_alike(run(torch.tensor([5])), function(torch.tensor([5])))


def test_an_int64_past_int32_that_a_where_discards_is_no_error(compiled):
    def buckets(x):
        large = 8 + (torch.log(x / 8) * 3).long()
        return torch.where(x < 8, x, torch.minimum(large, torch.full_like(large, 15)))

    x = torch.tensor([0, 3, 9, 500])
    assert_alike(compiled(buckets)(x), buckets(x))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32])
def test_shifts_by_any_count(compiled, dtype):
    def function(x, counts):
        return x >> counts, x << counts, x >> 2, 100 >> counts, (x.long() << 1) >> 33

    x = torch.tensor([[0], [1], [-7], [201], [-(2**30)]]).to(dtype)
    counts = torch.tensor([0, 1, 7, 8, 30, 31, 32, 100, -1]).to(dtype)
    assert_alike(compiled(function)(x, counts), function(x, counts))


def test_dynamic_shapes_share_one_graph(compiled):
    def function(x, y):
        places = torch.arange(x.shape[1]) / x.shape[0]
        return functional.interpolate((x.cumsum(1) + places)[None], scale_factor=2), y[1:] * len(x)

    run = compiled(function, dynamic=True)
    run(torch.randn(3, 4), torch.randn(5))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows, columns in (2, 9), (7, 3):
            x, y = torch.randn(rows, columns), torch.randn(rows + columns)
            assert_alike(run(x, y), function(x, y))


def test_shapes_and_branches_may_depend_on_the_values(compiled):
    def function(x):
        kept = x[x > 0]
        kept = torch.repeat_interleave(kept, kept.long())
        return kept * 2 if x.sum() > 0 else kept - x.max().item()

    run = compiled(function)
    for x in torch.tensor([[1.0, -2, 3], [-9, 2, -1], [-1, -1, -1]]):
        assert_alike(run(x), function(x))


def test_inputs_and_buffers_are_mutated(compiled):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.total = nn.BatchNorm1d(3), nn.Buffer(torch.zeros(3))

        def forward(self, x):
            x[:, 1:].mul_(2)
            self.total += x.sum(0)
            return self.norm(x) + self.total

    ours = Counting()
    theirs, run = copy.deepcopy(ours), compiled(ours)
    for _ in range(3):
        x = torch.randn(4, 3)
        y = x.clone()
        assert_alike((run(x), x, ours.state_dict()), (theirs(y), y, theirs.state_dict()))


def test_outputs_alias_and_lie_in_memory_as_in_pytorch(compiled):
    def function(x):
        y = x + 1
        return x[0], y, y[1], y.permute(0, 2, 1) * 2

    x = torch.randn(2, 3, 4)
    found, expected = compiled(function)(x), function(x)
    assert [t.stride() for t in found] == [t.stride() for t in expected]
    found[0].zero_(), found[2].zero_()
    assert not x[0].any()
    assert not found[1][1].any()


@pytest.mark.parametrize("breaks", [False, True])
def test_a_trace_has_the_modules_paths_and_the_models_lines(compiled, one_engine, breaks):
    net, x = Net(breaks), torch.randn(3, 8)
    with one_engine.record() as trace:
        assert_alike(compiled(net)(x), net(x))
    parts = [part for op in trace.ops for part in op.parts or [op]]
    assert [op.scope for op in trace.ops if op.contract.name == "layer_norm"] == [
        "blocks.0.norm",
        "blocks.1.norm",
    ]
    assert "blocks.1.mlp.0" in {op.scope for op in trace.ops}
    line = inspect.getsourcelines(Block.forward)[1] + 1
    assert {str(part.source) for part in parts} == {f"{__file__}:{line}"}


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.lgamma(x.abs() + 1) + torch.linalg.det(x)


def test_one_error_lists_all_that_we_lack(compiled):
    with pytest.raises(lp.UnsupportedError) as raised:
        compiled(nn.Sequential(nn.Linear(4, 4), Spectrum()))(torch.randn(4, 4))
    lines = str(raised.value).splitlines()
    assert [line.split()[:2] for line in lines[1:-1]] == [
        ["aten.lgamma:", "'1'"],
        ["aten._linalg_det:", "'1'"],
    ]
    assert "fallback" in lines[-1]


def test_the_fallback_warns_once_and_leaves_the_rest_on_the_device(compiled, one_engine):
    net, x = nn.Sequential(nn.Linear(4, 4), Spectrum(), nn.LayerNorm(4)), torch.randn(4, 4)
    run = compiled(net, fallback=True)
    with warnings.catch_warnings(record=True) as said, one_engine.record() as trace:
        warnings.simplefilter("always", UserWarning)
        for _ in range(2):
            assert_alike(run(x), net(x))
    (warning,) = (str(each.message) for each in said if each.category is UserWarning)
    assert "aten.lgamma" in warning
    assert "aten._linalg_det" in warning
    assert {"linear", "layer_norm"} <= contracts(trace)


@pytest.mark.parametrize(
    ("options", "said"),
    [({"dtyp": "float16"}, "no option 'dtyp'"), ({"dtype": "int32"}, "dtype must be")],
)
def test_a_bad_option_is_named(compiled, options, said):
    with pytest.raises(Exception, match=said):
        compiled(torch.relu, **options)(torch.ones(2))


@pytest.mark.parametrize("index", [4, -1])
def test_a_bad_index_is_an_index_error_and_the_next_call_works(compiled, index):
    net = nn.Sequential(nn.Embedding(4, 8))
    run = compiled(net)
    with pytest.raises(IndexError):
        run(torch.tensor([index]))
    assert_alike(run(torch.tensor([3])), net(torch.tensor([3])))


def test_a_resize_whose_scales_contradict_its_size_is_refused(compiled):
    run = compiled(lambda x: torch.ops.aten.upsample_nearest1d(x, [3], 1.7))
    with pytest.raises(lp.UnsupportedError, match="do not give the size"):
        run(torch.randn(1, 1, 10))


def test_manual_seed_repeats_the_draws(compiled):
    run, x = compiled(lambda x: functional.dropout(x, 0.25)), torch.ones(4000)
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws += [run(x), run(x)]
    assert [torch.equal(draws[0], each) for each in draws] == [True, False, True] + [False] * 3
    assert draws[0].mean().item() == pytest.approx(1, abs=0.05)


def test_masks_of_the_lowest_float_and_rows_that_see_nothing(compiled):
    q, lowest = torch.randn(2, 2, 4, 8), torch.finfo(torch.float32).min
    seen = torch.ones(4, 4, dtype=torch.bool).tril(-1)
    run = compiled(functional.scaled_dot_product_attention)
    for mask in (seen, torch.where(seen, 0, lowest), torch.where(seen, 0, -torch.inf)):
        assert_alike(run(q, q, q, mask), functional.scaled_dot_product_attention(q, q, q, mask))
