"""Tool calls and reasoning from end to end, with models that follow a script."""

import jsonschema
import pytest

from lapilli.models import TextGenerator, ToolCall
from tests import manual
from tests.conftest import BINDINGS
from tests.models import scripted
from tests.text.answers import FORMS, ONE_CALL, TOOLS, named, tool

CALLS = [("get_weather", {"city": "Zürich"}), ("get_weather", {"city": "Oslo"})]
QUESTION = [{"role": "user", "content": "What is the weather in Zürich and Oslo?"}]


def weather_model(folder, form):
    script = {
        "Zürich and Oslo?": scripted.answer(
            form, "I must ask.", "", CALLS[: 1 if form in ONE_CALL else 2]
        ),
        "sunny": scripted.answer(form, "Now I know.", "It is fine in both."),
    }
    return scripted.model(folder, form, script)


@pytest.fixture(scope="module")
def qwen_folder(tmp_path_factory):
    return weather_model(tmp_path_factory.mktemp("scripted"), "hermes")


@pytest.fixture(scope="module")
def qwen(qwen_folder, engines):
    return TextGenerator.from_pretrained(qwen_folder, engines(BINDINGS[-1]))


@pytest.mark.thorough
@pytest.mark.parametrize("form", FORMS)
def test_a_loop_of_calls_and_results_ends_in_an_answer(form, tmp_path, engines):
    model = TextGenerator.from_pretrained(weather_model(tmp_path, form), engines(BINDINGS[-1]))
    first = model.generate(QUESTION, tools=TOOLS)
    assert first.tool_calls == [ToolCall(*call) for call in CALLS[: 1 if form in ONE_CALL else 2]]
    assert (first.text, first.finish_reason) == ("", "tool_calls")
    assert first.reasoning == ("" if form == "llama3" else "I must ask.")
    assert (
        model.generate(QUESTION, tools=TOOLS, tool_choice="required").tool_calls == first.tool_calls
    )
    results = [{"role": "tool", "tool_call_id": c.id, "content": "sunny"} for c in first.tool_calls]
    second = model.generate([*QUESTION, first.message, *results], tools=TOOLS)
    assert (second.text, second.tool_calls, second.finish_reason) == (
        "It is fine in both.",
        [],
        "stop",
    )


def test_the_manuals_examples_run(qwen_folder, capsys):
    code = "".join(manual.blocks(manual.ROOT / "docs/tools.md", "py"))
    exec(code.replace("Qwen/Qwen3-1.7B", str(qwen_folder)), {})
    printed = "Now I know.\nIt is fine in both.\n"
    assert capsys.readouterr().out == printed + printed.replace("\n", "")


def test_a_streams_events_join_to_the_whole_answer(qwen):
    whole, stream = qwen.generate(QUESTION, tools=TOOLS), qwen.stream(QUESTION, tools=TOOLS)
    events = list(stream.events())
    assert "".join(event.reasoning for event in events) == stream.reasoning == whole.reasoning
    assert [call for event in events for call in event.tool_calls] == whole.tool_calls
    assert stream.tool_calls == whole.tool_calls
    assert len({call.id for call in stream.tool_calls + whole.tool_calls}) == 4
    assert events[-1].finish_reason == stream.finish_reason == "tool_calls"
    thought = qwen.tokenizer.decode(whole.tokens[: whole.reasoning_tokens])
    assert thought == "<think>\nI must ask.\n</think>"


def test_iterating_over_a_stream_gives_only_its_text(qwen):
    stream = qwen.stream([{"role": "user", "content": "sunny"}], stop=" both")
    assert "".join(stream) == "It is fine in"
    expected = {"role": "assistant", "content": "It is fine in", "reasoning_content": "Now I know."}
    assert stream.message == expected


def test_a_plain_text_is_continued_with_nothing_taken_out(qwen):
    assert qwen.generate("sunny").text == "<think>\nNow I know.\n</think>\n\nIt is fine in both."


def test_a_cut_call_is_left_out(qwen):
    length = len(qwen.generate(QUESTION, tools=TOOLS).tokens)
    cut = qwen.generate(QUESTION, tools=TOOLS, max_tokens=length - 1)
    assert (cut.tool_calls, cut.text, cut.finish_reason) == ([ToolCall(*CALLS[0])], "", "length")


def test_without_parallel_calls_generation_ends_at_the_first(qwen):
    result = qwen.generate(QUESTION, tools=TOOLS, parallel_tool_calls=False)
    assert (result.tool_calls, result.finish_reason) == ([ToolCall(*CALLS[0])], "tool_calls")
    assert "Oslo" not in qwen.tokenizer.decode(result.tokens)


def test_with_no_tool_to_choose_the_model_cannot_begin_a_call(qwen):
    options = {"tools": TOOLS, "tool_choice": "none", "max_tokens": 12}
    assert "get_weather" not in qwen.tokenizer.decode(qwen.request(QUESTION, **options).prompt)
    result = qwen.generate(QUESTION, **options)
    assert result.reasoning == "I must ask."
    assert qwen.tokenizer.added_tokens["<tool_call>"] not in result.tokens


def test_a_named_tool_is_called_though_the_model_wants_another(qwen):
    switch = tool("switch", {"on": {"type": "boolean"}}, ["on"])
    result = qwen.generate(QUESTION, tools=[*TOOLS, switch], tool_choice=named("switch"))
    (call,) = result.tool_calls
    assert (call.name, result.reasoning) == ("switch", "I must ask.")
    jsonschema.validate(call.arguments, switch["function"]["parameters"])
