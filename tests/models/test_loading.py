"""Whatever a decoder's files hold is applied or refused: their tensors, and their keys."""

import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import lapilli as lp
from lapilli.models import TextGenerator
from lapilli.models.distribution import Share
from lapilli.models.loading import open_decoder
from tests.conftest import BINDINGS
from tests.models import decoders
from tests.models.decoders import TOKENS, assert_near
from tests.models.references import edit_json

EMBEDDING = "model.embed_tokens.weight"


def edit_tensors(folder, change):
    tensors = change(load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def logits(path, engine, **options):
    return TextGenerator.from_pretrained(path, engine, **options).logits(TOKENS)


def test_a_stored_head_is_used_under_a_tie_and_shared_if_it_is_equal(one_engine, tmp_path):
    folder = decoders.tiny_decoder(tmp_path)
    tied_bytes = open_decoder(folder).weight_bytes()
    edit_tensors(folder, lambda t: t | {"lm_head.weight": t[EMBEDDING].clone()})
    assert open_decoder(folder).weight_bytes() == tied_bytes

    def with_another_last_row(tensors):
        tensors["lm_head.weight"][-1] += 1
        return tensors

    edit_tensors(folder, with_another_last_row)
    assert_near(logits(folder, one_engine), decoders.logits(folder, TOKENS))
    edit_tensors(folder, lambda t: {name: t[name] for name in t if name != EMBEDDING})
    assert_near(logits(folder, one_engine), decoders.logits(folder, TOKENS))
    edit_json(folder / "config.json", tie_word_embeddings=False)
    with pytest.raises(lp.FormatError, match=r"no tensor for 'embed_tokens\.weight'"):
        open_decoder(folder)


def test_a_tensor_that_nothing_reads_is_refused_unless_it_is_listed_as_unused(tmp_path):
    folder = decoders.tiny_decoder(tmp_path)
    attention = "model.layers.0.self_attn"
    edit_tensors(folder, lambda t: t | {f"{attention}.rotary_emb.inv_freq": torch.ones(16)})
    open_decoder(folder)
    edit_tensors(folder, lambda t: t | {f"{attention}.q_proj.bias": torch.ones(128)})
    with pytest.raises(lp.UnsupportedError, match=f"no use for: '{attention}.q_proj.bias'"):
        open_decoder(folder)


LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
SHORT_AND_LONG = {"short_factor": [1.0, 1.5] * 8, "long_factor": [2.0, 3.0] * 8}


@pytest.mark.turns(2)
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"rope_scaling": LINEAR}),  # which goes before rope_parameters
        ("llama", {"rope_parameters": None, "rope_theta": 50.0, "hidden_act": "gelu_new"}),
        ("llama", {"sliding_window": 3, "final_logit_softcapping": 1.0}),  # which Llama ignores
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"use_sliding_window": False, "layer_types": None}),
        ("gemma3", {"layer_types": None, "sliding_window_pattern": 2, "query_pre_attn_scalar": 7}),
        ("gemma3", {"rope_parameters": None, "rope_scaling": LINEAR, "rope_local_base_freq": 9.0}),
        ("gemma3", {"final_logit_softcapping": 2.0}),
        ("gemma3", {"rope_parameters": None, "rope_scaling": YARN}),
        ("qwen2", {"rope_scaling": YARN | {"attention_factor": 1.5, "truncate": False}}),
        ("mistral", {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 2.0}}),
        ("smollm3", {"no_rope_layers": None, "no_rope_layer_interval": 2}),
        ("smollm3", {"layer_types": None, "use_sliding_window": True, "sliding_window": 3}),
        ("gpt-oss", {"swiglu_limit": 1.0, "layer_types": None, "rope_parameters": None}),
        ("phi3", {"layer_types": ["full_attention"] * 2}),
        (
            "phi3",
            {
                "rope_parameters": None,
                "rope_scaling": SHORT_AND_LONG | {"type": "su"},
                "original_max_position_embeddings": 64,
            },
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_a_configs_key_has_its_effect_in_transformers(one_engine, tmp_path, kind, changes):
    folder = decoders.tiny_decoder(tmp_path, kind)
    edit_json(folder / "config.json", **changes)
    assert_near(logits(folder, one_engine), decoders.logits(folder, TOKENS))


def test_biases_and_fused_projections_load_from_a_folder_and_from_gguf(one_engine, tmp_path):
    folder = decoders.tiny_decoder(tmp_path, attention_bias=True, mlp_bias=True)
    expected = decoders.logits(folder, TOKENS)
    assert_near(logits(folder, one_engine), expected)

    def fuse(writer):
        for name in (f"blk.{n}.attn_{{}}.{kind}" for n in range(2) for kind in ("weight", "bias")):
            parts = [writer.tensors[0].pop(name.format(part)).tensor for part in "qkv"]
            writer.add_tensor(name.format("qkv"), np.concatenate(parts))

    saved = decoders.to_gguf(folder, tmp_path / "m.gguf", edit=fuse)
    assert_near(logits(saved, one_engine), expected)


def _scale_linear(writer):
    writer.add_float32("llama.rope.scale_linear", 4)
    writer.add_causal_attention(True)
    writer.add_vocab_size(260)


@pytest.mark.parametrize(
    ("kind", "edit", "changes"),
    [
        ("llama", _scale_linear, {"rope_scaling": LINEAR}),
        (
            "gemma3",
            lambda w: w.add_sliding_window_pattern(3),
            {"layer_types": None, "sliding_window_pattern": 3},
        ),
        (
            "gemma3",
            lambda w: w.add_sliding_window_pattern([False, True] * 3),
            {"layer_types": ["full_attention", "sliding_attention"] * 3},
        ),
    ],
    ids=["scale_linear", "period", "flags"],
)
def test_a_gguf_key_has_the_effect_of_the_configs(one_engine, tmp_path, kind, edit, changes):
    folder = decoders.tiny_decoder(tmp_path, kind)
    saved = decoders.to_gguf(folder, tmp_path / "m.gguf", edit=edit)
    edit_json(folder / "config.json", **changes)
    assert_near(logits(saved, one_engine), decoders.logits(folder, TOKENS))


def test_requantising_takes_little_more_room_than_its_result(tmp_path):
    """The table is large enough to be converted in several pieces."""
    folder = decoders.tiny_decoder(tmp_path, vocab_size=40_000, num_hidden_layers=1)
    saved = decoders.to_gguf(folder, tmp_path / "m.gguf", "Q8_0")
    table = next(t for t in gguf.GGUFReader(saved).tensors if t.name == "token_embd.weight")
    q4_0, values = gguf.GGMLQuantizationType.Q4_0, gguf.dequantize(table.data, table.tensor_type)
    with lp.Engine(binding=BINDINGS[-1]) as engine:
        source = open_decoder(saved, quantize="q4_0")
        weight = source.load([Share(engine, range(0), [], [])], 16).embed_tokens.weight
        assert engine.memory().peak_bytes < source.weight_bytes() + values.nbytes / 2
        assert np.array_equal(
            weight.dequantize(), gguf.dequantize(gguf.quantize(values, q4_0), q4_0)
        )


@pytest.mark.parametrize("name", ["model.safetensors", "model.gguf"])
def test_a_file_that_changes_while_it_loads_gives_the_opened_one_or_an_error(
    one_engine, tmp_path, name
):
    folder, other = (decoders.tiny_decoder(tmp_path / each) for each in "ab")
    edit_tensors(other, lambda tensors: {key: -tensor for key, tensor in tensors.items()})
    for each in (folder, other):
        decoders.to_gguf(each, each / "model.gguf")
    expected, filename = decoders.logits(folder, TOKENS), name if name == "model.gguf" else None
    source = open_decoder(folder, filename=filename)
    shutil.copy(other / name, tmp_path / "new").replace(folder / name)
    assert_near(TextGenerator(source, one_engine).logits(TOKENS), expected)
    for written in (b"", (other / name).read_bytes()):
        shutil.copy2(other / name, folder / name)
        source = open_decoder(folder, filename=filename)
        (folder / name).write_bytes(written)
        with pytest.raises(lp.FormatError, match="was written to while it loaded"):
            TextGenerator(source, one_engine)
