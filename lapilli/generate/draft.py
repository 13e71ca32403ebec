"""Guesses from a small draft model, which has a cache of its own."""

from collections.abc import Collection, Mapping

from lapilli.base.interrupts import Uninterrupted
from lapilli.generate.pages import Entry, PageAllocator, common_length
from lapilli.generate.runner import Runner
from lapilli.generate.sequence import Generating, Sequence
from lapilli.generate.speculation import FEW_ROWS
from lapilli.generate.step import StepShape, Work, chunk_for


class Drafter:
    """Runs a draft model ahead of some sequences. Any step of it may raise and be repeated.

    It draws with the sequence's own temperature and seeds, so it agrees with the model more often
    than independent draws would. It applies no penalty, bias or schema.
    """

    def __init__(self, runner: Runner, chunk: int) -> None:
        self._runner, self._chunk = runner, chunk
        self._pages = PageAllocator(runner.cache.layout, runner.cache.copy_page, ())
        self._entries: dict[Sequence, Entry] = {}

    def guess(self, counts: Mapping[Generating, int]) -> dict[Generating, list[int]]:
        """Guess up to so many tokens for each sequence. One that does not fit gets none."""
        with Uninterrupted():
            self._pages.forget_uncommitted()
            texts = {s: list(s.tokens) for s, count in counts.items() if self._resume(s, count)}
            running = [self._entries[sequence] for sequence in texts]
        active = [s for s, text in texts.items() if self._prefill(self._entries[s], text, running)]
        while active:
            going = self._decode({sequence: texts[sequence] for sequence in active}, running)
            active = [s for s in going if len(texts[s]) < len(s.tokens) + counts[s]]
        return {sequence: text[len(sequence.tokens) :] for sequence, text in texts.items()}

    def finish(self, sequence: Sequence) -> None:
        """Keep what was computed for a sequence that has ended, for later ones."""
        if (entry := self._entries.pop(sequence, None)) is not None:
            self._pages.finish(entry)

    def _resume(self, sequence: Generating, count: int) -> bool:
        """Cut a sequence's entry back to the guesses that were accepted, if the draft can go on."""
        tokens = sequence.tokens
        if len(tokens) + count > self._runner.cache.layout.context:
            return False
        if (entry := self._entries.get(sequence)) is None:
            entry = self._entries[sequence] = self._pages.open()
            self._pages.reuse(entry, tokens, len(tokens) - 1)
        self._pages.truncate(entry, min(common_length(entry.tokens, tokens), len(tokens) - 1))
        if entry.states is not None:
            entry.states.keep_each_until(len(entry.tokens), len(tokens) + count)
        # The model's vocabulary may be padded further than the draft's.
        return max(tokens[len(entry.tokens) :]) < self._runner.vocab_size

    def _prefill(self, entry: Entry, text: list[int], running: Collection[Entry]) -> bool:
        """Compute all but the last few tokens. Return False if the cache has no room for them."""
        while (missing := len(text) - len(entry.tokens)) > FEW_ROWS:
            with Uninterrupted():
                count = self._pages.extend(entry, min(missing - 1, self._chunk), running)
            if not count:
                return False
            work = Work(entry, text[len(entry.tokens) :][:count])
            self._runner.run(StepShape(0, 1, chunk_for(count)), [], [work], [])
            with Uninterrupted():
                self._pages.commit(*work)
        return True

    def _decode(
        self, texts: Mapping[Generating, list[int]], running: Collection[Entry]
    ) -> list[Generating]:
        """Compute one more token of each text, and append a guess to each that had no other.

        Return the sequences that can go on.
        """
        works = {}
        with Uninterrupted():
            for sequence, text in texts.items():
                entry = self._entries[sequence]
                if self._pages.extend(entry, 1, running):
                    works[sequence] = Work(entry, [text[len(entry.tokens)]])
        if not works:
            return []
        rows = [[s.unedited_row(len(work.entry.tokens) + 1)] for s, work in works.items()]
        samples = self._runner.run(StepShape(len(works)), list(works.values()), [], rows).samples
        assert samples is not None
        going = []
        with Uninterrupted():
            for (sequence, work), token in zip(works.items(), samples[:, 0, 0], strict=True):
                self._pages.commit(*work)
                if token >= 0:  # or else its logits had NaN
                    going.append(sequence)
                    if len(work.entry.tokens) == len(texts[sequence]):
                        texts[sequence].append(int(token))
        return going
