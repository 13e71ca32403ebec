"""Gradients, and training, against eager PyTorch."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

from scripts import torch_models
from tests.torch.comparing import assert_alike, contracts


def gradients(run, model, x):
    x = x.clone().requires_grad_()
    y = run(x)
    return y, torch.autograd.grad(y, [x, *model.parameters()], torch.cos(y.detach() * 7))


class Attention(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.keys, self.options = nn.Parameter(torch.randn(2, 2, 2, 6, 8)), options

    def forward(self, q):
        return functional.scaled_dot_product_attention(q, *self.keys, **self.options)


class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.grid = nn.Parameter(torch.randn(1, 3, 3, 2))

    def forward(self, x):
        return functional.grid_sample(x, self.grid, align_corners=False)


class TiedPool(nn.Module):
    """It pools signs, which tie, and lets their gradients through."""

    def forward(self, x):
        return functional.max_pool3d(x.sign().detach() + (x - x.detach()), 2)


LAYERS = {
    "linear of a vector": (lambda: nn.Linear(8, 3), (8,), {"linear_backward"}),
    "layer_norm": (lambda: nn.LayerNorm([3, 8]), (2, 3, 8), {"layer_norm_backward"}),
    "rms_norm": (lambda: nn.RMSNorm(8), (2, 3, 8), {"rms_norm_backward"}),
    "group_norm": (lambda: nn.GroupNorm(2, 4), (2, 4, 5), {"group_norm_backward"}),
    "batch_norm": (lambda: nn.BatchNorm2d(4), (2, 4, 3, 3), set()),
    "conv": (lambda: nn.Conv2d(4, 6, 3, 2, 1, groups=2), (2, 4, 8, 7), {"conv2d_weight_backward"}),
    "transposed": (lambda: nn.ConvTranspose1d(4, 2, 3, 2, 1, 1), (2, 4, 5), set()),
    "pools": (
        lambda: nn.Sequential(nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2)),
        (1, 2, 9, 8),
        {"max_pool2d_backward", "avg_pool2d_backward"},
    ),
    "ties in a volume": (TiedPool, (1, 4, 4, 4), set()),
    "frozen batch_norm": (lambda: nn.BatchNorm1d(4).eval(), (3, 4), {"instance_norm_backward"}),
    "grid_sample": (Sampler, (1, 2, 4, 5), {"scatter_add"}),
    "resize": (
        lambda: nn.Upsample(None, 1.5, "bilinear"),
        (1, 2, 4, 5),
        {"interpolate", "scatter_add"},
    ),
    "weight_norm": (lambda: weight_norm(nn.Linear(8, 3)), (8,), {"linear_backward"}),
    "writes to views": (lambda: nn.CircularPad1d(2), (1, 2, 5), set()),
    "attention": (
        lambda: Attention(is_causal=True, enable_gqa=True),
        (2, 4, 5, 8),
        {"attention_backward"},
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layers_gradients(compiled, one_engine, name):
    make, shape, used = LAYERS[name]
    model, x = nn.Sequential(make()), torch.randn(shape)
    with one_engine.record() as trace:
        found = gradients(compiled(model), model, x)
    assert_alike(found, gradients(model, model, x))
    assert used <= contracts(trace)
    assert any(op.scope.startswith("backward") for op in trace.ops)
    assert trace.check().ok


def test_a_backward_graph_neither_repeats_the_forward_ops_nor_saves_indices(compiled, one_engine):
    model = nn.Sequential(nn.Conv2d(2, 3, 3, 2), nn.MaxPool2d(2), nn.Upsample(scale_factor=2))
    with one_engine.record() as trace:
        gradients(compiled(model), model, torch.randn(1, 2, 9, 9))
    names = [op.contract.name for op in trace.ops]
    assert [names.count(name) for name in ("conv2d", "max_pool2d", "interpolate")] == [1, 1, 1]
    assert "argmax" not in names


def test_two_forward_calls_keep_their_own_activations(compiled):
    ours = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2))
    theirs, (a, b) = copy.deepcopy(ours), torch.randn(2, 3, 8)
    for run in (compiled(ours), theirs):
        (run(a) * run(b)).sum().backward()
    assert_alike(*([p.grad for p in model.parameters()] for model in (ours, theirs)))


def test_checkpoint_computes_again_with_the_same_dropout(compiled):
    def function(x):
        return checkpoint(lambda x: functional.dropout(x, 0.5).square(), x, use_reentrant=False)

    x = torch.ones(400, requires_grad=True)
    y = compiled(function)(x)
    assert set(y.tolist()) == {0, 4}
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], 2 * y)


def test_the_gradient_of_an_unused_output_is_not_uploaded(compiled, uploads):
    def function(x):
        logits = x[:, None] * torch.arange(7.0)
        return logits.square().mean(), logits

    x, run = torch.randn(5, requires_grad=True), compiled(function)
    for loss, count in (lambda out: out[0], 0), (lambda out: out[0] + out[1][-1, -1], 1):
        assert_alike(*(torch.autograd.grad(loss(f(x)), x) for f in (run, function)))
        assert uploads.count((5, 7)) == count


def test_a_grouped_product_with_an_idle_expert(compiled):
    def function(x, weights):
        return functional.grouped_mm(x, weights, offs=offsets)

    offsets = torch.tensor([8, 8, 24], dtype=torch.int32)
    given = [torch.randn(shape).bfloat16().requires_grad_() for shape in [(24, 8), (3, 8, 16)]]
    results = (run(*given) for run in (compiled(function), function))
    assert_alike(*((y, torch.autograd.grad(y.square().sum(), given)) for y in results), 1e-2)


def test_a_compiled_optimiser_follows_its_schedule(compiled):
    start, grads, ends = torch.randn(4, 8), torch.randn(5, 4, 8), []
    for prepare in (compiled, lambda step: step):
        weight = nn.Parameter(start.clone())
        optimizer = torch.optim.Adam([weight])
        step = prepare(optimizer.step)
        for number, weight.grad in enumerate(grads):
            optimizer.param_groups[0]["lr"] = number / 10
            step()
        ends.append(weight.detach() - start)
    assert_alike(*ends)


def small_bert():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 50}
    plain = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "num_labels": 3}
    config = transformers.BertConfig(num_attention_heads=2, **sizes, **plain)
    return transformers.BertForSequenceClassification(config).train()


def small_batch():
    ids, mask = torch.randint(50, (6, 12)), (torch.arange(12) < torch.arange(7, 13)[:, None]).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids[:, 0] % 3}


def test_trainer_fine_tunes_a_saved_model_with_pytorchs_losses(one_engine, tmp_path):
    """Its default optimiser is fused, and `from_pretrained` leaves the weights in a mapped file."""
    small_bert().save_pretrained(tmp_path)
    batch = small_batch()
    rows = [{name: column[row] for name, column in batch.items()} for row in range(6)]
    found, expected = (
        torch_models.trainer_losses(tmp_path, rows, engine, num_train_epochs=8, learning_rate=1e-2)
        for engine in (one_engine, None)
    )
    assert found == pytest.approx(expected, rel=1e-3)
    assert expected[-1] < expected[0] * 0.8


def test_twenty_steps_of_fine_tuning_follow_pytorchs_losses(compiled):
    ours, batch = small_bert(), small_batch()
    theirs = copy.deepcopy(ours)

    def losses(model, run):
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        for _ in range(20):
            optimizer.zero_grad()
            loss = run(**batch).loss
            loss.backward()
            optimizer.step()
            yield loss.item()

    expected = list(losses(theirs, theirs))
    assert list(losses(ours, compiled(ours))) == pytest.approx(expected, rel=1e-3)
    assert expected[-1] < expected[0] / 2
