"""GGUF files, whole and damaged."""

import contextlib
import random
import struct

import gguf
import numpy as np
import pytest

import lapilli as lp
from lapilli.models import TextGenerator
from lapilli.models.loading import open_decoder
from tests.models import decoders


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return decoders.tiny_decoder(tmp_path_factory.mktemp("decoder"))


@pytest.fixture(scope="module")
def whole(folder):
    return decoders.to_gguf(folder, folder / "model.gguf", "Q4_0").read_bytes()


def test_parts_give_the_same_logits_and_a_missing_one_is_named(one_engine, folder, whole, tmp_path):
    decoders.to_gguf(folder, tmp_path / "m.gguf", "Q4_0", split_max_tensors=8)
    first, second, _ = sorted(tmp_path.iterdir())
    expected = TextGenerator.from_pretrained(folder, one_engine, filename="model.gguf").logits("ab")
    for part in (first, second):
        assert np.array_equal(
            TextGenerator.from_pretrained(part, one_engine).logits("ab"), expected
        )
    second.unlink()
    with pytest.raises(FileNotFoundError, match=r"00002-of-00003\.gguf, part 2 of 3"):
        TextGenerator.from_pretrained(first, one_engine)
    with pytest.raises(lp.FormatError, match="one of 3 parts"):
        TextGenerator.from_pretrained(first.rename(tmp_path / "m.gguf"), one_engine)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: b"", "cut short"),
        (lambda data: data[:900], "cut short"),
        (lambda data: data[:-100], r"cut short: it has \d+ of \d+ bytes"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (lambda data: b"<!DOCTYPE html>", "web page"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "big-endian"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "damaged: it claims"),
        (lambda data: data[:24] + struct.pack("<Q", 2**40) + data[32:], "damaged.*claims"),
    ],
)
def test_a_bad_file_says_how(one_engine, whole, tmp_path, spoil, words):
    (tmp_path / "m.gguf").write_bytes(spoil(whole))
    with pytest.raises(lp.FormatError, match=words):
        TextGenerator.from_pretrained(tmp_path / "m.gguf", one_engine)


def test_a_spoiled_header_gives_a_checkpoint_or_an_error_of_ours(folder, whole, tmp_path):
    header, draw = gguf.GGUFReader(folder / "model.gguf").data_offset, random.Random(0)
    refused = 0
    for trial in range(400):
        data = bytearray(whole)
        for at in draw.sample(range(700 if trial % 2 else header), draw.choice([1, 1, 3])):
            data[at] = draw.choice([0, 1, 0x7F, 0xFF, data[at] ^ 1 << draw.randrange(8)])
        (path := tmp_path / "m.gguf").write_bytes(data)
        refused += 1
        with contextlib.suppress(lp.LapilliError):
            source = open_decoder(path)
            assert all(t.read().nbytes == t.nbytes for t in source.tensors.values())
            source.text_side()[0].encode("ab")
            refused -= 1
    assert 100 < refused < 400


def _in_tq1(writer):
    kind = gguf.GGMLQuantizationType.TQ1_0
    writer.add_tensor("output.weight", np.zeros((1, 54), np.uint8), raw_dtype=kind)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pre": "unheard-of"}, "pre-tokenizer 'unheard-of'"),
        ({"edit": _in_tq1}, "TQ1_0"),
        ({"edit": lambda w: w.add_string("llama.rope.scaling.type", "ntk")}, "'ntk'"),
        ({"edit": lambda w: w.add_expert_count(8)}, "experts"),
        ({"edit": lambda w: w.add_string("general.architecture", "mamba")}, "'mamba'"),
        ({"edit": lambda w: w.add_clamp_kqv(8)}, "attention.clamp_kqv = 8"),
        ({"edit": lambda w: w.add_causal_attention(False)}, "attention.causal = False"),
        ({"edit": lambda w: w.add_sliding_window_pattern(2)}, "sliding_window_pattern = 2"),
        ({"edit": lambda w: w.add_final_logit_softcapping(30)}, "final_logit_softcapping"),
        ({"edit": lambda w: w.add_value_length(16)}, "value_length"),
        ({"edit": lambda w: w.add_rope_dimension_count(16)}, "dimension_count"),
        ({"edit": lambda w: w.add_uint32("prism.hadamard.version", 1)}, "hadamard"),
        ({"edit": lambda w: w.add_tensor("blk.0.attn_q.scale", np.ones(1, "f"))}, "attn_q.scale"),
    ],
)
def test_what_is_not_known_is_refused_by_name(one_engine, folder, tmp_path, options, words):
    with pytest.raises(lp.UnsupportedError, match=words):
        TextGenerator.from_pretrained(
            decoders.to_gguf(folder, tmp_path / "m.gguf", **options), one_engine
        )
