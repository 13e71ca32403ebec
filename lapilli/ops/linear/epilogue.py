"""The epilogue: what a GEMM or convolution kernel does to its sums before it stores them."""

from dataclasses import dataclass, replace

from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder
from lapilli.ops.elementwise import strided
from lapilli.ops.elementwise.activations import ACTIVATIONS


@dataclass(frozen=True)
class Epilogue:
    """It stands for y = activation(product * scale + bias + residual), as `linear/epilogue.glsl`.

    `bias` and `scale` have a value for each output feature or channel; `residual` has y's shape.
    With `gated`, y = activation(product * scale + bias) * residual instead.
    """

    bias: Layout | None = None
    scale: Layout | None = None
    residual: Layout | None = None
    activation: str | None = None
    gated: bool = False

    def contiguous(self, b: Builder) -> "Epilogue":
        """Return the same values as contiguous vectors, copying those that are not."""
        views = (strided.flat(b, view) for view in (self.bias, self.scale, self.residual))
        bias, scale, residual = views
        return replace(self, bias=bias, scale=scale, residual=residual)

    def in_memory_order_of(self, b: Builder, y: Layout) -> "Epilogue":
        """Return `contiguous`, with the residual's elements in the order of y's in memory."""
        order = sorted(range(y.ndim), key=lambda axis: -y.strides[axis])
        return replace(self, residual=self.residual and self.residual.permute(order)).contiguous(b)

    def for_view(self, y: Layout, start: int) -> "Epilogue":
        """View the contiguous residual just as `y` views an output that begins at `start`."""
        if self.residual is None:
            return self
        offset = self.residual.offset + y.offset - start
        view = self.residual._replace(shape=y.shape, strides=y.strides, offset=offset)
        return replace(self, residual=view)

    def for_features(self, start: int, count: int) -> "Epilogue":
        """Cut the bias and the scale down to a range of output features."""
        bias, scale = (view and view.narrow(0, start, count) for view in (self.bias, self.scale))
        return replace(self, bias=bias, scale=scale)

    def in_groups(self, groups: int) -> "Epilogue":
        """View the bias and the scale as `[groups, features]`, for vec4 loads within a group."""
        bias, scale = (v and v.view(groups, v.size // groups) for v in (self.bias, self.scale))
        return replace(self, bias=bias, scale=scale)

    def buffers(self) -> dict[str, Layout | None]:
        return {"bias": self.bias, "scale": self.scale, "residual": self.residual}

    def results_along(self, y: Layout, axis: int) -> dict[str, Layout | None]:
        """Return the buffers and y, for a kernel that stores its vec4s along `axis`."""
        residual = self.residual and self.residual.move_last(axis)
        return {**self.buffers(), "y": y.move_last(axis), "residual": residual}

    def constants(self, by_row: bool) -> dict[str, int]:
        """Return the specialization constants. With `by_row`, the features are y's rows."""
        per_row = by_row and (self.bias or self.scale) is not None
        constants = {"ACTIVATION": ACTIVATIONS.index(self.activation), "BY_ROW": per_row}
        return constants | ({"RESIDUAL_IS_FACTOR": True} if self.gated else {})


PLAIN = Epilogue()
