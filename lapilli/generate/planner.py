"""What goes into a step: which sequences run, with which tokens, and which guesses."""

import itertools
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from lapilli.base.integers import power_of_two
from lapilli.generate import speculation
from lapilli.generate.pages import Entry, PageAllocator, common_length
from lapilli.generate.request import Event
from lapilli.generate.runner import FEWEST_MIXED_DECODES, Runner, Targets
from lapilli.generate.sampling import SamplerRow
from lapilli.generate.sequence import Generating, Group, Sequence
from lapilli.generate.specs import PAGE_SIZE
from lapilli.generate.step import PENDING, SHORTEST_CHUNK, StepShape, Work, chunk_for

_MOST_LOGITS = 2**24  # of a chunk, which keeps them within any device's buffer
End = Callable[[Sequence, Event], None]  # it ends a sequence with its last event


class Decode(NamedTuple):
    """One sequence's part in a step of decoding. Its work's tokens end with its guesses."""

    work: Work
    guesses: list[int]
    rows: list[SamplerRow]  # for the position of each guess, and for the one after them
    is_drafted: bool = False


@dataclass
class Plan:
    """Each sequence's part in a step. `decodes` holds sequences, where its shape's counts rows."""

    decodes: dict[Generating, Decode] = field(default_factory=dict)
    prefills: dict[Sequence, Work] = field(default_factory=dict)
    run: int = 1  # the most tokens of a decoding sequence

    @property
    def shape(self) -> StepShape:
        """Sizes are rounded up, so that few programs serve all steps."""
        decodes = len(self.decodes)
        if self.run > 1:
            runs = power_of_two(decodes)
            rows = max(runs * power_of_two(self.run), speculation.FEW_ROWS)
            return StepShape(rows, run=rows // runs)
        if not self.prefills:
            rounded = power_of_two(decodes)
            return StepShape(rounded * 3 // 4 if decodes <= rounded * 3 // 4 else rounded)
        first = next(iter(self.prefills))
        return StepShape(
            decodes and max(power_of_two(decodes), FEWEST_MIXED_DECODES),
            power_of_two(len(self.prefills)),
            chunk_for(max(len(work.tokens) for work in self.prefills.values())),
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

    @property
    def works(self) -> list[Work]:
        return [decode.work for decode in self.decodes.values()]

    @property
    def rows(self) -> list[list[SamplerRow]]:
        return [decode.rows for decode in self.decodes.values()]


class Planner:
    """Plans steps, and makes room for them in the cache."""

    def __init__(self, runner: Runner, pages: PageAllocator, parallel: int, chunk: int) -> None:
        self._runner, self._pages = runner, pages
        self._full_size = min(parallel, runner.cache.layout.most_sequences or parallel), chunk
        self._steps = 0
        self.reset()

    def reset(self) -> None:
        """Go back to steps of the full size, which are smaller while memory is short."""
        self.running: list[Sequence] = []
        self._parallel, self._chunk = self._full_size
        self._verifies = True

    def shrink(self, shape: StepShape) -> bool:
        """Make a step that did not fit smaller. Return False if it was the smallest."""
        prefill = shape.prefills * shape.chunk
        if shape.run > 1:
            self._verifies = False
        elif prefill > SHORTEST_CHUNK and (prefill >= shape.decodes or len(self.running) == 1):
            self._chunk = prefill // 2
        elif len(self.running) > 1:
            self._parallel = len(self.running) // 2
        else:
            return False
        return True

    def plan(self, groups: list[Group], drafts: Mapping[Generating, list[int]], end: End) -> Plan:
        """Plan the next step. `drafts` are a draft model's guesses."""
        self._steps += 1
        self._pages.forget_uncommitted()
        running = self._admit(groups, end)
        self.running = list(running)
        plan, rows = Plan(), self._rows_for_each(self.running)
        self._plan_decodes(plan, running, rows, drafts, end)
        if plan.run == 1:
            self._plan_prefills(plan, running)
        return plan

    def can_follow(self, plan: Plan, groups: list[Group]) -> bool:
        """Whether the next step would be like this one, and can do without this one's tokens."""
        if plan.prefills or plan.run > 1 or self._in_turn(groups) != list(plan.decodes):
            return False
        return all(sequence.may_run_ahead for sequence in plan.decodes)

    def follow(self, plan: Plan) -> Plan | None:
        """Plan the step after one that the cache has taken in, if there is room for it."""
        following, entries = Plan(), {work.entry for work in plan.works}
        for sequence, decode in plan.decodes.items():
            if not self._pages.extend(decode.work.entry, 1, entries):
                return None
            work = Work(decode.work.entry, [PENDING])
            following.decodes[sequence] = Decode(work, [], [sequence.row_ahead()])
        if sum(map(_edit_words, following.rows)) > self._runner.edits_capacity:
            return None
        return following

    def wanted_drafts(self, groups: list[Group]) -> dict[Generating, int]:
        """How many guesses to ask of a draft model for each sequence that has none of its own."""
        wanted, sequences = {}, self._in_turn(groups)
        rows = self._rows_for_each(sequences)
        for sequence in sequences if rows > 1 else ():
            assert isinstance(sequence, Generating)
            most = min(
                _most_guesses(sequence, rows), sequence.draft_pace.count(len(sequence.tokens))
            )
            if most > 0 and not sequence.ngrams.guess(most):
                wanted[sequence] = most
        return wanted

    def _in_turn(self, groups: list[Group]) -> list[Sequence]:
        """Each group's first sequence, then each one's second, and so on, as far as a step goes."""
        threads = (None, threading.get_ident())
        due = [g for g in groups.copy() if not (g.paused or g.cancelled) and g.thread in threads]
        ranks = itertools.zip_longest(*(group.sequences.values() for group in due))
        in_turn = filter(None, itertools.chain.from_iterable(ranks))
        return list(itertools.islice(in_turn, self._parallel))

    def _admit(self, groups: list[Group], end: End) -> dict[Sequence, Entry]:
        """Choose the sequences that may run.

        One for which the cache has no room beside those before it waits, and its pages may go.
        """
        budget, running = self._pages.budget(), {}
        for sequence in self._in_turn(groups):
            is_empty = isinstance(sequence, Generating) and not sequence.request.max_tokens
            if is_empty and not _goes_alone(sequence):
                assert isinstance(sequence, Generating)
                end(sequence, sequence.empty_answer())
                continue
            entry = sequence.entry = sequence.entry or self._pages.open()
            if sequence.cached < sequence.reusable:
                self._pages.reuse(entry, sequence.tokens, sequence.reusable)
            if budget.admit(entry, len(sequence.tokens)):
                running[sequence] = entry
                sequence.group.begun = True
        return running

    def _rows_for_each(self, sequences: list[Sequence]) -> int:
        """A step verifies guesses only if it has few sequences, and none of them is in prefill."""
        rows = speculation.rows_for_each(len(sequences)) if sequences and self._verifies else 1
        return rows if all(_can_decode(sequence, rows) for sequence in sequences) else 1

    def _plan_decodes(
        self,
        plan: Plan,
        running: dict[Sequence, Entry],
        most_rows: int,
        drafts: Mapping[Generating, list[int]],
        end: End,
    ) -> None:
        room, entries = self._runner.edits_capacity, set(running.values())
        for sequence, entry in running.items():
            if not isinstance(sequence, Generating) or not _can_decode(sequence, most_rows):
                continue
            try:
                rows = [sequence.sampler_row()]
            except Exception as error:  # a schema's failure is that sequence's alone
                end(sequence, Event(sequence.index, error=error))
                continue
            guesses, known = [], sequence.tokens[sequence.cached :]
            if (most := _most_guesses(sequence, most_rows)) > 0:
                guesses = drafts.get(sequence, [])[:most] or sequence.ngrams.guess(most)
            if guesses:
                rows += sequence.rows_after(guesses)
            while rows and _edit_words(rows) > room:
                rows.pop()
            count = self._pages.extend(entry, len(known) + len(rows) - 1, entries) if rows else 0
            if count < len(known):
                if count:
                    self._pages.roll_back(entry)
                continue
            guesses = guesses[: count - len(known)]
            rows, work = rows[: len(guesses) + 1], Work(entry, known + guesses)
            plan.decodes[sequence] = Decode(work, guesses, rows, bool(drafts.get(sequence)))
            plan.run, room = max(plan.run, count), room - _edit_words(rows)

    def _plan_prefills(self, plan: Plan, running: dict[Sequence, Entry]) -> None:
        """Give chunks to the sequences that have gone longest without one."""
        entries = set(running.values())
        pending = [s for s in running if s.is_live and s.cached < s.prefill_end]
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
            chunk = chunk or chunk_for(count)
            if _goes_alone(sequence) or (len(plan.prefills) + 1) * chunk > self._chunk:
                break


def _can_decode(sequence: Sequence, rows: int) -> bool:
    """Whether a run of so many rows would reach the sequence's last token."""
    if not isinstance(sequence, Generating):
        return False
    if sequence.cached == sequence.replays_from and not sequence.searching:
        return len(sequence.tokens) - sequence.cached <= rows
    return sequence.cached >= sequence.prefill_end


def _most_guesses(sequence: Generating, rows: int) -> int:
    if not sequence.request.speculate:
        return 0
    return min(rows - (len(sequence.tokens) - sequence.cached), sequence.tokens_left - 1)


def _edit_words(rows: Iterable[SamplerRow]) -> int:
    return sum(len(row.edits) for row in rows if row.edits is not None)


def _goes_alone(sequence: Sequence) -> bool:
    """Whether its chunks need a program with more outputs, which they do not share."""
    return sequence.searching or sequence.wants_logits


def _leads(first: Sequence, second: Sequence) -> bool:
    """Whether the second does better to wait, and share what the first is about to compute."""
    shared = min(common_length(first.tokens, second.tokens), second.reusable)
    gain = shared - second.cached
    return first.cached < shared and gain >= min(PAGE_SIZE, second.prefill_end - second.cached)
