"""`lapilli classify`: the likeliest classes of photos."""

import argparse
import sys

from lapilli import ArgumentError
from lapilli.cli.common import (
    BAD_INPUT,
    FINE,
    add_engine_options,
    add_json_option,
    open_engine,
    print_json,
    say,
)
from lapilli.cli.status import BUILDING, status
from lapilli.models.image_classifier import ImageClassifier, Prediction
from lapilli.models.jobs import classify_files
from lapilli.models.placement import DTYPES

DEFAULT_MODEL = "timm/resnet18.a1_in1k"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", nargs="+", metavar="IMAGE", help="JPEG, PNG, WebP, TIFF or any that Pillow reads")
    add("--model", default=DEFAULT_MODEL, help="a name on the Hugging Face Hub, or a folder")
    add("--dtype", default="float32", choices=DTYPES, help="the type of weights and activations")
    add("--top", type=int, default=5, metavar="N", help="how many classes to print; by default 5")
    add_engine_options(parser)
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.top < 1:
        raise ArgumentError(f"--top is {arguments.top}; expected 1 or more")
    results = []
    with status(f"loading {arguments.model}") as line, open_engine(arguments) as engine:
        net = ImageClassifier.from_pretrained(arguments.model, engine, arguments.dtype)
        line.task = BUILDING
        for path, predictions in classify_files(net, arguments.images, arguments.top, _complain):
            line.end()
            results.append({"image": path, "classes": [each._asdict() for each in predictions]})
            if not arguments.json:
                _print(path, predictions)
    if arguments.json:
        print_json(results)
    return FINE if len(results) == len(arguments.images) else BAD_INPUT


def _print(path: str, predictions: list[Prediction]) -> None:
    lines = [path, *(f"  {each.probability:6.1%}  {each.label}" for each in predictions)]
    encoding = sys.stdout.encoding or "utf-8"  # which may not hold every name
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))


def _complain(message: str) -> None:
    say(f"lapilli: error: {message}")
