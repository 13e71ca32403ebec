"""RNN, GRU and LSTM, unrolled over time. Their inputs' products are taken for all steps at once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lapilli import ops
from lapilli.base.errors import ShapeError
from lapilli.engine.dtypes import FLOAT32, Array
from lapilli.engine.matrix import Matrix
from lapilli.frontend.values import cast
from lapilli.onnx.operators.registry import Attributes, operator

Function = Callable[[Matrix], Matrix]
State = tuple[Matrix, ...]
_FUNCTIONS: dict[bytes, Function] = {b"sigmoid": ops.sigmoid, b"tanh": ops.tanh, b"relu": ops.relu}


class _Direction(NamedTuple):
    number: int
    weight: Matrix  # of the hidden state
    bias: Matrix | None
    functions: Sequence[Function]


def _check(
    attributes: Attributes, types: Sequence[int], constants: Sequence[Array | None]
) -> str | None:
    unknown = [name for name in attributes.get("activations", ()) if name.lower() not in _FUNCTIONS]
    return f"with the activation {unknown[0].decode(errors='replace')!r}" if unknown else None


_TRAITS: dict[str, Any] = {
    "check": _check,
    "ignores": ("hidden_size", "activation_alpha", "activation_beta"),
    "choices": {"direction": ("forward", "reverse", "bidirectional"), "input_forget": (0,)},
    "note": "With the activations Sigmoid, Tanh and Relu",
}


def _unrolled(
    step: Callable[[Matrix, State, _Direction], State],
    operands: Sequence[Any],
    initial: Sequence[Matrix | None],
    names: Sequence[bytes],
    settings: tuple[str, int, float | None],
    functions: int,
) -> tuple[Matrix, ...]:
    """All hidden states `[time, directions, batch, hidden]`, then each part of the last one."""
    (x, weight, recurrent, bias, lengths), (direction, layout, clip) = operands, settings
    count = 1 + (direction == "bidirectional")
    if x.ndim != 3 or recurrent.ndim != 3 or len(weight) != count:
        raise ShapeError(f"X {list(x.shape)} and W {list(weight.shape)} do not suit {direction!r}")
    x = cast(x.swapaxes(0, 1) if layout else x, FLOAT32)
    zeros, results = x.engine.zeros((x.shape[1], recurrent.shape[2])), []
    for number in range(count):
        biases = (None, None) if bias is None else ops.split(bias[number], 2)
        chosen = (list(names) * 2)[number * functions :][:functions]
        own = _Direction(number, recurrent[number], biases[1], [_clipped(n, clip) for n in chosen])
        inputs, seen = ops.linear(x, weight[number], biases[0]), [zeros] * len(x)
        state = tuple(
            zeros if part is None else cast(part[:, number] if layout else part[number], FLOAT32)
            for part in initial
        )
        for time in range(len(x))[:: -1 if number or direction == "reverse" else 1]:
            new = step(inputs[time], state, own)
            seen[time] = new[0]
            if lengths is not None:
                live = lengths[:, None] > time
                seen[time] = ops.where(live, new[0], 0)
                new = tuple(ops.where(live, a, b) for a, b in zip(new, state, strict=True))
            state = new
        results.append((ops.stack(seen) if seen else zeros[None][:0], *state))
    every, *last = zip(*results, strict=True)
    y = ops.stack(every, 1)
    return y.transpose(2, 0, 1, 3) if layout else y, *(ops.stack(part, layout) for part in last)


def _clipped(name: bytes, limit: float | None) -> Function:
    function = _FUNCTIONS[name.lower()]
    return function if limit is None else lambda x: function(ops.clip(x, -limit, limit))


@operator("RNN", **_TRAITS)
def rnn(
    x: Matrix,
    weight: Matrix,
    recurrent: Matrix,
    bias: Matrix | None = None,
    lengths: Matrix | None = None,
    hidden: Matrix | None = None,
    *,
    direction: str,
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[bytes] = (b"tanh",),
) -> tuple[Matrix, ...]:
    def step(given: Matrix, state: State, own: _Direction) -> State:
        return (own.functions[0](ops.linear(state[0], own.weight, own.bias) + given),)

    operands = x, weight, recurrent, bias, lengths
    return _unrolled(step, operands, [hidden], activations, (direction, layout, clip), 1)


@operator("GRU", **_TRAITS)
def gru(
    x: Matrix,
    weight: Matrix,
    recurrent: Matrix,
    bias: Matrix | None = None,
    lengths: Matrix | None = None,
    hidden: Matrix | None = None,
    *,
    direction: str,
    linear_before_reset: int,
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[bytes] = (b"sigmoid", b"tanh"),
) -> tuple[Matrix, ...]:
    def step(given: Matrix, state: State, own: _Direction) -> State:
        def product(x: Matrix, rows: slice) -> Matrix:
            return ops.linear(x, own.weight[rows], None if own.bias is None else own.bias[rows])

        (h,), (gate, squash) = state, own.functions
        gates, last = slice(2 * h.shape[1]), slice(2 * h.shape[1], None)
        update, reset = ops.split(gate(product(h, gates) + given[:, gates]), 2, 1)
        carried = reset * product(h, last) if linear_before_reset else product(reset * h, last)
        return ((1 - update) * squash(carried + given[:, last]) + update * h,)

    operands = x, weight, recurrent, bias, lengths
    return _unrolled(step, operands, [hidden], activations, (direction, layout, clip), 2)


@operator("LSTM", **_TRAITS)
def lstm(
    x: Matrix,
    weight: Matrix,
    recurrent: Matrix,
    bias: Matrix | None = None,
    lengths: Matrix | None = None,
    hidden: Matrix | None = None,
    cell: Matrix | None = None,
    peepholes: Matrix | None = None,
    *,
    direction: str,
    input_forget: int,
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[bytes] = (b"sigmoid", b"tanh", b"tanh"),
) -> tuple[Matrix, ...]:
    def step(given: Matrix, state: State, own: _Direction) -> State:
        def gated(sums: Matrix, which: int, cell: Matrix) -> Matrix:
            if peepholes is None:
                return gate(sums)
            return gate(sums + peepholes[own.number].reshape(3, -1)[which] * cell)

        (h, c), (gate, squash, squash_cell) = state, own.functions
        enter, leave, forget, new = ops.split(ops.linear(h, own.weight, own.bias) + given, 4, 1)
        c = gated(forget, 2, c) * c + gated(enter, 0, c) * squash(new)
        return gated(leave, 1, c) * squash_cell(c), c

    operands = x, weight, recurrent, bias, lengths
    return _unrolled(step, operands, [hidden, cell], activations, (direction, layout, clip), 3)
