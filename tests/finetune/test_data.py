"""From lines to tokens: the forms of a line, what is learnt, and the errors."""

import gzip
import json

import numpy as np
import pandas as pd
import pyarrow
import pytest

import lapilli as lp
from lapilli.finetune.batches import IGNORED, Batcher, batch_indices
from lapilli.finetune.examples import Encoder, Example, tokenize_data
from lapilli.models.loading import open_decoder
from tests.models import decoders, scripted
from tests.text import answers

QUESTION, ANSWER = {"role": "user", "content": "Hi?"}, {"role": "assistant", "content": "Yes."}
NO = ANSWER | {"content": "No."}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOOL = {"name": "f", "description": "F.", "parameters": {"type": "object", "properties": {}}}


@pytest.fixture(scope="module")
def chatml():
    return answers.tokenizer("hermes", source=CHATML)


def lines_of(tokenizer, data, max_length=4000, truncates=False):
    encoder = Encoder(tokenizer, answers.VOCAB_SIZE)
    return tokenize_data(data, None, encoder, max_length, truncates=truncates)


def marked(tokenizer, data, **options):
    """Each example's text, with « and » round what is learnt."""
    texts = []
    for line in lines_of(tokenizer, data, **options):
        for tokens, is_learnt in line.examples:
            pieces = [tokenizer.token_bytes(token) for token in tokens.tolist()]
            for index in np.flatnonzero(is_learnt):
                pieces[index] = "«".encode() + pieces[index] + "»".encode()
            texts.append(b"".join(pieces).replace("»«".encode(), b"").decode())
    return texts


def turn(role, text):
    shown = f"«{text}<|im_end|>»" if role == "assistant" else f"{text}<|im_end|>"
    return f"<|im_start|>{role}\n{shown}\n"


@pytest.mark.parametrize(
    "line",
    [
        {"messages": [QUESTION, ANSWER], "prompt": "Hi?", "id": 7, "text": None},
        {"messages": json.dumps([QUESTION, ANSWER | {"tool_calls": None}])},
        {"messages": [QUESTION, ANSWER, QUESTION]},
        {"messages": [QUESTION | {"content": [{"type": "text", "text": "Hi?"}]}, ANSWER]},
        {"prompt": [QUESTION], "completion": [ANSWER]},
        {"prompt": [QUESTION], "completion": "Yes."},
        {"conversations": [{"from": "human", "value": "Hi?"}, {"from": "gpt", "value": "Yes."}]},
        {"instruction": "Hi?", "input": "", "output": "Yes."},
        {"instruction": "Hi?", "output": "Yes.", "text": "### Task: Hi?\n### Response: Yes."},
        {"prompt": [QUESTION], "completion": [ANSWER], "label": True, "system": ""},
        {"messages": [QUESTION, ANSWER], "completion": "Yes."},
        {"messages": [{"Role": "user", "Content": "Hi?"}, ANSWER | {"masked": None}]},
    ],
)
@pytest.mark.filterwarnings("ignore:these keys")
def test_each_form_of_a_conversation_gives_the_same_tokens(chatml, line):
    assert marked(chatml, [line]) == [turn("user", "Hi?") + turn("assistant", "Yes.")[:-1]]


def test_a_lines_system_and_alpacas_input_reach_the_conversation(chatml):
    system, question = {"role": "system", "content": "S"}, QUESTION | {"content": "Hi?\n\nYou."}
    data = [
        {"system": "S", "conversations": [question, ANSWER]},
        {"system": "S", "messages": [system, question, ANSWER]},
        {"System": "S", "instruction": "Hi?", "input": "You.", "output": "Yes."},
    ]
    expected = turn("system", "S") + turn("user", "Hi?\n\nYou.") + turn("assistant", "Yes.")[:-1]
    assert marked(chatml, data) == [expected] * 3


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ({"text": "2+2=", "completion": "2"}, "read by 'text', which would drop 'completion'"),
        ({"prompt": "Q", "text": "A"}, "drop 'prompt'"),
        ({"prompt": "Q", "completion": None, "text": "Q"}, "drop 'prompt'"),
        ({"text": "A fine film.", "label": "positive"}, "drop 'label'"),
        ({"prompt": "Q", "completion": "A", "label": False}, "'label' is false"),
        ({"prompt": "Q", "completion": "A", "label": 0}, "drop 'label'"),
        ({"prompt": "Q", "input": "A", "completion": "A"}, "drop 'input'"),
        ({"prompt": "Q", "completion": "A", "system": "S", "tools": [TOOL]}, "'system', 'tools'"),
        ({"instruction": "Q", "output": "A", "history": [["q", "a"]]}, "drop 'history'"),
        ({"instruction": "Q", "output": "A", "text": "other"}, "drop 'text'"),
        ({"messages": [QUESTION, ANSWER], "response": "No."}, "drop 'response'"),
        ({"messages": [QUESTION, ANSWER, QUESTION], "completion": "Yes."}, "drop 'completion'"),
        ({"messages": [QUESTION, ANSWER, QUESTION], "text": "Hi? Yes. Hi? No."}, "drop 'text'"),
        ({"messages": [QUESTION, ANSWER, QUESTION, NO], "output": "Yes."}, "drop 'output'"),
        ({"messages": [QUESTION, ANSWER | {"masked": True}]}, "has 'masked': True"),
        ({"messages": [QUESTION, ANSWER | {"trainable": "False"}]}, "has 'trainable'"),
        ({"messages": [QUESTION, ANSWER | {"loss_scale": 0.5}]}, "has 'loss_scale'"),
        ({"messages": [QUESTION, ANSWER | {"spans": [{"train": False}]}]}, "has 'spans'"),
        ({"messages": [ANSWER | {"content": [{"text": "a", "mask": 1}]}]}, "has 'mask'"),
        ({"messages": [QUESTION, ANSWER | {"Weight": 0}]}, "nothing to learn"),
        ({"messages": [QUESTION, ANSWER | {"function_call": TOOL}]}, "has 'function_call'"),
        ({"system": "S", "messages": [{"role": "system", "content": "T"}]}, "'system' differs"),
        ({"text": "a", "Text": "b"}, "'text' comes twice"),
    ],
)
def test_a_key_that_changes_a_lines_meaning_is_never_dropped(chatml, line, words):
    with pytest.raises(lp.FormatError, match=rf"data\[0\]: .*{words}"):
        lines_of(chatml, [line])


def test_ignored_keys_and_dropped_reasoning_are_each_told_once(chatml):
    data = [{"text": "a", "id": 1}, {"text": "b", "id": 2, "date": "2020-01-01"}]
    data += [{"messages": [QUESTION | {"turn": 17}, ANSWER | {"reasoning_content": "Hm."}]}] * 2
    data += [{"messages": [QUESTION, ANSWER | {"content": "<think>Hm.</think>Yes."}]}]
    with pytest.warns(UserWarning, match="ignored|drops") as caught:
        lines_of(chatml, data)
    keys, message_keys, reasoning = (str(each.message) for each in caught)
    assert keys.endswith("ignored: 'id', 'date'")
    assert message_keys.endswith("reads them: 'turn'")
    assert "reasoning in 2 of 5 lines" in reasoning
    assert reasoning.endswith("data[2]")


def test_texts_and_completions_end_with_one_end_token(chatml):
    data = [{"text": "Größe"}, {"prompt": "2+2=", "completion": 4}, {"text": "x<|im_end|>"}]
    assert marked(chatml, data) == ["«Größe<|im_end|>»", "2+2=«4<|im_end|>»", "«x<|im_end|>»"]


def test_a_prompt_keeps_its_own_tokens_where_one_would_span_the_join(tmp_path):
    tokenizer, _ = open_decoder(decoders.tiny_decoder(tmp_path)).text_side()
    a, b, ab = (tokenizer.encode(text, framed=False)[0] for text in ("a", "b", "ab"))
    ((_, [example]),) = lines_of(tokenizer, [{"prompt": "a", "completion": "bab"}])
    assert example.tokens.tolist() == [1, a, b, ab, 2]
    assert example.is_learnt.tolist() == [False, False, True, True, True]


def test_each_answer_is_learnt_unless_it_is_in_the_prompt_or_has_no_weight(chatml):
    system, later = {"role": "system", "content": "S"}, {"role": "assistant", "content": "\nNo."}
    opening = turn("system", "S") + turn("user", "Hi?")
    rest = turn("user", "Hi?") + turn("assistant", "\nNo.")[:-1]
    both = opening + turn("assistant", "Yes.") + rest
    last = opening + turn("assistant", "Yes.").replace("«", "").replace("»", "") + rest
    data = [
        {"messages": [system, QUESTION, ANSWER, QUESTION, later]},
        {"messages": [system, QUESTION, ANSWER | {"weight": 0}, QUESTION, later]},
        {"prompt": [system, QUESTION, ANSWER, QUESTION], "completion": [later]},
    ]
    assert marked(chatml, data) == [both, last, last]


@pytest.mark.parametrize("form", scripted.FAMILIES)
def test_under_real_templates_answers_follow_generations_prompts_and_parse_back(form):
    tokenizer = answers.tokenizer(form, scripted.FAMILIES[form].template)
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        QUESTION,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abcdefghi", "content": "Result."},
        ANSWER,
        {"role": "user", "content": "Sure?"},
        {"role": "assistant", "content": "Quite."},
    ]
    tools = [{"type": "function", "function": TOOL}]
    (line,) = lines_of(tokenizer, [{"messages": messages, "tools": tools}], max_length=8000)
    learnt = []
    for tokens, is_learnt in line.examples:
        edges = np.flatnonzero(np.diff(is_learnt, prepend=False, append=False)).reshape(-1, 2)
        learnt += [(tokens[:start].tolist(), tokens[start:end].tolist()) for start, end in edges]
    expected = [("", [("f", {})]), ("Yes.", []), ("Quite.", [])]
    for index, (before, answer), wanted in zip((1, 3, 5), learnt, expected, strict=True):
        prompt = answers.build(tokenizer, messages[:index], tools=tools)
        assert before == prompt.ids
        assert [token in tokenizer.end_tokens for token in answer].index(True) == len(answer) - 1
        pieces = [tokenizer.token_bytes(token).decode() for token in answer[:-1]]
        parsed = answers.parse_pieces(prompt.answer_format, pieces)
        assert (parsed.text, parsed.calls) == wanted


@pytest.mark.filterwarnings("error:the model's chat template drops")
def test_reasoning_that_a_template_opens_and_drops_is_learnt():
    source = CHATML.replace("assistant\n", "assistant\n<think>\n")
    source = source.replace("m.content", "m.content.split('</think>')[-1]")
    data = [
        {"messages": [QUESTION, ANSWER | {"content": "<think>Hm.</think>Yes."}]},
        {"messages": [QUESTION, ANSWER | {"reasoning_content": "Hm."}]},
    ]
    for text in marked(answers.tokenizer("hermes", source=source), data):
        assert text.endswith("<think>\n«Hm.\n</think>\n\nYes.<|im_end|>»")


@pytest.mark.filterwarnings("ignore:these keys")
def test_a_file_as_windows_saves_it_gives_the_clean_files_tokens(chatml, tmp_path):
    data = [{"text": "naïve\u2028café"}, {"Prompt": "a", "Completion": "b", "source": "x"}]
    text = "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in data) + "\r\n\r\n"
    expected = ["«naïve\u2028café<|im_end|>»", "a«b<|im_end|>»"]
    for content in (text.encode("utf-8-sig"), text.encode("utf-16"), json.dumps(data).encode()):
        (tmp_path / "data.jsonl").write_bytes(content)
        assert marked(chatml, tmp_path / "data.jsonl") == expected


@pytest.mark.filterwarnings("error")
def test_pandas_tables_and_records_give_the_clean_lines_tokens(chatml, tmp_path):
    data = [{"instruction": "Add", "input": "1+1", "output": "2"}, {"messages": [QUESTION, ANSWER]}]
    table = pd.DataFrame(data)
    with_arrays = pyarrow.Table.from_pandas(table).to_pandas().to_dict("records")
    assert isinstance(with_arrays[1]["messages"], np.ndarray)
    (tmp_path / "nan.jsonl").write_text(json.dumps(table.to_dict("records")))
    for form in (table, with_arrays, tmp_path / "nan.jsonl"):
        assert marked(chatml, form) == marked(chatml, data)
    with pytest.raises(lp.DTypeError, match=r"a dict for each example.* not this Table"):
        lines_of(chatml, pyarrow.Table.from_pandas(table))


def test_a_table_in_another_form_is_refused_with_a_way_to_save_it(chatml, tmp_path):
    table, path = pd.DataFrame({"prompt": ["a", "b"], "completion": ["c", "d"]}), tmp_path / "data"
    forms = [table.to_json(orient=o).encode() for o in ("columns", "index", "split", "table")]
    for content in (*forms, table.to_parquet(), b"PK\x03\x04"):
        path.write_bytes(content)
        with pytest.raises(lp.FormatError, match=r'save it as JSON lines.*"records", lines=True'):
            lines_of(chatml, path)
    path.write_bytes(gzip.compress(b"{}"))
    with pytest.raises(lp.FormatError, match="unpack it"):
        lines_of(chatml, path)


def calling(arguments, properties=None, name="f", **schema):
    """A line with one call. It has no tools unless their `properties` are given."""
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    line = {"messages": [QUESTION, {"role": "assistant", "tool_calls": [call]}]}
    if properties is not None:
        parameters = {"type": "object", "properties": properties, **schema}
        line["tools"] = [{"type": "function", "function": {"name": name, "parameters": parameters}}]
    return line


def padded(data):
    return pyarrow.array(data).to_pylist()


@pytest.fixture(scope="module")
def hermes():
    return answers.tokenizer("hermes", scripted.FAMILIES["hermes"].template)


TEXT, NULLABLE = {"type": "string"}, {"type": "string", "nullable": True}
ITEMS = {"type": "array", "items": {"type": "object", "properties": {"n": {"type": "integer"}}}}
CALLS = [
    calling({"city": "Rome"}, {"city": TEXT, "zone": TEXT}),
    calling({"zone": "CET"}, {"zone": TEXT | {"enum": ["CET"]}, "default": TEXT}, name="g"),
    calling({"rows": [{"n": 1}, {}]}, {"rows": ITEMS}),
    calling({"note": None}, {"note": NULLABLE | {"default": None}}, required=["note"]),
    calling({}, {}) | {"chat_template_kwargs": {"enable_thinking": False}},
    {"messages": [QUESTION, ANSWER], "chat_template_kwargs": {}},
]


@pytest.mark.filterwarnings("error")
def test_tool_calls_that_a_table_padded_give_the_clean_lines_tokens(hermes):
    expected, rows = marked(hermes, CALLS), padded(CALLS)
    assert '{"note": null}' in expected[3]
    assert '"default": null' in expected[3]
    assert marked(hermes, rows) == expected
    assert marked(hermes, pyarrow.Table.from_pylist(rows).to_pandas()) == expected
    assert marked(hermes, rows[:1]) == expected[:1]
    assert marked(hermes, iter(rows + CALLS)) == expected * 2


@pytest.mark.filterwarnings("error")
def test_nulls_are_kept_in_json_texts_and_in_lines_that_were_not_padded(hermes):
    arguments = [{"city": "Rome", "zone": None}, {"city": None, "zone": "CET"}]
    for data in (map(calling, arguments), padded([calling(json.dumps(a)) for a in arguments])):
        for text, each in zip(marked(hermes, data), arguments, strict=True):
            assert json.dumps(each) in text


@pytest.mark.parametrize(
    ("data", "key"),
    [
        ([calling({"city": "Rome"}), calling({"zone": "CET"})], "zone"),
        ([calling(a, {"zone": NULLABLE}) for a in ({}, {"zone": "CET"})], "zone"),
        ([calling("{}", {"zone": s}) for s in (TEXT, TEXT | {"default": "CET"})], "default"),
    ],
)
def test_a_null_that_may_be_padding_or_meant_is_refused(hermes, data, key):
    assert len(marked(hermes, data)) == len(data)
    with pytest.raises(lp.FormatError, match=rf"data\[0\]: the null of '{key}' .* may be meant"):
        marked(hermes, padded(data))


def test_sharegpts_calls_and_bare_tools_give_the_tokens_of_openais_form(hermes):
    line = calling({"city": "Rome"}, {"city": TEXT})
    call, tool = line["messages"][1]["tool_calls"][0]["function"], line["tools"][0]["function"]
    line["messages"] += [{"role": "tool", "content": "Sun"}, ANSWER]
    turns = {"human": "Hi?", "function_call": json.dumps(call), "observation": "Sun", "gpt": "Yes."}
    conversation = [{"from": role, "value": value} for role, value in turns.items()]
    sharegpt = {"conversations": conversation, "tools": json.dumps([tool])}
    assert marked(hermes, [sharegpt]) == marked(hermes, [line])


def test_bad_lines_are_listed_by_their_numbers(chatml, tmp_path):
    faults = {
        "{'text': 1}": "not JSON",
        '{"text": "a", "text": "b"}': "comes twice",
        '{"question": "a", "answer": "b"}': "but it has 'question', 'answer'",
        '{"prompt": "a", "completion": " "}': "completion is empty",
        '{"text": ["a"]}': "text must be a text",
        json.dumps({"text": "a" * 60}): "it has 61 tokens, which is over max_length=50",
        json.dumps({"messages": [QUESTION]}): "nothing to learn",
        json.dumps({"messages": [QUESTION, ANSWER | {"role": "bot"}]}): "has the role 'bot'",
        json.dumps({"messages": [QUESTION | {"content": [{"type": "image"}]}]}): "type 'image'",
        '{"text": "cut': "not JSON",
    }
    (tmp_path / "data.jsonl").write_text("\n".join(['{"text": "fine"}', "", *faults, "{"]))
    with pytest.raises(lp.FormatError) as error:
        lines_of(chatml, tmp_path / "data.jsonl", max_length=50)
    *reported, last = str(error.value).splitlines()
    assert last == "the lines after that were not checked"
    for number, (message, words) in enumerate(zip(reported, faults.values(), strict=True), 3):
        assert f"data.jsonl, line {number}: " in message
        assert words in message


def test_truncation_cuts_the_end_and_refuses_a_line_that_it_leaves_without_a_target(chatml):
    options = {"max_length": 4, "truncates": True}
    with pytest.warns(UserWarning, match="1 of 1 lines are cut to 4 tokens.* answers lost: 0"):
        assert marked(chatml, [{"prompt": "12", "completion": "345"}], **options) == ["12«34»"]
    data = [{"text": "a"}, {"messages": [QUESTION, ANSWER] * 3}]
    with pytest.warns(UserWarning, match=r"1 of 2 lines .* answers lost: 2; .* data\[1\]"):
        lines_of(chatml, data, max_length=30, truncates=True)
    with pytest.raises(lp.LimitError, match=r"data\[0\]: its first 4 tokens hold nothing"):
        lines_of(chatml, [{"prompt": "1234", "completion": "5"}], **options)


def test_micro_batches_hold_each_target_once_in_few_shapes():
    random = np.random.default_rng(0)
    examples = [
        Example(random.integers(0, 999, n, np.int32), np.arange(n) >= random.integers(1, n))
        for n in random.integers(2, 1000, 200)
    ]
    batcher, shapes = Batcher(examples, 8), set()
    epoch = [batch_indices(200, 8, 3, step) for step in range(25)]
    assert sorted(np.ravel(epoch)) == list(range(200))
    for indices in epoch:
        chosen, pairs = [examples[index] for index in indices], []
        for tokens, rows, targets in batcher.micro_batches(chosen):
            shapes.add((tokens.shape, rows.shape))
            pairs += zip(tokens.ravel()[rows][targets != IGNORED], targets, strict=False)
        expected = [(t[i - 1], t[i]) for t, is_learnt in chosen for i in np.flatnonzero(is_learnt)]
        assert sorted(pairs) == sorted(expected)
    assert len(shapes) <= 5


def test_an_answer_with_reasoning_follows_a_prompt_that_asks_for_it():
    data = [{"messages": [QUESTION, ANSWER | {"reasoning_content": "Hm."}]}]
    (text,) = marked(answers.tokenizer("gemma4"), data)
    assert "<|think|>" in text
    assert text.endswith("<|turn>model\n«<|channel>thought\nHm.\n<channel|>Yes.<turn|>»")
