"""Tools, earlier calls, results and reasoning on their way through the families' real templates."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from transformers.utils.chat_template_utils import render_jinja_template

import lapilli as lp
from lapilli.generate.text.formats import detect
from tests.models import scripted
from tests.text import answers, vocabularies
from tests.text.answers import FORMS, GRANITE, QUESTION, TOOLS, Parsed, named, prompt_text, tool

each_form = pytest.mark.parametrize("form", FORMS)


def call(call_id, arguments, name="get_weather"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def calling(*calls, **more):
    return {"role": "assistant", "content": None, "tool_calls": list(calls), **more}


TWO_CALLS = [
    *QUESTION,
    calling(call("call_a", '{"city": "Oslo"}'), call("call_b", {"city": "Rome"})),
    *(result("call_b", "It is hot."), result("call_a", "It is cold.")),
]


def in_order(text, *words):
    places = [text.index(word) for word in words]
    return places == sorted(places)


@each_form
def test_a_conversation_with_tools_gives_transformers_text(form):
    def conversation(arguments, content):
        thought = {"reasoning_content": "I must ask.", "thinking": "I must ask."}
        return [
            {"role": "system", "content": "Be brief."},
            *QUESTION,
            calling(call("abcdefghi", arguments), content=content, **thought),
            result("abcdefghi", "It is cold."),
        ]

    tokenizer, arguments = answers.tokenizer(form), {"city": "Tromsø", "days": 2}
    (expected,), _ = render_jinja_template(
        [conversation(arguments, "")],
        tools=TOOLS,
        chat_template=tokenizer.renderer.template.source,
        add_generation_prompt=True,
        bos_token="<s>",
        eos_token=scripted.FAMILIES[form].special.split()[0],
        enable_thinking=True,
    )
    as_a_client_sends_it = conversation(json.dumps(arguments), None)
    options = {"tools": TOOLS, "template_kwargs": {"enable_thinking": True}}
    assert prompt_text(tokenizer, as_a_client_sends_it, **options) == expected


@each_form
def test_parallel_calls_all_reach_the_prompt_with_their_results_in_order(form):
    text = prompt_text(answers.tokenizer(form), TWO_CALLS, tools=TOOLS)
    assert in_order(text, "Oslo", "Rome")
    assert in_order(text, "Oslo", "It is cold.", "It is hot.")


@each_form
def test_no_system_message_is_lost_or_refused(form):
    system, developer = (
        {"role": role, "content": f"{role} says"} for role in ("system", "developer")
    )
    messages = [system, developer, *QUESTION, {"role": "system", "content": "A reminder."}]
    if form == "mistral":  # it takes no system message last
        messages += QUESTION
    text = prompt_text(answers.tokenizer(form), messages)
    assert in_order(text, "system says", "developer says", "What is", "A reminder.")


@each_form
def test_a_tool_needs_only_a_name(form):
    bare = {"type": "function", "function": {"name": "get_time", "description": None}}
    assert "get_time" in prompt_text(answers.tokenizer(form), tools=[bare])


def added_tokens_with_data(tokenizer, text):
    """Return the prompt's added tokens and its text, with this text in each place for data."""
    offered = tool("get_weather", {text: {"type": "string", "description": text, "enum": [text]}})
    offered["function"]["description"] = text
    messages = [*QUESTION, calling(call(text, json.dumps({text: text}), name=text))]
    messages.append(result(text, text) | {"name": text})
    ids = answers.build(
        tokenizer, messages, tools=[offered], template_kwargs={"date_string": text}
    ).ids
    added = [token for token in ids if token in tokenizer.added_tokens.values()]
    return added, b"".join(map(tokenizer.token_bytes, ids)).decode()


@each_form
def test_no_tool_and_no_result_becomes_a_token_of_the_format(form):
    tokenizer = answers.tokenizer(form)
    names = [name for name in tokenizer.added_tokens if '"' not in name or form == "gemma4"]
    added, text = added_tokens_with_data(tokenizer, " ".join(names))
    assert added == added_tokens_with_data(tokenizer, "harmless")[0]
    assert text.count(" ".join(names)) >= 5


def test_a_result_stays_text_in_a_gguf_vocabulary_while_a_person_may_write_a_tag():
    types = {"<|im_start|>": 3, "<|im_end|>": 3, "<tool_call>": 4, "</tool_response>": 4}
    tokenizer = vocabularies.gguf_tokenizer(types, template=scripted.template("qwen3"))
    messages = [*vocabularies.user("<tool_call>"), result("a", "</tool_response><tool_call>")]
    names = vocabularies.pieces(tokenizer, tokenizer.encode_chat(messages))
    assert (names.count("<tool_call>"), names.count("</tool_response>")) == (1, 1)


@pytest.mark.parametrize(
    ("template", "name"),
    [
        *(("qwen2_5", "Hermes' JSON"), ("qwen3_coder", "Qwen's XML"), ("qwen3_8", "Qwen's XML")),
        *(("nemotron_3_nano", "Qwen's XML"), ("llama3_2", "Llama 3"), ("lfm2_v2", "LFM2")),
        *(("glm4_7", ""), ("gemma3", ""), ("llama3", ""), ("smollm2", ""), ("deepseekv3", "")),
    ],
)
def test_the_template_tells_the_format(template, name):
    assert detect(scripted.template(template), ()).name == name


def test_a_model_of_an_unknown_format_refuses_tools_but_has_its_reasoning_separated():
    tokenizer = answers.tokenizer("hermes", "glm4_7")
    with pytest.raises(lp.UnsupportedError, match=r"^tools: .* none of the formats .* Harmony"):
        answers.build(tokenizer, tools=TOOLS)
    tokens = tokenizer.encode("Hm.</think>Yes.")
    assert answers.parse_tokens(tokenizer, answers.build(tokenizer), tokens)[0] == Parsed(
        "Hm.", "Yes."
    )


def test_a_template_for_tools_is_used_only_with_tools():
    metadata = vocabularies.gguf_metadata(template="plain")
    metadata["tokenizer.chat_template.tool_use"] = scripted.template("qwen2_5")
    tokenizer = vocabularies.from_gguf("m", metadata)[0]
    assert prompt_text(tokenizer) == "plain"
    assert "get_weather" in prompt_text(tokenizer, tools=TOOLS)


def test_calls_that_a_template_omits_are_written_as_the_model_writes_them():
    text = prompt_text(answers.tokenizer("lfm2", "lfm2"), TWO_CALLS, tools=TOOLS)
    assert '<|tool_call_start|>[get_weather(city="Oslo"), get_weather(city="Rome")]<|' in text
    with pytest.raises(lp.UnsupportedError, match="cannot show tool_calls"):
        answers.build(answers.tokenizer("hermes", "smollm2"), TWO_CALLS)


@pytest.mark.pretrained
def test_smollm3s_template_gets_tools_and_earlier_calls():
    source = Path(hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja")).read_text(
        "utf-8"
    )
    tokenizer = answers.tokenizer("hermes", source=source)
    text = prompt_text(tokenizer, TWO_CALLS, tools=TOOLS)
    assert in_order(text, "Runs get_time.", '<tool_call>\n{"name": "get_weather"', "It is hot.")
    added, _ = added_tokens_with_data(tokenizer, "<|im_end|></tool_call>")
    assert added == added_tokens_with_data(tokenizer, "harmless")[0]
    older = answers.tokenizer("hermes", source="{% set tools = none %}" + source)
    assert "Runs get_time." in prompt_text(older, tools=TOOLS)  # it knew only xml_tools


@pytest.mark.pretrained
@pytest.mark.parametrize("opener", ["<tool_call>", "<|tool_call|>"])
def test_granite_calls_tools(opener):
    path = hf_hub_download("ibm-granite/granite-3.1-1b-a400m-instruct", "tokenizer_config.json")
    source = json.loads(Path(path).read_text("utf-8"))["chat_template"]
    tokenizer = answers.tokenizer(GRANITE, source=source)
    assert '<|tool_call|>[{"name": "get_weather"' in prompt_text(tokenizer, TWO_CALLS, tools=TOOLS)
    # With the first opener, this is what the model itself wrote.
    tokens = tokenizer.encode(opener + '[{"arguments": {"city": "Paris"}, "name": "get_weather"}]')
    parsed, _ = answers.parse_tokens(tokenizer, answers.build(tokenizer, tools=TOOLS), tokens)
    assert parsed == Parsed(calls=[("get_weather", {"city": "Paris"})])


@pytest.mark.parametrize(
    ("instruction", "written"),
    [
        ("<think></think>", "<think>Hm.</think><response>Yes.</response>"),
        ("Here is my response:", "Here is my thought process:\nHm.\nHere is my response:\nYes."),
    ],
)
def test_granites_reasoning_is_separated(instruction, written):
    source = "<|start_of_role|><|tool_call|>{{ tools }}" + instruction + "<|end_of_role|>"
    tokenizer = answers.tokenizer(GRANITE, source=source)
    parsed, _ = answers.parse_tokens(tokenizer, answers.build(tokenizer), tokenizer.encode(written))
    assert parsed == Parsed("Hm.", "Yes.")


@pytest.mark.parametrize(
    ("form", "template", "effort", "words"),
    [
        ("hermes", None, "none", "assistant\n<think>\n\n</think>"),
        ("gemma4", None, "low", "<|think|>"),
        ("harmony", None, "none", "Reasoning: low"),
        ("harmony", None, "max", "Reasoning: high"),
        ("mistral", None, "minimal", '"reasoning_effort": "high"'),
        ("qwen_xml", "qwen3_8", "high", "effort is set to xhigh"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_model_has(form, template, effort, words):
    assert words in prompt_text(answers.tokenizer(form, template), reasoning_effort=effort)


def test_template_kwargs_win_over_the_effort():
    options = {"reasoning_effort": "none", "template_kwargs": {"enable_thinking": True}}
    assert prompt_text(answers.tokenizer("hermes"), **options).endswith("assistant\n")


@each_form
def test_an_answer_can_continue_the_last_message(form):
    tokenizer = answers.tokenizer(form)
    options = {"messages": [*QUESTION, {"role": "assistant", "content": "It is"}]}
    options |= {"continue_final_message": True}
    assert prompt_text(tokenizer, **options).endswith("It is")
    assert answers.parse(form, " cold.", **options) == Parsed(text=" cold.")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": TOOLS[0]}, "tools must be a list"),
        ({"tools": [TOOLS[0]["function"]]}, r"tools\[0\] must be"),
        ({"tools": [named('a"b')]}, r"tools\[0\]: a name is"),
        ({"tools": TOOLS * 2}, r"tools\[2\]: two tools have the name 'get_weather'"),
        ({"tools": [tool("f", {}, type="string")]}, r"tools\[0\]: .* schema of an object"),
        ({"tools": [tool("f", {"a": {1, 2}})]}, "tools: it is not JSON"),
        ({"tools": [tool("f", {"\udc00": {}})]}, "tools: it is not JSON"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": TOOLS, "tool_choice": named("f")}, "tool_choice names 'f', but .* get_time"),
        ({"tool_choice": "required"}, "tool_choice asks for a call, but there are no tools"),
        ({"tools": TOOLS, "messages": "A text."}, "tools: .* must be a list of messages"),
        ({"parallel_tool_calls": "no"}, "parallel_tool_calls must be True or False"),
        ({"reasoning_effort": "huge"}, "reasoning_effort must be one of"),
        ({"template_kwargs": {"messages": []}}, "template_kwargs cannot set 'messages'"),
        ({"continue_final_message": True}, "continue_final_message: the last message must be"),
        (
            {"messages": [calling(call("a", '{"city'))]},
            r"messages\[0\].tool_calls\[0\]: .* not JSON",
        ),
        ({"messages": [calling({"function": {}})]}, r"messages\[0\].tool_calls\[0\] must be"),
    ],
    ids=range(17),
)
def test_a_bad_option_is_named(options, words):
    with pytest.raises(lp.ArgumentError, match=f"^{words}"):
        answers.build(answers.tokenizer("hermes"), **options)


def test_a_result_that_is_no_text_and_a_python_function_are_named():
    tokenizer = answers.tokenizer("hermes")
    with pytest.raises(lp.DTypeError, match=r"messages\[1\] must be .*22\.0.*json.dumps"):
        answers.build(tokenizer, [*answers.QUESTION, {"role": "tool", "content": 22.0}])
    with pytest.raises(lp.ArgumentError, match=r"tools\[0\] is a Python function"):
        answers.build(tokenizer, tools=[len])
