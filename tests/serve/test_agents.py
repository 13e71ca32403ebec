"""The `openai` and `anthropic` packages, against a model that follows a script."""

import json
import re
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import anthropic
import openai
import pydantic
import pytest
import transformers

from scripts.serving import Server
from tests.models import decoders, scripted
from tests.models.references import edit_json
from tests.serve import loops, published
from tests.serve.calls import KEY, call, connect
from tests.serve.loops import ANTHROPIC_TOOLS, CHAT_TOOLS, RESPONSES_TOOLS

ASKED = [{"role": "user", "content": loops.QUESTION}]
FINAL = [{"role": "user", "content": "Is it dormant?"}]
SCRIPT = loops.script("hermes") | {
    "pumice": scripted.answer("hermes", "It floats.", '{"floats": true}'),
    "obsidian": scripted.answer("hermes", "Ask.", "So:", [("weigh", {"rock": "glass"})]),
    "heavy": scripted.answer("hermes", text="Done."),
    "crater": scripted.answer("hermes", calls=[("maps__look_up", {"name": "Etna"})]),
}

# The last request of a loop, as real clients sent it. Their texts, schemas and ids were replaced.
RECORDED = Path(__file__).with_name("client_requests.jsonl").read_text().splitlines()


class Rock(pydantic.BaseModel):
    floats: bool


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return scripted.model(tmp_path_factory.mktemp("served") / "agent", "hermes", SCRIPT)


@pytest.fixture(scope="module")
def server(folder):
    with Server(str(folder), "--api-key", KEY, key=KEY) as started:
        yield started
        print(started.said())  # where the validation layer's messages are looked for
        assert "Traceback" not in started.said()


@pytest.fixture(scope="module")
def gpt(server):
    with published.openai_client(server) as client:
        yield client


@pytest.fixture(scope="module")
def claude(server):
    with published.anthropic_client(server) as client:
        yield client


def prompt_lengths(folder):
    """Count each turn's prompt, as transformers makes it from the whole conversation so far."""
    tokenizer, messages = transformers.AutoTokenizer.from_pretrained(folder), list(ASKED)
    for reasoning, text, calls in loops.TURNS.values():
        ids = tokenizer.apply_chat_template(messages, tools=CHAT_TOOLS, add_generation_prompt=True)
        yield len(ids["input_ids"])
        made = [{"function": {"name": name, "arguments": values}} for name, values in calls]
        fields = {"content": text, "reasoning_content": reasoning, "tool_calls": made}
        messages.append({"role": "assistant", **fields})
        messages += [{"role": "tool", "content": loops.RESULTS[v["name"]]} for _, v in calls]


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("loop", [loops.chat, loops.responses, loops.messages])
def test_a_loop_of_tool_calls_completes(folder, gpt, claude, loop, streams):
    turns = list(loop(claude if loop is loops.messages else gpt, streams))
    assert [turn[:3] for turn in turns] == list(loops.TURNS.values())
    assert [turn.prompt_tokens for turn in turns] == list(prompt_lengths(folder))
    assert all(later.cached_tokens >= turn.prompt_tokens for turn, later in pairwise(turns))


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
def test_omitted_thinking_is_not_shown_and_still_reaches_the_next_turn(folder, claude, streams):
    thinking = {"type": "adaptive", "display": "omitted"}
    turns = list(loops.messages(claude, streams, thinking=thinking))
    assert {turn.reasoning for turn in turns} == {""}
    assert [turn.prompt_tokens for turn in turns] == list(prompt_lengths(folder))


@pytest.mark.parametrize("sent", [*map(json.loads, RECORDED)], ids=lambda sent: sent["client"])
def test_what_real_clients_send_is_answered(server, sent):
    """Only the tool's result has the cue for this answer."""
    path = sent["path"].partition("?")[0]
    with closing(connect(server)) as connection:
        connection.request("POST", sent["path"], json.dumps(sent["body"]), {"X-Api-Key": KEY})
        response = connection.getresponse()
        text = response.read().decode()
    assert response.status == 200, text
    published.check(path, response.headers["Content-Type"], text)
    assert "Etna is the busiest." in "".join(re.findall(r'"(?:content|text)": "(.*?)"', text))


def test_reasoning_comes_back_through_its_opaque_field(gpt):
    include = ["reasoning.encrypted_content"]
    first = gpt.responses.create(model="agent", input=ASKED, tools=RESPONSES_TOOLS, include=include)
    thought, made, _ = (item.to_dict() for item in first.output)
    result = {"type": "function_call_output", "call_id": made["call_id"], "output": "pumice"}

    def count(**changes):
        items = [*ASKED, thought | changes, made, result]
        return gpt.responses.create(model="agent", input=items).usage.input_tokens

    assert count() == count(content=[]) > count(content=[], encrypted_content="another's")


def test_reasoning_settings_reach_the_template(gpt, claude):
    def chat(**options):
        return gpt.chat.completions.create(model="agent", messages=ASKED, max_tokens=0, **options)

    def count(**options):
        return claude.messages.count_tokens(model="agent", messages=ASKED, **options).input_tokens

    thinking = chat().usage.prompt_tokens
    closed = thinking + len(["<think>", "\n", "\n", "</think>", "\n", "\n"])
    assert chat(reasoning_effort="none").usage.prompt_tokens == closed
    switch = {"chat_template_kwargs": {"enable_thinking": False}}
    assert chat(extra_body=switch).usage.prompt_tokens == closed
    none = gpt.responses.create(model="agent", input=ASKED, reasoning={"effort": "none"})
    assert none.usage.input_tokens == count(thinking={"type": "disabled"}) == closed
    assert count(thinking={"type": "enabled", "budget_tokens": 1024}) == thinking


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # openai's own, as it sends `parsed`
def test_a_parsed_answer_follows_its_reasoning_and_can_be_sent_back(gpt, claude):
    asked, rock = [{"role": "user", "content": "What of pumice?"}], Rock(floats=True)
    chat = gpt.chat.completions.parse(model="agent", messages=asked, response_format=Rock)
    message, usage = chat.choices[0].message, chat.usage
    assert (message.parsed, message.reasoning_content) == (rock, "It floats.")
    assert 0 < usage.completion_tokens_details.reasoning_tokens < usage.completion_tokens
    for sent in (message, message.model_dump()):
        assert gpt.chat.completions.create(model="agent", messages=[*asked, sent, *asked]).choices

    response = gpt.responses.parse(model="agent", input=asked, text_format=Rock)
    assert response.output_parsed == rock
    assert gpt.responses.create(model="agent", input=[*asked, *response.output, *asked]).output

    options = {"model": "agent", "max_tokens": 99}
    answer = claude.messages.parse(messages=asked, output_format=Rock, **options)
    assert answer.parsed_output == rock
    history = [*asked, {"role": "assistant", "content": answer.content}, *asked]
    assert claude.messages.create(messages=history, **options).content


def test_each_protocol_can_ask_for_one_call_or_for_none(gpt, claude):
    def counts(openai_options, choice):
        chat = gpt.chat.completions.create(
            model="agent", messages=ASKED, tools=CHAT_TOOLS, max_tokens=99, **openai_options
        )
        response = gpt.responses.create(
            model="agent",
            input=ASKED,
            tools=RESPONSES_TOOLS,
            max_output_tokens=99,
            **openai_options,
        )
        message = claude.messages.create(
            model="agent", messages=ASKED, tools=ANTHROPIC_TOOLS, max_tokens=99, tool_choice=choice
        )
        return [
            len(chat.choices[0].message.tool_calls or []),
            sum(item.type == "function_call" for item in response.output),
            sum(block.type == "tool_use" for block in message.content),
        ]

    alone = {"type": "any", "disable_parallel_tool_use": True}
    assert counts({"tool_choice": "required", "parallel_tool_calls": False}, alone) == [1, 1, 1]
    assert counts({"tool_choice": "none"}, {"type": "none"}) == [0, 0, 0]


def test_an_answer_that_is_cut_says_so_and_has_no_part_of_a_call(gpt, claude):
    chat = gpt.chat.completions.create(
        model="agent", messages=ASKED, tools=CHAT_TOOLS, max_tokens=12
    )
    assert (chat.choices[0].finish_reason, chat.choices[0].message.tool_calls) == ("length", None)
    *_, last = gpt.responses.create(
        model="agent", input=ASKED, tools=RESPONSES_TOOLS, max_output_tokens=12, stream=True
    )
    assert last.type == "response.incomplete"
    assert last.response.incomplete_details.reason == "max_output_tokens"
    assert [item.type for item in last.response.output] == ["reasoning"]
    cut = claude.messages.create(
        model="agent", messages=ASKED, tools=ANTHROPIC_TOOLS, max_tokens=12
    )
    assert (cut.stop_reason, [block.type for block in cut.content]) == ("max_tokens", ["thinking"])


def test_minus_one_tokens_means_no_limit(gpt):
    chat = gpt.chat.completions.create(model="agent", messages=FINAL, max_tokens=-1)
    plain = gpt.completions.create(model="agent", prompt=loops.QUESTION, max_tokens=-1)
    assert chat.choices[0].message.content == "Etna is the busiest."
    assert plain.choices[0].text == SCRIPT["volcanoes"]


def test_a_stop_sequence_is_named(claude):
    answer = claude.messages.create(
        model="agent", messages=FINAL, max_tokens=99, stop_sequences=["never", " the"]
    )
    assert (answer.stop_reason, answer.stop_sequence) == ("stop_sequence", " the")
    assert answer.content[-1].text == "Etna is"


def test_a_last_message_of_the_assistants_is_continued(claude):
    def count(text):
        messages = [*FINAL, {"role": "assistant", "content": text}]
        return claude.messages.count_tokens(model="agent", messages=messages).input_tokens

    opened = claude.messages.count_tokens(model="agent", messages=FINAL).input_tokens
    assert count("Yes") == opened + len(["<think>", "\n", "\n", "</think>", "\n", "\n", *"Yes"])


def test_a_call_in_a_namespace_keeps_its_own_name(gpt):
    tools = [{"type": "namespace", "name": "maps", "description": "", "tools": RESPONSES_TOOLS}]
    (made,) = gpt.responses.create(model="agent", input="Which crater?", tools=tools).output
    assert (made.namespace, made.name) == ("maps", "look_up")
    assert json.loads(made.arguments) == {"name": "Etna"}


def test_a_deferred_tool_is_shown_once_a_result_refers_to_it(claude):
    def count(result, *tools):
        use = {"type": "tool_use", "id": "1", "name": "look_up", "input": {}}
        content = [{"type": "tool_result", "tool_use_id": "1", "content": [result]}]
        history = [{"role": "assistant", "content": [use]}, {"role": "user", "content": content}]
        return claude.messages.count_tokens(
            model="agent", messages=ASKED + history, tools=[*ANTHROPIC_TOOLS, *tools]
        ).input_tokens

    plain = ANTHROPIC_TOOLS[0] | {"name": "later"}
    deferred, text = plain | {"defer_loading": True}, {"type": "text", "text": "Nothing."}
    reference = {"type": "tool_reference", "tool_name": "later"}
    assert count(text, deferred) == count(text)
    assert count(reference, deferred) == count(reference, plain) > count(reference)


def test_claude_codes_billing_line_does_not_spoil_the_cache(claude):
    def usage(stamp):
        texts = [f"x-anthropic-billing-header: cch={stamp};", "Be brief."]
        system = [{"type": "text", "text": text} for text in texts]
        return claude.messages.create(
            model="agent", system=system, messages=FINAL, max_tokens=1
        ).usage

    usage("a5145")
    assert usage("ef01a").input_tokens == 1


def test_anthropics_client_gets_its_own_forms_of_errors_and_models(server, folder, claude):
    asked = {"model": "agent", "messages": ASKED, "max_tokens": 1}
    stranger = published.anthropic_client(server, "wrong")
    with stranger, pytest.raises(anthropic.AuthenticationError):
        stranger.messages.create(**asked)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.messages.create(**asked | {"model": "another"})
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude.messages.create(**asked, system="x" * scripted.CONTEXT)
    counted = claude.messages.count_tokens(model="agent", messages=ASKED, system="x" * 9000)
    assert counted.input_tokens > 9000 > scripted.CONTEXT
    (card,) = claude.models.with_raw_response.list().json()["data"]
    card = published.validated(anthropic.types.ModelInfo, card)
    assert (card.id, card.max_input_tokens) == (str(folder), scripted.CONTEXT)


def test_the_context_has_its_code_in_openais_protocols(gpt):
    with pytest.raises(openai.BadRequestError) as raised:
        gpt.responses.create(model="agent", input="x" * scripted.CONTEXT)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "input")


def block(kind, **fields):
    return [{"role": "user", "content": [{"type": kind, **fields}]}]


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        ("chat/completions", {"verbosity": "low"}, "`verbosity`"),
        ("chat/completions", {"tools": [{"type": "custom", "custom": {}}]}, "'custom'"),
        ("chat/completions", {"tools": CHAT_TOOLS * 2}, "tools[1]: two tools"),
        ("chat/completions", {"tool_choice": "required"}, "tool_choice asks"),
        ("chat/completions", {"chat_template_kwargs": {"tools": 1}}, "chat_template_kwargs cannot"),
        ("chat/completions", {"messages": [{"role": "user"}]}, "`content` is missing"),
        ("responses", {"previous_response_id": "resp_1"}, "`previous_response_id` needs stored"),
        ("responses", {"truncation": "auto"}, "`truncation`"),
        ("responses", {"tools": [{"type": "web_search"}]}, "'web_search'"),
        ("responses", {"tools": [{"type": "file_search"}]}, "'file_search'"),
        ("responses", {"input": block("input_image", image_url="data:,")}, "'input_image'"),
        ("responses", {"input": [{"type": "item_reference", "id": "1"}]}, "'item_reference'"),
        ("responses", {"include": ["message.output_text.logprobs"]}, "output_text.logprobs"),
        (
            "responses",
            {"text": {"format": {"type": "json_schema", "schema": {"type": "rock"}}}},
            "text.format's",
        ),
        ("messages", {"messages": block("image", source={})}, "'image'"),
        ("messages", {"messages": block("thinking", signature="lapilli:?")}, "messages[0]"),
        ("messages", {"tools": [{"type": "web_search_20250305"}]}, "'web_search_20250305'"),
        ("messages", {"context_management": {"edits": [{"type": "x"}]}}, "`context_management`"),
        ("messages", {"tool_choice": {"type": "tool", "name": "f"}}, "tool_choice asks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_change_the_answer_is_a_400_that_names_it(server, path, fields, named):
    prompt = {"input" if path == "responses" else "messages": ASKED}
    status, answer = call(server, f"/v1/{path}", prompt | fields)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")
    assert named in answer["error"]["message"]
    assert ("type" in answer) == (path == "messages")


def test_a_null_in_a_schema_or_in_arguments_is_kept(claude):
    def count(value):
        use = {"type": "tool_use", "id": "1", "name": "f", "input": value}
        messages = [*ASKED, {"role": "assistant", "content": [use]}, *FINAL]
        tools = [{"name": "f", "input_schema": value}]
        return claude.messages.count_tokens(model="agent", messages=messages, tools=tools)

    assert count({"a": None}) == count({"a": 1234})


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["qwen_xml", "gemma4", "mistral", "lfm2"])
def test_the_loops_complete_under_other_templates(start, tmp_path, form):
    server = start(str(scripted.model(tmp_path / "agent", form, loops.script(form))))
    with published.openai_client(server) as gpt, published.anthropic_client(server) as claude:
        for turns in (
            loops.chat(gpt, True),
            loops.responses(gpt, True),
            loops.messages(claude, True),
        ):
            assert [turn[:3] for turn in turns] == list(loops.TURNS.values())


@pytest.mark.thorough
def test_a_recurrent_model_computes_only_what_follows_its_last_prompt(start, tmp_path):
    folder = decoders.tiny_decoder(tmp_path / "agent", "qwen3.5", max_position_embeddings=2048)
    template = scripted.template("qwen3_5_think")
    template = template.replace("<|im_start|>", "<s>").replace("<|im_end|>", "</s>")
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    history, usages = list(ASKED), []
    with published.anthropic_client(start(str(folder))) as claude:
        for name, found in loops.RESULTS.items():
            asked = {"model": "agent", "messages": history, "tools": ANTHROPIC_TOOLS}
            usages.append(claude.messages.create(**asked, max_tokens=3).usage)
            thought = {"type": "thinking", "thinking": "One more.", "signature": ""}
            use = {"type": "tool_use", "id": name, "name": "look_up", "input": {"name": name}}
            history.append({"role": "assistant", "content": [thought, use]})
            history += block("tool_result", tool_use_id=name, content=found)
    for earlier, later in pairwise(usages):
        prompt_tokens = earlier.input_tokens + earlier.cache_read_input_tokens
        assert later.cache_read_input_tokens >= prompt_tokens - 1 > 1000


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_tool_runner_works_at_its_defaults(server, stream):
    weighed = []

    @anthropic.beta_tool
    def weigh(rock: str) -> str:
        """Weigh a rock."""
        weighed.append(rock)
        return "heavy"

    asked = [{"role": "user", "content": "What of obsidian?"}]
    with anthropic.Anthropic(base_url=server.url, api_key=KEY) as client:
        runner = client.beta.messages.tool_runner(
            model="agent", max_tokens=200, tools=[weigh], messages=asked, stream=stream
        )
        assert (runner.until_done().content[-1].text, weighed) == ("Done.", ["glass"])
