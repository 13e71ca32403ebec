"""Classes for Ray Data's `map_batches`: one engine per actor, on the GPU that Ray gave it."""

from lapilli.ray.actors import EmbedTexts, GenerateTexts, RunOnnx

__all__ = ["EmbedTexts", "GenerateTexts", "RunOnnx"]
