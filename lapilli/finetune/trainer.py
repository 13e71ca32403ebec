"""`Trainer`: the captured programs of training, and the state that lasts between steps."""

from collections.abc import Iterable, Mapping

import lapilli as lp
from lapilli import Matrix, nn, ops
from lapilli.engine.dtypes import Array
from lapilli.finetune.batches import IGNORED, MicroBatch
from lapilli.finetune.lora import matrix_names
from lapilli.finetune.step import summed_loss
from lapilli.models.decoder import Decoder
from lapilli.models.distribution import Share
from lapilli.models.loading import DecoderSource

_OPTIMIZER = "optimizer."  # before the names of its state


def trainable_decoder(source: DecoderSource, engine: lp.Engine, context: int) -> Decoder:
    """Load a decoder in which all but the adapter's matrices are frozen."""
    assert source.adapter is not None
    whole = Share(engine, range(source.config.num_layers), source.weights(), [])
    decoder = source.load([whole], context).freeze()
    for path in source.adapter.scalings:
        for name in matrix_names(path):
            decoder.get_submodule(name.removesuffix(".weight")).freeze(False)
        if source.adapter.dropout:
            decoder.get_submodule(path).lora_dropout = nn.Dropout(source.adapter.dropout)
    return decoder


class Trainer:
    """A step is `gather_gradients` and then `update`, so that the host can stop between the two."""

    def __init__(
        self,
        decoder: Decoder,
        *,
        checkpoints: bool,
        weight_decay: float = 0.0,
        max_grad_norm: float = 1.0,
    ) -> None:
        self._decoder, self._engine, self._checkpoints = decoder, decoder.engine, checkpoints
        self._max_norm = max_grad_norm
        self._dropouts = [m for _, m in decoder.named_modules() if isinstance(m, nn.Dropout)]
        self.parameters = decoder.trainable_parameters()
        self.gradients = {name: ops.zeros_like(each) for name, each in self.parameters.items()}
        self._optimizer = lp.optim.AdamW(self.parameters, weight_decay=weight_decay)

    def gather_gradients(self, batches: Iterable[MicroBatch], seed: int = 0) -> float:
        """Add the gradients of the mean loss to `gradients`, and return that loss.

        The seed decides the masks of dropout.
        """
        batches = list(batches)
        share = self._engine.matrix(1 / _target_count(batches), lp.float32)
        with self._engine.core.seeded(seed):
            losses = [
                self._accumulate(share, *map(self._engine.matrix, batch)) for batch in batches
            ]
        return sum(map(float, losses))

    def update(self, rate: float) -> None:
        """Clip the gradients, take AdamW's step, and set them to zero."""
        self._optimizer.lr = rate
        self._update()

    def loss(self, batches: Iterable[MicroBatch]) -> float:
        """Return the mean loss, with no gradients and no dropout."""
        batches = list(batches)
        sums = [self._evaluate(*map(self._engine.matrix, batch)) for batch in batches]
        return sum(map(float, sums)) / _target_count(batches)

    def state(self) -> dict[str, Array]:
        """Return the adapter's matrices under their modules' names, and the optimiser's state."""
        moments = {_OPTIMIZER + name: each for name, each in self._optimizer.state_dict().items()}
        return {name: matrix.numpy() for name, matrix in (self.parameters | moments).items()}

    def restore(self, state: Mapping[str, Array]) -> None:
        moments = {
            k.removeprefix(_OPTIMIZER): v for k, v in state.items() if k not in self.parameters
        }
        self._optimizer.load_state_dict(moments)
        for name, parameter in self.parameters.items():
            parameter.assign(self._engine.matrix(state[name]))

    def _set_training(self, mode: bool) -> None:
        for dropout in self._dropouts:
            dropout.train(mode)

    @lp.capture
    def _accumulate(self, share: Matrix, *batch: Matrix) -> Matrix:
        with_gradients = lp.value_and_grad(summed_loss)
        loss, gradients = with_gradients(self._decoder, *batch, checkpoints=self._checkpoints)
        for name, total in self.gradients.items():
            total += gradients[name] * share
        result: Matrix = loss * share
        return result

    @lp.capture
    def _update(self) -> None:
        gradients = self.gradients
        if self._max_norm:
            gradients, _ = lp.optim.clip_grad_norm(gradients, self._max_norm)
        self._optimizer.step(gradients)
        for total in self.gradients.values():
            total[...] = 0

    @lp.capture
    def _evaluate(self, *batch: Matrix) -> Matrix:
        """The mode changes only within the capture, so neither program must be captured again."""
        self._set_training(False)
        try:
            return summed_loss(self._decoder, *batch)
        finally:
            self._set_training(True)


def _target_count(batches: list[MicroBatch]) -> int:
    return sum(int((batch.targets != IGNORED).sum()) for batch in batches)
