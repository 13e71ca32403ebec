from lapilli.ops.activations import exp, gelu, log, relu, sigmoid, silu, sqrt, tanh
from lapilli.ops.copies import concat
from lapilli.ops.elementwise import where
