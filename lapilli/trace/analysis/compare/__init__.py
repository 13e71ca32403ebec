"""`compare`: a trace against the activations of the model that it was ported from.

`reference` reads the activations, and `dataflow` the trace. `paths`, `pairing` and `root` find the
value in the trace for each module's input and output, and `omissions` sorts those that have none.
`simulation` computes each value again from the reference's own earlier values, and `comparison`
judges what difference is left.
"""
