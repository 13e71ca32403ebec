"""Which tokens lie in which pages of the cache. All of this is bookkeeping on the host.

An entry is a run of tokens from the start of a sequence, with the pages that hold them. Entries
that begin alike share pages, and a shared page is copied before it is written. An entry outlives
its sequence, and gives up its pages only when another needs them.
"""

from collections.abc import Callable, Collection, Sequence

from lapilli.base.integers import ceil_div
from lapilli.generate.specs import PAGE_SIZE, CacheLayout, window_pages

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

    def __init__(self, pools: Sequence[Pool]) -> None:
        self.tokens: list[int] = []
        self.lists = [PageList(pool) for pool in pools]
        self.state_row: int | None = None  # of its recurrent state

    def covers(self, length: int) -> bool:
        return all(pages.covers(length) for pages in self.lists)


class Budget:
    """Counts the pages that a set of entries will need, so that all of them can grow."""

    def __init__(self, pools: Sequence[Pool], state_rows: int | None) -> None:
        self._left = [pool.size for pool in pools]
        self._state_rows = state_rows
        self._entries: list[Entry] = []
        self._discounted = 0  # how many of the entries have had their shared pages counted once
        self._claimed: set[int] = set()

    def admit(self, entry: Entry, length: int) -> bool:
        """Count an entry that must reach this length, if there is room for it."""
        if len(self._entries) == self._state_rows:
            return False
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
    """Gives pages to entries, and takes them from those that are not running.

    `copy_page(window, source, target)` queues a copy on the device.
    """

    def __init__(
        self, layout: CacheLayout, copy_page: Callable[[int | None, int, int], None]
    ) -> None:
        self.pools = [Pool(window, size) for window, size in layout.pools.items()]
        self.is_recurrent = layout.is_recurrent
        self._state_rows = layout.long_sequences if layout.is_recurrent else None
        self._free_rows = list(range(self._state_rows or 0))
        self._copy_page = copy_page
        # These are ordered sets, with the oldest entry first.
        self._open: dict[Entry, None] = {}
        self._finished: dict[Entry, None] = {}
        self._uncommitted: set[Entry] = set()

    def budget(self) -> Budget:
        return Budget(self.pools, self._state_rows)

    def open(self) -> Entry:
        entry = Entry(self.pools)
        self._open[entry] = None
        return entry

    def finish(self, entry: Entry) -> None:
        """Keep the entry of a sequence that has ended, for later ones that begin like it."""
        del self._open[entry]
        if entry in self._uncommitted:
            self._roll_back(entry)
        if not entry.tokens:
            return
        for other in list(self._finished):
            length = len(other.tokens)
            if self._usable_length(entry, other.tokens, length) == length:
                self._discard(other)
        self._finished[entry] = None
        if len(self._finished) > _MOST_FINISHED:
            self._discard(next(iter(self._finished)))

    def reuse(self, entry: Entry, tokens: list[int], limit: int) -> None:
        """Start an entry from the longest run of the first `limit` tokens that another holds."""
        sources = [*self._finished] if self.is_recurrent else [*self._open, *self._finished]
        lengths = [self._usable_length(source, tokens, limit) for source in sources]
        length = max(lengths, default=0)
        if length <= len(entry.tokens):
            return
        source = sources[lengths.index(length)]
        self.truncate(entry, 0)
        entry.tokens = source.tokens[:length]
        for own, theirs in zip(entry.lists, source.lists, strict=True):
            own.share(theirs, ceil_div(length, PAGE_SIZE))
        if source in self._finished and length == len(source.tokens):
            entry.state_row, source.state_row = source.state_row, None
            self._discard(source)  # so that its last page need not be copied
        elif source in self._finished:
            self._finished[source] = self._finished.pop(source)

    def extend(self, entry: Entry, count: int, running: Collection[Entry]) -> int:
        """Make room for up to `count` more tokens, and return for how many there is room."""
        length = len(entry.tokens)
        self._uncommitted.add(entry)
        if self.is_recurrent and entry.state_row is None:
            entry.state_row = self._take_state_row(running)
        for pages in entry.lists:
            if length % PAGE_SIZE and not self._own_page(pages, length // PAGE_SIZE, running):
                count = 0
            while len(pages.pages) * PAGE_SIZE < length + count:
                if not (pages.pool.free or self._evict(pages.pool, running)):
                    count = len(pages.pages) * PAGE_SIZE - length
                elif pages.pool.free:
                    pages.pages.append(pages.pool.take())
        if not count:
            self.commit(entry, [])
        return count

    def commit(self, entry: Entry, tokens: list[int]) -> None:
        """Note that a step has computed these tokens, for which `extend` made room."""
        self._uncommitted.remove(entry)
        entry.tokens += tokens
        self.truncate(entry, len(entry.tokens))

    def forget_uncommitted(self) -> None:
        """Take back the room that was made for a step that failed."""
        for entry in list(self._uncommitted):
            self._roll_back(entry)

    def truncate(self, entry: Entry, length: int) -> None:
        """Keep an entry's first tokens, or none if a sequence could not go on from those."""
        if not entry.covers(length) or (self.is_recurrent and length < len(entry.tokens)):
            length = 0
        del entry.tokens[length:]
        for pages in entry.lists:
            pages.cut(ceil_div(length, PAGE_SIZE))
        if not length and entry.state_row is not None:
            self._free_rows.append(entry.state_row)
            entry.state_row = None

    def _roll_back(self, entry: Entry) -> None:
        """Keys can be written again, but a recurrent state may or may not have moved on."""
        self._uncommitted.remove(entry)
        self.truncate(entry, 0 if self.is_recurrent else len(entry.tokens))

    def _usable_length(self, source: Entry, tokens: list[int], limit: int) -> int:
        length = min(common_length(source.tokens, tokens), limit)
        if self.is_recurrent and length < len(source.tokens):  # a state cannot be cut back
            return 0
        return length if source.covers(length) else 0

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
        if not self._free_rows:
            victim = self._victim(running, lambda entry: entry.state_row is not None)
            assert victim is not None  # a budget admits no more entries than there are rows
            self._shorten(victim, 0)
        return self._free_rows.pop()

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
