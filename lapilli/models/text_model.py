"""The text model within a checkpoint that also sees or hears, or that guesses several tokens.

The other parts are left out by their names, so their weights are never read.
"""

import re

import lapilli as lp
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.config import Config

_OTHER_PARTS = (
    r"^(model\.)?(visual|vision_tower|vision_model|audio_tower|embed_vision|embed_audio"
    r"|vision_embedder|multi_modal_projector|image_newline|mtp)(\.|$)"
)
# Versions of transformers have nested the text model in these ways.
_NESTED_NAMES = {
    r"^(model\.)?language_model\.lm_head\.": "lm_head.",
    r"^(model\.)?language_model\.(model\.)?": "model.",
}
_GGUF_LAYER = re.compile(r"blk\.(\d{1,9})\.")


def text_settings(outer: Config) -> Config:
    """Return the text model's settings, which config.json may hold in a section."""
    if outer.raw("text_config") is None:
        return outer
    shared = {key: outer.raw(key) for key in ("tie_word_embeddings", "quantization_config")}
    given = {key: value for key, value in shared.items() if value is not None}
    return Config(dict(outer.section("text_config").items()) | given, outer.origin)


def text_tensors(stored: Checkpoint) -> Checkpoint:
    """Return the text model's tensors, under the names that it has when it is saved alone."""
    return stored.without(_OTHER_PARTS).renamed(_NESTED_NAMES)


def without_prediction_layers(stored: Checkpoint, architecture: str) -> Checkpoint:
    """Drop a GGUF file's last layers for multi-token prediction, from its keys and its tensors."""
    metadata, prefix = Config(dict(stored.metadata), stored.origin), f"{architecture}."
    extra = metadata.get(f"{prefix}nextn_predict_layers", int, 0)
    if not extra:
        return stored
    total = metadata.layer_count(f"{prefix}block_count")
    if not 0 < extra < total:
        raise lp.UnsupportedError(
            f"{stored.origin}: {extra} of its {total} layers are for multi-token prediction, so it "
            "holds no whole model; load the file of the model that it belongs to"
        )
    count = total - extra
    changes = {f"{prefix}block_count": count, f"{prefix}nextn_predict_layers": 0}
    for key, value in metadata.items():
        is_per_layer = getattr(value, "shape", None) == (total,) and "rope.dimension" not in key
        if key.startswith(prefix) and is_per_layer:
            changes[key] = value[:count]

    def is_kept(name: str) -> bool:
        layer = _GGUF_LAYER.match(name)
        return layer is None or not count <= int(layer[1]) < total

    return Checkpoint(stored.origin, stored.only(is_kept).items(), {**stored.metadata, **changes})
