"""The manual's example of a new family, against transformers."""

import sys
import types

import pytest

import lapilli as lp
from lapilli.io.config import Config
from lapilli.models import TextGenerator, registry
from lapilli.models.decoder import Decoder
from lapilli.models.families.llama import Llama, Mistral
from tests.manual import example
from tests.models import decoders
from tests.models.decoders import TOKENS, assert_near

MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}


def add_multipliers(writer):
    writer.add_embedding_scale(3.0)
    writer.add_attention_scale(0.1)
    writer.add_residual_scale(0.4)
    writer.add_logit_scale(2.0)


def test_the_manuals_granite_is_short_and_agrees_with_transformers(
    one_engine, tmp_path, monkeypatch
):
    source, family = example("adding-a-family.md", {}), types.ModuleType("granite")
    assert len(source.splitlines()) < 100
    monkeypatch.setitem(sys.modules, "granite", family)
    monkeypatch.setattr(registry, "_DECODERS", list(registry._DECODERS))
    monkeypatch.setitem(decoders.KINDS, "granite", decoders.Kind("granite", MULTIPLIERS))
    exec(source, vars(family))
    registry.register_decoder(family.Granite)

    folder = decoders.tiny_decoder(tmp_path, "granite", eos_token_id=0)
    expected = decoders.logits(folder, TOKENS)
    for path in (folder, decoders.to_gguf(folder, tmp_path / "m.gguf", edit=add_multipliers)):
        model = TextGenerator.from_pretrained(path, one_engine)
        assert_near(model.logits(TOKENS), expected)
    assert model.generate(TOKENS, max_tokens=4).tokens == decoders.greedy(folder, TOKENS, 4)


def test_a_subclass_takes_its_parents_names_only_if_it_lists_none(monkeypatch):
    def families():
        names = [Config({"model_type": name}, "config") for name in ("llama", "mistral")]
        in_gguf = registry.decoder_for_gguf(Config({"general.architecture": "llama"}, "file"))
        return [*map(registry.decoder_for_transformers, names), in_gguf]

    monkeypatch.setattr(registry, "_DECODERS", list(registry._DECODERS))
    registry.register_decoder(type("Relative", (Llama,), {"model_types": ("relative",)}))
    mistral = registry.register_decoder(type("MyMistral", (Mistral,), {}))
    assert families() == [Llama, mistral, Llama]
    llama = registry.register_decoder(type("MyLlama", (Llama,), {}))
    assert families() == [llama, mistral, llama]
    for nameless in (Decoder, type("Text", (Llama,), {"model_types": "text"})):
        with pytest.raises(lp.ArgumentError, match="must list its names in the tuple"):
            registry.register_decoder(nameless)
