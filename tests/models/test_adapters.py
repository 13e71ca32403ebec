"""LoRA adapters, against PEFT."""

import gguf
import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file

import lapilli as lp
from lapilli.models import TextEncoder, TextGenerator
from lapilli.models.loading import open_decoder
from tests.models import decoders, references
from tests.models.decoders import TOKENS, assert_near
from tests.models.references import edit_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def tiny_adapter(base, folder, **settings):
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(decoders.reference(base), config)
    for parameter in model.parameters():  # as made, an adapter changes nothing
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def peft_logits(model, adapter):
    with torch.no_grad():
        return (
            peft.PeftModel.from_pretrained(model, adapter)(torch.tensor([TOKENS])).logits[0].numpy()
        )


def to_gguf(adapter, path, edit=lambda writer: None):
    """A Llama's adapter as llama.cpp's convert_lora_to_gguf.py writes it."""
    writer, names = (
        gguf.GGUFWriter(path, "llama"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2),
    )
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 6)
    for key, tensor in load_file(adapter / "adapter_model.safetensors").items():
        module, _, which = key.removeprefix("base_model.model.").partition(".lora_")
        values = tensor.numpy().T.copy() if which == "embedding_A" else tensor.numpy()
        if which == "B.weight" and module.endswith(("q_proj", "k_proj")):
            values = decoders.interleaved(values, 32)
        if which:
            writer.add_tensor(f"{names.get_name(module)}.weight.lora_{'ab'['B' in which]}", values)
    edit(writer)
    decoders.write(writer)
    return path


def logits(path, engine, **options):
    return TextGenerator.from_pretrained(path, engine, **options).logits(TOKENS)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return decoders.tiny_decoder(tmp_path_factory.mktemp("base"))


@pytest.mark.turns(2)
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("phi3", {"rank_pattern": {"1.self_attn.qkv_proj": 8}, "alpha_pattern": {"o_proj": 1}}),
        ("gemma3", {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["norm"]}),
        ("qwen2", {"use_rslora": True, "bias": "all"}),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
        ("llama", {"target_modules": ["lm_head", "down_proj"], "layers_to_transform": None}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_an_adapter_gives_pefts_logits(one_engine, tmp_path, kind, settings):
    folder = decoders.tiny_decoder(tmp_path / "base", kind)
    adapter = tiny_adapter(folder, tmp_path / "adapter", **settings)
    expected = peft_logits(decoders.reference(folder), adapter)
    assert np.abs(expected - decoders.logits(folder, TOKENS)).max() > 0.05 * np.abs(expected).max()
    assert_near(logits(folder, one_engine, adapter=adapter), expected)


def test_an_adapter_beside_the_weights_is_applied_as_transformers_does(one_engine, tmp_path):
    folder = decoders.tiny_decoder(tmp_path)
    plain = decoders.logits(folder, TOKENS)
    tiny_adapter(folder, folder)
    expected, model = (
        decoders.logits(folder, TOKENS),
        TextGenerator.from_pretrained(folder, one_engine),
    )
    assert np.abs(expected - plain).max() > 0.05 * np.abs(expected).max()
    assert_near(model.logits(TOKENS), expected)
    assert model.generate(TOKENS, max_tokens=4).tokens == decoders.greedy(folder, TOKENS, 4)


def test_either_form_of_adapter_suits_either_form_of_model(one_engine, base, tmp_path):
    targets = ["embed_tokens", "q_proj", "k_proj", "up_proj"]
    adapter = tiny_adapter(base, tmp_path / "adapter", target_modules=targets)
    expected = peft_logits(decoders.reference(base), adapter)
    for model in (base, decoders.to_gguf(base, tmp_path / "model.gguf")):
        for form in (adapter / "adapter_model.safetensors", to_gguf(adapter, tmp_path / "a.gguf")):
            assert_near(logits(model, one_engine, adapter=form), expected)


def test_an_adapter_runs_beside_quantised_weights(one_engine, base, tmp_path):
    adapter, rounded = tiny_adapter(base, tmp_path / "adapter"), decoders.reference(base)
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    for weight in (each for each in rounded.parameters() if each.ndim == 2):
        weight.data = torch.tensor(gguf.dequantize(gguf.quantize(weight.data.numpy(), q4_0), q4_0))
    expected = peft_logits(rounded, adapter)
    assert_near(logits(base, one_engine, quantize="q4_0", adapter=adapter), expected, 1e-2)
    saved = decoders.to_gguf(base, tmp_path / "model.gguf", "Q4_0")
    assert_near(logits(saved, one_engine, adapter=adapter), expected, 1e-2)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"peft_type": "IA3"}, "'IA3'"),
        ({"init_lora_weights": "pissa"}, "'pissa' changes the base"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"r": 8}, "r is 8, but .* has 4"),
    ],
)
def test_a_setting_that_is_not_applied_is_refused_by_name(base, tmp_path, changes, words):
    edit_json(tiny_adapter(base, tmp_path) / "adapter_config.json", **changes)
    with pytest.raises(lp.LapilliError, match=words):
        open_decoder(base, adapter=tmp_path)


def test_an_adapter_in_the_wrong_place_says_what_is_wrong(one_engine, base, tmp_path):
    adapter = tiny_adapter(base, tmp_path / "adapter")
    saved = to_gguf(adapter, tmp_path / "a.gguf")
    activated = to_gguf(
        adapter, tmp_path / "b.gguf", lambda w: w.add_array("adapter.alora.invocation_tokens", [5])
    )
    narrow = decoders.tiny_decoder(tmp_path / "narrow", intermediate_size=96)
    shallow = decoders.tiny_decoder(tmp_path / "shallow", num_hidden_layers=1)
    for model, given, words in [
        (adapter, None, f"only an adapter; load {base} with adapter="),
        (saved, None, "give it as adapter="),
        (base, decoders.to_gguf(base, tmp_path / "m.gguf"), "a model and no adapter"),
        (base, activated, "adapter.alora.invocation_tokens"),
        (decoders.tiny_decoder(tmp_path / "qwen", "qwen2"), saved, "adapter for 'llama'"),
        (narrow, adapter, r"gate_proj\.lora_B\.weight has the shape \[160, 4\]"),
        (shallow, adapter, r"adapts 'layers\.1\."),
    ]:
        with pytest.raises(lp.LapilliError, match=words):
            open_decoder(model, adapter=given)
    encoder = references.tiny_encoder(tmp_path / "encoder")
    (adapter / "adapter_config.json").rename(encoder / "adapter_config.json")
    with pytest.raises(lp.UnsupportedError, match="an encoder takes no adapter"):
        TextEncoder.from_pretrained(encoder, one_engine)
