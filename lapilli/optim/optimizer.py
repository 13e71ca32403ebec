"""What all optimisers share: finding the parameters, the learning rate, and the state."""

import collections
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from lapilli import ops
from lapilli.base.errors import ArgumentError, CaptureError, DTypeError, ShapeError
from lapilli.engine.call import apply, diversion
from lapilli.engine.contract import REGISTRY, Op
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
    table: int  # the place of its engine's table of schedules
    row: int
    averages: tuple[Matrix | None, ...]
    precise: Matrix | None  # a 16-bit parameter in float32, in which small steps are not lost


class Optimizer:
    """The base class of `SGD` and `AdamW`. Of their settings, only `lr` can be changed later."""

    __slots__ = (
        "__held__",
        "__weakref__",
        "_attributes",
        "_lr",
        "_names",
        "_op",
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
        if isinstance(params, list) and any(isinstance(g, dict) and "params" in g for g in params):
            raise DTypeError(f"{kind}: there are no parameter groups; make an optimiser for each")
        if isinstance(params, Iterator):
            raise DTypeError(f"{kind}: pass the module itself, and not module.parameters()")
        self.__held__ = params  # under this name, a captured function's guard looks into them
        self._op, self._names, self._attributes = op.contract.name, names, attributes
        parameters = by_name(params, f"{kind}: params")
        if not parameters:
            raise ArgumentError(f"{kind}: there is no trainable parameter")
        # A parameter's schedule is the learning rate and its number of steps. Those of an engine
        # are the rows of one table, so that one op counts a step for all.
        counts = collections.Counter(parameter.engine for parameter in parameters.values())
        self._tables = [engine.zeros((count, 2)) for engine, count in counts.items()]
        rows = {engine: itertools.count() for engine in counts}
        self._states = {
            name: _State(
                parameter.layout.spec,
                list(counts).index(parameter.engine),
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
            counters = [self._schedule(self._states[name])[1] for name in gradients]
        for counter in counters:
            counter += 1
        for name, gradient in gradients.items():
            self._update(parameters[name], gradient, self._states[name])

    def state_dict(self) -> dict[str, Matrix]:
        """Return the state by name, as `lp.save` takes it. The matrices are not copies."""
        matrices = {"lr": self._tables[0][0, 0]}
        for name, state in self._states.items():
            kinds = ("step", *self._names, "float32")
            held = zip(
                kinds, (self._schedule(state)[1], *state.averages, state.precise), strict=True
            )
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
        parameters, gradients = by_name(self.__held__, op), gradients_by_name(grads, op)
        if gradients.keys() - parameters.keys():  # these may be further paths of a tied weight
            tied = by_name(self.__held__, op, keeps_ties=True).keys() - parameters.keys()
            gradients = {name: gradient for name, gradient in gradients.items() if name not in tied}
        if new := [name for name in gradients if name in parameters and name not in self._states]:
            raise ArgumentError(
                f"{op}: {listed(new)} became trainable after the optimiser was made; make a new "
                "optimiser or, if that is no parameter, begin its name with an underscore"
            )
        if unknown := [name for name in gradients if name not in parameters]:
            raise ArgumentError(
                f"{op}: there are gradients for {listed(unknown)}, but the optimiser trains "
                f"{listed(list(parameters))}; pass only the gradients, and take them by the same "
                "module or tree that the optimiser was given"
            )
        for name, gradient in gradients.items():
            parameter, state = parameters[name], self._states[name]
            if (
                parameter.layout.spec != state.spec
                or parameter.engine is not self._tables[state.table].engine
            ):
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

    def _schedule(self, state: _State) -> Matrix:
        table: Matrix = self._tables[state.table]
        return table[state.row]

    def _update(self, parameter: Matrix, gradient: Matrix, state: _State) -> None:
        if state.precise is not None:
            # Where the parameter was written from outside, as by load_state_dict, its value counts.
            is_current = state.precise.astype(parameter.dtype) == parameter
            source, target = ops.where(is_current, state.precise, parameter), state.precise
        else:
            source = target = parameter if parameter.layout.is_contiguous else ops.copy(parameter)
        inputs = (source, apart(gradient, target), self._schedule(state), *state.averages)
        apply(REGISTRY[self._op], inputs, self._attributes, out=(target, *state.averages))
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


def by_name(tree: Any, what: str, *, keeps_ties: bool = False) -> dict[str, Matrix]:
    """Return the floating matrices of a tree by their paths. A module has its trainable ones.

    A weight that several modules share has one gradient, so it comes only under its first path.
    """
    found: dict[str, Matrix] = {}
    seen: set[Hashable] = set()

    def visit(item: Any, path: tuple[object, ...]) -> None:
        name = ".".join(map(str, path))
        if isinstance(item, Module):
            for key, parameter in item.trainable_parameters().items():
                if keeps_ties or trees.elements_of(parameter) not in seen:
                    seen.add(trees.elements_of(parameter))
                    visit(parameter, (*path, key))
        elif isinstance(item, Matrix) and item.dtype in FLOATS:
            found[name] = item
        elif (children := trees.children(item)) is not None:
            for key, child in children.items():
                visit(child, (*path, key))
        elif item is not None:
            kind = item.layout.spec if isinstance(item, Matrix) else type(item).__name__
            raise DTypeError(
                f"{what} must be floating matrices, modules or containers of those, but has the "
                f"{kind}" + (f" at {name!r}" if name else "")
            )

    visit(tree, ())
    return found
