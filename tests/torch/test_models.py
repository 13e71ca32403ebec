"""Whole models, and a share of PyTorch's own table of ops. The scripts run the rest."""

import pytest
import torch
from torch import nn

from scripts import torch_architectures, torch_models
from tests.torch.comparing import assert_alike, contracts

ENTRIES = """
    add addmm argsort as_strided cat cumsum div.floor_rounding gather histc index_put logsumexp
    nn.functional.adaptive_avg_pool2d nn.functional.cross_entropy nn.functional.embedding
    nn.functional.max_pool1d nn.functional.pad.reflect nonzero scatter_reduce.mean searchsorted
    std topk unfold where
"""


@pytest.mark.turns(2)
@pytest.mark.parametrize("name", [pytest.param("distilgpt2", marks=pytest.mark.pretrained), "unet"])
def test_a_model_gives_eager_pytorchs_result(one_engine, name):
    error, ops = torch_models.compare(name, one_engine)
    assert error <= torch_models.TOLERANCE
    assert ops > 100


@pytest.mark.turns(2)
@pytest.mark.parametrize("name", ENTRIES.split())
def test_an_entry_of_pytorchs_table_passes_with_its_gradients(one_engine, name):
    from scripts import opinfo

    assert opinfo.judge(name, 3, gradients=True, engine=one_engine) == ("passed", "")


@pytest.mark.turns(2)
@pytest.mark.parametrize("name", ["t5", "mixtral"])
def test_an_architecture_infers_and_trains_as_in_eager_pytorch(one_engine, name):
    errors, ops = torch_architectures.compare(name, one_engine)
    assert all(error <= 1e-4 for error in errors)
    assert ops > 100


@torch.no_grad()
@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_own_encoder_and_attention_on_their_fast_paths(compiled, one_engine, norm_first):
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0, activation, 1e-5, True, norm_first)
    encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False).eval()
    for parameter in encoder.parameters():
        parameter.normal_(0, 0.5)
    x, padding = torch.randn(2, 4, 8), torch.arange(4) >= torch.tensor([[4], [3]])
    causal = torch.ones(4, 4, dtype=torch.bool).triu(1) if norm_first else None

    def function(x):
        attended = encoder.layers[0].self_attn(x, x, x, padding, attn_mask=causal)
        return encoder(x, causal, padding, is_causal=False), attended

    with one_engine.record() as trace:
        assert_alike(compiled(function)(x), function(x))
    assert {"attention", "linear", "layer_norm"} <= contracts(trace)


def test_a_wrong_rule_is_caught(one_engine, monkeypatch):
    from lapilli.torch.aten import RULES
    from scripts import opinfo

    monkeypatch.setitem(RULES, "aten::floor", RULES["aten::trunc"])
    assert opinfo.judge("floor", engine=one_engine)[0] == "wrong"
