"""The modules that no public op imports, and that must be loaded all the same.

A trace names its ops by contract, so every op registers. A software driver's lowerings hook in.
"""

from lapilli.ops.attention import cache_write, paged
from lapilli.ops.attention import gradients as attention_gradients
from lapilli.ops.conv import gradients as conv_gradients
from lapilli.ops.elementwise import gradients as elementwise_gradients
from lapilli.ops.experts import gradients as experts_gradients
from lapilli.ops.fused import chains, linears, norms, projections, rope_write, writes
from lapilli.ops.fused import products as fused_products
from lapilli.ops.image import gradients as image_gradients
from lapilli.ops.index import gradients as index_gradients
from lapilli.ops.linear import gradients as linear_gradients
from lapilli.ops.norm import gradients as norm_gradients
from lapilli.ops.pool import gradients as pool_gradients
from lapilli.ops.quantized import gradients as quantized_gradients
from lapilli.ops.recurrent import convolution, delta_rule
from lapilli.ops.recurrent import gradients as recurrent_gradients
from lapilli.ops.reduce import gradients as reduce_gradients
from lapilli.ops.sampling import sample
from lapilli.ops.shape import gradients as shape_gradients
from lapilli.ops.software import (
    attention,
    attention_backward,
    products,
    quantized,
    rows,
    windows,
    winograd,
)
from lapilli.ops.sort import gradients as sort_gradients
