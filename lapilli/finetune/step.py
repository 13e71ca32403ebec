"""A decoder's loss on whole sequences, by the family's own modules and with no cache."""

from collections.abc import Sequence

import lapilli as lp
from lapilli import Matrix, nn, ops
from lapilli.finetune.batches import IGNORED
from lapilli.generate.specs import CacheSpec, KeysAndValues, RecurrentState, SharedKeysAndValues
from lapilli.generate.step import Step
from lapilli.models.decoder import Decoder
from lapilli.ops.recurrent.convolution import causal_conv
from lapilli.ops.recurrent.delta_rule import LONGEST_CALL, gated_delta_rule
from lapilli.ops.recurrent.slots import NO_ROW

_LOGITS_AT_ONCE = 2**24


class TrainingStep(Step):
    """Sequences of one length, each of which starts at position 0 and with zeros for its states."""

    def __init__(self, tokens: Matrix, specs: Sequence[CacheSpec]) -> None:
        self._sequences, self._length = tokens.shape
        self._specs, self._engine = specs, tokens.engine
        self.tokens = tokens.reshape(-1)
        self.positions = self._engine.arange(tokens.size, dtype=lp.int32) % self._length
        # The keys and values of the layers that later ones attend to.
        self._shared: dict[int, tuple[Matrix, Matrix]] = {}

    def attention(
        self,
        layer: int,
        q: Matrix,
        k: Matrix | None,
        v: Matrix | None,
        scale: float | None = None,
        *,
        sinks: Matrix | None = None,
    ) -> Matrix:
        spec = self._specs[layer]
        if isinstance(spec, SharedKeysAndValues):
            (k, v), spec = self._shared[spec.layer], self._specs[spec.layer]
        assert isinstance(spec, KeysAndValues)
        assert k is not None
        assert v is not None
        if SharedKeysAndValues(layer) in self._specs:
            self._shared[layer] = k, v
        q, k, v = (  # [sequences, heads, length, head_dim]
            x.reshape(len(x), self._sequences, self._length, -1).swapaxes(0, 1) for x in (q, k, v)
        )
        y = ops.attention(q, k, v, causal=True, scale=scale, window=spec.window, sinks=sinks)
        return y.swapaxes(1, 2).reshape(len(self.tokens), -1)

    def causal_conv(
        self, layer: int, x: Matrix, weight: Matrix, bias: Matrix | None, activation: str | None
    ) -> Matrix:
        states = self._engine.zeros((1, *self._state_shapes(layer)[0]))
        slots = self._slots(None, None, self._length)
        y = causal_conv(states, self._by_sequence(x), weight, bias, slots, activation=activation)
        return y.reshape(x.shape)

    def gated_delta_rule(
        self, layer: int, qkv: Matrix, a: Matrix, b: Matrix, a_log: Matrix, dt_bias: Matrix
    ) -> Matrix:
        """A long sequence goes in pieces, which hand their states on through two sets of rows."""
        starts = range(0, self._length, LONGEST_CALL)
        rows = 1 if len(starts) == 1 else 2 * self._sequences
        states, pieces = self._engine.zeros((rows, *self._state_shapes(layer)[-1])), []
        for index, start in enumerate(starts):
            span = slice(start, min(start + LONGEST_CALL, self._length))
            source = None if index == 0 else index % 2
            target = None if start == starts[-1] else (index + 1) % 2
            slots = self._slots(source, target, span.stop - start)
            qkv_piece, a_piece, b_piece = (self._by_sequence(x)[:, span] for x in (qkv, a, b))
            pieces.append(
                gated_delta_rule(states, qkv_piece, a_piece, b_piece, a_log, dt_bias, slots)
            )
        y = pieces[0] if len(pieces) == 1 else ops.concat(pieces, 1)
        return y.reshape(-1, *y.shape[2:])

    def watch(self, name: str, hidden: Matrix) -> None:
        """Training checks only its loss."""

    def _by_sequence(self, x: Matrix) -> Matrix:
        return x.reshape(self._sequences, self._length, -1)

    def _state_shapes(self, layer: int) -> tuple[tuple[int, ...], ...]:
        spec = self._specs[layer]
        assert isinstance(spec, RecurrentState)
        return spec.shapes

    def _slots(self, source: int | None, target: int | None, length: int) -> Matrix:
        """Each sequence reads and writes its own row in these sets of rows, or none for None."""
        count = self._sequences
        sets = (source, target)
        slots = [
            [*(NO_ROW if each is None else each * count + sequence for each in sets), length]
            for sequence in range(count)
        ]
        uploaded: Matrix = self._engine.matrix(slots, lp.int32)
        return uploaded


def summed_loss(
    decoder: Decoder, tokens: Matrix, rows: Matrix, targets: Matrix, *, checkpoints: bool = False
) -> Matrix:
    """Return the sum of the cross entropies of a `MicroBatch`'s targets.

    With `checkpoints`, only the layers' inputs are kept, and the backward pass runs each again.
    """
    step = TrainingStep(tokens, decoder.cache_specs())
    run = lp.checkpoint(decoder.forward) if checkpoints else decoder.forward
    activations = decoder.forward(step, range(0), ())
    for index in range(len(decoder.layers)):
        activations = run(step, range(index, index + 1), activations)
    with tokens.engine.scope("loss"):
        return nn.chunked_cross_entropy(
            decoder.logits,
            activations[0][rows],
            targets,
            ignore_index=IGNORED,
            reduction="sum",
            chunk_size=logit_rows(decoder.config.vocab_size),
        )


def logit_rows(vocab_size: int) -> int:
    """Return how many tokens' logits are held at once."""
    return max(_LOGITS_AT_ONCE // vocab_size // 32 * 32, 32)
