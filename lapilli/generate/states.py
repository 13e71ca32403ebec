"""Which recurrent states lie in which rows of the cache. All of this is bookkeeping on the host.

A state cannot be cut back to an earlier token, so earlier states are kept as checkpoints. A step
reads one row and writes a free one. So a row never changes while it is in use, a checkpoint costs
no copy, and any number of sequences can share one.
"""

from collections.abc import Collection, Iterator, Sequence

_ANSWER_STRIDE = 256  # an answer leaves a checkpoint after every so many tokens
_SHORTEST_SAVING = 16  # tokens; a checkpoint that would save fewer is not worth a step
_NEAR_THE_END = 256  # tokens; an edit is about as likely at any of so many before a prompt's end
_GENERATION_PROMPT = 32  # tokens; a template may rewrite so many at the end of a prompt


class StatePool:
    """The rows of states. A row has the same number in every layer."""

    def __init__(self, size: int) -> None:
        self.free = list(reversed(range(size)))
        self.users = [0] * size

    def take(self) -> int:
        row = self.free.pop()
        self.users[row] = 1
        return row

    def release(self, row: int) -> None:
        self.users[row] -= 1
        if not self.users[row]:
            self.free.append(row)


class Checkpoints:
    """An entry's states. `rows` has each one's row, by the number of tokens that it has seen."""

    def __init__(self, pool: StatePool) -> None:
        self._pool = pool
        self.rows: dict[int, int] = {}  # in ascending order
        self.target: int | None = None  # the row that the current step writes
        self.prompt_length = 0
        self._message_ends: set[int] = set()
        self._forks: set[int] = set()  # where other prompts part from this one
        self._is_superseded = False
        self._keeps_each_until = 0

    def latest(self, length: int) -> int:
        """The most tokens, up to `length`, from which a sequence could go on."""
        return next((seen for seen in reversed(self.rows) if seen <= length), 0)

    def share(self, source: "Checkpoints", length: int) -> None:
        self.rows = {seen: row for seen, row in source.rows.items() if seen <= length}
        for row in self.rows.values():
            self._pool.users[row] += 1

    def cut(self, length: int) -> None:
        for seen in [seen for seen in self.rows if seen > length]:
            self.drop(seen)

    def drop(self, seen: int) -> None:
        self._pool.release(self.rows.pop(seen))

    def plan(self, prompt: Sequence[int], end_tokens: Collection[int]) -> None:
        """Plan checkpoints before and after the last message of a prompt.

        An edit of that message goes on from the first. The next turn goes on from the second, if
        its template rewrites the answer and what introduced it, as Qwen's does.
        """
        ends = (at + 1 for at in reversed(range(len(prompt))) if prompt[at] in end_tokens)
        last, before = next(ends, 0), next(ends, 0)
        self.prompt_length = len(prompt)
        self._message_ends = {last, before} if before >= _SHORTEST_SAVING else {last}

    def plan_fork(self, length: int) -> None:
        """Plan a checkpoint where another prompt parts from this one, unless one is near."""
        planned = (0, *self.rows, *self._message_ends, *self._forks)
        if not any(0 <= length - other < _SHORTEST_SAVING for other in planned):
            self._forks.add(length)

    def note_successor(self, shared: int) -> None:
        """A prompt that shares nearly all of this one is its next turn, and takes its place."""
        self._is_superseded |= shared > max(self.prompt_length - _GENERATION_PROMPT, 0)

    def tokens_to_next(self, length: int, most: int) -> int:
        """How many tokens a step may add to `length` without passing a planned checkpoint."""
        planned = (*self._message_ends, *self._forks)
        return min([most, *(at - length for at in planned if at > length)])

    def advance(self, old_length: int, length: int) -> None:
        """Note that the target holds the state after `length` tokens."""
        assert self.target is not None
        self.rows[length], self.target = self.target, None
        passes_stride = (old_length - 1) // _ANSWER_STRIDE != (length - 1) // _ANSWER_STRIDE
        if old_length > max(self.prompt_length, self._keeps_each_until) and not passes_stride:
            self.drop(old_length)

    def keep_each_until(self, length: int, end: int) -> None:
        """Keep each state from `length` to `end`, since a draft may be cut back to any of them.

        Those that an earlier call kept are dropped.
        """
        for seen in [seen for seen in self.rows if self.prompt_length < seen < length]:
            self.drop(seen)
        self._keeps_each_until = end

    def drop_target(self) -> None:
        if self.target is not None:
            self._pool.release(self.target)
            self.target = None

    def values(self) -> Iterator[tuple[int, float]]:
        """Each row with its worth: the tokens that it saves, times the odds that it is needed.

        The odds fall with the distance from the prompt's end. So checkpoints thin out towards the
        start, and an edit costs work in proportion to what follows it.
        """
        previous = 0
        for seen, row in self.rows.items():
            saved = seen if seen in self._message_ends else seen - previous
            distance = max(self.prompt_length - seen, 0) + _NEAR_THE_END
            yield row, 0.0 if self._is_superseded else saved / distance
            previous = seen
