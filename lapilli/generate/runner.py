"""Running a step on the device: the decoder and the sampler, as one captured program.

A decoder that is split has a program for each engine's layers, and one more for its head, which
lies on the first engine. Activations pass between them through the host.

On a card, a step of decoding can be queued before the one ahead of it has finished. It then takes
its tokens from that step's samples on the device. The two use different buffers in host memory.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

import lapilli as lp
from lapilli import Engine, Matrix, ops
from lapilli.base.integers import power_of_two
from lapilli.engine.runtime.runtime import Milestone
from lapilli.generate.cache import Cache, Stage
from lapilli.generate.sampling import SamplerRow, greedy_settings
from lapilli.generate.specs import CacheLayout
from lapilli.generate.speculation import MOST_ROWS
from lapilli.generate.step import PENDING, CachedStep, StepShape, Work, pack_step
from lapilli.graph.returned import call_model
from lapilli.ops.sampling import sample

FEWEST_MIXED_DECODES = 4  # beside a chunk, padding costs little and saves programs
_FEWEST_EDITED_ROWS, _FEWEST_EDIT_WORDS = 4, 2**16
# What passes from layer to layer. The first is the hidden state `[tokens, hidden_size]`.
Activations = tuple[Matrix, ...]
Rows = Sequence[Sequence[SamplerRow]]  # for each decoding sequence, those of its last tokens
_SAMPLE_SHAPE = (1 + sample.MOST_ALTERNATIVES, 2)
_EDITS_WORD = sample.SETTINGS.fields["edits"][1] // 4  # type: ignore[index]


class Model(Protocol):
    """What the scheduler needs of a model, besides the `CacheSpec` of each layer."""

    def __call__(self, step: CachedStep, layers: range, activations: Activations) -> Activations:
        """Run these layers. With no activations, start from the step's tokens."""

    def logits(self, hidden: Matrix) -> Matrix:
        """Float32 `[rows, vocab_size]`, for some rows of the last layer's output."""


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


class Ticket(NamedTuple):
    """A step of decoding that has been queued."""

    side: int  # which of the two sets of buffers it uses
    samples: Matrix
    milestone: Milestone


class _Outputs(NamedTuple):
    activations: Activations  # for the next program, if there is one
    logits: Matrix | None
    layers: tuple[str, ...]
    not_finite: Matrix | None  # for each of those layers


class _Sampler(NamedTuple):
    edits: Matrix
    samples: Matrix  # in host memory, where reading it takes no submission


def gains_from_running_ahead(engine: Engine) -> bool:
    """The device must work while the host does, and not on the host's own cores."""
    return engine.core.runtime.binding.runs_in_background and not engine.device.is_software


def edits_capacity(vocab_size: int, rows: int) -> int:
    """Words for the masks and biases of a step. Few rows edit more than a small part of theirs."""
    longest = sample.edits_length(vocab_size)
    return min(rows * longest, max(_FEWEST_EDITED_ROWS * longest, _FEWEST_EDIT_WORDS))


class _HostBuffers:
    """Vectors in host memory, which the card reads with no transfer. They are written in place."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._vectors: dict[tuple[int, int], Matrix] = {}  # by length and side

    def upload(self, words: NDArray[np.int32], after: Ticket | None = None) -> Matrix:
        """Behind a step in flight, this writes to the other side, and so need not wait."""
        key = len(words), _side_after(after)
        if (vector := self._vectors.get(key)) is None:
            vector = self._vectors[key] = self._engine.matrix(words, host_memory=True)
        else:
            runtime = self._engine.core.runtime
            with runtime.lock:
                runtime.overwrite(vector.storage, words, "generate", waits=after is None)
        return vector


def _side_after(ticket: Ticket | None) -> int:
    return 0 if ticket is None else 1 - ticket.side


class _Program:
    """One engine's part of a step: some layers, the head with the sampler, or both."""

    def __init__(
        self, engine: Engine, decoder: Model, cache: Cache, layers: range, sampler: _Sampler | None
    ) -> None:
        self.engine = engine
        self._decoder, self._cache, self._layers, self._sampler = decoder, cache, layers, sampler
        self.inputs = _HostBuffers(engine)  # for the steps' descriptions

    # These are two functions, so that the many shapes of prefill never push out those of decoding.
    @lp.capture
    def decode(self, data: Matrix, shape: StepShape, *activations: Matrix) -> _Outputs:
        return self._compute(CachedStep(data, shape, self._cache), shape, activations)

    @lp.capture
    def prefill(self, data: Matrix, shape: StepShape, *activations: Matrix) -> _Outputs:
        return self._compute(CachedStep(data, shape, self._cache), shape, activations)

    @lp.capture
    def decode_ahead(self, data: Matrix, samples: Matrix, run: int) -> None:
        """Decode with tokens that may be `PENDING`, and leave a copy of the result in `samples`."""
        assert self._sampler is not None
        shape, latest = StepShape(len(samples), run=run), self._sampler.samples[: len(samples)]
        step = CachedStep(data, shape, self._cache)
        sampled = ops.maximum(latest[:, 0, 0], 0).astype(lp.int32)  # an error's code is negative
        step.tokens = ops.where(step.tokens == PENDING, sampled, step.tokens)
        self._compute(step, shape, ())
        samples.assign(latest)

    def _compute(self, step: CachedStep, shape: StepShape, activations: Activations) -> _Outputs:
        """If only the cache is wanted, capture drops all that comes after its last write."""
        activations = self._decoder(step, self._layers, activations)
        layers = tuple(step.watched)
        not_finite = ops.stack(list(step.watched.values())) if layers else None
        if self._sampler is None:
            return _Outputs(activations, None, layers, not_finite)
        hidden, (edits, samples) = activations[0], self._sampler
        if shape.decodes:
            logits = self._logits(hidden[: shape.decodes])
            tokens = step.tokens[: shape.decodes]

            def choose() -> None:
                chosen = sample.sample_tokens(logits, step.settings, edits, tokens)
                samples[: shape.decodes] = chosen

            self.engine.core.call_in_scope("sampling", choose)
        scores = self._logits(hidden[shape.decodes :]) if shape.scores else None
        return _Outputs((), scores, layers, not_finite)

    def _logits(self, hidden: Matrix) -> Matrix:
        """A trace learns that these are the model's result, and that sampling is no part of it."""
        return call_model(lambda: self._decoder.logits(hidden))


class Runner:
    """Nothing but the cache and the latest samples lasts from one step to the next."""

    def __init__(
        self,
        stages: Sequence[Stage],
        decoder: Model,
        layout: CacheLayout,
        vocab_size: int,
        rows: int,
    ) -> None:
        self.engines = [stage.engine for stage in stages]
        engine = self.engine = self.engines[0]
        self.vocab_size, self.cache = vocab_size, Cache(stages, layout)
        self.edits_capacity = edits_capacity(vocab_size, rows)
        self._edits = engine.matrix(np.zeros(self.edits_capacity, np.int32))
        # A new matrix for each step's edits would not be reused until the card was idle.
        self._staged_edits = _HostBuffers(engine)
        self._uploaded_edits: list[NDArray[np.int32]] = []
        shape = (max(power_of_two(rows), MOST_ROWS), *_SAMPLE_SHAPE)
        self._samples = engine.matrix(np.zeros(shape, np.float32), host_memory=True)
        self._sample_copies: dict[tuple[int, int], Matrix] = {}  # by rows and side
        # A split model's activations pass through the host, which must wait for them.
        self._runs_ahead = len(stages) == 1 and gains_from_running_ahead(engine)
        parts = [(stage.engine, stage.layers) for stage in stages]
        if len(stages) > 1:
            parts.append((engine, range(0)))
        *earlier, (_, last_layers) = parts
        sampler = _Sampler(self._edits, self._samples)
        self._programs = [
            *(_Program(each, decoder, self.cache, layers, None) for each, layers in earlier),
            _Program(engine, decoder, self.cache, last_layers, sampler),
        ]

    @property
    def can_run_ahead(self) -> bool:
        """Whether `start` may be called. A trace is to hold no step that turns out needless."""
        return self._runs_ahead and not self.engine.core.observers

    def start(
        self, shape: StepShape, decodes: Sequence[Work], rows: Rows, after: Ticket | None
    ) -> Ticket:
        """Queue a step of decoding. Its `PENDING` tokens come from the same rows of `after`.

        That must be the step that was started last, and any before it must have been read.
        """
        (program,), side = self._programs, _side_after(after)
        data = program.inputs.upload(self._pack(shape, decodes, (), rows, after), after)
        if (samples := self._sample_copies.get((shape.decodes, side))) is None:
            zeros = np.zeros((shape.decodes, *_SAMPLE_SHAPE), np.float32)
            samples = self.engine.matrix(zeros, host_memory=True)
            self._sample_copies[shape.decodes, side] = samples
        program.decode_ahead(data, samples, self._program_shape(shape).run)
        runtime = self.engine.core.runtime
        with runtime.lock:
            return Ticket(side, samples, runtime.milestone())

    def samples(self, ticket: Ticket) -> NDArray[np.float32]:
        """Wait for a step that was started, and for no later one. This can be repeated."""
        runtime = self.engine.core.runtime
        with runtime.lock:
            data = runtime.download_at(ticket.samples.storage, ticket.milestone, "generate")
        return data.view(np.float32).reshape(ticket.samples.shape)

    def run(
        self,
        shape: StepShape,
        decodes: Sequence[Work],
        prefills: Sequence[Work],
        rows: Rows,
        targets: Targets | None = None,
    ) -> StepResult:
        """Compute a step, and wait for it.

        With `targets`, the chunk's logits stay on the device, and only their scores come back.
        """
        if not shape.prefills and self.can_run_ahead:  # so that a shape has only one program
            return StepResult(self.samples(self.start(shape, decodes, rows, None)), None, None)
        packed = self._pack(shape, decodes, prefills, rows)
        outputs, first_not_finite = _Outputs((), None, (), None), None
        for program in self._programs:
            data = program.inputs.upload(packed)
            activations = [x.to(program.engine) for x in outputs.activations]
            run = program.prefill if shape.prefills else program.decode
            outputs = run(data, self._program_shape(shape), *activations)
            if first_not_finite is None and outputs.not_finite is not None:
                found = np.flatnonzero(outputs.not_finite.numpy())
                first_not_finite = outputs.layers[found[0]] if found.size else None
        if shape.decodes:
            samples = self._samples.numpy()[: shape.decodes]
        else:
            samples = None
            data[:1].numpy()  # unlike `synchronize`, this raises no fault of the caller's own work
        if outputs.logits is None:
            return StepResult(samples, None, first_not_finite)
        if targets is None:
            return StepResult(samples, outputs.logits.numpy(), first_not_finite)
        return StepResult(samples, None, None, self._prompt_scores(outputs.logits, targets))

    def _prompt_scores(self, logits: Matrix, targets: Targets) -> PromptScores:
        """Each score is counted from the likeliest token's, so that the two can be equal."""
        rows, real = len(logits), slice(-len(targets.tokens), None)  # the padding comes first
        settings, tokens = greedy_settings(rows), np.zeros((rows, 1), np.int32)
        settings["logprobs"], tokens[real, 0] = targets.alternatives, targets.tokens
        words = settings.view(np.int32).reshape(rows, sample.SETTINGS_WORDS)
        with self.engine.scope("sampling"):
            ids = self.engine.matrix(tokens)  # no row is pending, so the sampler ignores them
            likeliest = sample.sample_tokens(
                logits, self.engine.matrix(words), self._edits, ids[:, 0]
            )
            scores = ops.take_along_axis(logits, ids)[:, 0]
            logprobs = likeliest[:, 0, 1] + (scores - logits.max(axis=1))
        return PromptScores(logprobs.numpy()[real], likeliest.numpy()[real])

    def _program_shape(self, shape: StepShape) -> StepShape:
        """Only recurrent layers need to know which rows belong to one sequence."""
        return shape if shape.run == 1 or self.cache.layout.is_recurrent else shape._replace(run=1)

    def _pack(
        self,
        shape: StepShape,
        decodes: Sequence[Work],
        prefills: Sequence[Work],
        rows: Rows,
        after: Ticket | None = None,
    ) -> NDArray[np.int32]:
        """Put the rows' edits on the device, and describe the step with settings that find them."""
        settings, edits, end = {}, [], 0
        for index, own in enumerate(rows):
            for place, row in enumerate(own, (index + 1) * shape.run - len(own)):
                settings[place] = row.settings
                if row.edits is not None:
                    settings[place] = row.settings.copy()
                    settings[place][_EDITS_WORD] = end
                    edits.append(row.edits)
                    end += len(row.edits)
        if edits and list(map(id, edits)) != list(map(id, self._uploaded_edits)):
            length = min(power_of_two(end), self.edits_capacity)  # few lengths make few recipes
            self._uploaded_edits = []
            words = np.concatenate([*edits, np.zeros(length - end, np.int32)])
            self._edits[:length] = self._staged_edits.upload(words, after)
            self._uploaded_edits = edits
        return pack_step(shape, self.cache.layout, decodes, prefills, settings)
