"""RNN, GRU and LSTM, unrolled over time. Their inputs' products are taken for all steps at once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lapilli import ops
from lapilli.base.errors import ShapeError
from lapilli.engine.dtypes import FLOAT32
from lapilli.engine.matrix import Matrix
from lapilli.frontend.values import cast
from lapilli.onnx.operators.quantization import exact_product, less_zero, quantize_to_range
from lapilli.onnx.operators.registry import Signature, contributed, operator

Function = Callable[[Matrix], Matrix]
State = tuple[Matrix, ...]
_FUNCTIONS: dict[bytes, Function] = {b"sigmoid": ops.sigmoid, b"tanh": ops.tanh, b"relu": ops.relu}


class _Direction(NamedTuple):
    number: int
    bias: Matrix | None  # of the hidden state's product
    functions: Sequence[Function]


class _Dense(NamedTuple):
    """A float weight `[directions, out, in]`."""

    weight: Matrix

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    def product(self, x: Matrix, direction: int, bias: Matrix | None) -> Matrix:
        return ops.linear(x, self.weight[direction], bias)


class _Quantized:
    """A weight of bytes `[directions, in, out]`, whose input is quantised to its side range."""

    def __init__(self, quants: Matrix, scale: Matrix, zero: Matrix) -> None:
        self.shape = quants.mT.shape
        self._steps = less_zero(quants, zero.reshape(len(quants), 1, -1))
        self._scale = scale.reshape(len(quants), -1)

    def product(self, x: Matrix, direction: int, bias: Matrix | None) -> Matrix:
        quants, scale, zero = quantize_to_range(x)
        sums = exact_product(less_zero(quants, zero), self._steps[direction])
        y = sums * (scale * self._scale[direction])
        return y if bias is None else y + bias


def _check(node: Signature) -> str | None:
    unknown = [
        name for name in node.attributes.get("activations", ()) if name.lower() not in _FUNCTIONS
    ]
    return f"with the activation {unknown[0].decode(errors='replace')!r}" if unknown else None


_TRAITS: dict[str, Any] = {
    "check": _check,
    "ignores": ("hidden_size", "activation_alpha", "activation_beta"),
    "choices": {"direction": ("forward", "reverse", "bidirectional"), "input_forget": (0,)},
    "note": "The activations may be Sigmoid, Tanh and Relu.",
}


def _unrolled(
    step: Callable[[Matrix, State, _Direction], State],
    operands: Sequence[Any],
    initial: Sequence[Matrix | None],
    functions: int,
    activations: Sequence[bytes],
    direction: str = "forward",
    layout: int = 0,
    clip: float | None = None,
) -> tuple[Matrix, ...]:
    """Return all hidden states `[time, directions, batch, hidden]`, then the last state's parts.

    Each direction takes `functions` of the `activations`.
    """
    x, weight, recurrent, bias, lengths = operands
    count = 2 if direction == "bidirectional" else 1
    if x.ndim != 3 or len(recurrent.shape) != 3 or weight.shape[0] != count:
        raise ShapeError(f"X {list(x.shape)} and W {list(weight.shape)} do not suit {direction!r}")
    x = cast(x.swapaxes(0, 1) if layout else x, FLOAT32)
    if lengths is not None:
        lengths = ops.take(x.engine.arange(len(x) + 1), lengths)  # which reports one too long
        # Steps that no sequence reaches must not widen a quantised range.
        x = ops.where(x.engine.arange(len(x))[:, None, None] < lengths.max(), x, 0)
    zeros, results = x.engine.zeros((x.shape[1], recurrent.shape[2])), []
    for number in range(count):
        biases = (None, None) if bias is None else ops.split(bias[number], 2)
        chosen = (list(activations) * 2)[number * functions :][:functions]
        # As in ONNX Runtime, the clip spares an LSTM's third function, which takes its cell.
        limits = (clip, clip, None)
        side = _Direction(number, biases[1], list(map(_clipped, chosen, limits)))
        backwards = bool(number) or direction == "reverse"
        inputs = weight.product(x, number, biases[0])
        inputs = _reversed(inputs, lengths) if backwards else inputs
        state = tuple(
            zeros if part is None else cast(part[:, number] if layout else part[number], FLOAT32)
            for part in initial
        )
        history = [state[0]]  # the hidden states, which are zero past a sequence's end
        for time in range(len(x)):
            new = step(inputs[time], (history[-1], *state[1:]), side)
            history.append(new[0])
            if lengths is not None:
                live = lengths[:, None] > time
                history[-1] = ops.where(live, new[0], 0)
                new = tuple(ops.where(live, a, b) for a, b in zip(new, state, strict=True))
            state = new
        if lengths is not None:
            state = tuple(ops.where(lengths[:, None] > 0, part, 0) for part in state)
        hidden = ops.stack(history[1:]) if len(x) else zeros[None][:0]
        results.append((_reversed(hidden, lengths) if backwards else hidden, *state))
    every, *last = zip(*results, strict=True)
    y = ops.stack(every, 1)
    return y.transpose(2, 0, 1, 3) if layout else y, *(ops.stack(part, layout) for part in last)


def _reversed(x: Matrix, lengths: Matrix | None) -> Matrix:
    """Reverse each sequence of `[time, batch, width]`, and leave its padding at the end."""
    if lengths is None:
        return x[::-1]
    times = x.engine.arange(len(x))[:, None]
    return x[ops.where(times < lengths, lengths - 1 - times, times), x.engine.arange(x.shape[1])]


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
    activations: Sequence[bytes] = (b"tanh",),
    **options: Any,
) -> tuple[Matrix, ...]:
    def step(from_input: Matrix, state: State, side: _Direction) -> State:
        return (
            side.functions[0](ops.linear(state[0], recurrent[side.number], side.bias) + from_input),
        )

    operands = x, _Dense(weight), _Dense(recurrent), bias, lengths
    return _unrolled(step, operands, [hidden], 1, activations, **options)


@operator("GRU", **_TRAITS)
def gru(
    x: Matrix,
    weight: Matrix,
    recurrent: Matrix,
    bias: Matrix | None = None,
    lengths: Matrix | None = None,
    hidden: Matrix | None = None,
    *,
    linear_before_reset: int,
    activations: Sequence[bytes] = (b"sigmoid", b"tanh"),
    **options: Any,
) -> tuple[Matrix, ...]:
    def step(from_input: Matrix, state: State, side: _Direction) -> State:
        def product(x: Matrix, rows: slice) -> Matrix:
            bias = None if side.bias is None else side.bias[rows]
            return ops.linear(x, recurrent[side.number, rows], bias)

        (h,), (gate, squash) = state, side.functions
        gates, last = slice(2 * h.shape[1]), slice(2 * h.shape[1], None)
        update, reset = ops.split(gate(product(h, gates) + from_input[:, gates]), 2, 1)
        carried = reset * product(h, last) if linear_before_reset else product(reset * h, last)
        return ((1 - update) * squash(carried + from_input[:, last]) + update * h,)

    operands = x, _Dense(weight), _Dense(recurrent), bias, lengths
    return _unrolled(step, operands, [hidden], 2, activations, **options)


@operator("LSTM", **_TRAITS)
def lstm(
    x: Matrix,
    weight: Matrix | _Quantized,
    recurrent: Matrix | _Quantized,
    bias: Matrix | None = None,
    lengths: Matrix | None = None,
    hidden: Matrix | None = None,
    cell: Matrix | None = None,
    peepholes: Matrix | None = None,
    *,
    input_forget: int = 0,
    activations: Sequence[bytes] = (b"sigmoid", b"tanh", b"tanh"),
    **options: Any,
) -> tuple[Matrix, ...]:
    of_input, of_state = (_Dense(w) if isinstance(w, Matrix) else w for w in (weight, recurrent))

    def step(from_input: Matrix, state: State, side: _Direction) -> State:
        def gated(sums: Matrix, which: int, cell: Matrix) -> Matrix:
            if peepholes is None:
                return gate(sums)
            return gate(sums + peepholes[side.number].reshape(3, -1)[which] * cell)

        (h, c), (gate, squash, squash_cell) = state, side.functions
        sums = of_state.product(h, side.number, side.bias) + from_input
        i, o, f, g = ops.split(sums, 4, 1)
        c = gated(f, 2, c) * c + gated(i, 0, c) * squash(g)
        return gated(o, 1, c) * squash_cell(c), c

    operands = x, of_input, of_state, bias, lengths
    return _unrolled(step, operands, [hidden, cell], 3, activations, **options)


@contributed("DynamicQuantizeLSTM", **_TRAITS)
def quantized_lstm(
    x: Matrix, weight: Matrix, recurrent: Matrix, *others: Any, **options: Any
) -> tuple[Matrix, ...]:
    """After the inputs of an LSTM come the scale and the zero point of each of its two weights."""
    *optional, weight_scale, weight_zero, recurrent_scale, recurrent_zero = others
    of_input = _Quantized(weight, weight_scale, weight_zero)
    of_state = _Quantized(recurrent, recurrent_scale, recurrent_zero)
    return lstm(x, of_input, of_state, *optional, **options)
