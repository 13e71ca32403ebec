"""The scheduler's decisions, over a runner that keeps the cache on the host and checks reads."""

import random
import zlib
from types import SimpleNamespace

import numpy as np
import pytest

import lapilli as lp
from lapilli.generate import text
from lapilli.generate.draft import Drafter
from lapilli.generate.request import Request
from lapilli.generate.runner import StepResult
from lapilli.generate.scheduler import Scheduler
from lapilli.generate.specs import PAGE_SIZE, CacheLayout, KeysAndValues, RecurrentState
from lapilli.generate.step import PENDING, Work

FULL, WINDOWED = KeysAndValues(1, 8), KeysAndValues(1, 8, window=40)
HYBRID = (FULL, RecurrentState(((1,),)))
END = 256  # it ends a message, and is never sampled


def digests(tokens):
    """A number for each token that depends on all before it, as its keys do."""
    found = [0]
    for token in tokens:
        found.append(zlib.crc32(token.to_bytes(2), found[-1] + 1))
    return found[1:]


def next_token(tokens):
    return digests(tokens)[-1] % 4


def answer(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class HostRunner:
    """A slot holds its token's digest, and `sample` makes a row's result from what the row sees."""

    vocab_size, edits_capacity, engines = 256, 2**16, ()

    def __init__(self, layout, can_run_ahead=False):
        self.cache = SimpleNamespace(layout=layout, copy_page=self.copy_page)
        self.can_run_ahead = can_run_ahead
        self.slots = {w: np.zeros((size, PAGE_SIZE), np.int64) for w, size in layout.pools.items()}
        self.states = {}
        self.steps = []  # the tokens of each sequence in each
        self.shapes, self.log = [], []
        self.fails = lambda shape: None
        self.sample = lambda tokens, keys, row: keys[-1] % 4
        self.latest, self.sides = None, [None, None]

    def copy_page(self, window, source, target):
        self.slots[window][target] = self.slots[window][source]

    def start(self, shape, decodes, rows, after):
        """As on a card, a step's samples last until the second step after it."""
        if after is not None:
            assert after.samples is self.latest
            assert all(work.tokens == [PENDING] for work in decodes)
            sampled = self.latest[:, 0, 0].clip(0).astype(int).tolist()
            decodes = [Work(work.entry, [t]) for work, t in zip(decodes, sampled, strict=False)]
        side = 0 if after is None else 1 - after.side
        self.log.append("start")
        self.sides[side] = None
        self.sides[side] = samples = self.run(shape, decodes, [], rows).samples
        return SimpleNamespace(side=side, samples=samples, shape=shape)

    def samples(self, ticket):
        self.fails(ticket.shape)
        self.log.append("read")
        return self.sides[ticket.side]

    def run(self, shape, decodes, prefills, rows, targets=None):
        assert len(decodes) * shape.run <= shape.decodes
        assert all(len(work.tokens) <= shape.run for work in decodes)
        assert all(len(work.tokens) <= shape.chunk for work in prefills)
        assert (
            sum(len(r.edits) for own in rows for r in own if r.edits is not None)
            <= self.edits_capacity
        )
        works = [(*work, digests(work.entry.tokens + work.tokens)) for work in decodes + prefills]
        self.latest = None
        for entry, _, keys in works:
            cached = len(entry.tokens)
            for pages, slots in zip(entry.lists, self.slots.values(), strict=True):
                page, offset = np.divmod(np.arange(cached, len(keys)), PAGE_SIZE)
                slots[np.array(pages.pages)[page], offset] = keys[cached:]
            if entry.states is not None:
                self.states[entry.states.target] = keys[-1]
        self.fails(shape)
        for entry, _, keys in works:
            if entry.states is not None:
                cached = len(entry.tokens)
                assert not cached or self.states[entry.states.rows[cached]] == keys[cached - 1]
                assert self.states[entry.states.target] == keys[-1]
            for pages, (window, slots) in zip(entry.lists, self.slots.items(), strict=True):
                first = max(len(entry.tokens) + 1 - (window or 2**30), 0)
                assert min(pages.pages[first // PAGE_SIZE :]) >= 0
                assert slots[pages.pages].ravel()[first : len(keys)].tolist() == keys[first:]
        self.steps.append([len(tokens) for _, tokens, _ in works])
        self.shapes.append(shape)
        samples = self.latest = np.zeros((shape.decodes, 21, 2), np.float32)
        for index, (own, (entry, new, keys)) in enumerate(zip(rows, works, strict=False), 1):
            for back, row in enumerate(reversed(own)):
                seen = (entry.tokens + new)[: len(keys) - back], keys[: len(keys) - back]
                samples[index * shape.run - 1 - back, 0] = self.sample(*seen, row)
        return StepResult(samples, None, None)


class Host:
    def __init__(
        self,
        specs=(FULL,),
        context=2048,
        parallel=4,
        chunk=64,
        long_sequences=1,
        states=16,
        *,
        runs_ahead=False,
        draft=None,
        tokenizer=None,
    ):
        layout = CacheLayout(specs, context, "float16", long_sequences, 2**30, states)
        if tokenizer is None:
            tokenizer = text.ids_only("host")[0]
            tokenizer.end_tokens = frozenset({END})
        self.runner = HostRunner(layout, runs_ahead)
        drafter = draft and Drafter(draft, chunk)
        self.scheduler = Scheduler(self.runner, tokenizer, parallel, chunk, drafter)

    def submit(self, prompts, count):
        events = []
        group = self.scheduler.submit([Request(p, count) for p in prompts], events.append)
        return SimpleNamespace(group=group, events=events, prompts=prompts, count=count)

    def finish(self, most=20_000):
        for _ in range(most):
            if not self.scheduler.has_work:
                return
            self.scheduler.step()
        raise AssertionError("it does not end")

    @property
    def computed(self):
        return sum(map(sum, self.runner.steps))


def assert_answered(call):
    for index, prompt in enumerate(call.prompts):
        own = [event for event in call.events if event.index == index]
        assert [e.token for e in own if e.token is not None] == answer(prompt, call.count)
        assert own[-1].finish_reason == "length"


def prompt_of(length, seed):
    return random.Random(seed).choices(range(256), k=length)


def test_a_step_mixes_a_chunk_of_prefill_with_running_sequences():
    host = Host()
    host.submit([[1], [2]], 9)
    host.scheduler.step()
    host.submit([prompt_of(150, 0)], 1)
    host.finish()
    assert host.runner.steps[:5] == [[1, 1], [1, 1, 64], [1, 1, 64], [1, 1, 21], [1, 1, 1]]


def test_a_callback_that_raises_ends_only_its_own_group():
    host = Host()
    host.scheduler.submit([Request([7], 9)], lambda event: 1 / 0)
    bystander = host.submit([[1], [2]], 9)
    with pytest.raises(ZeroDivisionError):
        host.finish()
    host.finish()
    assert_answered(bystander)


@pytest.mark.parametrize("context", [4096, 160])
def test_a_short_request_shares_the_steps_with_64_choices(context):
    host = Host(context=context)
    many = host.submit([prompt_of(100, 0)] * 64, 40)
    for _ in range(30):
        host.scheduler.step()
    short = host.submit([prompt_of(10, 1)], 3)
    for _ in range(4):
        host.scheduler.step()
    assert_answered(short)
    host.finish()
    assert_answered(many)
    if context == 4096:
        assert host.computed == 99 + 64 * 40 + 9 + 3
        assert sorted(e.cached_tokens for e in many.events if e.finish_reason) == [0] + [99] * 63


def test_a_short_prompt_does_not_wait_for_the_prefill_of_a_long_one():
    host = Host()
    host.submit([prompt_of(2000, 0)], 1)
    host.scheduler.step()
    short = host.submit([prompt_of(10, 1)], 1)
    host.scheduler.step(), host.scheduler.step()
    assert_answered(short)


def test_two_streams_that_take_turns_compute_their_prompts_once():
    host = Host(context=1100)
    calls = [host.submit([prompt_of(500, seed)], 40) for seed in (0, 1)]
    for turn in range(200):
        calls[turn % 2].group.paused, calls[1 - turn % 2].group.paused = True, False
        host.scheduler.step()
    for call in calls:
        assert_answered(call)
    assert host.computed == 2 * (499 + 40)


def test_finished_sequences_stay_until_their_room_is_needed():
    host = Host(context=256)

    def cached_tokens(seed):
        call = host.submit([prompt_of(96, seed)], 1)
        host.finish()
        return call.events[-1].cached_tokens

    assert [cached_tokens(seed) for seed in (0, 1, 0, 1)] == [0, 0, 95, 95]
    assert [cached_tokens(seed) for seed in (2, 0)] == [0, 64]  # the older lost two pages


@pytest.mark.parametrize("specs", [(FULL, WINDOWED), (WINDOWED,), HYBRID])
def test_a_next_turn_computes_only_its_new_tokens(specs):
    host, prompt = Host(specs), prompt_of(1500, 0)
    host.submit([prompt], 5)
    host.finish()
    turn = host.submit([prompt + answer(prompt, 5) + [9] * 20], 2)
    host.finish()
    assert_answered(turn)
    assert turn.events[-1].cached_tokens == 1504


def test_a_step_that_does_not_fit_the_memory_is_made_smaller():
    host, most = Host(parallel=8), 20

    def fails(shape):
        if shape.tokens > most or shape.decodes > 4:
            raise lp.OutOfMemoryError("no room")

    host.runner.fails = fails
    call = host.submit([prompt_of(90, seed) for seed in range(8)], 30)
    host.finish()
    assert_answered(call)

    most, call, waiting = 8, host.submit([prompt_of(90, 9)], 1), host.submit([[1]], 1)
    waiting.group.paused = True
    with pytest.raises(lp.OutOfMemoryError) as raised:
        host.finish()
    host.scheduler.fail_begun(raised.value)
    waiting.group.paused = False
    host.finish()
    assert [event.error for event in call.events] == [raised.value]
    assert_answered(waiting)


@pytest.mark.parametrize("seed", range(18))
def test_any_mix_of_calls_pauses_and_failures_gives_every_answer(seed):
    draws = random.Random(seed)
    kinds = [(FULL,), (FULL, WINDOWED), (WINDOWED,), HYBRID, HYBRID[1:], (*HYBRID, WINDOWED)]
    specs = kinds[seed % len(kinds)]
    context = draws.choice([700, 1000]) if WINDOWED in specs else draws.choice([40, 100, 300])
    sizes = draws.choice([2, 5, 16]), 128, draws.choice([1, 3]), draws.choice([4, 6, 16])
    host = Host(specs, context, *sizes, runs_ahead=seed >= 12)
    calls, texts = [], [[END if token < 6 else token for token in prompt_of(context, seed)]]

    def fails(shape):
        if draws.random() < 0.01:
            raise TimeoutError

    host.runner.fails = fails
    for _ in range(250):
        if draws.random() < 0.08:
            count = draws.randrange(12)
            start = draws.choice(texts)[: draws.randrange(1, 2 * context)]
            prompt = (start + prompt_of(draws.choice([0, 3, 50]), len(calls)))[: context - count]
            calls.append(host.submit([prompt] * draws.choice([1, 1, 3]), count))
            texts.append(prompt + answer(prompt, count))
        if calls and draws.random() < 0.1:
            draws.choice(calls).group.paused ^= True
        if calls and draws.random() < 0.02:
            draws.choice(calls).group.cancel()
        try:
            host.scheduler.step()
        except TimeoutError:
            continue
    host.runner.fails = lambda shape: None
    for call in calls:
        call.group.paused = False
    host.finish()
    for call in calls:
        if not call.group.cancelled:
            assert_answered(call)

    whole = host.submit([prompt_of(context - 1, -1)], 1)  # no page has been lost
    host.finish()
    assert_answered(whole)
