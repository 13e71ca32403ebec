"""Traces: recording, the file format, and the debugger's verbs."""
