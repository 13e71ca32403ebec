"""Turning an engine's calls into records."""
