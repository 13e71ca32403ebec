"""Parameters and buffers stay on the device, follow every change, and are never harmed."""

import copy
import gc
import io
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import lapilli as lp
from lapilli.frontend.interpreter import Interpreter
from lapilli.torch import tensors
from tests.torch.comparing import assert_alike


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def fused_step(layer):
    layer.weight.grad = torch.zeros(64, 128)
    layer.weight.grad[3, 5] = 1
    torch.optim.AdamW([layer.weight], 9, weight_decay=0, fused=True).step()


CHANGES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "through data": lambda layer: layer.weight.data[3, 5].add_(9),
    "new data": lambda layer: setattr(layer.weight, "data", torch.randn(64, 128)),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(64, 128))),
    "an earlier NumPy view": lambda layer: np.put(layer.aliases[0], 77, 9),
    "an earlier DLPack alias": lambda layer: layer.aliases[1][63, 127].add_(9),
    "a fused optimiser": fused_step,
}


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_parameter_is_uploaded_again_only_when_it_has_changed(
    compiled, uploads, tmp_path, change, mapped
):
    layer, x = nn.Linear(128, 64), torch.randn(2, 128)
    if mapped:
        save_file(layer.state_dict(), tmp_path / "weights")
        layer.load_state_dict(load_file(tmp_path / "weights"), assign=True)
    layer.aliases = layer.weight.detach().numpy(), torch.from_dlpack(layer.weight.detach())
    run = compiled(nn.Sequential(layer))
    before, _ = run(x), run(x)
    assert uploads.count((64, 128)) == 1
    CHANGES[change](layer)
    assert not torch.allclose(layer(x), before, atol=1e-2)
    for _ in range(2):
        assert_alike(run(x), layer(x))
    assert (uploads.count((64, 128)), uploads.count((64,))) == (2, 1)


def test_every_byte_counts_in_a_digest():
    memory = np.zeros((20 << 20) + 3, np.uint8)
    seen = set(tensors.digests([memory]))
    places = [0, (4 << 20) - 1, 4 << 20, 12_345_678, -1]
    for place in places:
        memory[place] = 1
        seen.update(tensors.digests([memory[:0], memory])[1:])
        memory[place] = 0
    assert len(seen) == 1 + len(places)
    assert tensors.digests([memory.copy()])[0] in seen


def test_a_write_that_meets_the_upload_is_seen_by_the_next_call(compiled, monkeypatch):
    """The write stands for another thread's, and is undone so that only the device may keep it."""
    layer, x = nn.Linear(128, 64, bias=False), torch.randn(2, 128)
    run, values_of = compiled(nn.Sequential(layer)), tensors.values_of
    original = layer.weight.clone()

    def disturbed(tensor, *arguments):
        layer.weight.data.zero_()
        values = values_of(tensor, *arguments).copy()
        layer.weight.data.copy_(original)
        return values

    with monkeypatch.context() as patch:
        patch.setattr(tensors, "values_of", disturbed)
        run(x)
    assert_alike(run(x), layer(x))


def test_a_call_that_runs_again_has_its_effects_once(compiled, one_engine):
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.shift = nn.Embedding(4, 8), nn.Buffer(torch.tensor(0))

        def forward(self, ids, calls):
            calls += 1
            return self.table(ids + self.shift), torch.rand(8)

    model, calls, draws = Lookup(), torch.zeros(()), []
    run = compiled(model)
    for shift in (0, 0, -9):  # with the stale shift, the last index is out of range
        model.shift.data.fill_(shift)
        torch.manual_seed(1)
        rows, drawn = run(torch.tensor([1 - shift]), calls)
        assert_alike(rows, model.table(torch.tensor([1])))
        draws.append(drawn)
    assert calls == 3
    assert torch.equal(draws[0], draws[2])
    one_engine.synchronize()


def test_frozen_weights_are_not_read_again(compiled, monkeypatch):
    layer, x = nn.Linear(128, 64), torch.randn(2, 128)
    run = compiled(nn.Sequential(layer), frozen=True)
    run(x)
    layer.weight.mul_(2)  # PyTorch knows of this change
    assert_alike(run(x), layer(x))
    monkeypatch.delattr(tensors, "memory_of")
    assert_alike(run(x), layer(x))


def test_a_buffer_can_be_resized_and_saved_after_a_call(compiled):
    norm = nn.BatchNorm1d(3).eval()
    compiled(nn.Sequential(norm))(torch.randn(4, 3))
    assert not torch._C._is_cow_tensor(norm.running_mean)
    norm.running_mean.resize_(4000).fill_(2)
    torch.save(norm.running_mean, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).sum() == 8000


def test_a_parameter_with_gaps_in_its_memory(compiled):
    layer, x = nn.Linear(128, 64), torch.randn(2, 128)
    layer.weight = nn.Parameter(torch.randn(130, 128).T[::2, 2:])
    run = compiled(nn.Sequential(layer))
    run(x)
    layer.weight.data[-1, -1] = 9
    assert_alike(run(x), layer(x))


def test_a_parameter_whose_storage_was_freed_is_an_error(compiled):
    layer, x = nn.Linear(128, 64), torch.randn(2, 128)
    run = compiled(nn.Sequential(layer))
    run(x)
    layer.weight.untyped_storage().resize_(0)
    with pytest.raises(lp.ShapeError, match="only 0 bytes"):
        run(x)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_narrow_dtype_never_rounds_the_users_tensors(compiled, dtype):
    weight, copied = nn.Parameter(torch.ones(8, 8)), nn.Parameter(torch.rand(8, 8))
    targets = torch.zeros(2, 8, 8)

    def step(x):
        y = x @ weight + x @ copied
        weight.sub_(1e-4)
        targets[0], targets[1] = copied.T, copied[torch.arange(8)]
        return y

    run = compiled(step, dtype=dtype)
    for _ in range(20):
        run(torch.ones(2, 8))
    assert weight.flatten().tolist() == pytest.approx([0.998] * 64, abs=1e-6)
    assert torch.equal(targets, torch.stack([copied.T, copied]))


def test_a_weight_that_float16_cannot_hold_is_an_error(compiled):
    layer = nn.Linear(128, 64)
    layer.weight[1, 2] = 7e4
    with pytest.raises(lp.LimitError, match="70000"):
        compiled(nn.Sequential(layer), dtype="float16")(torch.randn(2, 128))


def test_float16_halves_the_memory_and_a_deleted_model_frees_it(compiled):
    held = {}
    for dtype in ("float32", "float16"):
        with lp.Engine(binding="direct") as engine:
            net, x = nn.Sequential(nn.Embedding(999, 512), nn.Linear(512, 1024)), torch.tensor([7])
            assert_alike(compiled(net, engine=engine, dtype=dtype)(x), net(x), 2e-3)
            held[dtype] = engine.memory().live_bytes
            del net
            gc.collect()
            assert engine.memory().live_bytes < held[dtype] / 20
    assert held["float16"] / held["float32"] == pytest.approx(0.5, abs=0.02)


class Rebinding(nn.Module):
    def __init__(self, as_weight):
        super().__init__()
        self.layer, self.mean = nn.Linear(8, 8), nn.Buffer(torch.eye(8))
        self.as_weight = as_weight

    def forward(self, x):
        y = self.layer(x)
        if self.as_weight:
            self.mean = y.T @ (y @ self.mean) / 4
        else:
            self.mean = 0.9 * self.mean + 0.1 * y.mean(0)
        return y


@pytest.mark.parametrize("as_weight", [False, True])
def test_a_rebound_buffer_costs_one_program_and_flat_memory(
    compiled, one_engine, monkeypatch, as_weight
):
    captures, walk = [], Interpreter.run
    monkeypatch.setattr(Interpreter, "run", lambda *a: captures.append(1) or walk(*a))
    ours, x = Rebinding(as_weight), torch.randn(2, 8)
    theirs, run, held = copy.deepcopy(ours), compiled(ours), []
    for call in range(10):
        assert_alike((run(x), ours.mean), (theirs(x), theirs.mean))
        if call in (3, 9):
            gc.collect()
            held.append((one_engine.memory().live_bytes, len(weakref.finalize._registry)))
    assert held[0] == held[1]
    assert len(captures) == 1 + as_weight  # a weight is taken to last until it is seen not to
