"""The families of models, found by the names that their files give."""

from collections.abc import Iterable
from typing import TypeVar

from lapilli.base.errors import ArgumentError, FormatError, UnsupportedError
from lapilli.io.config import Config
from lapilli.models.decoder import Decoder
from lapilli.models.encoder import Encoder
from lapilli.models.families import (
    bert,
    gemma3,
    gemma4,
    gpt_oss,
    granite_moe,
    lfm2,
    llama,
    ministral3,
    modern_bert,
    phi3,
    qwen,
    qwen3_5,
    qwen3_moe,
    resnet,
    smollm3,
)

Family = TypeVar("Family", bound=type)

_DECODERS: list[type[Decoder]] = [
    llama.Llama,
    llama.Mistral,
    ministral3.Ministral3,
    smollm3.SmolLM3,
    qwen.Qwen2,
    qwen.Qwen3,
    qwen3_moe.Qwen3Moe,
    granite_moe.GraniteMoe,
    gemma3.Gemma3,
    gemma4.Gemma4,
    gpt_oss.GptOss,
    phi3.Phi3,
    qwen3_5.Qwen35,
    qwen3_5.Qwen35Moe,
    lfm2.Lfm2,
]
_ENCODERS: list[type[Encoder]] = [
    bert.Bert,
    bert.DistilBert,
    bert.Roberta,
    bert.MPNet,
    modern_bert.ModernBert,
]
_IMAGE_CLASSIFIERS = [resnet.ResNet]
_KINDS_OF_NAME = ("model_types", "gguf_architectures", "architectures")


class UnknownArchitectureError(UnsupportedError):
    """No family of the kind that was asked for has a model's architecture."""

    architecture: object = None  # as the config names it


def register_decoder(family: type[Decoder]) -> type[Decoder]:
    """Add a family from outside the package. It goes before a built-in one of the same name.

    A subclass that lists no names of its own takes the place of the family that it inherits from.
    """
    if not (isinstance(family, type) and issubclass(family, Decoder)):
        raise ArgumentError(f"register_decoder: expected a Decoder class, not {family!r:.60}")
    names = [_names_of(family, kind) for kind in ("model_types", "gguf_architectures")]
    if not any(names) or any(isinstance(each, str) for each in names):
        raise ArgumentError(
            f"register_decoder: {family.__name__} must list its names in the tuple model_types or "
            f"gguf_architectures, but they are {names[0]!r} and {names[1]!r}"
        )
    _DECODERS.append(family)
    return family


def decoder_for_transformers(config: Config) -> type[Decoder]:
    """A model that no family names may still wrap a text model that one does."""
    known = [name for family in _DECODERS for name in _names_of(family, "model_types")]
    inner = config.section("text_config")
    if config.raw("model_type") not in known and inner.raw("model_type") in known:
        config = inner
    return _find(_DECODERS, "model_types", config, "model_type", "TextGenerator")


def decoder_for_gguf(metadata: Config) -> type[Decoder]:
    return _find(_DECODERS, "gguf_architectures", metadata, "general.architecture", "TextGenerator")


def encoder_for(config: Config) -> type[Encoder]:
    return _find(_ENCODERS, "model_types", config, "model_type", "TextEncoder")


def image_classifier_for(config: Config) -> type[resnet.ResNet]:
    return _find(_IMAGE_CLASSIFIERS, "architectures", config, "architecture", "ImageClassifier")


def _names_of(family: type, kind: str) -> tuple[str, ...]:
    """A family's names of one kind, from the nearest class that lists names of any kind.

    So Mistral, which lists only `model_types`, does not answer to Llama's name in GGUF.
    """
    for base in family.__mro__:
        if any(each in vars(base) for each in _KINDS_OF_NAME):
            names: tuple[str, ...] = vars(base).get(kind, ())
            return names
    return ()


def _find(families: Iterable[Family], names: str, config: Config, key: str, user: str) -> Family:
    by_name = {name: family for family in families for name in _names_of(family, names)}
    name = config.raw(key)
    if isinstance(name, str) and name in by_name:
        return by_name[name]
    other_keys = ("architecture", "architectures", "model_type")  # of another library's config
    name = name or next(filter(None, map(config.raw, other_keys)), None)
    if name is None:
        raise FormatError(f"{config.origin}: {key!r} is missing")
    error = UnknownArchitectureError(
        f"{config.origin}: the architecture {name!r:.60} is not supported; {user} runs "
        f"{', '.join(by_name)}"
    )
    error.architecture = name
    raise error
