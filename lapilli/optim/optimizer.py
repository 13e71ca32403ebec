"""What all optimisers share: finding the parameters, the learning rate, and the state."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from lapilli import ops
from lapilli.base.errors import ArgumentError, CaptureError, DTypeError, ShapeError
from lapilli.engine.call import apply, diversion
from lapilli.engine.contract import Op
from lapilli.engine.dtypes import FLOAT32, FLOATS
from lapilli.engine.layout import Spec
from lapilli.engine.matrix import Matrix
from lapilli.graph import trees
from lapilli.nn.module import Module, listed
from lapilli.ops import arguments
from lapilli.ops.elementwise.copies import apart


class _State(NamedTuple):
    """What an optimiser keeps for one parameter."""

    spec: Spec
    schedule: Matrix  # the learning rate, and the number of steps that the parameter has taken
    averages: tuple[Matrix | None, ...]
    precise: Matrix | None  # a 16-bit parameter in float32, in which small steps are not lost


class Optimizer:
    """The base class of `SGD` and `AdamW`. Of their settings, only `lr` can be changed later."""

    __slots__ = (
        "__weakref__",
        "_attributes",
        "_lr",
        "_names",
        "_op",
        "_params",
        "_states",
        "_tables",
    )

    def __init__(
        self,
        params: Any,
        lr: float | Matrix,
        op: Op,
        names: Sequence[str | None],
        attributes: Mapping[str, Any],
    ) -> None:
        """`names` has a name for each matrix of state that `op` takes, or None if it is absent."""
        kind = type(self).__name__
        if diversion.is_recording:
            raise CaptureError(f"{kind}: make the optimiser outside the captured function")
        if isinstance(params, Iterator):
            raise DTypeError(f"{kind}: pass the module itself, and not module.parameters()")
        self._params, self._op, self._names, self._attributes = params, op, names, attributes
        parameters = by_name(params, f"{kind}: params")
        if not parameters:
            raise ArgumentError(f"{kind}: there is no trainable parameter")
        # An engine's schedules are the rows of one table, so that one op counts a step for all.
        counts = collections.Counter(parameter.engine for parameter in parameters.values())
        self._tables = [engine.zeros((count, 2)) for engine, count in counts.items()]
        rows = {table.engine: iter(table) for table in self._tables}
        self._states = {
            name: _State(
                parameter.layout.spec,
                next(rows[parameter.engine]),
                tuple([parameter.engine.zeros(parameter.shape) if n else None for n in names]),
                None if parameter.dtype == FLOAT32 else parameter.astype(FLOAT32),
            )
            for name, parameter in parameters.items()
        }
        self._lr: float | None = 0.0  # None once a captured function may change it
        self.lr = lr

    @property
    def lr(self) -> Any:
        """The learning rate. It lies on the device, so setting it causes no new capture.

        Inside a captured function it reads as a `Matrix`, so that `lr *= 0.99` counts each time.
        """
        if diversion.is_recording:
            return ops.copy(self._tables[0][0, 0])
        return self._tables[0][0, 0].item() if self._lr is None else self._lr

    @lr.setter
    def lr(self, rate: float | Matrix) -> None:
        kind = type(self).__name__
        if isinstance(rate, Matrix):
            if rate.size != 1:
                raise ShapeError(f"{kind}: lr must be one number, not {rate.layout.spec}")
            for table in self._tables:
                table[:, 0] = rate.reshape(()).to(table.engine)
            self._lr = None
            return
        number = arguments.real(rate, kind, "lr", 0)
        for table in self._tables:
            table[:, 0] = table.engine.full((), number)
        self._lr = None if diversion.is_recording or self._lr is None else number

    def step(self, grads: Any) -> None:
        """Update the parameters in place. `grads` is what `lp.grad` gave for them.

        As in PyTorch, a parameter that has no gradient is left alone.
        """
        parameters, gradients = self._checked(grads)
        if len(gradients) == len(self._states):
            counters = [table[:, 1] for table in self._tables]
        else:
            counters = [self._states[name].schedule[1] for name in gradients]
        for counter in counters:
            counter += 1
        for name, gradient in gradients.items():
            self._update(parameters[name], gradient, self._states[name])

    def state_dict(self) -> dict[str, Matrix]:
        """Return the state by name, as `lp.save` takes it. The matrices are not copies."""
        matrices = {"lr": self._tables[0][0, 0]}
        for name, state in self._states.items():
            kinds = ("step", *self._names, "float32")
            held = zip(kinds, (state.schedule[1], *state.averages, state.precise), strict=True)
            matrices |= {f"{name}.{kind}": matrix for kind, matrix in held if matrix is not None}
        return matrices

    def load_state_dict(self, state_dict: Mapping[str, Matrix | ArrayLike]) -> None:
        """Take up a saved state, with its learning rate. If it does not fit, nothing changes."""
        own, op = self.state_dict(), f"{type(self).__name__}.load_state_dict"
        if not isinstance(state_dict, Mapping):
            raise DTypeError(f"{op}: expected a dict by name, got a {type(state_dict).__name__}")
        if missing := [name for name in own if name not in state_dict]:
            raise ArgumentError(f"{op}: the state lacks {listed(missing)}")
        if unexpected := [name for name in state_dict if name not in own]:
            raise ArgumentError(f"{op}: the state has the unexpected {listed(unexpected)}")
        values = {name: own[name].engine.matrix(state_dict[name], FLOAT32) for name in own}
        for name, value in values.items():
            if value.shape != own[name].shape:
                raise ShapeError(
                    f"{op}: {name} has the shape {list(value.shape)}, but the optimiser needs "
                    f"{list(own[name].shape)}"
                )
        self.lr = float(str(values.pop("lr").numpy()))  # the shortest number with these bits
        for name, value in values.items():
            own[name].assign(value)

    def __getattr__(self, name: str) -> Any:
        advice = _PYTORCH_HABITS.get(name, "")
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{advice}")

    def _checked(self, grads: Any) -> tuple[dict[str, Matrix], dict[str, Matrix]]:
        """Return the parameters and their gradients by name, before anything is changed."""
        op = f"{type(self).__name__}.step"
        parameters, gradients = by_name(self._params, op), gradients_by_name(grads, op)
        if unknown := [n for n in gradients if n not in self._states or n not in parameters]:
            known = [name for name in self._states if name in parameters]
            raise ArgumentError(
                f"{op}: there are gradients for {listed(unknown)}, but the optimiser trains "
                f"{listed(known)}; after unfreezing parameters, make a new optimiser"
            )
        for name, gradient in gradients.items():
            parameter, state = parameters[name], self._states[name]
            if parameter.layout.spec != state.spec or parameter.engine is not state.schedule.engine:
                raise ArgumentError(
                    f"{op}: {name!r} has changed its shape, type or engine since the optimiser "
                    f"was made for {state.spec}; make a new optimiser"
                )
            if gradient.shape != parameter.shape or gradient.engine is not parameter.engine:
                raise ShapeError(
                    f"{op}: {name!r} is {state.spec} on {parameter.engine!r}, but its gradient "
                    f"is {gradient.layout.spec} on {gradient.engine!r}"
                )
        return parameters, gradients

    def _update(self, parameter: Matrix, gradient: Matrix, state: _State) -> None:
        if state.precise is not None:
            # Where the parameter was written from outside, as by load_state_dict, its value counts.
            is_current = state.precise.astype(parameter.dtype) == parameter
            source, target = ops.where(is_current, state.precise, parameter), state.precise
        else:
            source = target = parameter if parameter.layout.is_contiguous else ops.copy(parameter)
        inputs = (source, apart(gradient, target), state.schedule, *state.averages)
        apply(self._op, inputs, self._attributes, out=(target, *state.averages))
        parameter.assign(target)


_PYTORCH_HABITS = {
    "param_groups": "; set optimizer.lr, and make one optimiser for each group",
    "zero_grad": "; gradients do not accumulate here, since lp.grad returns new ones each time",
}


def gradients_by_name(grads: Any, op: str) -> dict[str, Matrix]:
    if any(isinstance(leaf, Module) for leaf in trees.leaves(grads)):
        raise DTypeError(f"{op}: expected the gradients that lp.grad returned, and not the module")
    gradients = by_name(grads, f"{op}: grads")
    if not gradients:
        raise ArgumentError(f"{op}: there is no gradient; pass what lp.grad returned")
    return gradients


def by_name(tree: Any, what: str, path: str = "") -> dict[str, Matrix]:
    """Return the floating matrices of a tree by their paths. A module has its trainable ones."""
    if tree is None:
        return {}
    if isinstance(tree, Matrix) and tree.dtype in FLOATS:
        return {path: tree}
    items = tree.trainable_parameters() if isinstance(tree, Module) else trees.children(tree)
    if items is None:
        kind = tree.layout.spec if isinstance(tree, Matrix) else type(tree).__name__
        raise DTypeError(
            f"{what} must be floating matrices, modules or containers of those, but has the "
            f"{kind}" + (f" at {path!r}" if path else "")
        )
    found: dict[str, Matrix] = {}
    for key, item in items.items():
        found |= by_name(item, what, f"{path}.{key}" if path else str(key))
    return found
