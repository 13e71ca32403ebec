"""The adapters that are written, as PEFT, llama.cpp's converter and Lapilli's loader see them."""

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import lapilli as lp
from lapilli.finetune import lora
from lapilli.models.loading import open_decoder
from tests.finetune.adapters import in_peft, with_random_adapter, written
from tests.models import converter, decoders
from tests.models.decoders import KINDS
from tests.models.references import edit_json


def changes(source):
    """What an adapter adds to each module's weight, where that is anything."""
    adapter, result = source.adapter, {}
    for path, scaling in adapter.scalings.items():
        a, b = (adapter.matrices[name].read() for name in lora.matrix_names(path))
        if b.any():
            result[path] = scaling * b @ a
    return result


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("form", ["folder", "adapter.gguf"])
def test_a_part_of_a_fused_weight_can_be_adapted_alone(tmp_path, form):
    folder = decoders.tiny_decoder(tmp_path / "base", "phi3")
    source = with_random_adapter(folder, ["v_proj", "1.mlp.gate_up_proj"])
    assert sorted(source.adapter.scalings) == [
        *("layers.0.self_attn.v_proj", "layers.1.mlp.gate_proj"),
        *("layers.1.mlp.up_proj", "layers.1.self_attn.v_proj"),
    ]
    loaded = open_decoder(folder, adapter=written(source, tmp_path / form))
    assert_same(changes(loaded), changes(source))


def test_routers_and_routed_experts_are_no_targets(tmp_path):
    folder = decoders.tiny_decoder(tmp_path, "qwen3_moe")
    for target in ("gate", "down_proj", "lm_head"):
        with pytest.raises(lp.ArgumentError, match=r"adapted are q_proj, k_proj, v_proj, o_proj$"):
            with_random_adapter(folder, [target])


def test_the_names_are_those_of_the_model_that_wraps_a_text_model(tmp_path):
    text = transformers.AutoConfig.from_pretrained(decoders.tiny_decoder(tmp_path, "gemma3"))
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    source = with_random_adapter(tmp_path, ["q_proj"])
    model = in_peft(tmp_path, written(source, tmp_path / "adapter"))
    layer = model.base_model.model.model.language_model.layers[5].self_attn.q_proj
    found = layer.get_delta_weight("default").detach().numpy()
    np.testing.assert_allclose(found, changes(source)["layers.5.self_attn.q_proj"], atol=1e-6)


def gguf_tensors(path):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


def merge(folder, adapter):
    """Have PEFT add an adapter to a folder's weights. The other tensors stay as they are saved."""
    tensors = load_file(folder / "model.safetensors")
    names = {name.replace("language_model.", ""): name for name in tensors}
    for path, module in in_peft(folder, adapter).base_model.model.named_modules():
        if hasattr(module, "get_delta_weight"):
            with torch.no_grad():
                tensors[names[f"{path}.weight"]] += module.get_delta_weight("default")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.thorough
@pytest.mark.turns(3)
@pytest.mark.parametrize("kind", [name for name, kind in KINDS.items() if kind.conversions])
def test_a_gguf_adapter_is_the_change_that_the_converter_makes_of_pefts_merge(tmp_path, kind):
    folder = decoders.tiny_decoder(tmp_path / "base", kind, sizes=decoders.DISTINCT_SIZES)
    if KINDS[kind].model_type == "phi3":  # without this the converter wants a SentencePiece file
        edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")

    def converted(name):
        forms = enumerate(KINDS[kind].conversions)
        paths = [converter.convert(folder, tmp_path / f"{name}{i}.gguf", *f) for i, f in forms]
        for change in KINDS[kind].rewrites[:1]:
            paths.append(decoders.rewritten(paths[0], tmp_path / f"{name}.gguf", change))
        return paths

    source, bases = with_random_adapter(folder), converted("base")
    for_peft, from_folder = written(source, tmp_path / "peft"), written(source, tmp_path / "a.gguf")
    adapters = []
    for index, base in enumerate(bases):
        on_gguf = open_decoder(base, adapter=for_peft)
        adapters.append(written(on_gguf, tmp_path / f"adapter{index}.gguf"))
        for each in (adapters[-1], written(on_gguf, tmp_path / f"peft{index}"), from_folder):
            assert_same(changes(open_decoder(folder, adapter=each)), changes(source))
    merge(folder, for_peft)
    merged = converted("merged")
    # From a folder, an adapter is written for the form that keeps the most projections apart.
    apart = max(range(len(bases)), key=lambda index: len(gguf_tensors(bases[index])))
    for index, adapter in [*enumerate(adapters), (apart, from_folder)]:
        before, after, pairs = map(gguf_tensors, (bases[index], merged[index], adapter))
        alpha = gguf.GGUFReader(adapter).fields["adapter.lora.alpha"].contents()
        found = {
            name.removesuffix(".lora_a"): alpha / len(a) * pairs[f"{name[:-1]}b"] @ a
            for name, a in pairs.items()
            if name.endswith(".lora_a")
        }
        assert_same(
            found, {n: after[n] - old for n, old in before.items() if (after[n] != old).any()}
        )
