"""Emulated cards: a SPIR-V interpreter in NumPy that runs the kernels of a GPU that is not here.

`cards` describes the cards, and `binding` is the interpreter behind the bindings' protocol. This
file imports neither, so that listing the cards does not load the interpreter.
"""
