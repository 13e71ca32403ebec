"""What a grammar lets a model write: every such answer is right, and the usual ones are allowed."""

import json
import random

import jsonschema
import numpy as np
import pytest

import lapilli as lp
from lapilli.generate.text import TextStream
from tests.models import scripted
from tests.text import answers
from tests.text.answers import FORMS, ONE_CALL, TOOLS, named, tool

ALWAYS = ("hermes", "qwen_xml")  # each grammar costs a process, so CI alone runs the others
each_form = pytest.mark.parametrize(
    "form",
    [pytest.param(form, marks=() if form in ALWAYS else pytest.mark.thorough) for form in FORMS],
)
NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "n": {"type": "null"}}}
HARD = tool(
    "plan.trip",
    {
        "name": {"type": "string", "minLength": 2, "maxLength": 5},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "unit": {"enum": ["c", "1", "c f"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 20},
        "fast": {"type": ["boolean", "null"]},
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "integer"}]},
        "stops": {"type": "array", "items": {"const": "a"}, "minItems": 1, "maxItems": 3},
        "route": {"$ref": "#/$defs/node"},
        "again": {"$ref": "#/properties/days"},
    },
    ["name", "days", "route"],
    **{"$defs": {"node": NODE | {"additionalProperties": False}}},
)
OPEN_ENDED = tool("plan", {}, additionalProperties={"type": "boolean"})
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
SCHEMA |= {"additionalProperties": False}
PARIS = ("get_weather", {"city": "Paris <b>\n", "days": 3})


def allowed(constraint):
    return np.flatnonzero(np.unpackbits(constraint.allowed().view(np.uint8), bitorder="little"))


def random_answer(tokenizer, prompt, draw):
    """Write allowed tokens at random. It prefers markers and punctuation, so that values end."""
    constraint = prompt.grammar.start()
    stream = TextStream(tokenizer, prompt.ids, 20000, (), constraint, prompt.answer_format)
    added = list(tokenizer.added_tokens.values())
    endings = [tokenizer.encode(text) for text in ("\n</parameter>\n", *'"}]),:=>\n')]
    deltas, pending = [], []
    while not stream.finish_reason:
        options = allowed(constraint).tolist()
        if not pending or pending[0] not in options:
            likely = [each for each in [*endings, *zip(added)] if each[0] in options]
            is_likely = likely and draw.random() < 0.5
            pending = list(draw.choice(likely)) if is_likely else [draw.choice(options)]
        deltas.append(stream.take(pending.pop(0)))
    return answers.joined(deltas), stream.finish_reason


def accepts(tokenizer, prompt, written):
    constraint = prompt.grammar.start()
    for token in tokenizer.encode(written):
        if token not in allowed(constraint):
            return False
        constraint.take(token)
    return not tokenizer.end_tokens.isdisjoint(allowed(constraint).tolist())


def check_random_calls(tokenizer, tools, count, **options):
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    prompt, draw = answers.build(tokenizer, tools=tools, **options), random.Random(0)
    made = []
    for _ in range(count):
        parsed, reason = random_answer(tokenizer, prompt, draw)
        assert reason == "tool_calls", parsed
        for name, arguments in parsed.calls:
            jsonschema.validate(arguments, schemas[name])
        made.append([name for name, _ in parsed.calls])
    return made


@each_form
@pytest.mark.thorough(count=100)
@pytest.mark.parametrize("count", [8, 100])
def test_whatever_a_model_prefers_a_required_call_fits_its_schema(form, count):
    made = check_random_calls(
        answers.tokenizer(form), [HARD, OPEN_ENDED], count, tool_choice="required"
    )
    assert {name for names in made for name in names} == {"plan.trip", "plan"}


@pytest.mark.parametrize("form", ["qwen_xml", "gemma4"])
def test_the_closer_of_a_string_never_counts_toward_its_least_length(form):
    family = scripted.FAMILIES[form]
    end, *markers = [*family.special.split(), *family.ordinary.split()]
    tokenizer = answers.tokenizer(family._replace(special=end, ordinary=" ".join(markers)))
    tools = [tool("f", {key: {"type": "string", "minLength": 1} for key in "ab"})]
    prompt = answers.build(tokenizer, tools=tools, tool_choice="required")
    for first, fits in (("x", True), ("", False)):
        written = scripted.answer(form, calls=[("f", {"a": first, "b": "y"})])
        assert accepts(tokenizer, prompt, written) == fits


def string(**keywords):
    return {"type": "string", **keywords}


# Each has a schema, values that fit it, and values that do not.
LIMITED_STRINGS = [
    (string(format="date"), ["2026-01-02", "2024-02-29"], ["2026-02-29", "soon"]),
    (string(format="date-time"), ["2026-01-02T03:04:05.6+01:00"], ["2026-01-02T24:00:00Z"]),
    (string(format="time"), ["03:04:05Z"], ["03:04"]),
    (string(format="duration"), ["P1DT2H", "PT5M"], ["P"]),
    (string(format="email"), ["a.b+c@1x.example"], ["a@"]),
    (string(format="ipv4"), ["10.0.0.255"], ["10.0.0.256"]),
    (string(format="ipv6"), ["::1", "1:2:3:4:5:6:7:8"], ["1::2::3"]),
    (string(format="uri"), ["https://a.example/b?c=%20#d"], ["a b"]),
    (string(format="uuid"), ["123e4567-e89b-12d3-a456-426614174000"], ["123"]),
    (string(pattern=r"^\d{3}$|^a/|z", maxLength=4), ["123", "a/b", "1z1"], ["1234", "zzzzz"]),
    ({"type": ["string", "null"], "pattern": "x"}, ['a "x"', None], ["a"]),
    ({"anyOf": [string(maxLength=1), string(minLength=4)]}, ["a", "abcd"], ["ab"]),
    ({"anyOf": [string(maxLength=2), {"type": "integer", "minimum": 500}]}, ["12", 501], [499]),
]


@pytest.mark.parametrize("form", ["qwen_xml", pytest.param("gemma4", marks=pytest.mark.thorough)])
def test_a_string_with_limits_is_written_as_any_other_string_is(form):
    tools = [tool("f", {f"k{n}": schema for n, (schema, _, _) in enumerate(LIMITED_STRINGS)})]
    tokenizer = answers.tokenizer(form)
    prompt = answers.build(tokenizer, tools=tools, tool_choice="required")
    for number, (_, fitting, unfit) in enumerate(LIMITED_STRINGS):
        for value in [*fitting, *unfit]:
            calls = [("f", {f"k{number}": value})]
            written = scripted.answer(form, calls=calls)
            assert accepts(tokenizer, prompt, written) == (value in fitting), written
            if value in fitting:
                parsed, _ = answers.parse_tokens(tokenizer, prompt, tokenizer.encode(written))
                assert parsed.calls == calls


@pytest.mark.parametrize("form", ["hermes", "lfm2"])
def test_a_named_tool_is_called_once(form):
    made = check_random_calls(answers.tokenizer(form), TOOLS, 5, tool_choice=named("get_time"))
    assert made == [["get_time"]] * 5


@pytest.mark.thorough
@each_form
def test_it_does_not_matter_which_markers_the_files_call_special(form):
    family = scripted.FAMILIES[form]
    end, *markers = [*family.special.split(), *family.ordinary.split()]
    for special, ordinary in (([end, *markers], []), ([end], markers)):
        retyped = family._replace(special=" ".join(special), ordinary=" ".join(ordinary))
        tokenizer = answers.tokenizer(retyped)
        check_random_calls(tokenizer, [HARD, OPEN_ENDED], 12, tool_choice="required")
        prompt = answers.build(
            tokenizer, tools=TOOLS, tool_choice="required", reasoning_effort="high"
        )
        assert accepts(tokenizer, prompt, scripted.answer(form, "Hm.", calls=[PARIS]))


@pytest.mark.parametrize(
    ("source", "written"),
    [
        ("[TOOL_CALLS]", '[TOOL_CALLS] [{"name": "get_time", "arguments": {}}]'),
        ("[TOOL_CALLS][CALL_ID][ARGS]", "[TOOL_CALLS]get_time[CALL_ID]abcDEF123[ARGS]{}"),
    ],
)
def test_an_older_mistral_is_constrained_to_its_own_spelling(source, written):
    tokenizer = answers.tokenizer("mistral", source="{{ tools | tojson }}" + source)
    assert accepts(
        tokenizer, answers.build(tokenizer, tools=TOOLS, tool_choice="required"), written
    )
    check_random_calls(tokenizer, TOOLS, 5, tool_choice="required")


def test_granite_is_constrained_after_either_of_its_openers():
    tokenizer = answers.tokenizer(
        answers.GRANITE, source="<|start_of_role|><|tool_call|>{{ tools }}"
    )
    check_random_calls(tokenizer, TOOLS, 5, tool_choice="required")
    strict = answers.WEATHER | {"function": answers.WEATHER["function"] | {"strict": True}}
    prompt = answers.build(tokenizer, tools=[strict])
    for opener in ("<tool_call>", "<|tool_call|>"):
        call = opener + '[{"name": "get_weather", "arguments": {"city": "Oslo"}}]'
        assert accepts(tokenizer, prompt, call)
        assert not accepts(tokenizer, prompt, call.replace('"Oslo"', "1"))


@each_form
def test_a_required_call_may_be_written_as_the_model_learnt_it(form):
    tokenizer, calls = answers.tokenizer(form), [PARIS, ("get_time", {})]
    prompt = answers.build(tokenizer, tools=TOOLS, tool_choice="required", reasoning_effort="high")
    written = scripted.answer(form, "Any <text> {", calls=calls[: 1 if form in ONE_CALL else 2])
    assert accepts(tokenizer, prompt, written)
    parsed, _ = answers.parse_tokens(tokenizer, prompt, tokenizer.encode(written))
    assert parsed.calls[0] == PARIS
    assert not accepts(tokenizer, prompt, scripted.answer(form, "Hm.", "No call."))
    assert not accepts(tokenizer, prompt, scripted.answer(form, calls=[("get_weather", {})]))


@each_form
def test_a_strict_tool_is_constrained_while_the_text_is_free(form):
    strict = answers.WEATHER | {"function": answers.WEATHER["function"] | {"strict": True}}
    tokenizer = answers.tokenizer(form)
    prompt = answers.build(tokenizer, tools=[strict, answers.CLOCK], reasoning_effort="high")
    for text, calls in [("A < b.", []), ("", [PARIS]), ("So:", [("get_time", {"zone": "UTC"})])]:
        for reasoning in ("", "Hm."):
            written = scripted.answer(form, reasoning, text, calls)
            assert accepts(tokenizer, prompt, written), written
            parsed, _ = answers.parse_tokens(tokenizer, prompt, tokenizer.encode(written))
            assert (parsed.text, parsed.calls) == (text, calls)
    wrong = [("get_weather", {"city": "Paris", "days": "many"})]
    for text in ("", "So:"):
        assert not accepts(tokenizer, prompt, scripted.answer(form, "Hm.", text, wrong))


@each_form
def test_a_schema_constrains_the_text_after_the_reasoning(form):
    tokenizer, draw = answers.tokenizer(form), random.Random(0)
    prompt = answers.build(tokenizer, schema=SCHEMA, reasoning_effort="high")
    assert accepts(tokenizer, prompt, scripted.answer(form, "Not JSON.", '{"name": "b"}'))
    assert not accepts(tokenizer, prompt, scripted.answer(form, "Not JSON.", "Nor this."))
    for _ in range(10):
        jsonschema.validate(json.loads(random_answer(tokenizer, prompt, draw)[0].text), SCHEMA)


@each_form
def test_with_tools_and_a_schema_an_answer_is_a_call_or_fits_the_schema(form):
    tokenizer = answers.tokenizer(form)
    prompt = answers.build(tokenizer, schema=SCHEMA, tools=TOOLS, reasoning_effort="high")
    for text, calls in [('{"name": "<tool_call>"}', []), ("", [PARIS])]:
        written = scripted.answer(form, "Hm.", text, calls)
        assert accepts(tokenizer, prompt, written)
        assert answers.parse_tokens(tokenizer, prompt, tokenizer.encode(written))[0][1:] == (
            text,
            calls,
        )
    assert not accepts(tokenizer, prompt, scripted.answer(form, text="Prose."))


def test_a_schema_leaves_no_room_for_reasoning_that_is_turned_off():
    tokenizer = answers.tokenizer("hermes")
    prompt = answers.build(tokenizer, schema=SCHEMA, reasoning_effort="none")
    assert not accepts(tokenizer, prompt, scripted.answer("hermes", "Hm.", '{"name": "b"}'))


@pytest.mark.parametrize(
    ("form", "offered", "words"),
    [
        ("hermes", tool("f", {"a": {"type": "array", "uniqueItems": True}}), "uniqueItems"),
        ("gemma4", tool("f", {"a": {"$ref": "#/nowhere"}}), "nowhere"),
        (
            "qwen_xml",
            tool("f", {}, minProperties=1),
            "'f' cannot be constrained by 'minProperties'",
        ),
        ("qwen_xml", tool("f", {"a": {"type": "string", "maxLength": "3"}}), "must be counts"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_only_for_a_required_call(form, offered, words):
    assert answers.build(answers.tokenizer(form), tools=[offered]).grammar is None
    with pytest.raises(lp.LapilliError, match=f"^tools: .*{words}"):
        answers.build(answers.tokenizer(form), tools=[offered], tool_choice="required")
