"""`finetune`: checks all that can be checked, and then trains, reports and saves."""

import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

import lapilli as lp
from lapilli.base.integers import ceil_div
from lapilli.base.interrupts import Uninterrupted
from lapilli.engine.engine import check_engine
from lapilli.finetune import lora
from lapilli.finetune.batches import Batcher, MicroBatch, batch_indices
from lapilli.finetune.examples import Encoder, Example, Line, tokenize_data
from lapilli.finetune.export import AdapterWriter
from lapilli.finetune.memory import TrainingNeeds, needs_checkpoints
from lapilli.finetune.output import Identity, Output, Saved, identity_of
from lapilli.finetune.settings import (
    ALL_LINEAR,
    ALPHA,
    RANK,
    Settings,
    default_steps,
    steps_of_epochs,
    target_names,
)
from lapilli.finetune.sources import Data
from lapilli.finetune.trainer import Trainer, trainable_decoder
from lapilli.generate.sampling import check_number
from lapilli.generate.text.chat import fixed_day
from lapilli.models.loading import DecoderSource, Name, open_decoder

_EVALUATIONS = 10  # of the held-out lines, at most, after the one at the start


class DivergenceError(lp.LapilliError, FloatingPointError):
    """The loss became NaN or infinite."""


@dataclass(frozen=True)
class Progress:
    """Where a run stands. The first report comes before any step, and has no loss."""

    step: int  # the steps that are done, with those before the run was resumed
    steps: int
    examples: int  # that are trained on
    held_out: tuple[str, ...]  # the places of the lines that are not
    lr: float
    loss: float | None = None  # the mean over this step's learnt tokens, before its update
    tokens_per_second: float | None = None  # of this step, without its padding
    held_out_loss: float | None = None  # if it was measured after this step


def finetune(
    model: Name,
    data: Data,
    output: str | os.PathLike[str],
    *,
    steps: int | None = None,
    epochs: float | None = None,
    lr: float | None = None,
    batch_size: int | None = None,
    rank: int | None = None,
    alpha: float | None = None,
    targets: str | Sequence[str] | None = None,
    max_length: int | None = None,
    truncate: bool = False,
    held_out: int | None = None,
    warmup_steps: int = 5,
    weight_decay: float = 0.0,
    max_grad_norm: float = 1.0,
    seed: int = 0,
    save_every: float = 60.0,
    overwrite: bool = False,
    on_progress: Callable[[Progress], object] | None = None,
    engine: lp.Engine | None = None,
    adapter: Name | None = None,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    filename: str | None = None,
    revision: str | None = None,
    encoding: str | None = None,
) -> list[Progress]:
    """Train a LoRA adapter for a decoder, write it to `output`, and return the run's reports.

    `model` and the keywords from `engine` to `revision` are those of `TextGenerator`, and `adapter`
    is one to train further. `data` is a file of JSON lines, a list of dicts or a pandas DataFrame.
    Each line has `text`, `prompt` and `completion`, `instruction` and `output`, or `messages`. An
    `output` path that ends in .gguf becomes a GGUF adapter, and any other a folder of PEFT's files.
    Either `steps` or `epochs` sets the length of the run.

    It saves every `save_every` seconds, at the end, and before it passes on a `KeyboardInterrupt`
    or an exception from `on_progress`. The same call then resumes, also with more `steps`. A loss
    that is not finite raises `DivergenceError`, and leaves what was saved before.

    >>> finetune("model.gguf", "data.jsonl", "adapter.gguf", on_progress=print)
    """
    settings = Settings(
        lr=lr,
        batch_size=batch_size,
        rank=rank,
        alpha=alpha,
        targets=target_names(targets),
        max_length=max_length,
        truncate=truncate,
        held_out=held_out,
        warmup_steps=warmup_steps,
        weight_decay=weight_decay,
        max_grad_norm=max_grad_norm,
        seed=seed,
    )
    if steps is not None:
        check_number(steps, "steps", 1, math.inf, whole=True)
    if epochs is not None:
        check_number(epochs, "epochs", 1e-6, 1e6)
        if steps is not None:
            raise lp.ArgumentError(
                f"steps={steps} and epochs={epochs} both set the length; give one"
            )
    check_number(save_every, "save_every", 0, math.inf)
    check_engine(engine, "finetune")
    if not isinstance(overwrite, bool):
        raise lp.DTypeError(f"overwrite must be True or False, not {overwrite!r:.60}")
    if on_progress is not None and not callable(on_progress):
        raise lp.DTypeError(f"on_progress must be a function, not {on_progress!r:.60}")
    place = Output(output, overwrite=overwrite)
    base = open_decoder(
        model, dtype=dtype, quantize=quantize, filename=filename, revision=revision, adapter=adapter
    )
    if adapter is not None and place.holds(Path(adapter).expanduser()):
        raise lp.ArgumentError(f"output is {place.path}, the adapter to start from; name another")
    source, settings = _with_adapter(base, settings.for_model(base.origin, base.config))
    writer = AdapterWriter(source, is_gguf=place.is_gguf)

    assert settings.max_length is not None
    encoder = Encoder(source.text_side()[0], source.config.vocab_size)
    with fixed_day(place.day):
        lines = tokenize_data(data, encoding, encoder, settings.max_length, truncates=truncate)
    settings = settings.for_data(len(lines))
    dataset = _Dataset(lines, settings)

    engine = engine or lp.default_engine()
    use = engine.memory()
    needs = TrainingNeeds(source, engine.device, use.budget_bytes - use.live_bytes)
    checkpoints = needs_checkpoints(needs, dataset.batcher.largest, dataset.longest.place)
    deciding = settings if truncate else replace(settings, max_length=None)
    identity = identity_of(base, lines, asdict(deciding))
    saved = place.check_and_load_state(identity)
    if epochs is not None:
        steps = steps_of_epochs(epochs, len(dataset.training), dataset.batch_size)
    steps = int(steps or default_steps(len(dataset.training), dataset.batch_size))
    if saved is not None and saved.step > steps:
        raise lp.ArgumentError(
            f"{place.path} has had {saved.step} steps, which is more than this run's {steps}; ask "
            "for more, or start again with overwrite=True"
        )
    decoder = trainable_decoder(source, engine, dataset.context)
    trainer = Trainer(
        decoder, checkpoints=checkpoints, weight_decay=weight_decay, max_grad_norm=max_grad_norm
    )
    run = _Run(trainer, dataset, settings, _Saver(place, identity, writer, save_every), on_progress)
    return run.train(saved, steps)


def _with_adapter(base: DecoderSource, settings: Settings) -> tuple[DecoderSource, Settings]:
    """Give the model a new adapter, unless it has one to train further."""
    if base.adapter is not None:
        lora.check_trainable(base.adapter, base.decoder)
        for name in ("rank", "alpha", "targets"):
            if getattr(settings, name) is not None:
                raise lp.ArgumentError(
                    f"{name} is that of the adapter {base.adapter.origin}, which is trained "
                    "further; leave it out"
                )
        return base, settings
    rank, alpha = settings.rank or RANK, float(settings.alpha or ALPHA)
    targets = None if settings.targets == [ALL_LINEAR] else settings.targets
    adapter = lora.new_adapter(base, targets, rank, alpha, settings.seed)
    return base.with_adapter(adapter), replace(settings, rank=rank, alpha=alpha, targets=targets)


class _Dataset:
    """The examples, of which whole lines are held out."""

    def __init__(self, lines: Sequence[Line], settings: Settings) -> None:
        order = np.random.default_rng(settings.seed).permutation(len(lines))
        spared, kept = (sorted(part) for part in np.split(order, [settings.held_out or 0]))
        self.held_out_places = tuple(lines[index].place for index in spared)
        self.held_out = [example for index in spared for example in lines[index].examples]
        self.training = [example for index in kept for example in lines[index].examples]
        self.longest = max(lines, key=_length)
        self.context = _length(self.longest)
        assert settings.batch_size is not None
        self.batch_size, self._seed = min(settings.batch_size, len(self.training)), settings.seed
        self.batcher = Batcher([*self.training, *self.held_out], self.batch_size)

    def of_step(self, step: int) -> list[Example]:
        indices = batch_indices(len(self.training), self.batch_size, self._seed, step)
        return [self.training[index] for index in indices]


def _length(line: Line) -> int:
    return max(len(example.tokens) for example in line.examples)


class _Saver:
    def __init__(
        self, output: Output, identity: Identity, writer: AdapterWriter, seconds: float
    ) -> None:
        self.output, self._identity, self._writer = output, identity, writer
        self._seconds, self._last_time = seconds, time.monotonic()
        self.step = 0  # of what is saved, or 0 if nothing is

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._last_time >= self._seconds

    def save(self, saved: Saved) -> None:
        with Uninterrupted():
            self.output.save(saved, self._identity, self._writer)
            self.step, self._last_time = saved.step, time.monotonic()


class _Run:
    """The loop. Matrices are saved only once they have given a finite loss."""

    def __init__(
        self,
        trainer: Trainer,
        dataset: _Dataset,
        settings: Settings,
        saver: _Saver,
        on_progress: Callable[[Progress], object] | None,
    ) -> None:
        self._trainer, self._dataset, self._settings = trainer, dataset, settings
        self._saver, self._on_progress = saver, on_progress
        self._step, self._reports = 0, list[Progress]()

    def train(self, saved: Saved | None, steps: int) -> list[Progress]:
        if saved is not None:
            self._trainer.restore(saved.tensors)
            self._step = saved.step
            self._saver.save(
                saved
            )  # a run that was killed while saving may have left a newer adapter
        dataset = self._dataset
        assert self._settings.lr is not None
        start = Progress(
            self._step, steps, len(dataset.training), dataset.held_out_places, self._settings.lr
        )
        # Evaluation takes at most about half as long as training.
        held_out_steps = ceil_div(len(dataset.held_out), dataset.batch_size)
        interval = max(ceil_div(steps, _EVALUATIONS), held_out_steps)
        try:
            self._report(replace(start, held_out_loss=self._held_out_loss()))
            while self._step < steps:
                report = self._take_step(start)
                if self._step % interval == 0 or self._step == steps:
                    report = replace(report, held_out_loss=self._held_out_loss())
                self._report(report)
            self._check_and_save()
        except (DivergenceError, lp.DeviceError):
            raise
        except BaseException:  # Ctrl-C, or whatever `on_progress` raises to end the run
            self._check_and_save()
            raise
        return self._reports

    def _take_step(self, start: Progress) -> Progress:
        examples, began = self._dataset.of_step(self._step), time.perf_counter()
        seed = self._settings.dropout_seed(self._step)
        loss = self._checked(self._trainer.gather_gradients(self._batches(examples), seed))
        seconds = time.perf_counter() - began
        if self._saver.is_due:
            self._save()
        rate = self._settings.rate_at(self._step)
        with Uninterrupted():
            self._trainer.update(rate)
            self._step += 1
        speed = sum(len(example.tokens) - 1 for example in examples) / seconds
        return replace(start, step=self._step, lr=rate, loss=loss, tokens_per_second=speed)

    def _check_and_save(self) -> None:
        """End the run: check that the last update gives a finite loss, and then save it.

        The check uses the training program, which is captured already, and so adds to the trainer's
        gradients. They do no harm, since they are not saved and no update follows.
        """
        if self._step > self._saver.step:
            batches = self._batches(self._dataset.of_step(self._step - 1))
            self._checked(self._trainer.gather_gradients([next(iter(batches))]))
            self._save()

    def _save(self) -> None:
        if self._step > self._saver.step:
            state = self._trainer.state()
            if not all(np.isfinite(values).all() for values in state.values()):
                raise self._divergence("the gradients are not finite")
            self._saver.save(Saved(self._step, state))

    def _held_out_loss(self) -> float | None:
        if not self._dataset.held_out:
            return None
        return self._checked(self._trainer.loss(self._batches(self._dataset.held_out)))

    def _batches(self, examples: Sequence[Example]) -> Iterable[MicroBatch]:
        return self._dataset.batcher.micro_batches(examples)

    def _report(self, report: Progress) -> None:
        self._reports.append(report)
        if self._on_progress is not None:
            self._on_progress(report)

    def _checked(self, loss: float) -> float:
        if not math.isfinite(loss):
            raise self._divergence(f"the loss is {loss}")
        return loss

    def _divergence(self, cause: str) -> DivergenceError:
        if self._step == 0:
            return DivergenceError(
                f"{cause} before any training, so the model's weights are damaged or overflow; "
                "nothing was saved"
            )
        path, step = self._saver.output.path, self._saver.step
        kept = f"{path} keeps the adapter of step {step}" if step else "nothing was saved"
        return DivergenceError(
            f"{cause} after step {self._step}, and {kept}; try a lower rate than "
            f"lr={self._settings.lr:g}"
        )
