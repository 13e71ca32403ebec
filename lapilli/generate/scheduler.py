"""The one loop that generates text: it plans a step, runs it, and hands out the tokens.

The scheduler has no thread of its own. Whichever client is waiting runs the next step, for all of
them. The host's records change only before and after the device's work, with signals held back.
That work can be repeated, so a step that raises leaves every sequence able to go on.
"""

import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

import lapilli as lp
from lapilli.base.integers import power_of_two
from lapilli.base.interrupts import Uninterrupted
from lapilli.engine.call import diversion
from lapilli.engine.engine import core_of
from lapilli.generate.pages import Entry, PageAllocator, common_length
from lapilli.generate.request import Event, Request
from lapilli.generate.runner import FEWEST_MIXED_DECODES, PromptScores, Runner, StepResult, Targets
from lapilli.generate.sampling import SamplerRow
from lapilli.generate.sequence import Generating, Group, Scoring, Sequence
from lapilli.generate.specs import PAGE_SIZE
from lapilli.generate.step import StepShape, Work
from lapilli.generate.text import Tokenizer
from lapilli.ops.sampling.sample import NOT_FINITE

SHORTEST_CHUNK = 16
_MOST_LOGITS = 2**24  # of a chunk, which keeps them within any device's buffer
_SECONDS_ASLEEP = 0.1  # only a signal in the stepping thread can leave a waiter unwoken


@dataclass
class _Plan:
    decodes: dict[Generating, Work] = field(default_factory=dict)
    rows: list[SamplerRow] = field(default_factory=list)
    prefills: dict[Sequence, Work] = field(default_factory=dict)

    @property
    def shape(self) -> StepShape:
        """Sizes are rounded up, so that few programs serve all steps."""
        decodes = len(self.decodes)
        if not self.prefills:
            rounded = power_of_two(decodes)
            return StepShape(rounded * 3 // 4 if decodes <= rounded * 3 // 4 else rounded)
        first = next(iter(self.prefills))
        return StepShape(
            decodes and max(power_of_two(decodes), FEWEST_MIXED_DECODES),
            power_of_two(len(self.prefills)),
            _chunk_for(max(len(work.tokens) for work in self.prefills.values())),
            scores=first.wants_logits,
            watches=first.searching,
        )

    @property
    def targets(self) -> Targets | None:
        """The tokens to score, if the step's chunk is of a prompt whose scores are wanted."""
        for sequence, work in self.prefills.items():
            if isinstance(sequence, Generating) and sequence.wants_logits:
                following = sequence.tokens[sequence.cached + 1 :][: len(work.tokens)]
                return Targets(following, sequence.request.sampling.logprobs or 0)
        return None


def _chunk_for(tokens: int) -> int:
    return max(power_of_two(tokens), SHORTEST_CHUNK)


def _goes_alone(sequence: Sequence) -> bool:
    """Whether its chunks need a program with more outputs, which they do not share."""
    return sequence.searching or sequence.wants_logits


class Scheduler:
    """Advances up to `parallel` sequences in a step, with up to `chunk` tokens of prefill."""

    def __init__(self, runner: Runner, tokenizer: Tokenizer, parallel: int, chunk: int) -> None:
        self._runner, self._tokenizer = runner, tokenizer
        layout = runner.cache.layout
        self._pages = PageAllocator(layout, runner.cache.copy_page, tokenizer.end_tokens)
        self._full_size = min(parallel, layout.most_sequences or parallel), chunk
        self._parallel, self._chunk = self._full_size  # less while memory is short
        self._groups: list[Group] = []  # other threads only append to it
        self._running: list[Sequence] = []
        self._steps = 0
        self._lock = threading.RLock()
        self._stepping_thread: int | None = None
        self._turnstile = threading.Lock()  # a recording thread holds it while it waits for a step
        self._sleepers: deque[queue.SimpleQueue[None]] = deque()
        self._callback_errors: deque[BaseException] = deque()  # for `step` to raise

    def submit(
        self,
        requests: Iterable[Request],
        on_event: Callable[[Event], None],
        *,
        paused: bool = False,
    ) -> Group:
        """Queue requests as one group, from any thread. `on_event` runs in the one that steps."""
        group, context = Group(on_event, paused=paused), self._runner.cache.layout.context
        for index, request in enumerate(requests):
            if len(request.prompt) + request.max_tokens > context:
                raise lp.LimitError(
                    f"a prompt of {len(request.prompt)} tokens and an answer of "
                    f"{request.max_tokens} do not fit the context of {context}"
                )
            group.sequences[index] = Generating(
                group, index, request, self._tokenizer, self._runner.vocab_size
            )
        self._groups.append(group)
        return group

    def logits(self, tokens: list[int]) -> NDArray[np.float32]:
        """Compute the logits after each token, in steps that other sequences share."""
        events: list[Event] = []
        logits = np.empty((len(tokens), self._runner.vocab_size), np.float32)
        group = Group(events.append, paused=True)
        group.sequences[0] = Scoring(group, tokens, logits)
        try:
            self._groups.append(group)
            self.run_until(group, lambda: bool(events))
        finally:
            group.cancel()
        if events[0].error:
            raise events[0].error
        return logits

    @property
    def has_work(self) -> bool:
        is_due = any(group.cancelled or not group.paused for group in self._groups.copy())
        return is_due or bool(self._callback_errors)

    def counts(self) -> tuple[int, int]:
        """The sequences that the last step had room for, and those that wait."""
        running = [s for s in self._running if not s.group.cancelled and _is_live(s)]
        live = sum(len(group.sequences) for group in self._groups.copy() if not group.cancelled)
        return len(running), max(live - len(running), 0)

    def run_until(self, group: Group, is_ready: Callable[[], bool]) -> None:
        """Run steps, or wait while another thread does, until a group's client has what it needs.

        A trace holds the ops of one thread. So a thread that records computes its group by itself,
        and goes before the others, whose sequences share its steps.
        """
        cores = map(core_of, self._runner.engines)
        records = any(len(core.observers) > len(core.global_observers) for core in cores)
        group.thread = threading.get_ident() if records else None
        while not is_ready():
            group.paused = False
            woken: queue.SimpleQueue[None] = queue.SimpleQueue()
            self._sleepers.append(woken)
            if not self._take_turn(is_ready, waits=records):
                with suppress(queue.Empty):
                    woken.get(timeout=_SECONDS_ASLEEP)

    def step(self) -> None:
        """Run one step. If it raises, another may follow.

        It also raises what a group's `on_event` has raised, and only that group has then ended.
        """
        self._take_turn(lambda: False, waits=True)
        with self._lock:
            if self._callback_errors:
                raise self._callback_errors.popleft()

    def fail_begun(self, error: Exception) -> None:
        """End each group that a step has worked on, with this error for each of its sequences."""
        with self._lock, Uninterrupted():
            for group in self._groups.copy():
                for sequence in list(group.sequences.values()) if group.begun else ():
                    self._end(sequence, Event(sequence.index, error=error))
            self._drop_ended_groups()

    def _take_turn(self, is_ready: Callable[[], bool], *, waits: bool) -> bool:
        """Run a step if it is still needed. Return False if another thread has the turn."""
        if diversion.handler is not None:
            raise lp.CaptureError("a captured function cannot generate text, which reads values")
        if self._stepping_thread == threading.get_ident():
            raise lp.UnsupportedError(
                "a model cannot be called from inside its own step, as by a signal's handler"
            )
        try:
            if waits:
                with self._turnstile:
                    self._lock.acquire()
            elif self._turnstile.locked() or not self._lock.acquire(blocking=False):
                return False
            if not is_ready():
                self._marked_step()
        finally:
            # A signal's handler may raise at any call, so nothing may come before the release, and
            # only the lock itself knows whether it was taken.
            try:
                self._lock.release()
            except RuntimeError:
                pass
            else:
                self._wake_sleepers()
        return True

    def _wake_sleepers(self) -> None:
        with suppress(IndexError):  # the next thread to step may be waking them too
            for _ in range(len(self._sleepers)):
                self._sleepers.popleft().put(None)

    def _marked_step(self) -> None:
        try:
            self._stepping_thread = threading.get_ident()
            self._step()
        finally:
            self._stepping_thread = None

    def _step(self) -> None:
        with Uninterrupted():
            plan = self._plan()
        if not (plan.decodes or plan.prefills):
            return
        decodes, prefills = list(plan.decodes.values()), list(plan.prefills.values())
        try:
            result = self._runner.run(plan.shape, decodes, prefills, plan.rows, plan.targets)
        except lp.OutOfMemoryError:
            if self._shrink(plan.shape):
                return
            raise
        with Uninterrupted():
            self._commit(plan, result)

    def _shrink(self, shape: StepShape) -> bool:
        """Halve the larger part of a step that did not fit. Return False if it was the smallest."""
        prefill = shape.prefills * shape.chunk
        if prefill > SHORTEST_CHUNK and (prefill >= shape.decodes or len(self._running) == 1):
            self._chunk = prefill // 2
        elif len(self._running) > 1:
            self._parallel = len(self._running) // 2
        else:
            return False
        return True

    def _plan(self) -> _Plan:
        self._steps += 1
        self._drop_ended_groups()
        self._pages.forget_uncommitted()
        running = self._admit()
        self._running = list(running)
        plan = _Plan()
        self._plan_decodes(plan, running)
        self._plan_prefills(plan, running)
        return plan

    def _admit(self) -> dict[Sequence, Entry]:
        """Choose the sequences that may run: each group's first, then each one's second, and so on.

        One for which the cache has no room beside those before it waits, and its pages may go.
        """
        threads = (None, threading.get_ident())
        groups = [g for g in self._groups.copy() if not g.paused and g.thread in threads]
        ranks = itertools.zip_longest(*(group.sequences.values() for group in groups))
        in_turn = filter(None, itertools.chain.from_iterable(ranks))
        budget, running = self._pages.budget(), {}
        for sequence in list(itertools.islice(in_turn, self._parallel)):
            is_empty = isinstance(sequence, Generating) and not sequence.request.max_tokens
            if is_empty and not _goes_alone(sequence):
                assert isinstance(sequence, Generating)
                self._end(sequence, sequence.empty_answer())
                continue
            entry = sequence.entry = sequence.entry or self._pages.open()
            if sequence.cached < sequence.reusable:
                self._pages.reuse(entry, sequence.tokens, sequence.reusable)
            if budget.admit(entry, len(sequence.tokens)):
                running[sequence] = entry
                sequence.group.begun = True
        return running

    def _plan_decodes(self, plan: _Plan, running: dict[Sequence, Entry]) -> None:
        room, entries = self._runner.edits_capacity, set(running.values())
        for sequence, entry in running.items():
            if not isinstance(sequence, Generating) or sequence.cached < sequence.prefill_end:
                continue
            try:
                row = sequence.sampler_row()
            except Exception as error:  # a schema's failure is that sequence's alone
                self._end(sequence, Event(sequence.index, error=error))
                continue
            words = 0 if row.edits is None else len(row.edits)
            if words <= room and self._pages.extend(entry, 1, entries):
                plan.decodes[sequence] = Work(entry, sequence.tokens[-1:])
                plan.rows.append(row)
                room -= words

    def _plan_prefills(self, plan: _Plan, running: dict[Sequence, Entry]) -> None:
        """Give chunks to the sequences that have gone longest without one."""
        entries = set(running.values())
        pending = [s for s in running if _is_live(s) and s.cached < s.prefill_end]
        chunk = 0
        for sequence in sorted(pending, key=lambda sequence: sequence.last_prefill):
            if plan.prefills and _goes_alone(sequence):
                continue
            if any(_leads(earlier, sequence) for earlier in pending[: pending.index(sequence)]):
                continue
            start = sequence.cached
            wanted = min(sequence.prefill_end - start, chunk or self._chunk)
            if sequence.wants_logits:
                wanted = min(wanted, power_of_two(_MOST_LOGITS // self._runner.vocab_size + 1) // 2)
            count = self._pages.extend(running[sequence], wanted, entries)
            if not count:
                continue
            plan.prefills[sequence] = Work(
                running[sequence], sequence.tokens[start : start + count]
            )
            sequence.last_prefill = self._steps
            chunk = chunk or _chunk_for(count)
            if _goes_alone(sequence) or (len(plan.prefills) + 1) * chunk > self._chunk:
                break

    def _commit(self, plan: _Plan, result: StepResult) -> None:
        for sequence, work in (*plan.decodes.items(), *plan.prefills.items()):
            self._pages.commit(work.entry, work.tokens)
            sequence.computed += len(work.tokens)
        for index, generating in enumerate(plan.decodes):
            assert result.samples is not None
            self._take_sample(generating, result.samples[index])
        for sequence, work in plan.prefills.items():
            if sequence.searching:
                self._take_search(sequence, result.first_not_finite)
            elif isinstance(sequence, Scoring):
                assert result.logits is not None
                self._take_logits(sequence, result.logits[-len(work.tokens) :])
            elif isinstance(sequence, Generating) and result.prompt_scores is not None:
                self._take_prompt_scores(sequence, result.prompt_scores)
        self._drop_ended_groups()

    def _take_sample(self, sequence: Generating, sample: NDArray[np.float32]) -> None:
        if sample[0, 0] == NOT_FINITE:
            self._start_search(sequence)
            return
        try:
            event = sequence.take(sample)
        except Exception as error:
            event = Event(sequence.index, error=error)
        if event.finish_reason or event.error:
            self._end(sequence, event)
        else:
            self._deliver(sequence.group, event)

    def _take_logits(self, sequence: Scoring, logits: NDArray[np.float32]) -> None:
        sequence.logits[sequence.cached - len(logits) : sequence.cached] = logits
        if not (logits < np.inf).all():
            self._start_search(sequence)
        elif sequence.cached == len(sequence.tokens):
            self._end(sequence, Event(sequence.index, finish_reason="length"))

    def _take_prompt_scores(self, sequence: Generating, scores: PromptScores) -> None:
        if (scores.samples[:, 0, 0] == NOT_FINITE).any():
            self._start_search(sequence)
        else:
            sequence.take_prompt_scores(scores)

    def _start_search(self, sequence: Sequence) -> None:
        """Compute a sequence whose logits had NaN from its start, where the cause may lie."""
        assert sequence.entry is not None
        sequence.searching = True
        self._pages.truncate(sequence.entry, 0)

    def _take_search(self, sequence: Sequence, layer: str | None) -> None:
        assert sequence.entry is not None
        if layer is None and sequence.cached < len(sequence.tokens):
            return
        error = lp.CheckError(
            f"the model's logits are NaN or infinite, and the first layer with such a value is "
            f"{layer or 'lm_head, or the norm before it'}. Either a weight is damaged, or a value "
            "passed float16's range, which dtype='float32' and cache_dtype='float32' would avoid"
        )
        self._pages.truncate(sequence.entry, 0)
        self._end(sequence, Event(sequence.index, error=error))

    def _end(self, sequence: Sequence, event: Event | None) -> None:
        del sequence.group.sequences[sequence.index]
        if sequence.entry is not None:
            self._pages.finish(sequence.entry)
        if event is not None:
            self._deliver(sequence.group, event)

    def _deliver(self, group: Group, event: Event) -> None:
        """A callback that raises ends its own group. The other sequences must get their tokens."""
        if group.cancelled:
            return
        try:
            group.on_event(event)
        except BaseException as error:
            group.cancel()
            self._callback_errors.append(error)

    def _drop_ended_groups(self) -> None:
        for group in self._groups.copy():
            for sequence in list(group.sequences.values()) if group.cancelled else ():
                self._end(sequence, None)
            if not group.sequences:
                self._groups.remove(group)
        if not self._groups:
            self._running = []
            self._parallel, self._chunk = self._full_size


def _is_live(sequence: Sequence) -> bool:
    return sequence.index in sequence.group.sequences


def _leads(first: Sequence, second: Sequence) -> bool:
    """Whether the second does better to wait, and share what the first is about to compute."""
    shared = min(common_length(first.tokens, second.tokens), second.reusable)
    gain = shared - second.cached
    return first.cached < shared and gain >= min(PAGE_SIZE, second.prefill_end - second.cached)
