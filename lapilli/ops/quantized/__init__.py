"""Weights in GGUF's block formats, and the ops that read them."""
