"""Adding up the gradient of a block from the gradients of its views."""

from lapilli import ops
from lapilli.engine.layout import Layout, broadcast_shapes
from lapilli.engine.matrix import Matrix
from lapilli.graph.tape import Contents


class GradientSum:
    """The gradient of one block, so far.

    A view of all the elements, in any order, costs no op beyond the addition. The gradient of a
    part is added in place, so a loop over rows takes time in proportion to their number.
    """

    def __init__(self, block: Contents) -> None:
        self._block = block
        self._total: Matrix | None = None  # in the shape of the block
        self._is_own = False  # whether `_total` is dense, and may be written

    def add(self, view: Layout, grad: Matrix) -> None:
        """Add the gradient of a view. Its shape must broadcast with the view's."""
        if not view.size:
            return
        view, grad = _without_repeats(view, grad)
        if grad.dtype != view.dtype:
            grad = grad.astype(view.dtype)
        if view.size < self._block.layout.size:
            part = self._own().with_layout(view)
            part += grad
            return
        grad = _in_memory_order(view, grad).reshape(self._block.layout.shape)
        self._is_own = self._total is not None
        self._total = grad if self._total is None else self._total + grad

    def read(self, view: Layout) -> Matrix:
        """Return the gradient of the elements that a view shows."""
        if self._total is not None and view.size == self._total.size and view.is_contiguous:
            return self._total.reshape(view.shape)
        return self._own().with_layout(view)

    def cut(self, view: Layout) -> Matrix:
        """Return the gradient of a view that was overwritten, and leave zeros in its place."""
        part = self._own().with_layout(view)
        grad = ops.copy(part)
        part.assign(ops.zeros_like(part))
        return grad

    def _own(self) -> Matrix:
        if self._total is None:
            self._total = self._block.engine.zeros(
                self._block.layout.shape, self._block.layout.dtype
            )
        elif not self._is_own:
            self._total = ops.copy(self._total)
        self._is_own = True
        return self._total


def _without_repeats(view: Layout, grad: Matrix) -> tuple[Layout, Matrix]:
    """Sum a gradient over the axes along which the view, or the op that read it, broadcasts."""
    if grad.shape == view.shape and not view.repeats:
        return view, grad
    grad = ops.broadcast_to(grad, broadcast_shapes([grad.shape, view.shape], "gradient"))
    view = view._replace(
        shape=tuple([n if step else 1 for n, step in zip(view.shape, view.strides, strict=True)])
    )
    wanted = (1,) * (grad.ndim - view.ndim) + view.shape
    axes = [axis for axis, size in enumerate(grad.shape) if size != wanted[axis]]
    return view, (grad.sum(tuple(axes)) if axes else grad).reshape(view.shape)


def _in_memory_order(view: Layout, grad: Matrix) -> Matrix:
    """Undo the flips and the transposition of a view that shows each element of its block once."""
    if view.is_contiguous:
        return grad
    grad = ops.flip(grad, [axis for axis, step in enumerate(view.strides) if step < 0])
    return grad.transpose(sorted(range(view.ndim), key=lambda axis: -abs(view.strides[axis])))
