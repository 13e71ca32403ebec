"""The graph of ops: recording it, rewriting it, and replaying it as a captured program."""

from lapilli.graph.function import capture

__all__ = ["capture"]
