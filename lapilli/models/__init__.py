"""Pretrained models, written on the public API alone.

Each third-party package is imported where it is first used, so that a program that classifies
pixels waits for neither a tokenizer nor an image decoder.
"""

from lapilli.models.cross_encoder import CrossEncoder
from lapilli.models.generation.generator import TextGenerator
from lapilli.models.image_classifier import ImageClassifier
from lapilli.models.text_encoder import TextEncoder

__all__ = ["CrossEncoder", "ImageClassifier", "TextEncoder", "TextGenerator"]
