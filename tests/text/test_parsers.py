"""An answer's reasoning, text and calls in each format, however it is cut, and when it is wrong."""

import json
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lapilli.generate.text.vocabulary import any_of
from tests.models import scripted
from tests.text import answers
from tests.text.answers import FORMS, ONE_CALL, TOOLS, Parsed, parse

each_form = pytest.mark.parametrize("form", FORMS)
quick = settings(max_examples=30, derandomize=True, deadline=None, database=None)
PARIS, CLOCK = ("get_weather", {"city": "Paris", "days": 3}), ("get_time", {})
OPEN, CLOSE = "<tool_call>", "</tool_call>"


def sample(form):
    reasoning = "" if form == "llama3" else "It is 1 < 2.\nSo ask."
    return Parsed(reasoning, "Let me see.", [PARIS] if form in ONE_CALL else [PARIS, CLOCK])


def atoms(answer_format, written):
    """Return a text's characters and special tokens."""
    return re.findall(f"(?s){any_of(answer_format.special)}|.", written)


def regrouped(answer_format, atoms, cuts):
    """Join the characters between the cuts. A special token stays a piece of its own."""
    special = [place for place, atom in enumerate(atoms) if atom in answer_format.special]
    ends = sorted({0, len(atoms), *cuts, *special, *(place + 1 for place in special)})
    return ["".join(atoms[start:end]) for start, end in pairwise(ends)]


@each_form
def test_an_answer_parses_the_same_wherever_it_is_cut_in_two(form):
    found = answers.build(answers.tokenizer(form), tools=TOOLS).answer_format
    parts = atoms(found, scripted.answer(form, *sample(form)))
    assert answers.parse_pieces(found, parts) == sample(form)
    for cut in range(len(parts)):
        assert answers.parse_pieces(found, regrouped(found, parts, [cut])) == sample(form)


@pytest.mark.thorough
@each_form
def test_any_jumble_of_markers_parses_the_same_however_it_is_cut(form):
    found = answers.build(answers.tokenizer(form), tools=TOOLS).answer_format
    whole = scripted.answer(form, *sample(form))
    words = [*found.format.markers, *re.findall(r"(?s)\w+|.", whole), "\\", "'", whole[:-9], whole]

    @settings(quick, max_examples=150)
    @given(st.lists(st.sampled_from(words), max_size=25), st.randoms(use_true_random=True))
    def check(written, draw):
        parts = atoms(found, "".join(written))
        cuts = [place for place in range(len(parts)) if draw.random() < 0.3]
        for is_cut in (False, True):
            first, *others = (
                answers.parse_pieces(found, regrouped(found, parts, each), is_cut)
                for each in ([], cuts, range(len(parts)))
            )
            assert others == [first, first]
            assert not any(marker in first.text for marker in found.special)

    check()


@each_form
def test_any_arguments_come_back_as_they_were_written(form):
    types = ["string", "integer", "number", "boolean", "array", "object"]
    tools = [answers.tool("note", {kind: {"type": kind} for kind in types})]
    tokenizer = answers.tokenizer(form)
    prompt = answers.build(tokenizer, tools=tools)
    hard = [" ", "\n", "\t", "\\", '"', "'", "}", "]", ")", ",", "<", "é🌋", "12", "true", "null"]
    texts = st.lists(st.sampled_from([*hard, OPEN, CLOSE, "</parameter>x", "[TOOL_CALLS]"]))
    texts = texts.map("".join).filter(lambda text: text or form != "gemma4")
    scalars = texts | st.integers() | st.booleans() | st.none()
    objects = st.dictionaries(st.sampled_from(["a", "b c"]), scalars | st.lists(scalars))
    numbers = st.floats(allow_nan=False, allow_infinity=False)
    values = [texts, st.integers(), numbers, st.booleans(), st.lists(scalars | objects), objects]

    @quick
    @given(st.fixed_dictionaries({}, optional=dict(zip(types, values, strict=True))))
    def check(arguments):
        tokens = tokenizer.encode(scripted.answer(form, calls=[("note", arguments)]))
        parsed, reason = answers.parse_tokens(tokenizer, prompt, tokens)
        assert (parsed.text, reason) == ("", "tool_calls")
        expected = [["note", arguments]]
        assert json.dumps(parsed.calls, sort_keys=True) == json.dumps(expected, sort_keys=True)

    check()


@each_form
def test_an_answer_that_max_tokens_cuts_has_only_its_whole_calls(form):
    tokenizer, whole = answers.tokenizer(form), sample(form)
    prompt = answers.build(tokenizer, tools=TOOLS)
    tokens, counts = tokenizer.encode(scripted.answer(form, *whole)), []
    for limit in range(1, len(tokens)):
        parsed, reason = answers.parse_tokens(tokenizer, prompt, tokens, limit)
        assert reason == "length"
        assert whole.reasoning.startswith(parsed.reasoning)
        assert whole.text.startswith(parsed.text.rstrip())
        assert parsed.calls == whole.calls[: len(parsed.calls)]
        counts.append(len(parsed.calls))
    assert max(counts) == (0 if form == "lfm2" else len(whole.calls) - 1)  # LFM2's are one list


@each_form
def test_a_malformed_call_is_text_as_written_but_for_special_tokens(form):
    written = scripted.answer(form, calls=[PARIS])
    broken = (
        written.replace("</function>", "") if form == "qwen_xml" else written.replace("3", "3 4")
    )
    tokenizer = answers.tokenizer(form)
    prompt = answers.build(tokenizer, tools=TOOLS)
    for wrong in (broken, written.partition("is")[0] + "is"):
        parsed, reason = answers.parse_tokens(tokenizer, prompt, tokenizer.encode(wrong))
        assert (parsed.calls, reason) == ([], "stop")
        call = wrong.rpartition("<|message|>")[2].rpartition("</think>")[2]
        assert parsed.text == re.sub(any_of(prompt.answer_format.special), "", call).lstrip()


@each_form
def test_a_call_of_a_tool_that_was_not_offered_is_passed_on(form):
    call = ("delete_all", {"city": "Oslo"})
    written = scripted.answer(form, calls=[call])
    assert parse(form, written) == Parsed(calls=[call])
    assert parse(form, written, tool_choice="none").calls == []


def test_json_with_only_a_name_is_text():
    assert parse("llama3", '{"name": "Ann"}') == Parsed(text='{"name": "Ann"}')


@pytest.mark.parametrize("form", ["hermes", "qwen_xml"])
def test_prose_about_the_markers_stays_whole(form):
    prose = f"Write `<function=NAME>`, `<parameter=x>` and </function> in {OPEN}'s tags {CLOSE}."
    assert parse(form, scripted.answer(form, text=prose)) == Parsed(text=prose)


@pytest.mark.parametrize("form", ["hermes", "qwen_xml"])
def test_a_repeated_or_empty_marker_is_no_text(form):
    written = scripted.answer(form, calls=[PARIS]).replace(OPEN, f"{OPEN}\n{OPEN}")
    assert parse(form, f"{written}\n{CLOSE}\n{OPEN}") == Parsed(calls=[PARIS])


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "get_time", "arguments": {"a": NaN}}',
        '{"name": "get_time", "arguments": {"a": 1e999}}',
        '{"name": "get_time", "arguments": {"a": "\\ud800"}}',
        '{"name": "get_time", "arguments": [1]}',
        '{"name": "get_time", "args": {"zone": "UTC"}}',
        '{"name": ["get_time"], "arguments": {}}',
        '{"name": "get_time", "arguments": {"a": ' + "[" * 2000 + "]" * 2000 + "}}",
        "[]",
    ],
    ids=range(8),
)
def test_a_call_that_is_unfit_to_run_does_not_spoil_the_next(body):
    parsed = parse("hermes", f"{OPEN}{body}{CLOSE}" + scripted.answer("hermes", calls=[PARIS]))
    assert parsed == Parsed("", f"{OPEN}{body}{CLOSE}", [PARIS])


@pytest.mark.parametrize(
    ("form", "written"),
    [
        ("hermes", OPEN + '{"name": "get_weather", "arguments": {"city": "Paris", "days": 3}}'),
        (
            "hermes",
            OPEN + json.dumps({"name": PARIS[0], "arguments": json.dumps(PARIS[1])}) + CLOSE,
        ),
        (
            "mistral",
            '[TOOL_CALLS] [{"name": "get_weather", "arguments": {"city": "Paris", "days": 3}}]',
        ),
        ("lfm2", "<|tool_call_start|>[get_weather(city='Paris',days=3,)]<|tool_call_end|>"),
        ("llama3", '{"name": "get_weather", "parameters": {"city": "Paris", "days": "3"}}'),
        ("gemma4", '<|tool_call>call:get_weather{"city": "Paris", days: 3}<tool_call|>'),
    ],
)
def test_a_whole_call_is_taken_in_a_careless_spelling(form, written):
    assert parse(form, written) == Parsed(calls=[PARIS])


def test_prose_that_mentions_a_marker_keeps_streaming():
    found = answers.build(answers.tokenizer("hermes"), tools=TOOLS).answer_format
    parsed = answers.parse_pieces(found, f"The {OPEN} tag opens a call, and", is_cut=True)
    assert parsed == Parsed(text=f"The {OPEN} tag opens a call, and")


def test_a_python_string_may_hold_line_breaks_and_stray_backslashes():
    written = "<|tool_call_start|>[get_weather(city='a\n\\d \\'b\\t')]<|tool_call_end|>"
    assert parse("lfm2", written).calls == [("get_weather", {"city": "a\n\\d 'b\t"})]


def test_a_python_call_is_never_run():
    written = "<|tool_call_start|>[get_weather(city=__import__('os').getcwd())]<|tool_call_end|>"
    assert parse("lfm2", written) == Parsed(text=written)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '  "a"\n', '  "a"\n'),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "None", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/zip"}, "10115", "10115"),
        ({"$ref": "#/$defs/loop"}, "[1]", "[1]"),
        ({"type": "object"}, "{'a': true}", {"a": True}),
        ({}, "12", 12),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "None # of them", "None # of them"),
        ({"type": ["integer", "null"]}, "None # of them", "None # of them"),
        *(({"type": ["string", "integer"]}, t, t) for t in ("1_000", "0x10", "1e3", "(1)", " 1")),
        ({"type": ["string", "array"]}, "1, 2", "1, 2"),
        ({"type": ["string", "array"]}, "['a']", ["a"]),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(schema, text, value):
    definitions = {"zip": {"type": "string"}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}]}}
    tools = [answers.tool("f", {"x": schema}, **{"$defs": definitions})]
    ((_, arguments),) = parse(
        "qwen_xml", scripted.answer("qwen_xml", calls=[("f", {"x": text})]), tools=tools
    ).calls
    assert repr(arguments) == repr({"x": value})


@pytest.mark.parametrize("form", [form for form in FORMS if form != "llama3"])
def test_reasoning_is_separated_without_tools(form):
    expected = Parsed("First.\n\nSecond.", "Use <b> and [1]. ")
    assert parse(form, scripted.answer(form, *expected), tools=None) == expected


def test_only_the_start_of_an_answer_opens_the_reasoning():
    written = f" \nWrite <think> and {OPEN} </think> so. "
    assert parse("hermes", written, tools=None) == Parsed(text=written)


def test_a_first_line_keeps_its_indentation_after_reasoning():
    assert parse("hermes", "<think>a</think>\n\n    x = 1") == Parsed("a", "    x = 1")


def test_gemma_reasons_on_from_its_template_after_a_result():
    messages = [*answers.QUESTION, {"role": "assistant", "tool_calls": [{"name": "get_time"}]}]
    options = {
        "messages": [*messages, {"role": "tool", "content": "12"}],
        "reasoning_effort": "low",
    }
    assert parse("gemma4", "Noon.<channel|>It is noon.", **options) == Parsed(
        "Noon.", "It is noon."
    )


def test_a_call_in_the_reasoning_is_made_only_if_the_block_is_never_closed():
    call = scripted.answer("hermes", calls=[PARIS])
    assert parse("hermes", f"<think>Try {call}</think>No.") == Parsed(f"Try {call}", "No.")
    assert parse("hermes", f"<think>Try {call}") == Parsed("Try", "", [PARIS])


def test_the_spelled_out_name_of_a_special_token_is_no_marker():
    tokenizer, written = answers.tokenizer("mistral"), "It said [TOOL_CALLS]get_time[ARGS]{}."
    tokens = [token for character in written for token in tokenizer.encode(character)]
    prompt = answers.build(tokenizer, tools=TOOLS)
    assert answers.parse_tokens(tokenizer, prompt, tokens) == (Parsed(text=written), "stop")


@pytest.mark.parametrize("form", FORMS)
def test_without_parallel_calls_the_first_is_the_only_one(form):
    written = scripted.answer(form, calls=[PARIS, CLOCK])
    assert parse(form, written).calls == [PARIS, CLOCK]
    assert parse(form, written, parallel_tool_calls=False) == Parsed(calls=[PARIS])


@each_form
def test_a_stop_string_in_a_call_drops_it(form):
    tokenizer = answers.tokenizer(form)
    tokens = tokenizer.encode(scripted.answer(form, calls=[PARIS]))
    prompt = answers.build(tokenizer, tools=TOOLS)
    for stop in ("weather", "ris", "days"):
        assert answers.parse_tokens(tokenizer, prompt, tokens, stop=[stop]) == (Parsed(), "stop")


def test_a_stop_string_at_the_closer_keeps_a_call_unless_that_is_a_thought():
    tokenizer = answers.tokenizer("qwen_xml")
    tokens = tokenizer.encode(scripted.answer("qwen_xml", calls=[PARIS]))
    prompt = answers.build(tokenizer, tools=TOOLS)
    assert answers.parse_tokens(tokenizer, prompt, tokens, stop=[CLOSE])[0] == Parsed(calls=[PARIS])
    thought = scripted.answer("qwen_xml", calls=[PARIS]).removeprefix("\n</think>") + " But no."
    parsed, _ = answers.parse_tokens(tokenizer, prompt, tokenizer.encode(thought), stop=["But"])
    assert parsed.calls == []
