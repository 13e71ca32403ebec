"""Guesses, and steps that run ahead of the host, must leave every answer as plain decoding has it.

These run on the host's runner, with a made-up model that mostly copies from its context.
"""

import random
import zlib
from dataclasses import replace

import numpy as np
import pytest

import lapilli as lp
from lapilli.generate import text
from lapilli.generate.request import Request
from lapilli.generate.sampling import Sampling
from lapilli.generate.specs import CacheLayout
from lapilli.generate.speculation import NgramGuesser
from lapilli.generate.stream import generate_all
from lapilli.generate.text.schemas import mask_of
from lapilli.ops.sampling.sample import NOT_FINITE, SETTINGS, pack_edits
from tests.generate.test_scheduling import FULL, HYBRID, WINDOWED, Host, HostRunner, prompt_of

KINDS = [(FULL,), (FULL, WINDOWED), HYBRID, (*HYBRID, WINDOWED), HYBRID[1:]]
EOS = 255
TEXT = list(range(20, 70))  # no token comes twice


def counting_last(edits, last):
    """A pending row's edits, packed as they would be if its last token had been known."""
    fields = edits[:32].reshape(8, 4).T[:3].copy().view(np.uint8)
    allowed, repeated, shifted = np.unpackbits(fields, axis=1, bitorder="little").view(bool)
    own, (usual,), pending = np.split(edits[32:].view(np.float32), shifted.sum() + np.arange(2))
    shifts, pending_shifts = np.zeros(256, np.float32), np.full(256, usual)
    shifts[shifted], pending_shifts[shifted] = own, pending
    shifts[last], repeated[last] = pending_shifts[last], True
    return pack_edits(allowed, repeated, shifts)


def copier(slips):
    """A model that goes on as after its last token's latest occurrence, but slips once in so many.

    Whether it slips, and its log-probability, depend on every token, the seed and the edits.
    """

    def sample(tokens, keys, row):
        settings = row.settings.view(SETTINGS)[0]
        edits = b"" if row.edits is None else row.edits.tobytes()
        if settings["pending"]:
            edits = counting_last(row.edits, tokens[-1]).tobytes()
        seed = settings["seed"].tobytes() if settings["temperature"] else b""
        digest = zlib.crc32(edits + seed, keys[-1])
        earlier = tokens[-2::-1]
        if tokens[-1] in earlier and (not slips or digest % slips):
            token = tokens[-1 - earlier.index(tokens[-1])]
        else:
            token = EOS if digest % 23 == 0 else tokens[(digest >> 8) % len(tokens)]
        while row.edits is not None and not (row.edits[token // 32 * 4] >> (token % 32)) & 1:
            token = (token + 1) % 256
        return token, -(digest % 2**20)

    return sample


class Rule:
    """A grammar whose masks depend on all that it has taken, and that is whole after 40 tokens."""

    def __init__(self, taken=()):
        self.taken = list(taken)

    def start(self):
        return Rule()

    def copy(self):
        return Rule(self.taken)

    def allowed(self):
        return ~mask_of(range(sum(self.taken) % 16, 256, 16), 256)

    def take(self, token):
        self.taken.append(token)
        return len(self.taken) == 40


def host_of(specs=(FULL,), *sizes, slips=12, **options):
    tokenizer = text.ids_only("host")[0]
    tokenizer.end_tokens = frozenset({EOS})
    tokenizer.token_bytes = lambda token: f"<{token}>".encode()
    host = Host(specs, *sizes, tokenizer=tokenizer, **options)
    host.runner.sample = copier(slips)
    return host


def draft_of(specs=(FULL,), context=1024, sample=None):
    draft = HostRunner(CacheLayout(specs, context, "float16", 1, 2**30, 20))
    draft.sample = sample or copier(0)
    return draft


def submit(host, requests):
    events = []
    return host.scheduler.submit(requests, events.append), events


def comparable(events, index=0):
    own = (event for event in events if event.index == index)
    return [event._replace(index=0, cached_tokens=0, accepted_tokens=0) for event in own]


def plain_events(request, slips=12):
    host = host_of(slips=slips)
    _, events = submit(host, [replace(request, speculate=False)])
    host.finish()
    assert {shape.decodes for shape in host.runner.shapes} <= {0, 1}
    return comparable(events)


def any_request(draws, start, context):
    period = prompt_of(draws.choice([2, 9, 25]), draws.random())
    prompt = (start + period * 2)[-(context - 50) :]
    sampling = {"logprobs": 0}
    for option in (
        {"temperature": 1.0, "seed": draws.randrange(99)},
        {"frequency_penalty": 0.5, "repetition_penalty": 1.1},
        {"presence_penalty": 1.0, "repetition_window": draws.choice([None, 0, 1, 7])},
        {"logit_bias": {period[0]: draws.choice([1.0, -np.inf])}},
    ):
        sampling |= option if draws.random() < 0.3 else {}
    return Request(
        prompt,
        draws.randrange(1, 50),
        Sampling(**sampling),
        stop=(f"{period[-1]}><{period[0]}",) if draws.random() < 0.2 else (),
        grammar=Rule() if draws.random() < 0.2 else None,
        speculate=draws.random() < 0.8,
    )


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.thorough) for n in range(6, 36))]
)
def test_any_mix_of_requests_pauses_and_failures_gives_the_events_of_plain_decoding(seed):
    draws, specs = random.Random(seed), KINDS[seed % len(KINDS)]
    context = 640 if WINDOWED in specs else draws.choice([110, 300])
    draft = draft_of(draws.choice(KINDS), draws.choice([64, 640])) if seed % 3 == 2 else None
    sizes = context, draws.choice([1, 2, 4, 8]), 64, 1, draws.choice([4, 16])
    host = host_of(specs, *sizes, runs_ahead=seed % 2 == 0, draft=draft)
    host.runner.edits_capacity = draws.choice([300, 2**16])
    runners, calls, texts = [host.runner, *filter(None, [draft])], [], [[]]

    def fails(shape):
        if draws.random() < 0.02:
            raise TimeoutError

    for runner in runners:
        runner.fails = fails
    for _ in range(300):
        if draws.random() < (0.02 if host.scheduler.has_work else 0.5):
            count = draws.choice([1, 1, 1, 2, 3])
            requests = [any_request(draws, draws.choice(texts), context) for _ in range(count)]
            expected = [plain_events(request) for request in requests]
            calls.append((*submit(host, requests), expected))
            made = [event.token for event in expected[0] if event.token is not None]
            texts.append((requests[0].prompt + made)[:150])
        if calls and draws.random() < 0.04:
            draws.choice(calls[-3:])[0].paused ^= True
        if calls and draws.random() < 0.01:
            calls[-1][0].cancel()
        try:
            host.scheduler.step()
        except TimeoutError:
            continue
    for runner in runners:
        runner.fails = lambda shape: None
    for group, _, _ in calls:
        group.paused = False
    host.finish()

    for group, events, expected in calls:
        for index, whole in enumerate(expected):
            own = comparable(events, index)
            assert own == (whole[: len(own)] if group.cancelled else whole)
    assert any(event.accepted_tokens for _, events, _ in calls for event in events)
    assert {shape.decodes for shape in host.runner.shapes if shape.run > 1} <= {4, 8}
    whole = Request(prompt_of(context - 1, -1), 1)  # no page has been lost
    assert generate_all(host.scheduler, [whole])[0].finish_reason


@pytest.mark.parametrize("specs", KINDS[:3])
def test_a_copy_takes_a_step_for_every_eight_tokens_and_stays_in_the_cache(specs):
    host, prompt = host_of(specs, slips=0), TEXT + TEXT[:12]
    (result,) = generate_all(host.scheduler, [Request(prompt, 32, speculate=True)])
    assert (result.tokens, result.accepted_tokens) == (TEXT[12:44], 28)
    assert host.scheduler.steps_by_rows == {8: 4}
    (turn,) = generate_all(host.scheduler, [Request([*prompt, *result.tokens, 7], 1)])
    assert turn.cached_tokens == len(prompt) + 31


@pytest.mark.parametrize("decoy", [3, 4])
def test_a_later_match_that_is_too_short_does_not_hide_a_long_one(decoy):
    tokens = [*TEXT, 1, *TEXT[12 - decoy : 12], 2, *TEXT[:12]]
    assert NgramGuesser(tokens).guess(7) == TEXT[12:19]


@pytest.mark.parametrize("known", [1, 30, len(TEXT) + 4])
def test_a_guess_is_foreseen_one_token_before_it(known):
    text = TEXT + TEXT[:5]
    tokens = text[:known]
    guesser = NgramGuesser(tokens)
    for token in text[known:]:
        is_foreseen = guesser.may_guess_next()
        tokens.append(token)
        assert is_foreseen == bool(guesser.guess(3)) == (tokens == text)


@pytest.mark.parametrize("count", range(9, 17))
def test_a_stop_among_guesses_leaves_the_checkpoint_before_their_step(count):
    host, prompt = host_of(HYBRID, slips=0), TEXT + TEXT[:12]
    stop = (f"<{TEXT[11 + count]}>",)
    generate_all(host.scheduler, [Request(prompt, 32, stop=stop, speculate=True)])
    (turn,) = generate_all(host.scheduler, [Request([*prompt, *TEXT[12:][:count], 7], 1)])
    assert turn.cached_tokens == len(prompt) - 1 + count // 8 * 8


def test_guesses_that_keep_missing_add_few_rows():
    """The text repeats a run that is just long enough for a guess, and then never goes on alike."""
    host, draws = host_of(), random.Random(0)
    script = [token for _ in range(60) for token in (*TEXT[:5], *draws.sample(range(99, 250), 5))]
    host.runner.sample = lambda tokens, keys, row: script[len(tokens)]
    (result,) = generate_all(host.scheduler, [Request(script[:1], 599, speculate=True)])
    assert result.tokens == script[1:]
    assert 599 < host.computed <= 599 * 1.03


@pytest.mark.parametrize("specs", [(FULL,), HYBRID])
def test_a_draft_that_agrees_is_followed_and_one_that_does_not_is_rested(specs):
    def counts(draft_sample):
        draft = draft_of(specs, sample=draft_sample)
        host = host_of(specs, draft=draft)
        host.runner.sample = lambda tokens, keys, row: keys[-1] % 250
        request = Request(TEXT, 200, speculate=True)
        (result,) = generate_all(host.scheduler, [request])
        drafted = sum(map(sum, draft.steps)) - len(TEXT)
        assert [result] == generate_all(host.scheduler, [replace(request, speculate=False)])
        assert sum(map(sum, draft.steps)) - len(TEXT) == drafted
        return result.accepted_tokens, drafted

    accepted, drafted = counts(lambda tokens, keys, row: keys[-1] % 250)
    assert accepted > 170
    assert drafted < 200
    accepted, drafted = counts(lambda tokens, keys, row: keys[-1] % (250 if len(keys) % 5 else 7))
    assert accepted > 110
    assert drafted < 400  # a miss costs the draft only its later guesses
    accepted, drafted = counts(lambda tokens, keys, row: 251)
    assert accepted == 0
    assert drafted < 220


def test_verifying_stops_when_its_step_does_not_fit_the_memory():
    host = host_of(slips=0)

    def fails(shape):
        if shape.decodes > 1:
            raise lp.OutOfMemoryError("no room")

    host.runner.fails = fails
    (result,) = generate_all(host.scheduler, [Request(TEXT + TEXT[:12], 9, speculate=True)])
    assert (result.tokens, result.accepted_tokens) == (TEXT[12:21], 0)


@pytest.mark.parametrize("specs", [(FULL,), HYBRID])
@pytest.mark.parametrize("speculate", [True, False])
def test_nan_ends_an_answer_after_the_tokens_before_it(specs, speculate):
    host, copies = host_of(specs, runs_ahead=True), copier(0)
    host.runner.sample = lambda t, *more: NOT_FINITE if len(t) == 65 else copies(t, *more)
    _, events = submit(host, [Request(TEXT + TEXT[:12], 20, speculate=speculate)])
    host.finish()
    assert [event.token for event in events] == [*TEXT[12:15], None]
    assert isinstance(events[-1].error, lp.CheckError)


@pytest.mark.parametrize("specs", [(FULL,), HYBRID])
def test_the_next_step_is_queued_before_a_token_is_read_and_a_stop_drops_it(specs):
    host, prompt = host_of(specs, slips=0, runs_ahead=True), [*TEXT, TEXT[0]]
    biased = Sampling(logit_bias={0: 1.0})
    (result,) = generate_all(host.scheduler, [Request(prompt, 9, biased, stop=("<23>",))])
    assert (result.text, result.finish_reason) == ("<21><22>", "stop")
    assert host.runner.log == ["start", *["start", "read"] * 3]
    (turn,) = generate_all(host.scheduler, [Request([*prompt, 21, 22, 23, 7], 1)])
    assert turn.cached_tokens == len(prompt) + 2


@pytest.mark.parametrize("window", [None, 0, 1, 2, 9])
@pytest.mark.parametrize(
    "penalties",
    [
        {"repetition_penalty": 1.1},
        {"presence_penalty": 1.5},  # it cancels a bias
        {"frequency_penalty": 0.1, "presence_penalty": -0.3, "repetition_penalty": 0.7},
    ],
)
def test_steps_with_penalties_run_ahead_with_the_very_edits_of_plain_decoding(penalties, window):
    host, biases = host_of(slips=0, runs_ahead=True), {20: 1.5, 21: 0.1, 99: -np.inf}
    sampling = Sampling(repetition_window=window, logit_bias=biases, logprobs=0, **penalties)
    request = Request([*TEXT[:4], TEXT[0]], 20, sampling)
    _, events = submit(host, [request])
    host.finish()
    assert comparable(events) == plain_events(request, slips=0)
    assert host.runner.log == ["start", *["start", "read"] * 19, "read"]


def test_a_step_waits_if_its_edits_would_not_fit_ahead():
    host = host_of(slips=0, runs_ahead=True)
    host.runner.edits_capacity = 32 + 5  # a pending row has two words a token, and one more
    request = Request([*TEXT, TEXT[0]], 6, Sampling(presence_penalty=1.0, logprobs=0))
    _, events = submit(host, [request])
    host.finish()
    assert comparable(events) == plain_events(request, slips=0)
    assert host.runner.log == ["start", *["start", "read"] * 3, "read", "start", "read"]


def test_no_step_is_queued_beyond_the_last_token():
    host = host_of(slips=0, runs_ahead=True)
    generate_all(host.scheduler, [Request([*TEXT, TEXT[0]], 3)])
    assert host.runner.log == ["start", "start", "read", "start", "read", "read"]
