"""Whole models, and a share of PyTorch's own table of ops. The scripts run the rest."""

import pytest

from scripts import torch_models

ENTRIES = """
    add addmm argsort as_strided cat cumsum div.floor_rounding gather index_put logsumexp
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


def test_a_wrong_rule_is_caught(one_engine, monkeypatch):
    from lapilli.torch.aten import RULES
    from scripts import opinfo

    monkeypatch.setitem(RULES, "aten::floor", RULES["aten::trunc"])
    assert opinfo.judge("floor", engine=one_engine)[0] == "wrong"
