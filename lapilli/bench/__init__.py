"""Benchmarks. Every figure is a ratio to a baseline that ran beside it. Nothing here is public."""
