"""Captured programs: record a function's ops, optimise them, plan their memory and replay."""

from lapilli.graph.function import capture

__all__ = ["capture"]
