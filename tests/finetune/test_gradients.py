"""The training step's loss and gradients, against transformers with PEFT."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import lapilli as lp
from lapilli.finetune.batches import Batcher
from lapilli.finetune.examples import Example
from lapilli.finetune.step import summed_loss
from lapilli.finetune.trainer import Trainer, trainable_decoder
from lapilli.models.loading import open_decoder
from tests.finetune.adapters import in_peft, with_random_adapter, written
from tests.models import decoders
from tests.models.decoders import KINDS


def examples_of(*lengths):
    random = np.random.default_rng(0)
    return [Example(random.integers(3, 260, n, np.int32), np.arange(n) >= 3) for n in lengths]


def assert_pefts_gradients(engine, folder, source, examples, *, checkpoints, share=1e-3, edit=None):
    decoder = trainable_decoder(source, engine, len(examples[0].tokens))
    (batch,) = Batcher(examples, len(examples)).micro_batches(examples)
    loss, gradients = lp.capture(lp.value_and_grad(summed_loss))(
        decoder, *map(engine.matrix, batch), checkpoints=checkpoints
    )
    model = in_peft(folder, written(source, folder.parent / "adapter"))
    if edit:
        edit(model)
    expected = 0
    for tokens, is_learnt in examples:
        ids = torch.tensor(tokens).long()
        logits = model(ids[None], use_cache=False).logits[0, :-1]
        expected += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[
            is_learnt[1:]
        ].sum()
    expected.backward()
    np.testing.assert_allclose(float(loss), expected.item(), rtol=share / 10)

    # The writer brings the gradients to PEFT's names and shapes.
    arrays = {name: each.numpy() for name, each in gradients.items()}
    ours = load_file(written(source, folder.parent / "ours", arrays) / "adapter_model.safetensors")
    trained = {n.replace(".default", ""): p for n, p in model.named_parameters() if p.requires_grad}
    assert ours.keys() == trained.keys()
    for name, parameter in trained.items():
        theirs = (parameter.grad * (parameter != 0)).detach().numpy()  # a fused B has zero blocks
        assert theirs.any()
        np.testing.assert_allclose(ours[name], theirs, atol=share * abs(theirs).max(), err_msg=name)


@pytest.mark.thorough
@pytest.mark.turns(7)
@pytest.mark.parametrize("kind", KINDS)
def test_each_family_has_pefts_gradients(one_engine, tmp_path, kind):
    folder = decoders.tiny_decoder(tmp_path / "base", kind, sizes=decoders.DISTINCT_SIZES)
    source = with_random_adapter(folder)
    assert_pefts_gradients(one_engine, folder, source, examples_of(17, 11), checkpoints=True)


@pytest.mark.thorough
def test_quantised_weights_stay_so_and_pass_gradients_on(one_engine, tmp_path):
    def round_weights(model):
        q4_0 = gguf.GGMLQuantizationType.Q4_0
        for weight in (p for p in model.parameters() if p.ndim == 2 and not p.requires_grad):
            blocks = gguf.quantize(weight.data.numpy(), q4_0)
            weight.data = torch.tensor(gguf.dequantize(blocks, q4_0))

    folder = decoders.tiny_decoder(tmp_path / "base", num_hidden_layers=1)
    source = with_random_adapter(decoders.to_gguf(folder, tmp_path / "base.gguf", "Q4_0"))
    layer = trainable_decoder(source, one_engine, 16).layers[0]
    assert isinstance(layer.mlp.up_proj.weight, lp.QuantizedMatrix)
    options = {"checkpoints": False, "share": 1e-2, "edit": round_weights}
    assert_pefts_gradients(one_engine, folder, source, examples_of(17, 11), **options)


@pytest.mark.thorough
def test_a_delta_nets_state_goes_from_one_piece_of_a_long_sequence_to_the_next(
    one_engine, tmp_path
):
    sizes = {"num_hidden_layers": 1, "layer_types": ["linear_attention"], "hidden_size": 32}
    sizes |= {"linear_num_value_heads": 2, "max_position_embeddings": 4096}
    folder = decoders.tiny_decoder(tmp_path / "base", "qwen3.5", **sizes)
    ((tokens, _),) = examples_of(2057)
    example = Example(tokens, np.arange(len(tokens)) > 2048)  # only the third piece has targets
    source = with_random_adapter(folder)
    assert_pefts_gradients(one_engine, folder, source, [example], checkpoints=False)


@pytest.mark.thorough
def test_a_layer_that_runs_again_draws_the_same_dropout_masks(one_engine, tmp_path):
    folder = decoders.tiny_decoder(tmp_path / "base", num_hidden_layers=1)
    source = with_random_adapter(folder, ["down_proj"])
    source = open_decoder(folder).with_adapter(replace(source.adapter, dropout=0.5))
    examples, gradients = examples_of(16), []
    decoder = trainable_decoder(source, one_engine, 16)
    for checkpoints, seed in ((False, 1), (True, 1), (False, 2)):
        trainer = Trainer(decoder, checkpoints=checkpoints)
        trainer.gather_gradients(Batcher(examples, 1).micro_batches(examples), seed)
        gradients.append(np.concatenate([g.numpy().ravel() for g in trainer.gradients.values()]))
    kept, recomputed, other_masks = gradients
    np.testing.assert_allclose(recomputed, kept, atol=1e-4 * abs(kept).max())
    assert abs(other_masks - kept).max() > 0.1 * abs(kept).max()
