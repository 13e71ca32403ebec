"""`ImageClassifier`: photos to classes, with a timm ResNet."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

import lapilli as lp
from lapilli import ops
from lapilli.base.integers import power_of_two
from lapilli.models import registry
from lapilli.models.batching import Label, check_finite, halving, overlapped
from lapilli.models.files import ModelFiles
from lapilli.models.placement import DTYPES, Precision, fill, storage_type
from lapilli.models.preprocessing import read_preprocessing
from lapilli.models.pretrained import Pretrained

if TYPE_CHECKING:
    from PIL.Image import Image

Photo: TypeAlias = "str | os.PathLike[str] | Image"
BATCH = 16
_IMAGENET_CLASSES = 1000


class Prediction(NamedTuple):
    label: str
    probability: float
    class_id: int


class ImageClassifier(Pretrained):
    """A ResNet with its own preprocessing and class names.

    net = ImageClassifier.from_pretrained("timm/resnet18.a1_in1k")
    [best] = net.classify(["cat.jpg"], top=1)
    """

    def _load(self, files: ModelFiles, engine: lp.Engine | None, dtype: DTypeLike) -> None:
        precision = Precision(storage_type(dtype))
        self._config = files.config("config.json")
        family = registry.image_classifier_for(self._config)
        self._prepare = read_preprocessing(self._config)
        sections = map(self._config.section, ("model_args", "pretrained_cfg"))
        self._classes = self._config.over(*sections).count("num_classes", _IMAGENET_CLASSES)
        config = family.config_from_timm(self._config, self._prepare.channels, self._classes)
        tensors = files.checkpoint().without(*family.unused)
        self.engine, network = engine or lp.default_engine(), family(config.with_widths_of(tensors))
        fill(network, tensors, self.engine, precision)
        self._forward: Callable[[lp.Matrix], lp.Matrix] = lp.capture(network.forward)

    def __call__(self, pixels: lp.Matrix | ArrayLike) -> lp.Matrix:
        """Float32 logits [N, classes] of normalised pixels [N, 3, H, W]."""
        if not isinstance(pixels, lp.Matrix):
            pixels = self.engine.matrix(pixels)
        if pixels.engine is not self.engine:
            raise lp.EngineMismatchError(
                f"ImageClassifier: the pixels are on {pixels.engine} and the model is on "
                f"{self.engine}; make them with net.engine.matrix(...)"
            )
        channels = self._prepare.channels
        if pixels.ndim != 4 or pixels.shape[1] != channels or 0 in pixels.shape[2:]:
            raise lp.ShapeError(
                f"ImageClassifier: expected pixels [N, {channels}, H, W], got {list(pixels.shape)}"
            )
        if pixels.dtype.name not in DTYPES:
            raise lp.DTypeError(
                f"ImageClassifier: expected normalised floats, got {pixels.dtype}; "
                "net.preprocess(images) makes them"
            )
        return self._forward(pixels)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """Each class's name: the model's own, else ImageNet's if there are 1,000, else numbers."""
        names = self._config.raw("label_names") or self._config.raw("labels")
        names = names or self._config.section("pretrained_cfg").raw("label_names")
        if isinstance(names, dict):
            return tuple(str(names.get(str(index), index)) for index in range(self._classes))
        if names and (not isinstance(names, list) or len(names) != self._classes):
            raise lp.FormatError(f"{self._config.origin}: expected {self._classes} label_names")
        if not names and self._classes == _IMAGENET_CLASSES:
            lines = Path(__file__).with_name("imagenet.txt").read_text("utf-8").splitlines()
            names = [line for line in lines if not line.startswith("#")]
        return tuple(map(str, names or range(self._classes)))

    def preprocess(self, images: Iterable[Photo]) -> NDArray[np.float32]:
        """The pixels [N, 3, H, W] that the model expects, from paths or Pillow images."""
        from lapilli.models.photos import open_photo

        listed, prepare = _listed(images), self._prepare
        pixels = np.empty(
            (len(listed), prepare.channels, prepare.height, prepare.width), np.float32
        )
        for index, image in enumerate(listed):
            pixels[index] = prepare(open_photo(image))
        return pixels

    def classify(self, images: Iterable[Photo], *, top: int = 5) -> list[list[Prediction]]:
        """For each path or Pillow image, its `top` likeliest classes, the best first."""
        if not isinstance(top, int | np.integer) or top < 1:
            raise lp.ArgumentError(f"classify: top is {top!r}; expected a positive whole number")
        listed = _listed(images)
        groups = (listed[start : start + BATCH] for start in range(0, len(listed), BATCH))
        prepared = ((group, self.preprocess(group)) for group in groups)
        return [predictions for _, predictions in ranked(self, prepared, top)]


def ranked(
    net: ImageClassifier, prepared: Iterable[tuple[Sequence[Label], NDArray[np.float32]]], top: int
) -> Iterator[tuple[Label, list[Prediction]]]:
    """From batches of pixels, with a label for each image."""

    def launch(pixels: NDArray[np.float32]) -> lp.Matrix:
        missing = power_of_two(len(pixels)) - len(pixels)
        return ops.softmax(halving(net, [np.pad(pixels, [(0, missing), (0, 0), (0, 0), (0, 0)])]))

    for labels, probabilities in overlapped(prepared, launch):
        check_finite(probabilities[: len(labels)], "result for the image", labels)
        best = np.argsort(-probabilities, axis=1, kind="stable")[:, :top].tolist()
        for label, row, indices in zip(labels, probabilities, best, strict=False):
            yield label, [Prediction(net.labels[i], float(row[i]), i) for i in indices]


def _listed(images: Iterable[Photo]) -> list[Photo]:
    if isinstance(images, str | bytes) or not isinstance(images, Iterable):
        return [images]  # a lone image; open_photo refuses all else
    return list(images)
