"""Holds a converted decoder, such as a GGUF file, to the original that transformers runs."""
