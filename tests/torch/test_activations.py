import copy
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.numpy
import torch

import lapilli as lp
from lapilli.torch import activations
from lapilli.trace.analysis.compare.reference import read


class Awkward(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.linear = torch.nn.ReLU(inplace=True), torch.nn.Linear(4, 4)
        self.norm, self.dropout = torch.nn.BatchNorm1d(4), torch.nn.Dropout(inplace=True)
        self.again, self.unused = self.linear, torch.nn.Tanh()
        self.table = torch.nn.Embedding(3, 4, max_norm=0.1)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x, *, module):
        self.steps = self.steps + 1
        y = self.dropout(self.norm(self.again(self.linear(self.first(x)))))
        return OrderedDict(nothing=None, y=y.T, more=(self.table(module), "text"))


def test_results_are_copied_in_time_and_nothing_is_changed():
    model, x, ids = Awkward(), torch.randn(5, 4), torch.tensor([0, 2])
    before, given, state = copy.deepcopy(model), x.clone(), torch.get_rng_state()
    found = activations(model, x, module=ids)
    assert torch.equal(x, given)
    assert torch.equal(torch.get_rng_state(), state)
    assert model.training
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    paths = [key for key in found if not key.startswith(".")]
    assert paths == ["first", "linear", "norm", "dropout", "table", ""]
    with torch.no_grad():
        hidden = before.linear(x.relu())
        assert np.array_equal(found["linear"], hidden)
        assert np.array_equal(found["norm"], before.norm(before.linear(hidden)))
        assert np.array_equal(found[""], before(x, module=ids)["y"])


@pytest.mark.parametrize("save", [safetensors.numpy.save_file, lambda d, path: lp.save(path, d)])
def test_inputs_later_calls_and_their_order_come_back_from_a_file(tmp_path, save):
    model, x = Awkward().eval().bfloat16(), torch.randn(5, 4).bfloat16()
    found = activations(model, x, module=torch.tensor([0, 2]))
    save(found, tmp_path / "file")
    loaded = safetensors.numpy.load_file(tmp_path / "file")
    assert loaded.keys() == found.keys()
    assert all(np.array_equal(loaded[k], found[k]) for k in found)
    reference = read(tmp_path / "file")
    first, linear, again, *_, root = reference.calls
    assert np.array_equal(first.inputs[0], x.float())
    assert len(root.outputs) == 2
    assert (again.path, again.number) == ("linear", 1)
    assert reference.rounding == 2**-8
    assert np.array_equal(again.inputs[0], linear.outputs[0])


def test_a_compiled_module_runs_eagerly_under_its_own_paths():
    def refuse(*_):
        raise AssertionError("it was compiled")

    inner = torch.compile(torch.nn.Sequential(torch.nn.Tanh()), backend=refuse)
    found = activations(torch.compile(torch.nn.Sequential(inner), backend=refuse), torch.ones(2))
    assert [key for key in found if not key.startswith(".")] == ["0.0", "0", ""]


def test_a_failing_call_leaves_no_hook_and_what_is_no_module_is_refused():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match="shapes"):
        activations(model, torch.ones(3))
    assert not model[0]._forward_pre_hooks
    assert not model._forward_hooks
    with pytest.raises(lp.DTypeError, match=r"expected a torch\.nn\.Module"):
        activations(lp.nn.ReLU(), torch.ones(2))
