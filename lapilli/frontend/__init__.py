"""The graph, the interpreter and the operators' helpers that ONNX and PyTorch both use.

A front end reads a model into a list of `graph.Node`s, and has a table of `graph.Operator`s that
are written in public ops. `interpreter` does the rest.
"""
