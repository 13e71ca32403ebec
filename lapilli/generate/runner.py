"""Running a step on the device: the decoder and the sampler, as one captured program."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

import lapilli as lp
from lapilli import Engine, Matrix, ops
from lapilli.base.integers import power_of_two
from lapilli.generate.cache import Cache
from lapilli.generate.sampling import SamplerRow, greedy_settings
from lapilli.generate.specs import CacheLayout
from lapilli.generate.step import Step, StepShape, Work, pack_step
from lapilli.ops.sampling import sample

_FEWEST_EDITED_ROWS, _FEWEST_EDIT_WORDS = 4, 2**16


class Model(Protocol):
    """What the scheduler needs of a model, besides the `CacheSpec` of each layer."""

    def __call__(self, tokens: Matrix, step: Step) -> Matrix:
        """The last layer's output `[tokens, hidden_size]`."""

    def logits(self, hidden: Matrix) -> Matrix:
        """Float32 `[rows, vocab_size]`, for some rows of that output."""


class Targets(NamedTuple):
    """The token that follows each token of a chunk, and how many alternatives to it are wanted."""

    tokens: list[int]
    alternatives: int


class PromptScores(NamedTuple):
    """The log-probability of each of a chunk's `Targets`, and the likeliest tokens in its place."""

    logprobs: NDArray[np.float32]
    samples: NDArray[np.float32]  # see `sample_tokens`


class StepResult(NamedTuple):
    """What a step gives back to the host. All but the first are of its chunk, if its shape asks."""

    samples: NDArray[np.float32] | None  # see `sample_tokens`
    logits: NDArray[np.float32] | None
    first_not_finite: str | None  # the name of a layer
    prompt_scores: PromptScores | None = None


class _Outputs(NamedTuple):
    samples: Matrix | None
    logits: Matrix | None
    layers: tuple[str, ...]
    not_finite: Matrix | None


def edits_capacity(vocab_size: int, rows: int) -> int:
    """Words for the masks and biases of a step. Few rows edit more than a small part of theirs."""
    longest = sample.edits_length(vocab_size)
    return min(rows * longest, max(_FEWEST_EDITED_ROWS * longest, _FEWEST_EDIT_WORDS))


class Runner:
    """Nothing but the cache lasts from one step to the next."""

    def __init__(
        self, engine: Engine, decoder: Model, layout: CacheLayout, vocab_size: int, rows: int
    ) -> None:
        self.engine, self.vocab_size = engine, vocab_size
        self.cache = Cache(engine, layout)
        self.edits_capacity = edits_capacity(vocab_size, rows)
        self._decoder = decoder
        self._edits = engine.matrix(np.zeros(self.edits_capacity, np.int32))

    def run(
        self,
        shape: StepShape,
        decodes: Sequence[Work],
        prefills: Sequence[Work],
        rows: Sequence[SamplerRow],
        targets: Targets | None = None,
    ) -> StepResult:
        """Compute a step, and wait for it. `rows` has one for each of `decodes`.

        With `targets`, the chunk's logits stay on the device, and only their scores come back.
        """
        settings = self._upload_edits(rows, shape.decodes)
        data = self.engine.matrix(pack_step(shape, self.cache.layout, decodes, prefills, settings))
        outputs = (self._prefill if shape.prefills else self._decode)(data, shape)
        if targets is not None:
            assert outputs.logits is not None
            scores = self._prompt_scores(outputs.logits, targets)
            sampled = None if outputs.samples is None else outputs.samples.numpy()
            return StepResult(sampled, None, None, scores)
        samples, logits, not_finite = (
            None if matrix is None else matrix.numpy()
            for matrix in (outputs.samples, outputs.logits, outputs.not_finite)
        )
        if samples is None and logits is None and not_finite is None:
            data[:1].numpy()  # unlike `synchronize`, this raises no fault of the caller's own work
        found = not_finite is not None and not_finite.any()
        first = outputs.layers[int(np.argmax(np.asarray(not_finite)))] if found else None
        return StepResult(samples, logits, first)

    def _prompt_scores(self, logits: Matrix, targets: Targets) -> PromptScores:
        """Each score is counted from the likeliest token's, so that the two can be equal."""
        rows, real = len(logits), slice(-len(targets.tokens), None)  # the padding comes first
        settings, tokens = greedy_settings(rows), np.zeros((rows, 1), np.int32)
        settings["logprobs"], tokens[real, 0] = targets.alternatives, targets.tokens
        words = settings.view(np.int32).reshape(rows, sample.SETTINGS_WORDS)
        with self.engine.scope("sampling"):
            likeliest = sample.sample_tokens(logits, self.engine.matrix(words), self._edits)
            scores = ops.take_along_axis(logits, self.engine.matrix(tokens))[:, 0]
            logprobs = likeliest[:, 0, 1] + (scores - logits.max(axis=1))
        return PromptScores(logprobs.numpy()[real], likeliest.numpy()[real])

    def _upload_edits(self, rows: Sequence[SamplerRow], count: int) -> NDArray[np.int32]:
        """Put the rows' edits on the device, and return the settings that point to them."""
        settings, edits, end = greedy_settings(count), [], 0
        for index, row in enumerate(rows):
            settings[index] = row.settings[0]
            if row.edits is not None:
                settings["edits"][index] = end
                edits.append(row.edits)
                end += len(row.edits)
        if edits:
            length = min(power_of_two(end), self.edits_capacity)  # few lengths make few recipes
            self._edits[:length] = np.concatenate([*edits, np.zeros(length - end, np.int32)])
        return settings.view(np.int32).reshape(count, sample.SETTINGS_WORDS)

    # These are two functions, so that the many shapes of prefill never push out those of decoding.
    @lp.capture
    def _decode(self, data: Matrix, shape: StepShape) -> _Outputs:
        return self._step(data, shape)

    @lp.capture
    def _prefill(self, data: Matrix, shape: StepShape) -> _Outputs:
        return self._step(data, shape)

    def _step(self, data: Matrix, shape: StepShape) -> _Outputs:
        """If only the cache is wanted, capture drops all that comes after its last write."""
        step = Step(data, shape, self.cache)
        hidden = self._decoder(step.tokens, step)
        samples = None
        if shape.decodes:
            logits = self._decoder.logits(hidden[: shape.decodes])
            with self.engine.scope("sampling"):
                samples = sample.sample_tokens(logits, step.settings, self._edits)
        return _Outputs(
            samples,
            self._decoder.logits(hidden[shape.decodes :]) if shape.scores else None,
            tuple(step.watched),
            ops.stack(list(step.watched.values())) if step.watched else None,
        )
