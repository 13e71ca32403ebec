"""What a product's kernel does to its sums before it stores them."""

from dataclasses import dataclass, replace

from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder
from lapilli.ops.elementwise import strided
from lapilli.ops.elementwise.activations import ACTIVATIONS


@dataclass(frozen=True)
class Epilogue:
    """y = activation(product * scale + bias + residual).

    `bias` and `scale` have a value for each output feature or channel; `residual` has y's shape.
    """

    bias: Layout | None = None
    scale: Layout | None = None
    residual: Layout | None = None
    activation: str | None = None

    def contiguous(self, b: Builder) -> "Epilogue":
        """The same values as contiguous vectors."""
        views = (strided.flat(b, view) for view in (self.bias, self.scale, self.residual))
        bias, scale, residual = views
        return Epilogue(bias, scale, residual, self.activation)

    def laid_as(self, b: Builder, y: Layout) -> "Epilogue":
        """`contiguous`, with the residual in the order in which y's elements fill its memory."""
        order = sorted(range(y.ndim), key=lambda axis: -y.strides[axis])
        return replace(self, residual=self.residual and self.residual.permute(order)).contiguous(b)

    def like(self, y: Layout, start: int) -> "Epilogue":
        """With the contiguous residual viewed as `y` views an output that begins at `start`."""
        if self.residual is None:
            return self
        offset = self.residual.offset + y.offset - start
        view = self.residual._replace(shape=y.shape, strides=y.strides, offset=offset)
        return replace(self, residual=view)

    def features(self, start: int, count: int) -> "Epilogue":
        bias, scale = (view and view.narrow(0, start, count) for view in (self.bias, self.scale))
        return replace(self, bias=bias, scale=scale)

    def in_groups(self, groups: int) -> "Epilogue":
        """For a kernel whose quads of features start anew in each group."""
        bias, scale = (v and v.view(groups, v.size // groups) for v in (self.bias, self.scale))
        return replace(self, bias=bias, scale=scale)

    def buffers(self) -> dict[str, Layout | None]:
        return {"bias": self.bias, "scale": self.scale, "residual": self.residual}

    def results_along(self, y: Layout, axis: int) -> dict[str, Layout | None]:
        """The buffers and y, for a kernel whose quads of y and the residual run along `axis`."""
        residual = self.residual and self.residual.move_last(axis)
        return {**self.buffers(), "y": y.move_last(axis), "residual": residual}

    def constants(self, by_row: bool) -> dict[str, int]:
        per_row = by_row and (self.bias or self.scale) is not None
        return {"ACTIVATION": ACTIVATIONS.index(self.activation), "BY_ROW": per_row}


PLAIN = Epilogue()
