"""`grad` and its relatives, which differentiate any function of matrices and modules."""

import functools
import numbers
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from lapilli import ops
from lapilli.base.errors import ArgumentError, DTypeError, GradientError, ShapeError
from lapilli.engine.dtypes import FLOATS
from lapilli.engine.engine import Engine, default_engine
from lapilli.engine.layout import as_integers
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.memory import Storage
from lapilli.graph import trees
from lapilli.graph.backward import pull_back
from lapilli.graph.function import Captured, capture
from lapilli.graph.graph import Value
from lapilli.graph.search import Guarded
from lapilli.graph.tape import Tape, contents

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")
Positions = int | Sequence[int]


def grad(
    function: Callable[..., Any], argnums: Positions = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Return a function that gives the gradient of `function`'s result, which is one number.

    `argnums` is the position of the argument to differentiate by, or a tuple of positions. Such an
    argument is a matrix, a module, or tuples, lists and dicts of those, and its gradient has the
    same form. That of a module is a dict of its trainable parameters by name. With `has_aux`,
    `function` returns `(loss, aux)`, and the new function returns `(gradient, aux)`.

    >>> grads = lp.grad(lambda model, x: model(x).sum())(model, x)
    """
    evaluate = _evaluator("grad", function, argnums, has_aux)

    def gradient(*arguments: Any, **keywords: Any) -> Any:
        result, grads = evaluate(arguments, keywords)
        return (grads, result[1]) if has_aux else grads

    return _standing_for(function, gradient)


def value_and_grad(
    function: Callable[..., Any], argnums: Positions = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """As `grad`, but the new function returns `function`'s own result and then the gradient.

    >>> loss, grads = lp.value_and_grad(loss_of)(model, images, labels)
    """
    evaluate = _evaluator("value_and_grad", function, argnums, has_aux)
    return _standing_for(function, lambda *arguments, **keywords: evaluate(arguments, keywords))


def vjp(function: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Return `function(*primals)` and its pullback, and with `has_aux` also the second result.

    The pullback takes a gradient for the result, in the result's form, and returns a tuple with
    the gradient of each primal. It may be called many times.

    >>> y, pullback = lp.vjp(ops.tanh, x)
    >>> (grad_x,) = pullback(ops.ones_like(y))
    """
    _check_callable("vjp", function)
    run = _Run("vjp", function, (primals, {}), range(len(primals)))
    result, *aux = _split_aux("vjp", run.returned) if has_aux else (run.returned,)
    outputs = trees.mapped(result, lambda m: _Leaf(run.tape.value(m)) if _is_float(m) else None)

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        return run.gradients(list(_paired(outputs, cotangent, "the result")), is_last=False)

    return result, pullback, *aux


def stop_gradient(x: Returned) -> Returned:
    """Return a copy of a matrix, or of a tree of them, through which no gradient flows."""

    def copies() -> Any:
        return trees.mapped(x, lambda leaf: ops.copy(leaf) if isinstance(leaf, Matrix) else leaf)

    if any(isinstance(leaf, Guarded) for leaf in trees.leaves(x)):
        raise DTypeError("stop_gradient: expected matrices; for a module, call module.freeze()")
    tapes = Tape.open()
    result: Returned = tapes[-1].outside(copies) if tapes else copies()
    return result


def checkpoint(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Return `function`, changed so that a gradient keeps only what goes into it.

    The backward pass runs its ops again, with the same random numbers, in exchange for the memory.

    >>> for layer in layers:
    ...     x = lp.checkpoint(layer)(x)
    """
    _check_callable("checkpoint", function)

    @functools.wraps(function, updated=())
    def checkpointed(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Returned:
        regions = {tape: tape.region for tape in Tape.open()}
        try:
            for tape in regions:
                tape.region += (object(),)
            return function(*arguments, **keywords)
        finally:
            for tape, region in regions.items():
                tape.region = region

    return checkpointed


class _Leaf:
    """Holds a value of the tape in a tree, which would take the value itself for a tuple."""

    def __init__(self, value: Value) -> None:
        self.value = value


class _Run:
    """One call of a function under a tape."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        arguments: trees.Arguments,
        positions: Sequence[int],
    ) -> None:
        self.tape = Tape()
        self._name, self._given = name, arguments[0]
        self._copies: list[tuple[Matrix, Matrix, Value]] = []
        positional, watched = list(arguments[0]), dict[int, Any]()
        for position in dict.fromkeys(positions):
            own = positional[position] = trees.mapped(positional[position], self._own)
            watched[position] = trees.mapped(own, functools.partial(self._watch, set()))
        self._watched = tuple([watched[position] for position in positions])
        self.returned = self.tape.run(lambda: function(*positional, **arguments[1]))
        for original, copy, before in self._copies:
            if self.tape.value(copy) != before:
                original.assign(copy)

    def gradients(self, seeds: Sequence[tuple[Value, Matrix]], *, is_last: bool) -> tuple[Any, ...]:
        """Return a tree for each watched argument. No two of its matrices share memory."""
        first_id, taken = Storage(0).id, set[int]()  # storages made from here on have higher ids
        values = [leaf.value for leaf in trees.leaves(self._watched) if leaf is not None]
        found = pull_back(self.tape.steps, seeds, values, is_last=is_last)[::-1]

        def gradient(leaf: _Leaf | None) -> Matrix | None:
            if leaf is None:
                return None
            view, matrix = leaf.value.layout, found.pop()
            if matrix is None:
                zeros: Matrix = contents(leaf.value).engine.zeros(view.shape, view.dtype)
                return zeros
            storage = matrix.storage
            is_whole = matrix.layout.is_contiguous and matrix.nbytes == storage.nbytes
            if not is_whole or storage.id < first_id or storage.id in taken:
                return ops.copy(matrix)
            taken.add(storage.id)
            return matrix

        return tuple(trees.mapped(self._watched, gradient))

    def _own(self, leaf: Any) -> Any:
        """Copy a matrix, so that its other uses, as a global or another argument, are constants."""
        if leaf is None or isinstance(leaf, Guarded):
            return leaf
        if _is_float(leaf):
            copy = ops.copy(leaf)
            self._copies.append((leaf, copy, self.tape.value(copy)))
            return copy
        if isinstance(leaf, float | np.floating | np.ndarray) and np.result_type(leaf).kind == "f":
            return self._engine().matrix(leaf)
        kind = leaf.dtype.name if isinstance(leaf, Matrix | np.ndarray) else type(leaf).__name__
        raise DTypeError(
            f"{self._name}: a gradient is taken by floating matrices, modules and containers of "
            f"those, but the argument holds a value of type {kind}; pass it as another argument"
        )

    def _watch(self, seen: set[Hashable], leaf: Any) -> Any:
        """Watch a leaf. A weight that an earlier module of the argument has too is left out."""
        if not isinstance(leaf, Guarded):  # which stands for `nn.Module` in this layer
            return None if leaf is None else _Leaf(self.tape.watch(leaf))
        parameters = leaf.trainable_parameters().items()
        own = {name: m for name, m in parameters if trees.elements_of(m) not in seen}
        seen.update(map(trees.elements_of, own.values()))
        return {name: _Leaf(self.tape.watch(matrix)) for name, matrix in own.items()}

    def check_arguments_are_used(self, others: Any) -> None:
        """Refuse a function that ignores its argument, and reads the same matrices elsewhere."""
        passed = {m.storage.id for m in trees.leaves(others) if isinstance(m, Matrix)}
        read = self.tape.storages_read
        originals = {original.storage.id for original, _, _ in self._copies} - passed
        copies = {copy.storage.id for _, copy, _ in self._copies}
        if originals & read and not copies & read and not self.tape.steps:
            raise GradientError(
                f"{self._name}: the function does not use its argument, but finds the same "
                "matrices elsewhere, where they are constants; compute with the argument or, for "
                "a model's parameters, pass the module or a list of its submodules"
            )

    def _engine(self) -> Engine:
        engines = (m.engine for m in trees.leaves(self._given) if isinstance(m, Matrix))
        return next(engines, None) or default_engine()


def _evaluator(
    name: str, function: Callable[..., Any], argnums: Positions, has_aux: bool
) -> Callable[[Sequence[Any], dict[str, Any]], tuple[Any, Any]]:
    _check_callable(name, function)
    if callable(argnums):
        raise DTypeError(f"{name}: the function comes first, as in lp.{name}(loss_of)(model, x)")
    positions = as_integers(argnums, name, "argnums")

    def evaluate(arguments: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, Any]:
        count = len(arguments)
        if not all(-count <= position < count for position in positions):
            raise ArgumentError(
                f"{name}: argnums is {argnums}, but the call has {count} positional arguments"
            )
        watched = [position % count for position in positions]
        run = _Run(name, function, (arguments, keywords), watched)
        loss = _split_aux(name, run.returned)[0] if has_aux else run.returned
        _check_loss(name, loss)
        others = [argument for place, argument in enumerate(arguments) if place not in watched]
        run.check_arguments_are_used((others, keywords))
        grads = run.gradients([(run.tape.value(loss), ops.ones_like(loss))], is_last=True)
        return run.returned, grads[0] if isinstance(argnums, numbers.Integral) else grads

    return evaluate


def _standing_for(function: Callable[..., Any], derived: Callable[..., Any]) -> Callable[..., Any]:
    """The gradient of a captured function is captured too, with its backward pass."""
    functools.update_wrapper(derived, function, updated=())
    return capture(derived) if isinstance(function, Captured) else derived


def _paired(outputs: Any, cotangent: Any, path: str) -> Iterator[tuple[Value, Matrix]]:
    """Yield each floating result with its gradient."""
    if outputs is None or cotangent is None:
        return
    if isinstance(outputs, _Leaf):
        view, engine = outputs.value.layout, contents(outputs.value).engine
        given = cotangent if isinstance(cotangent, Matrix) else engine.matrix(cotangent, view.dtype)
        if given.shape != view.shape:
            raise ShapeError(
                f"vjp: {path} has the shape {list(view.shape)}, but its gradient has "
                f"{list(given.shape)}"
            )
        yield outputs.value, given.to(engine)
        return
    expected, found = trees.children(outputs), trees.children(cotangent)
    if expected is None or found is None or expected.keys() != found.keys():
        raise ArgumentError(
            f"vjp: {path} is a {type(outputs).__name__} with the keys {list(expected or ())}, "
            f"and its gradient must be one too, not {cotangent!r:.80}"
        )
    for key, item in expected.items():
        yield from _paired(item, found[key], f"{path}[{key!r}]")


def _is_float(value: Any) -> bool:
    return isinstance(value, Matrix) and value.dtype in FLOATS


def _check_callable(name: str, function: object) -> None:
    if not callable(function):
        raise DTypeError(f"{name}: expected a function, got {type(function).__name__}")


def _split_aux(name: str, returned: Any) -> Sequence[Any]:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise DTypeError(
            f"{name}: with has_aux, the function must return a pair, not {returned!r:.80}"
        )
    return returned


def _check_loss(name: str, loss: Any) -> None:
    if isinstance(loss, tuple | list):
        raise DTypeError(
            f"{name}: the function returned {len(loss)} values; return the loss alone, or "
            "(loss, aux) with has_aux=True"
        )
    if not isinstance(loss, Matrix):
        raise DTypeError(
            f"{name}: the function must return a Matrix, not a {type(loss).__name__}; a value "
            "that was read from the device has no gradient"
        )
    if loss.dtype not in FLOATS:
        raise DTypeError(f"{name}: the function's result must be floating, not {loss.dtype.name}")
    if loss.size != 1:
        raise ShapeError(
            f"{name}: the function's result must be one number, but has the shape "
            f"{list(loss.shape)}; reduce it with sum or mean, or use lp.vjp"
        )
