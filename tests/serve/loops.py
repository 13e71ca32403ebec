"""One agent's loop in each protocol, as the packages' users write it, and the script it follows."""

import json
from typing import NamedTuple

from tests.models import scripted

QUESTION = "Compare the two volcanoes."
PARAMETERS = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "year": {"type": "integer"}},
    "required": ["name"],
}
FUNCTION = {"name": "look_up", "description": "Finds a volcano.", "parameters": PARAMETERS}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSES_TOOLS = [{"type": "function", **FUNCTION}]
ANTHROPIC_TOOLS = [
    {"name": "look_up", "description": "Finds a volcano.", "input_schema": PARAMETERS}
]
RESULTS = {"Etna": "It is basaltic.", "Eyjafjallajökull": "It is icy.", "Fuji": "It is dormant."}
BOTH = [("look_up", {"name": "Etna"}), ("look_up", {"name": "Eyjafjallajökull", "year": 2010})]
# By cue: the reasoning, the text and the calls of each turn.
TURNS = {
    "volcanoes": ("I need both.", "", BOTH),
    "basaltic": ("One more.", "Wait.", [("look_up", {"name": "Fuji"})]),
    "dormant": ("That is all.", "Etna is the busiest.", []),
}


class Turn(NamedTuple):
    reasoning: str
    text: str
    calls: list
    prompt_tokens: int
    cached_tokens: int


def script(form):
    return {cue: scripted.answer(form, *turn) for cue, turn in TURNS.items()}


def chat(client, streams):
    messages = [{"role": "user", "content": QUESTION}]
    while True:
        asked = {"model": "agent", "messages": messages, "tools": CHAT_TOOLS}
        if streams:
            usage = {"include_usage": True}
            with client.chat.completions.stream(**asked, stream_options=usage) as stream:
                answer = stream.get_final_completion()
        else:
            answer = client.chat.completions.create(**asked)
        message, usage = answer.choices[0].message, answer.usage
        made = message.tool_calls or []
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in made]
        assert answer.choices[0].finish_reason == ("tool_calls" if calls else "stop")
        cached = usage.prompt_tokens_details.cached_tokens
        yield Turn(
            message.reasoning_content, message.content or "", calls, usage.prompt_tokens, cached
        )
        if not calls:
            return
        messages.append(message)
        for call, (_, arguments) in zip(made, calls, strict=True):
            result = RESULTS[arguments["name"]]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def responses(client, streams):
    items = [{"role": "user", "content": QUESTION}]
    while True:
        asked = {"model": "agent", "input": items, "tools": RESPONSES_TOOLS}
        if streams:
            with client.responses.stream(**asked) as stream:
                deltas = [e.delta for e in stream if e.type == "response.output_text.delta"]
                answer = stream.get_final_response()
            assert "".join(deltas) == answer.output_text
        else:
            answer = client.responses.create(**asked)
        made, usage = [item for item in answer.output if item.type == "function_call"], answer.usage
        calls = [(call.name, json.loads(call.arguments)) for call in made]
        assert answer.status == "completed"
        reasoning, cached = (
            answer.output[0].content[0].text,
            usage.input_tokens_details.cached_tokens,
        )
        yield Turn(reasoning, answer.output_text, calls, usage.input_tokens, cached)
        if not calls:
            return
        items += answer.output
        for call, (_, arguments) in zip(made, calls, strict=True):
            result = RESULTS[arguments["name"]]
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )


def messages(client, streams, **options):
    history = [{"role": "user", "content": QUESTION}]
    while True:
        asked = {"model": "agent", "messages": history, "tools": ANTHROPIC_TOOLS, **options}
        if streams:
            with client.messages.stream(**asked, max_tokens=500) as stream:
                answer = stream.get_final_message()
        else:
            answer = client.messages.create(**asked, max_tokens=500)
        made, usage = [block for block in answer.content if block.type == "tool_use"], answer.usage
        assert answer.stop_reason == ("tool_use" if made else "end_turn")
        text = "".join(block.text for block in answer.content if block.type == "text")
        calls, cached = [(call.name, call.input) for call in made], usage.cache_read_input_tokens
        assert client.messages.count_tokens(**asked).input_tokens == usage.input_tokens + cached
        yield Turn(answer.content[0].thinking, text, calls, usage.input_tokens + cached, cached)
        if not made:
            return
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": RESULTS[call.input["name"]]}
            for call in made
        ]
        history += [
            {"role": "assistant", "content": answer.content},
            {"role": "user", "content": results},
        ]
