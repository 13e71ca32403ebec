"""`lapilli finetune`: train a LoRA adapter on a file of JSON lines."""

import argparse
import inspect
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lapilli.cli import common, generation
from lapilli.cli.status import Status, status
from lapilli.finetune import Progress, finetune
from lapilli.finetune.settings import ALPHA, MAX_LENGTH, RANK

_KEYWORDS = inspect.signature(finetune).parameters
_SECONDS_BETWEEN_LINES = 1.0


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=generation.MODEL_HELP)
    about = (
        "JSON lines of `text`, `prompt` and `completion`, `instruction` and `output`, or `messages`"
    )
    add("data", metavar="DATA.jsonl", help=about)
    about = "a name that ends in .gguf, or else a folder for PEFT's files; a run there is resumed"
    add("-o", "--output", required=True, metavar="ADAPTER", help=about)
    add("--overwrite", action="store_true", help="start again, and replace the adapter there")
    add("--save-every", type=float, metavar="SECONDS", help="how often to save (%(default)g)")
    add("--encoding", help="of the data; by default it is detected")

    add = parser.add_argument_group("training").add_argument
    add("--steps", type=int, metavar="N", help="by default 3 epochs, or more for a small file")
    add("--epochs", type=float, metavar="N", help="passes over the data, in the place of --steps")
    about = "the learning rate; by default 0.6 over the model's width, and at most 0.001"
    add("--lr", type=float, metavar="RATE", help=about)
    add("--batch-size", type=int, metavar="N", help="examples in a step (4, or 2 for few)")
    add("--max-length", type=int, metavar="N", help=f"tokens in an example ({MAX_LENGTH})")
    add("--truncate", action="store_true", help="cut longer examples, which are else refused")
    about = "lines that are measured and not trained on; by default 5%% of 100 or more"
    add("--held-out", type=int, metavar="N", help=about)
    add("--warmup-steps", type=int, metavar="N", help="over which the rate rises (%(default)s)")
    add("--weight-decay", type=float, metavar="W", help="AdamW's (%(default)g)")
    about = "the norm to clip gradients to (%(default)g); 0 clips nothing"
    add("--max-grad-norm", type=float, metavar="G", help=about)
    add("--seed", type=int, help="of the adapter's start and the examples' order (%(default)s)")

    add = parser.add_argument_group("the adapter").add_argument
    add("--rank", type=int, metavar="R", help=f"of each pair of matrices ({RANK})")
    add("--alpha", type=float, metavar="A", help=f"the adapter is scaled by A / R ({ALPHA:g})")
    about = "the projections to adapt, such as q_proj,v_proj; by default all in the layers"
    add("--targets", action="append", metavar="NAMES", help=about)
    add("--adapter", metavar="PATH", help="an adapter to train further, in the place of a new one")

    generation.add_weight_options(parser)
    common.add_engine_options(parser)
    defaults = {name: each.default for name, each in _KEYWORDS.items()}
    parser.set_defaults(**{name: defaults[name] for name in _options()})


def run(arguments: argparse.Namespace) -> int:
    options = {name: getattr(arguments, name) for name in _options()}
    with (
        generation.errors_with_flags(arguments),
        _termination_as_interrupt(),
        status(f"loading {arguments.model}", since=arguments.started) as line,
        generation.open_engine(arguments.device, arguments.binding) as engine,
    ):
        printer = _Printer(line, arguments.output, shows_rates=not engine.device.is_emulated)
        try:
            paths = arguments.model, arguments.data, arguments.output
            reports = finetune(*paths, engine=engine, on_progress=printer.show, **options)
        except KeyboardInterrupt:
            if printer.step:
                how = "without --overwrite" if arguments.overwrite else "again"
                common.say(f"to resume {arguments.output}, run the same command {how}")
            raise
    if reports[-1].loss is not None:  # a run that was finished already has taken no step
        common.say(f"saved {arguments.output}")
    return common.FINE


class _Printer:
    """Prints a line of results each second at most, with the means of the steps since the last."""

    def __init__(self, line: Status, output: str, *, shows_rates: bool) -> None:
        self._line, self._output, self._shows_rates = line, output, shows_rates
        self._waiting: list[Progress] = []
        self._last_time = -_SECONDS_BETWEEN_LINES
        self.step = 0

    def show(self, report: Progress) -> None:
        self.step = report.step
        self._line.task = f"step {report.step + 1}" if report.step < report.steps else "saving"
        if not self._line.isatty():  # a log gets the results, and no status between them
            self._line.end()
        if report.loss is None:
            common.say(self._opening(report))
        else:
            self._waiting.append(report)
        is_due = time.monotonic() - self._last_time >= _SECONDS_BETWEEN_LINES
        is_due = bool(self._waiting) and (is_due or report.step == report.steps)
        if is_due or report.held_out_loss is not None:
            self._line.write("")  # which erases the status from a terminal
            with suppress(BrokenPipeError):  # training goes on when a reader such as `head` is done
                print(self._results(report), flush=True)
            self._waiting, self._last_time = [], time.monotonic()

    def _opening(self, report: Progress) -> str:
        if report.step == report.steps:
            return (
                f"{self._output} has had its {report.steps} steps; more --steps or --epochs go on"
            )
        text = f"training on {report.examples} examples for {report.steps} steps"
        text += f" at a rate of {report.lr:g}"
        if report.held_out:
            text += f"; {len(report.held_out)} lines are held out and not learnt (see --held-out)"
        return f"{text}; resuming after step {report.step}" if report.step else text

    def _results(self, report: Progress) -> str:
        parts = [f"step {report.step:{len(str(report.steps))}}/{report.steps}"]
        if count := len(self._waiting):
            parts.append(f"loss {sum(each.loss or 0 for each in self._waiting) / count:.4f}")
            if self._shows_rates:  # an interpreter's rate would be mistaken for the card's
                rate = sum(each.tokens_per_second or 0 for each in self._waiting) / count
                parts.append(f"{rate:,.0f} tokens/s")
        if report.held_out_loss is not None:
            parts.append(f"held-out loss {report.held_out_loss:.4f}")
        return "  ".join(parts)


def _options() -> list[str]:
    """Return the keywords of `finetune` that are options too."""
    keywords = (name for name, each in _KEYWORDS.items() if each.kind is each.KEYWORD_ONLY)
    return [name for name in keywords if name not in ("engine", "on_progress")]


@contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """Let `kill` and a scheduler's time limit save the run, as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
