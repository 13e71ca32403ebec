"""What a model with recurrent layers must compute again, in the ways that chats and agents go."""

import pytest

from tests.generate.test_scheduling import END, HYBRID, Host, answer, assert_answered, prompt_of

ASSISTANT, THINK = [250, 251, 252], [253, 254]


def message(length, seed):
    return [*prompt_of(length, seed), END]


def ask(host, prompt, count=30):
    """Answer a prompt, and return how many of its tokens were computed."""
    call = host.submit([prompt], count)
    host.finish()
    assert_answered(call)
    return len(prompt) - call.events[-1].cached_tokens


@pytest.mark.parametrize("states", [4, 16])
def test_a_turn_whose_template_drops_the_reasoning_reads_only_from_the_last_answer_on(states):
    host, history = Host(HYBRID, 4096, states=states), message(900, 0) + message(9, 1)
    ask(host, history + ASSISTANT + THINK)
    for turn in range(2, 14):
        new = ASSISTANT + message(20, -turn) + message(9, turn)
        history += new
        assert ask(host, history + ASSISTANT + THINK) == len(new + ASSISTANT + THINK)


def test_an_edit_of_the_last_message_and_a_retry_read_little():
    host, history = Host(HYBRID), message(700, 0) + message(300, 1)
    ask(host, history + message(40, 2) + ASSISTANT)
    edited = message(50, 3) + ASSISTANT
    assert ask(host, history + edited) == len(edited)
    assert ask(host, history + edited) <= len(ASSISTANT)


def test_an_edit_far_back_costs_in_proportion_to_what_follows_it():
    prompt = prompt_of(3000, 0)
    for following in (10, 200, 700, 1500):
        host = Host(HYBRID, 8192)
        ask(host, prompt, 1)
        edited = prompt[:-following] + prompt_of(following, 1)
        assert ask(host, edited, 1) <= 1.5 * following + 128


def test_an_agent_reads_only_its_tools_results_and_then_only_its_last_task():
    host, start = Host(HYBRID, 8192), message(1500, 0) + message(30, 1)
    prompt, without_reasoning = start + ASSISTANT + THINK, list(start)
    ask(host, prompt)
    for call in range(12):
        new = [END, *message(60, call + 2), *ASSISTANT, *THINK]
        prompt, without_reasoning = prompt + answer(prompt, 30) + new, without_reasoning + new[1:]
        assert ask(host, prompt) == 1 + len(new)
    assert ask(host, without_reasoning) <= len(without_reasoning) - len(start) + 300


def test_chats_that_take_turns_each_keep_their_place():
    host = Host(HYBRID, 8192)
    chats = [message(500, chat) + message(9, -chat) for chat in range(1, 5)]
    for chat in chats:
        ask(host, chat + ASSISTANT + THINK)
    for turn, index in enumerate([0, 1, 2, 3, 0, 0, 0, 0, 0, 0, 0, 0, 3, 2, 1]):
        new = ASSISTANT + message(20, 100 + turn) + message(9, 200 + turn)
        chats[index] += new
        assert ask(host, chats[index] + ASSISTANT + THINK) == len(new + ASSISTANT + THINK)


def test_a_start_that_prompts_share_is_computed_once_in_a_batch_and_twice_in_turn():
    start = prompt_of(300, 0)
    prompts = [start + [index] * 21 for index in range(6)]
    host = Host(HYBRID)
    call = host.submit(prompts, 2)
    host.finish()
    assert_answered(call)
    assert host.computed == 300 + 6 * (20 + 2)
    assert max(map(len, host.runner.steps)) == 4

    host = Host(HYBRID)
    assert [ask(host, prompt) for prompt in prompts[:3]] == [321, 321 - 256, 21]


def test_a_step_that_raises_costs_no_token_before_it():
    host, failed = Host(HYBRID, states=4), set()

    def fails(shape):
        if len(host.runner.steps) not in failed:
            failed.add(len(host.runner.steps))
            raise TimeoutError

    host.runner.fails = fails
    call = host.submit([prompt_of(200, 0)], 5)
    for _ in range(9):
        with pytest.raises(TimeoutError):
            host.scheduler.step()
        host.scheduler.step()
    assert_answered(call)
    assert host.computed == 199 + 5
