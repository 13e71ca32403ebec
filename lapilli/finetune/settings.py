"""The settings of a run, their checks, and the defaults that depend on the model or the data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import lapilli as lp
from lapilli.base.integers import ceil_div
from lapilli.generate.sampling import check_number
from lapilli.models.decoder import DecoderConfig

RANK, ALPHA, MAX_LENGTH = 8, 16.0, 2048
ALL_LINEAR = "all-linear"  # PEFT's name for the default targets
# A step changes a layer's output in proportion to the layer's width, so a wide one gets a low rate.
_RATE_TIMES_WIDTH, _HIGHEST_RATE = 0.6, 1e-3
_FEWEST_STEPS = 30
_EPOCHS = 3
# A small file gets more epochs than that, as far as so many steps hold them.
_SMALL_FILE_EPOCHS, _SMALL_FILE_STEPS = 8, 200
# A file with few lines learns as much from smaller batches, in less time.
_BATCH_SIZE, _FEW_LINES, _BATCH_SIZE_FOR_FEW = 4, 32, 2
_FEWEST_LINES_TO_SPARE, _LINES_PER_HELD_OUT, _MOST_HELD_OUT = 100, 20, 200


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`finetune`'s keywords that decide what each step does. None stands for a default."""

    lr: float | None
    batch_size: int | None
    rank: int | None
    alpha: float | None
    targets: Sequence[str] | None
    max_length: int | None
    truncate: bool
    held_out: int | None
    warmup_steps: int
    weight_decay: float
    max_grad_norm: float
    seed: int

    def __post_init__(self) -> None:
        check_number(self.warmup_steps, "warmup_steps", 0, math.inf, whole=True)
        check_number(self.seed, "seed", 0, math.inf, whole=True)
        check_number(self.weight_decay, "weight_decay", 0, 1e6)
        check_number(self.max_grad_norm, "max_grad_norm", 0, 1e30)
        for name, low, high in (
            ("batch_size", 1, 2**16),
            ("rank", 1, 1024),
            ("max_length", 2, 2**20),
            ("held_out", 0, 2**31),
        ):
            if (count := getattr(self, name)) is not None:
                check_number(count, name, low, high, whole=True)
        for name in ("lr", "alpha"):
            if (number := getattr(self, name)) is not None:
                check_number(number, name, 1e-30, 1e30)
        if not isinstance(self.truncate, bool):
            raise lp.DTypeError(f"truncate must be True or False, not {self.truncate!r:.60}")

    def for_model(self, origin: str, config: DecoderConfig) -> "Settings":
        if (self.max_length or 0) > config.max_context:
            raise lp.LimitError(
                f"max_length is {self.max_length}, but {origin} was trained for "
                f"{config.max_context} tokens"
            )
        rate = float(f"{min(_RATE_TIMES_WIDTH / config.hidden_size, _HIGHEST_RATE):.1e}")
        return replace(
            self,
            lr=self.lr or rate,
            max_length=self.max_length or min(MAX_LENGTH, config.default_context),
        )

    def for_data(self, lines: int) -> "Settings":
        held_out = self.held_out
        if held_out is None:
            has_spare = lines >= _FEWEST_LINES_TO_SPARE
            held_out = min(lines // _LINES_PER_HELD_OUT, _MOST_HELD_OUT) if has_spare else 0
        if held_out >= lines:
            raise lp.ArgumentError(
                f"held_out is {held_out}, which leaves none of the {lines} lines to train on"
            )
        usual_size = _BATCH_SIZE_FOR_FEW if lines < _FEW_LINES else _BATCH_SIZE
        return replace(self, held_out=held_out, batch_size=self.batch_size or usual_size)

    def rate_at(self, step: int) -> float:
        """Return the rate of a step, from 0. It never decays, so that a run can be extended."""
        assert self.lr is not None
        return self.lr * min((step + 1) / max(self.warmup_steps, 1), 1)

    def dropout_seed(self, step: int) -> int:
        """Return a seed for each step, so that a resumed run draws an unbroken run's masks."""
        return (int(self.seed) << 64) + step


def target_names(targets: str | Sequence[str] | None) -> list[str] | None:
    """Return the sorted names in a text such as "q_proj,v_proj", or in a list of such texts."""
    if targets is None:
        return None
    texts = targets if isinstance(targets, list | tuple | set | frozenset) else [targets]
    if all(isinstance(text, str) for text in texts) and (
        names := ",".join(map(str, texts)).replace(",", " ").split()
    ):
        return sorted(set(names))
    raise lp.DTypeError(
        f"targets must be names such as 'q_proj,v_proj', or a list of them, not {targets!r:.60}"
    )


def steps_of_epochs(epochs: float, examples: int, batch_size: int) -> int:
    return ceil_div(max(round(epochs * examples), 1), batch_size)


def default_steps(examples: int, batch_size: int) -> int:
    small_file = min(ceil_div(_SMALL_FILE_EPOCHS * examples, batch_size), _SMALL_FILE_STEPS)
    return max(_FEWEST_STEPS, small_file, ceil_div(_EPOCHS * examples, batch_size))
