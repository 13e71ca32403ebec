"""Decoders in the forms that their makers publish: beside towers, in 8-bit floats, in MXFP4."""

import json
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import lapilli as lp
from lapilli.io.stored import OpenFile
from lapilli.models import TextGenerator
from lapilli.models.loading import open_decoder
from tests.models import converter, decoders
from tests.models.decoders import TOKENS, assert_near
from tests.models.references import edit_json

VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1, "head_dim": 8, "image_size": 8, "patch_size": 4}


def tiny(folder, kind, **changes):
    return decoders.tiny_decoder(folder, kind, sizes=decoders.DISTINCT_SIZES, **changes)


def logits(path, engine, **options):
    return TextGenerator.from_pretrained(path, engine, **options).logits(TOKENS)


def edit_tensors(folder, change):
    tensors = change(load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def add_vision_tower(folder, model_type, **settings):
    """Save the folder's text model again, inside one of transformers' models that see."""
    text = decoders.reference(folder)
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text.config.to_dict(),
        vision_config=dict(VISION),
        tie_word_embeddings=text.config.tie_word_embeddings,
        **settings,
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(folder)


@pytest.mark.turns(1)
@pytest.mark.parametrize(
    ("kind", "model_type", "settings"),
    [
        ("ministral3", "mistral3", {}),
        ("gemma3", "gemma3", {"mm_tokens_per_image": 4}),
        ("gemma4", "gemma4", {}),
        ("llama3", "llava", {}),
    ],
)
def test_a_model_with_a_vision_tower_reads_only_its_text_model(
    one_engine, tmp_path, monkeypatch, kind, model_type, settings
):
    expected = decoders.logits(tiny(tmp_path, kind), TOKENS)
    add_vision_tower(tmp_path, model_type, **settings)
    edit_tensors(tmp_path, lambda tensors: tensors | {"mtp.fc.weight": torch.ones(4, 4)})
    read_names, make_tensor = set(), OpenFile.tensor

    def noting_reads(file, name, extent):
        tensor = make_tensor(file, name, extent)
        return replace(
            tensor, read_rows=lambda *span: read_names.add(name) or tensor.read_rows(*span)
        )

    monkeypatch.setattr(OpenFile, "tensor", noting_reads)
    assert_near(logits(tmp_path, one_engine), expected)
    names = load_file(tmp_path / "model.safetensors")
    assert any("vision" in name for name in names)
    assert read_names == {name for name in names if "language_model" in name or "lm_head" in name}


def test_a_gguf_files_layers_for_multi_token_prediction_are_left_out(one_engine, tmp_path):
    folder = decoders.tiny_decoder(tmp_path)
    plain = decoders.to_gguf(folder, tmp_path / "plain.gguf")

    def add_layer(metadata, tensors):
        metadata.update({"llama.block_count": 3, "llama.nextn_predict_layers": 1})
        tensors["blk.2.nextn.eh_proj.weight"] = tensors["blk.2.attn_q.weight"] = np.ones(
            (4, 4), "f"
        )

    longer = decoders.rewritten(plain, tmp_path / "longer.gguf", add_layer)
    assert_near(logits(longer, one_engine), decoders.logits(folder, TOKENS))
    only_head = decoders.to_gguf(
        folder, tmp_path / "h.gguf", edit=lambda w: w.add_nextn_predict_layers(2)
    )
    with pytest.raises(lp.UnsupportedError, match="2 of its 2 layers are for multi-token"):
        open_decoder(only_head)


def save_in_float8(folder, block=None):
    """Round the layers' weights to 8-bit floats. Return transformers' logits for that folder."""

    def rounded(tensors):
        for name in [name for name in tensors if "layers" in name and name.endswith("proj.weight")]:
            if "vision" in name:
                continue
            weight = tensors[name]
            rows, width = block or weight.shape
            scale = 0.002 + 0.004 * torch.rand(len(weight) // rows, weight.shape[1] // width)
            spread = scale.repeat_interleave(rows, 0).repeat_interleave(width, 1)
            tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scale if block else scale.reshape(())
            if not block:
                tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.5)
        return tensors

    edit_tensors(folder, rounded)
    scheme = {"activation_scheme": "dynamic" if block else "static", "weight_block_size": block}
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"} | scheme)
    return decoders.logits(folder, TOKENS)


@pytest.mark.parametrize(("kind", "block"), [("ministral3", None), ("qwen3-yarn", [16, 32])])
def test_weights_in_8_bit_floats_are_scaled_as_transformers_does(one_engine, tmp_path, kind, block):
    plain_bytes = open_decoder(tiny(tmp_path, kind), dtype="bfloat16").weight_bytes()
    expected = save_in_float8(tmp_path, block)
    assert_near(logits(tmp_path, one_engine, dtype="float32"), expected)
    assert open_decoder(tmp_path).weight_bytes() == plain_bytes
    scale = "model.layers.1.mlp.up_proj.weight_scale_inv"
    edit_tensors(tmp_path, lambda tensors: tensors | {scale: torch.ones(2, 2)})
    with pytest.raises(lp.FormatError, match=r"weight_scale_inv has the shape \[2, 2\]"):
        open_decoder(tmp_path)
    edit_tensors(tmp_path, lambda tensors: {n: t for n, t in tensors.items() if n != scale})
    with pytest.raises(lp.FormatError, match=f"has no {scale}"):
        open_decoder(tmp_path)


@pytest.mark.thorough
def test_a_gguf_file_that_keeps_the_8_bit_floats(one_engine, tmp_path):
    folder = tiny(tmp_path, "ministral3")
    edit_tensors(folder, lambda tensors: {name: t.bfloat16() for name, t in tensors.items()})
    expected = save_in_float8(folder)
    saved = converter.convert(folder, tmp_path / "m.gguf", "--outtype", "auto")
    assert b"blk.0.attn_q.scale" in saved.read_bytes()
    assert_near(logits(saved, one_engine, dtype="float32"), expected)


@pytest.mark.parametrize("in_gguf", [False, True])
@pytest.mark.thorough(in_gguf=True)
def test_gpt_oss_keeps_its_experts_in_mxfp4(one_engine, tmp_path, in_gguf):
    folder, widened = (tiny(tmp_path / name, "gpt-oss") for name in ("mxfp4", "widened"))
    packed, unpacked = (load_file(each / "model.safetensors") for each in (folder, widened))
    for name in [name for name in unpacked if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, width, rows = packed.pop(name).shape
        blocks = torch.randint(256, (experts, rows, width // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        unpacked[name] = convert_moe_packed_tensors(
            blocks, scales, dtype=torch.float32
        ).contiguous()
    edit_tensors(folder, lambda _: packed)
    edit_tensors(widened, lambda _: unpacked)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    path = converter.convert(folder, tmp_path / "m.gguf") if in_gguf else folder
    expected = decoders.logits(widened, TOKENS)
    assert_near(logits(path, one_engine, dtype="float32"), expected)
    assert open_decoder(path).weight_bytes() < open_decoder(widened).weight_bytes() / 3
    assert_near(logits(path, one_engine, cache_dtype="float32"), expected, 1e-2)


def test_gemma_4_with_the_older_config_and_weights_for_keys_that_are_shared(one_engine, tmp_path):
    expected = decoders.logits(tiny(tmp_path, "gemma4"), TOKENS)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["per_layer_config"]
    (tmp_path / "config.json").write_text(json.dumps(config | {"global_head_dim": 56}))
    names = [f"model.layers.5.self_attn.{name}.weight" for name in ("k_proj", "v_proj", "k_norm")]
    edit_tensors(tmp_path, lambda tensors: tensors | {name: torch.ones(3) for name in names})
    assert_near(logits(tmp_path, one_engine), expected)


@pytest.mark.thorough
def test_gemma_4_in_its_unified_form(one_engine, tmp_path, monkeypatch):
    settings = decoders.KINDS["gemma4"].settings
    settings = {key: value for key, value in settings.items() if "per_layer" not in key}
    monkeypatch.setitem(decoders.KINDS, "unified", decoders.Kind("gemma4_unified_text", settings))
    assert_near(logits(tiny(tmp_path, "unified"), one_engine), decoders.logits(tmp_path, TOKENS))


def test_no_part_of_gemma_4s_per_layer_table_is_larger_than_its_embedding(tmp_path):
    """At the size of E4B the table has 2.8 billion weights, and no device binds that many."""
    config = open_decoder(tiny(tmp_path, "gemma4")).config
    real = replace(config, vocab_size=2**18, hidden_size=2560, hidden_size_per_layer_input=256)
    parts = replace(real, num_layers=42).per_layer_parts
    assert [row for rows in parts for row in rows] == list(range(2**18))
    assert max(map(len, parts)) * 42 * 256 * 4 <= 2**30
    assert [len(rows) for rows in config.per_layer_parts] == [112, 112, 56]


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["gemma4", "gemma4-experts"])
def test_gemma_4s_large_activations_do_not_overflow_float16(emulated, tmp_path, kind):
    """The card's matrix hardware rounds a product's inputs, and the cache is float16."""
    folder = tiny(tmp_path, kind, global_head_dim=64)
    gains = {"input_layernorm": 1e3, "feedforward_layernorm": 1e3, "v_proj": 1e2, "k_proj": 1e2}
    gains |= {"post_attention_layernorm": 1e5, "q_norm": 0.1}

    def enlarged(name, tensor):
        gain = next((gain for part, gain in gains.items() if part in name), 1)
        return (tensor * gain).half().float() if tensor.ndim > 1 else tensor * gain

    edit_tensors(folder, lambda tensors: {n: enlarged(n, t) for n, t in tensors.items()})
    found = logits(folder, emulated("amd-rdna3"), dtype="float16", context=32)
    assert_near(found, decoders.logits(folder, TOKENS), 2e-2)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"num_kv_shared_layers": 5}, lp.FormatError, "no earlier one of their kind"),
        ({"num_kv_shared_layers": -1}, lp.FormatError, "'num_kv_shared_layers' is -1"),
        ({"vocab_size_per_layer_input": 8}, lp.FormatError, "each of the 280 tokens needs one"),
        ({"per_layer_config": {"9": {}}}, lp.FormatError, "'9', which is no layer"),
        ({"per_layer_config": {"1": {"sliding_window": 2}}}, lp.UnsupportedError, "sliding_window"),
        ({"per_layer_config": {"1": {"head_dim": 2**40}}}, lp.FormatError, "claims heads of width"),
        ({"use_bidirectional_attention": "all"}, lp.UnsupportedError, "use_bidirectional"),
    ],
)
def test_a_gemma_4_that_cannot_be_built_says_why(tmp_path, changes, error, words):
    edit_json(tiny(tmp_path, "gemma4") / "config.json", **changes)
    with pytest.raises(error, match=words):
        open_decoder(tmp_path)


def test_yarn_lets_the_context_pass_the_configs(one_engine, tmp_path):
    """Qwen's model cards add `rope_scaling` and leave `max_position_embeddings` as it is."""
    folder = decoders.tiny_decoder(tmp_path, max_position_embeddings=8)
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
    edit_json(folder / "config.json", rope_parameters=None, rope_scaling=scaling)
    expected = decoders.logits(folder, TOKENS)
    assert_near(logits(folder, one_engine, context=32), expected)

    def add_yarn(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(4.0)
        writer.add_rope_scaling_orig_ctx_len(8)
        writer.add_rope_scaling_yarn_attn_factor(0.8782488562869419)  # vLLM's, which both ignore

    assert_near(
        logits(decoders.to_gguf(folder, folder / "m.gguf", edit=add_yarn), one_engine), expected
    )
    with pytest.raises(lp.LimitError, match="trained for 32 tokens"):
        logits(folder, one_engine, context=33)
