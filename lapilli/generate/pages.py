"""Which tokens lie in which pages of the cache. All of this is bookkeeping on the host.

An entry is a run of tokens from the start of a sequence, with the pages that hold them. Entries
that begin alike share pages, and a shared page is copied before it is written. An entry outlives
its sequence, and gives up its pages only when another needs them. In a model with recurrent
layers, an entry always ends at one of its states (see `states.py`).
"""

import math
from collections.abc import Callable, Collection, Sequence

from lapilli.base.integers import ceil_div
from lapilli.generate.specs import PAGE_SIZE, CacheLayout, window_pages
from lapilli.generate.states import Checkpoints, StatePool

NO_PAGE = -1
_MOST_FINISHED = 256  # entries, since each new prompt is compared with all of them
_COMPARED_AT_ONCE = 256


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    """The number of tokens with which both begin."""
    start, end = 0, min(len(a), len(b))
    while (
        start < end and a[start : start + _COMPARED_AT_ONCE] == b[start : start + _COMPARED_AT_ONCE]
    ):
        start += _COMPARED_AT_ONCE
    return next((index for index in range(start, end) if a[index] != b[index]), end)


class Pool:
    """The pages of the layers that have one window, or none."""

    def __init__(self, window: int | None, size: int) -> None:
        self.window, self.size = window, size
        self.free = list(reversed(range(size)))
        self.users = [0] * size

    def take(self) -> int:
        page = self.free.pop()
        self.users[page] = 1
        return page

    def release(self, page: int) -> None:
        self.users[page] -= 1
        if not self.users[page]:
            self.free.append(page)

    def first_needed(self, length: int) -> int:
        """The first of a sequence's pages that the token after `length` others can see."""
        return 0 if self.window is None else max(length + 1 - self.window, 0) // PAGE_SIZE

    def demand(self, length: int) -> int:
        """The pages that a sequence must have to reach this length."""
        pages = ceil_div(length, PAGE_SIZE)
        return pages if self.window is None else min(pages, window_pages(self.window))


class PageList:
    """An entry's pages in one pool. Those before `first` have left its window, and are gone."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.pages: list[int] = []
        self.first = 0

    def covers(self, length: int) -> bool:
        """Whether a sequence could go on from the first `length` tokens."""
        return self.first <= self.pool.first_needed(length)

    def share(self, source: "PageList", count: int) -> None:
        self.pages, self.first = source.pages[:count], source.first
        for page in self.pages[self.first :]:
            self.pool.users[page] += 1

    def cut(self, count: int) -> None:
        for page in self.pages[max(count, self.first) :]:
            self.pool.release(page)
        del self.pages[count:]
        self.first = min(self.first, count)

    def drop_first(self) -> None:
        self.pool.release(self.pages[self.first])
        self.pages[self.first] = NO_PAGE
        self.first += 1


class Entry:
    """`tokens` are those that have been computed. There may be pages for more."""

    def __init__(self, pools: Sequence[Pool], states: StatePool | None) -> None:
        self.tokens: list[int] = []
        self.lists = [PageList(pool) for pool in pools]
        self.states = None if states is None else Checkpoints(states)

    def usable(self, length: int) -> int:
        """The most of its first `length` tokens from which a sequence could go on."""
        length = length if self.states is None else self.states.latest(length)
        return length if all(pages.covers(length) for pages in self.lists) else 0


class Budget:
    """Counts the pages that a set of entries will need, so that all of them can grow."""

    def __init__(self, pools: Sequence[Pool]) -> None:
        self._left = [pool.size for pool in pools]
        self._entries: list[Entry] = []
        self._discounted = 0  # how many of the entries have had their shared pages counted once
        self._claimed: set[int] = set()

    def admit(self, entry: Entry, length: int) -> bool:
        """Count an entry that must reach this length, if there is room for it."""
        for index, pages in enumerate(entry.lists):
            demand = pages.pool.demand(length)
            if demand > self._left[index] and pages.pool.window is None:
                self._discount(index)
                demand -= len(self._claimed.intersection(_whole_pages(entry, index)))
            if demand > self._left[index]:
                return False
        for index, pages in enumerate(entry.lists):
            self._left[index] -= pages.pool.demand(length)
        self._entries.append(entry)
        return True

    def _discount(self, index: int) -> None:
        """Give back the pages that were counted twice. Only a shortage is worth the time.

        This is for the one pool without a window, so a single set of claimed pages serves.
        """
        for entry in self._entries[self._discounted :]:
            pages = _whole_pages(entry, index)
            self._left[index] += len(self._claimed.intersection(pages))
            self._claimed.update(pages)
        self._discounted = len(self._entries)


def _whole_pages(entry: Entry, index: int) -> list[int]:
    return entry.lists[index].pages[: len(entry.tokens) // PAGE_SIZE]


class PageAllocator:
    """Gives pages and states to entries, and takes them from those that are not running.

    `copy_page(window, source, target)` queues a copy on the device. `end_tokens` end a message.
    """

    def __init__(
        self,
        layout: CacheLayout,
        copy_page: Callable[[int | None, int, int], None],
        end_tokens: Collection[int],
    ) -> None:
        self.pools = [Pool(window, size) for window, size in layout.pools.items()]
        self._states = StatePool(layout.state_rows) if layout.is_recurrent else None
        self._copy_page, self._end_tokens = copy_page, end_tokens
        # These have the oldest entry first. An open entry has the prompt that it is computing.
        self._open: dict[Entry, list[int]] = {}
        self._finished: dict[Entry, None] = {}
        self._uncommitted: set[Entry] = set()

    def budget(self) -> Budget:
        return Budget(self.pools)

    def open(self) -> Entry:
        entry = Entry(self.pools, self._states)
        self._open[entry] = []
        return entry

    def finish(self, entry: Entry) -> None:
        """Keep the entry of a sequence that has ended, for later ones that begin like it."""
        del self._open[entry]
        if entry in self._uncommitted:
            self.roll_back(entry)
        if not entry.tokens:
            return
        for other in list(self._finished):
            length = len(other.tokens)
            if entry.usable(common_length(entry.tokens, other.tokens)) == length:
                self._discard(other)
        self._finished[entry] = None
        if len(self._finished) > _MOST_FINISHED:
            self._discard(next(iter(self._finished)))

    def reuse(self, entry: Entry, tokens: list[int], limit: int) -> None:
        """Start an entry from the longest run of the first `limit` tokens that another holds."""
        shared = {
            source: min(common_length(source.tokens, tokens), limit)
            for source in (*self._open, *self._finished)
        }
        source = max(shared, key=lambda source: source.usable(shared[source]))
        if (length := source.usable(shared[source])) > len(entry.tokens):
            self._start_from(entry, source, length)
        if entry.states is not None and entry.states.prompt_length != limit:
            self._plan_checkpoints(entry, tokens[:limit], shared)

    def _start_from(self, entry: Entry, source: Entry, length: int) -> None:
        self.truncate(entry, 0)
        entry.tokens = source.tokens[:length]
        for own, theirs in zip(entry.lists, source.lists, strict=True):
            own.share(theirs, ceil_div(length, PAGE_SIZE))
        if entry.states is not None and source.states is not None:
            entry.states.share(source.states, length)
        if source in self._finished and length == len(source.tokens):
            self._discard(source)  # so that its last page need not be copied
        elif source in self._finished:
            self._finished[source] = self._finished.pop(source)

    def _plan_checkpoints(self, entry: Entry, prompt: list[int], shared: dict[Entry, int]) -> None:
        """Plan a new prompt's checkpoints, and one in each prompt that is ahead on its way."""
        assert entry.states is not None
        entry.states.plan(prompt, self._end_tokens)
        entry.states.plan_fork(max(shared.values()))
        for other in self._finished:
            assert other.states is not None
            other.states.note_successor(shared[other])
        for other, other_prompt in self._open.items():
            assert other.states is not None
            if other is not entry:
                other.states.plan_fork(common_length(other_prompt, prompt))
        self._open[entry] = prompt

    def extend(self, entry: Entry, count: int, running: Collection[Entry]) -> int:
        """Make room for up to `count` more tokens, and return how many the step is to compute.

        They are fewer if there is no more room, or if a checkpoint is planned among them.
        """
        length = len(entry.tokens)
        self._uncommitted.add(entry)
        if entry.states is not None:
            count = entry.states.tokens_to_next(length, count)
            entry.states.target = self._take_state_row(running)
        for pages in entry.lists:
            if length % PAGE_SIZE and not self._own_page(pages, length // PAGE_SIZE, running):
                count = 0
            while len(pages.pages) * PAGE_SIZE < length + count:
                if not (pages.pool.free or self._evict(pages.pool, running)):
                    count = len(pages.pages) * PAGE_SIZE - length
                elif pages.pool.free:
                    pages.pages.append(pages.pool.take())
        if not count:
            self.roll_back(entry)
        return count

    def commit(self, entry: Entry, tokens: list[int]) -> None:
        """Note that a step has computed these tokens, for which `extend` made room.

        In a model with recurrent layers, they must be all that the step computed.
        """
        self._uncommitted.remove(entry)
        if entry.states is not None:
            entry.states.advance(len(entry.tokens), len(entry.tokens) + len(tokens))
        entry.tokens += tokens
        self.truncate(entry, len(entry.tokens))

    def forget_uncommitted(self) -> None:
        """Take back the room that was made for a step that failed."""
        for entry in list(self._uncommitted):
            self.roll_back(entry)

    def truncate(self, entry: Entry, length: int) -> None:
        """Keep as many of an entry's first `length` tokens as a sequence could go on from."""
        length = entry.usable(length)
        del entry.tokens[length:]
        for pages in entry.lists:
            pages.cut(ceil_div(length, PAGE_SIZE))
        if entry.states is not None:
            entry.states.cut(length)

    def roll_back(self, entry: Entry) -> None:
        """Take back the room that `extend` made."""
        self._uncommitted.remove(entry)
        if entry.states is not None:
            entry.states.drop_target()
        self.truncate(entry, len(entry.tokens))

    def _own_page(self, pages: PageList, index: int, running: Collection[Entry]) -> bool:
        """Make a page that is to be written the entry's own, if there is room for a copy."""
        pool, shared = pages.pool, pages.pages[index]
        while pool.users[shared] > 1 and not pool.free:
            if not self._evict(pool, running):
                return False
        if pool.users[shared] > 1:
            self._copy_page(pool.window, shared, pool.free[-1])  # first, since it may raise
            pages.pages[index] = pool.take()
            pool.release(shared)
        return True

    def _evict(self, pool: Pool, running: Collection[Entry]) -> bool:
        """Take one page from some entry, if any can spare one. Others may still share that page."""
        index = self.pools.index(pool)
        if pool.window is not None:
            for entry in (*self._finished, *self._open):
                if entry.lists[index].first < pool.first_needed(len(entry.tokens)):
                    entry.lists[index].drop_first()
                    return True
        victim = self._victim(running, lambda entry: bool(entry.lists[index].pages))
        if victim is not None:
            kept = (len(victim.lists[index].pages) - 1) * PAGE_SIZE
            self._shorten(victim, min(kept, len(victim.tokens)))
        return victim is not None

    def _take_state_row(self, running: Collection[Entry]) -> int:
        assert self._states is not None
        if not self._states.free:
            row = self._least_useful_state(running)
            for entry in (*self._finished, *self._open):
                assert entry.states is not None
                for seen in [seen for seen, held in entry.states.rows.items() if held == row]:
                    entry.states.drop(seen)
                    if seen == len(entry.tokens):
                        self._shorten(entry, seen)
        return self._states.take()

    def _least_useful_state(self, running: Collection[Entry]) -> int:
        """The row to give up. There is one, since a running entry needs only two of every three.

        A finished entry's states lose worth with each that ends after it. The state from which a
        waiting entry will go on is given up last.
        """
        ages = {entry: 1 + rank for rank, entry in enumerate(reversed(self._finished))}
        worth: dict[int, float] = {}
        needed = set()
        for entry in (*self._finished, *reversed(self._open)):
            assert entry.states is not None
            for row, value in entry.states.values():
                worth[row] = max(worth.get(row, 0.0), value / ages.get(entry, 1))
            if entry in self._open and entry.tokens:
                current = entry.states.rows[len(entry.tokens)]
                worth[current] = math.inf
                if entry in running:
                    needed.add(current)
        return min((row for row in worth if row not in needed), key=worth.__getitem__)

    def _victim(self, running: Collection[Entry], suits: Callable[[Entry], bool]) -> Entry | None:
        """The finished entry that was used longest ago, or else the newest that waits."""
        finished = next(filter(suits, self._finished), None)
        waiting = (entry for entry in reversed(self._open) if entry not in running)
        return finished or next(filter(suits, waiting), None)

    def _shorten(self, entry: Entry, length: int) -> None:
        self.truncate(entry, length)
        if not entry.tokens:
            self._finished.pop(entry, None)

    def _discard(self, entry: Entry) -> None:
        self._shorten(entry, 0)
