"""What a family of text encoders offers to `TextEncoder` and `CrossEncoder`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from numpy.typing import NDArray

import lapilli as lp
from lapilli import Matrix, nn
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.config import Config


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """The sizes that all encoders have. A family's config adds its own fields."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    max_position_embeddings: int
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12

    @property
    def max_length(self) -> int:
        """The most tokens of a text."""
        return self.max_position_embeddings


class Encoder(nn.Module):
    """A model from token ids to a vector for each token, whose modules have transformers' names."""

    model_types: ClassVar[tuple[str, ...]] = ()  # in config.json
    # Regular expressions with their replacements, which lead from a file's names to the modules'.
    transformers_names: ClassVar[Mapping[str, str]] = {}
    # Regular expressions for tensors that may go unread, such as the head of another task.
    unused: ClassVar[tuple[str, ...]] = ()

    config: EncoderConfig

    def __init__(self, config: Any) -> None:
        self.config = config

    @classmethod
    def config_from_transformers(cls, settings: Config) -> EncoderConfig:
        raise NotImplementedError

    @classmethod
    def tensors_from_transformers(cls, tensors: Checkpoint, config: Any) -> Checkpoint:
        """Join or transform the renamed tensors that the modules hold in another form."""
        return tensors

    def position_ids(self, ids: NDArray[Any], mask: NDArray[Any]) -> NDArray[Any] | None:
        """The tokens' positions `[texts, length]`, or None if they are 0, 1, 2 and so on."""
        return None

    def forward(
        self, ids: Matrix, mask: Matrix, positions: Matrix | None, types: Matrix | None = None
    ) -> Matrix:
        """All are `[texts, length]`, and `mask` is true at tokens. The result has one more axis."""
        raise NotImplementedError

    def add_classifier(self, num_labels: int, settings: Config) -> None:
        """Add the modules of the family's head for sequence classification."""
        raise NotImplementedError

    def classify(self, hidden: Matrix, mask: Matrix) -> Matrix:
        """That head's float32 logits `[texts, num_labels]`, from the result of `forward`."""
        raise NotImplementedError


def check_heads(config: EncoderConfig, origin: str) -> None:
    if config.hidden_size % config.num_heads:
        raise lp.FormatError(
            f"{origin}: {config.num_heads} heads do not divide a width of {config.hidden_size}"
        )
