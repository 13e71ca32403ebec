"""Pretrained models, written on the public API alone.

Each third-party package is imported where it is first used, so that a program that classifies
pixels waits for neither a tokenizer nor an image decoder.
"""

from lapilli.generate.text import ToolCall
from lapilli.models.conversion.comparison import compare_conversion
from lapilli.models.cross_encoder import CrossEncoder
from lapilli.models.image_classifier import ImageClassifier
from lapilli.models.text_encoder import TextEncoder
from lapilli.models.text_generator import TextGenerator

__all__ = [
    "CrossEncoder",
    "ImageClassifier",
    "TextEncoder",
    "TextGenerator",
    "ToolCall",
    "compare_conversion",
]
