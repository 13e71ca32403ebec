"""What a family of decoders offers: to loading, and to the scheduler."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import lapilli as lp
from lapilli import Matrix, nn
from lapilli.engine.dtypes import Array
from lapilli.generate.runner import Activations
from lapilli.generate.specs import CacheSpec
from lapilli.generate.step import Step
from lapilli.generate.text.tokenizer_classes import GENERIC, ClassRule
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.config import Config


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """The sizes that code outside a family reads. A family's config adds its own fields."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_context: int  # the longest that the model was trained for
    tie_word_embeddings: bool = False  # whether either of the embedding and the head may be absent
    context: int = 0  # the one that the model is loaded for

    @property
    def default_context(self) -> int:
        return self.max_context


class Decoder(nn.Module):
    """A language model whose modules have transformers' names, without the prefix `model.`.

    Its constructor takes the config and touches no device. Its activations are float32 whatever
    its weights are, since a residual stream can outgrow float16.
    """

    model_types: ClassVar[tuple[str, ...]] = ()  # in config.json
    gguf_architectures: ClassVar[tuple[str, ...]] = ()
    # Regular expressions with their replacements, which lead from a file's names to the modules'.
    transformers_names: ClassVar[Mapping[str, str]] = {}
    gguf_names: ClassVar[Mapping[str, str]] = {}
    # For writing adapters: the name in a layer that each kind of file has for a projection, where
    # that is not the module's own. Projections with one name are fused into one weight there.
    transformers_projections: ClassVar[Mapping[str, str]] = {}
    gguf_projections: ClassVar[Mapping[str, str]] = {}
    # Regular expressions for the tensors, once renamed, that published files hold to no purpose.
    unused: ClassVar[tuple[str, ...]] = ()
    # Keys of config.json, of those that are refused in other families, that this one applies.
    applied_keys: ClassVar[tuple[str, ...]] = ()
    # The class that `AutoTokenizer` takes where the files name none, and the model types for which
    # it takes that class whatever they name.
    tokenizer_class: ClassVar[str] = GENERIC
    imposes_tokenizer_on: ClassVar[tuple[str, ...]] = ()
    takes_mistral_regex: ClassVar[bool] = False  # whether `fix_mistral_regex` has an effect

    config: DecoderConfig
    embed_tokens: nn.Embedding
    layers: nn.ModuleList[Any]  # each holds all that it reads, since it may be on another engine

    def __init__(self, config: Any) -> None:
        self.config = config

    @property
    def engine(self) -> lp.Engine:
        engine: lp.Engine = self.embed_tokens.weight.engine
        return engine

    @classmethod
    def config_from_transformers(cls, settings: Config) -> DecoderConfig:
        raise NotImplementedError

    @classmethod
    def config_from_gguf(cls, settings: Config, tensors: Checkpoint) -> DecoderConfig:
        """`settings` has the architecture's keys. One that this does not read is refused."""
        raise NotImplementedError

    @classmethod
    def tensors_from_transformers(cls, tensors: Checkpoint, config: Any) -> Checkpoint:
        """Split or transform the renamed tensors that the modules hold in another form.

        An adapter's matrices pass through here too, so only rows may be split or reordered.
        """
        return tensors

    @classmethod
    def tensors_from_gguf(cls, tensors: Checkpoint, config: Any) -> Checkpoint:
        """As `tensors_from_transformers`, and undo what llama.cpp's converter did."""
        return tensors

    @classmethod
    def adapter_columns(cls, path: str, config: Any, *, is_gguf: bool) -> Array | None:
        """The order in which to take an adapter's columns for this linear layer, if not as stored.

        A family needs this where llama.cpp's converter reorders a layer's inputs.
        """
        return None

    @classmethod
    def is_wrapped_in_transformers(cls, config: Any, has_text_config: bool | None) -> bool:
        """Whether transformers loads the model as the `language_model` of one that also sees.

        That changes the names in PEFT's files. `has_text_config` says whether config.json has such
        a section. It is None for a GGUF file, and the answer is then that for the published models.
        """
        return bool(has_text_config)

    @classmethod
    def tokenizer_rule(cls, model_type: str) -> ClassRule:
        """How `AutoTokenizer` picks a class for a folder of this type that holds this family."""
        if model_type not in cls.model_types:  # a model such as LLaVA, which wraps a text model
            return ClassRule(GENERIC, True, cls.takes_mistral_regex)
        is_imposed = model_type in cls.imposes_tokenizer_on
        return ClassRule(cls.tokenizer_class, is_imposed, cls.takes_mistral_regex)

    def cache_specs(self) -> list[CacheSpec]:
        """What each layer keeps between tokens."""
        raise NotImplementedError

    def embed(self, tokens: Matrix) -> Matrix:
        """Return the first layer's input, float32 `[tokens, hidden_size]`."""
        raise NotImplementedError

    def layer_inputs(self, tokens: Matrix, x: Matrix) -> tuple[Matrix, ...]:
        """Return what every layer gets after x and the step. Most families have nothing."""
        return ()

    def forward(self, step: Step, layers: range, activations: Activations) -> Activations:
        """Run some of the layers, so that a model can be split. No family overrides this."""
        if not activations:
            x = self.embed(step.tokens)
            step.watch("embed_tokens", x)
            activations = (x, *self.layer_inputs(step.tokens, x))
        x, *more = activations
        for index in layers:
            x = self.layers[index](x, step, *more)
            step.watch(f"layers.{index}", x)
        return (x, *more)

    def logits(self, hidden: Matrix) -> Matrix:
        """The scores `[rows, vocab_size]` of the tokens that follow these hidden states."""
        raise NotImplementedError
