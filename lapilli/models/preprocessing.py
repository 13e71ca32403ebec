"""timm's transform for evaluation: resize, crop the centre, normalise."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

import lapilli as lp
from lapilli.io.config import Config

if TYPE_CHECKING:
    from PIL.Image import Image

_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # as Pillow numbers them
_MOST_RESIZED_PIXELS = 2**22
_HONOURED = "input_size crop_pct crop_mode interpolation mean std"
_OF_THE_MODEL = (
    "architecture num_classes num_features global_pool model_args label_names label_descriptions "
    "labels display_labels"
)
# Where the weights came from, and what timm uses only when it is asked to.
_HARMLESS = (
    "tag tags url file hf_hub_id hf_hub_filename source license description origin_url paper_name "
    "paper_ids notes custom_load first_conv classifier pool_size fixed_input_size min_input_size "
    "test_input_size test_crop_pct test_pool_size"
)


@dataclass(frozen=True)
class Preprocessing:
    channels: int
    height: int
    width: int
    crop_share: float
    squashes: bool
    filter: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, image: "Image") -> NDArray[np.float32]:
        """An RGB image to [channels, height, width]."""
        cropped = self._crop(image.convert("L") if self.channels == 1 else image)
        pixels = np.asarray(cropped, np.float32).reshape(self.height, self.width, -1) / 255
        pixels = (pixels - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        return pixels.transpose(2, 0, 1).astype(np.float32, copy=False)

    def _crop(self, image: "Image") -> "Image":
        width, height = self._resized(*image.size)
        left, top = round((width - self.width) / 2), round((height - self.height) / 2)
        right, bottom = left + self.width, top + self.height
        if width * height <= _MOST_RESIZED_PIXELS:
            return image.resize((width, height), self.filter).crop((left, top, right, bottom))
        # A thin strip would grow to gigabytes, so resample only the part that is kept.
        x, y = image.width / width, image.height / height
        box = (left * x, top * y, min(right * x, image.width), min(bottom * y, image.height))
        return image.resize((self.width, self.height), self.filter, box)

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        wide, high = (math.floor(size / self.crop_share) for size in (self.width, self.height))
        if self.squashes:
            return wide, high
        if wide != high:
            ratio = min(width / wide, height / high)
            return round(width / ratio), round(height / ratio)
        if width <= height:
            return wide, int(wide * height / width)
        return int(high * width / height), high


def read_preprocessing(config: Config) -> Preprocessing:
    """From timm's config.json, with its defaults. An older one has it all at the top."""
    if config.raw("pretrained_cfg") is not None:
        config.refuse_unknown(f"{_OF_THE_MODEL} pretrained_cfg")
        config = config.section("pretrained_cfg")
    config.refuse_unknown(f"{_HONOURED} {_OF_THE_MODEL} {_HARMLESS}", {"label_offset": 0})
    mode = config.get("crop_mode", str, "center")
    interpolation = config.get("interpolation", str, "bicubic")
    share = config.get("crop_pct", float, 0.875)
    if mode not in ("center", "squash") or interpolation not in _FILTERS or not 0 < share <= 1:
        raise lp.UnsupportedError(
            f"{config.origin}: ImageClassifier cannot crop {share:g} of an image in the mode "
            f"{mode!r} with {interpolation!r} interpolation; it knows up to 1, center or squash, "
            f"and {', '.join(_FILTERS)}"
        )
    size = config.get("input_size", list, [3, 224, 224])
    if len(size) != 3 or size[0] not in (1, 3) or not all(type(n) is int and n > 0 for n in size):
        raise lp.FormatError(f"{config.origin}: input_size is {size}; expected [1 or 3, H, W]")
    channels, height, width = size
    mean = _per_channel(config, "mean", [0.485, 0.456, 0.406], channels)
    std = _per_channel(config, "std", [0.229, 0.224, 0.225], channels)
    resampling = _FILTERS.index(interpolation)
    return Preprocessing(channels, height, width, share, mode == "squash", resampling, mean, std)


def _per_channel(config: Config, key: str, default: list[float], count: int) -> tuple[float, ...]:
    values = config.get(key, list, default)
    if len(values) not in (1, count) or not all(type(value) in (int, float) for value in values):
        raise lp.FormatError(f"{config.origin}: {key} is {values}; expected {count} numbers")
    return tuple(values)
