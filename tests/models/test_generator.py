"""`TextGenerator`'s numbers, against transformers."""

import pytest
from transformers import AutoTokenizer

import lapilli as lp
from lapilli.models import TextGenerator
from lapilli.models.files import ModelFiles
from tests.conftest import BINDINGS
from tests.models import decoders
from tests.models.decoders import TOKENS, assert_near
from tests.models.references import edit_json
from tests.trace import faults

CAPITAL, PARIS = [504, 3575, 282, 4649, 314], [7042, 30, 7042, 314, 260, 3995]


def test_a_long_context_takes_phi3s_long_factors_and_its_prompt_goes_in_chunks(
    one_engine, tmp_path
):
    folder, tokens = decoders.tiny_decoder(tmp_path, "phi3-long"), TOKENS * 10
    model = TextGenerator.from_pretrained(folder, one_engine, context=256)
    assert_near(model.logits(tokens), decoders.logits(folder, tokens))


def test_shards_and_a_prompt_that_fills_the_context(engine, tmp_path):
    folder = decoders.tiny_decoder(tmp_path, "llama3", shard="200KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    model = TextGenerator.from_pretrained(folder, engine, context=len(TOKENS))
    assert_near(model.logits(TOKENS), decoders.logits(folder, TOKENS))
    next(folder.glob("model-00002*")).unlink()
    with pytest.raises(FileNotFoundError, match="model-00002"):
        TextGenerator.from_pretrained(folder, engine)


@pytest.mark.thorough(binding="kompute")
@pytest.mark.turns(2)
def test_a_quantised_file_gives_what_its_rounded_weights_give(engine, tmp_path):
    folder = decoders.tiny_decoder(tmp_path)
    saved = decoders.to_gguf(folder, tmp_path / "model.gguf", "Q4_0")
    model, widened = (
        TextGenerator.from_pretrained(saved, engine, kind) for kind in (None, "float32")
    )
    rounded = TextGenerator.from_pretrained(folder, engine, quantize="q4_0")
    expected = widened.logits(TOKENS)
    assert_near(model.logits(TOKENS), expected, 1e-2)
    assert_near(rounded.logits(TOKENS), expected, 1e-2)
    assert model.generate(TOKENS, max_tokens=4) == widened.generate(TOKENS, max_tokens=4)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gpt2"}, "architecture 'gpt2'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4}}, "scaling 'dynamic'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"hidden_act": "relu2"}, "activation 'relu2'"),
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_hidden_layers": 1}, "no use for.*layers.1"),
    ],
)
def test_what_is_not_known_is_refused_by_name(one_engine, tmp_path, changes, words):
    edit_json(decoders.tiny_decoder(tmp_path) / "config.json", **changes)
    with pytest.raises(lp.UnsupportedError, match=words):
        TextGenerator.from_pretrained(tmp_path, one_engine)


def test_a_fault_in_a_quantised_kernel_is_blamed_on_its_op_and_layer(one_engine, tmp_path):
    model = TextGenerator.from_pretrained(
        decoders.tiny_decoder(tmp_path), one_engine, quantize="q8_0"
    )
    seen = []

    def is_fourth(recipe):
        seen.extend([recipe] * (recipe.op.contract.name == "fused_projections"))
        return len(seen) == 4 and seen[-1] is recipe

    with (
        one_engine.record("all") as trace,
        faults.broken(one_engine, faults.one_percent, when=is_fourth),
    ):
        model.generate([5], max_tokens=1)
    blamed = trace.check().first_failure
    assert (blamed.contract.name, blamed.scope) == ("fused_projections", "layers.1.mlp.gate_proj")


@pytest.mark.pretrained
def test_smollm2_agrees_with_transformers(one_engine):
    model = TextGenerator.from_pretrained(decoders.SMOL, one_engine, "float32", context=64)
    assert model.tokenize("The capital of France is") == CAPITAL
    assert model.tokenize("x  12") == AutoTokenizer.from_pretrained(decoders.SMOL).encode("x  12")
    assert_near(model.logits(CAPITAL), decoders.logits(decoders.SMOL, CAPITAL))
    assert model.generate(CAPITAL, max_tokens=6).tokens == PARIS


@pytest.mark.thorough
@pytest.mark.pretrained
def test_smollm2_from_gguf_in_16_bits(tmp_path):
    """Its residual stream passes 24,000, its head is tied, and here it has two end tokens."""
    folder = ModelFiles(decoders.SMOL).require("model.safetensors").parent
    files = [
        ModelFiles(decoders.SMOL).require(f"{n}.json")
        for n in ("config", "tokenizer", "tokenizer_config")
    ]
    saved = decoders.to_gguf(
        folder, tmp_path / "m.gguf", "F16", edit=lambda w: w.add_eot_token_id(30)
    )
    with lp.Engine(binding=BINDINGS[-1]) as engine:
        model = TextGenerator.from_pretrained(saved, engine, context=64)
        assert engine.memory().live_bytes < 1.05 * saved.stat().st_size
        result = model.generate("The capital of France is")
        assert (result.text, result.finish_reason) == (" Paris", "stop")
        theirs = decoders.tokenizers.Tokenizer.from_str(files[1].read_text())
        for text in decoders.TEXTS:
            assert model.tokenize(text) == theirs.encode(text).ids
    saved.unlink()
