"""The keys of a GGUF file that describe its architecture. Each is applied, or else refused."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

import lapilli as lp
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.config import Config

T = TypeVar("T")
# Converters write these for any model, and they do not change a decoder's logits.
_WITHOUT_EFFECT = (
    "vocab_size",
    "pooling_type",
    "tensor_data_layout",
    "attention.layer_norm_epsilon",
    "rope.freq_base_swa",
    "rope.scaling.finetuned",
    "rope.scaling.yarn_",
)
# At these values a key asks for nothing that a plain decoder does not do.
_NEUTRAL: Mapping[str, Any] = {
    "attention.causal": True,
    "attention.max_alibi_bias": 0,
    "attention.clamp_kqv": 0,
    "attention.sliding_window": 0,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "nextn_predict_layers": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_group_count": 0,
    "expert_group_used_count": 0,
}
_ROTATED_WEIGHTS = "prism.hadamard."  # llama.cpp reads these keys for every architecture


class GgufConfig(Config):
    """The keys `ARCHITECTURE.*` without that prefix. It notes which of them have been read."""

    def __init__(self, checkpoint: Checkpoint, architecture: str) -> None:
        self._prefix, metadata = f"{architecture}.", checkpoint.metadata
        self._unread = {
            key: value
            for key, value in metadata.items()
            if key.startswith((self._prefix, _ROTATED_WEIGHTS))
        }
        values = {
            key.removeprefix(self._prefix): value.tolist() if type(value) is np.ndarray else value
            for key, value in self._unread.items()
        }
        super().__init__(values, checkpoint.origin)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        self.raw(key)
        return super().get(key, kind, default)

    def raw(self, key: str) -> Any:
        self._unread.pop(self._prefix + key, None)
        return super().raw(key)

    def refuse_unread(self) -> None:
        refused = []
        for full_key in self._unread:
            key = full_key.removeprefix(self._prefix)
            value = super().raw(key)
            if not key.startswith(_WITHOUT_EFFECT) and value != _NEUTRAL.get(key):
                refused.append(f"{full_key:.80} = {value!r:.40}")
        if refused:
            raise lp.UnsupportedError(
                f"{self.origin}: Lapilli cannot honour {', '.join(refused[:8])}"
            )
