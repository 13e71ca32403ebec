"""A folder's tokenizer, held to `AutoTokenizer`."""

import json

import pytest
import tokenizers
import transformers

import lapilli as lp
from lapilli.generate.text.tokenizer_classes import class_name
from lapilli.io.config import Config
from lapilli.models import registry
from tests.text import vocabularies
from tests.text.vocabularies import CHATML, TEXTS, load, pieces, save, user

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}"
    "{{ sep_token }}{{ image_token }} {% endfor %}"
)
NAMED = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"}}
LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}
EXTRA = {"content": "<extra>", "special": False, "normalized": False, "lstrip": True}


def assert_equals_auto_tokenizer(folder):
    ours, theirs = load(folder)[0], transformers.AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        ids = theirs(text).input_ids
        assert ours.encode(text) == ids, text
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    messages = [*user(TEXTS[1]), {"role": "assistant", "content": TEXTS[2]}, *user("a <extra> b")]
    if "<extra>" in theirs.all_special_tokens:
        messages.pop()  # it stays text here, and not in transformers
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert ours.encode_chat(messages) == expected


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", NAMED),
        ("llama", LLAMA),
        ("llama", LLAMA | {"legacy": True}),
        ("llama", LLAMA | {"legacy": False, "add_prefix_space": False}),
        ("llama", LLAMA | {"add_bos_token": False, "add_eos_token": True}),
        ("llama", LLAMA | {"sep_token": "<sep>", "image_token": "<tag>", "bos_token": None}),
        ("llama", LLAMA | {"added_tokens_decoder": {"380": EXTRA}}),
        ("llama", NAMED | {"added_tokens_decoder": {"380": EXTRA}}),
        ("llama", NAMED | {"additional_special_tokens": ["<sep>"], "split_special_tokens": True}),
        ("llama", NAMED | {"extra_special_tokens": {"image_token": "<sep>"}}),
        ("llama", {"tokenizer_class": "CodeLlamaTokenizer"}),
        ("mistral", LLAMA | NAMED | {"legacy": False}),
        ("phi3", LLAMA | NAMED),
        ("gemma3_text", {}),
    ],
)
def test_a_sentencepiece_vocabulary(tmp_path, model_type, settings):
    backend = vocabularies.sentencepiece_json()
    save(tmp_path, backend, model_type, chat_template=TEMPLATE, **settings)
    assert_equals_auto_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", LLAMA),
        ("llama", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
        ("llama", {"tokenizer_class": "GPTNeoXTokenizer"}),
        ("llama", {"bos_token": "<|endoftext|>", "add_bos_token": True}),
        ("qwen2", LLAMA),
        (
            "qwen2",
            {"added_tokens_decoder": {"400": EXTRA}, "additional_special_tokens": ["<extra>"]},
        ),
        ("qwen3", {}),
        ("qwen3", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("qwen3_5", {"tokenizer_class": "Qwen2Tokenizer"}),
    ],
)
def test_a_byte_level_vocabulary(tmp_path, model_type, settings):
    save(tmp_path, vocabularies.byte_level_json(), model_type, chat_template=CHATML, **settings)
    assert_equals_auto_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", LLAMA | {"add_bos_token": True}),
        ("gemma3_text", {"add_eos_token": True}),
        ("mistral", LLAMA | {"add_bos_token": True}),
        ("mistral", LLAMA | {"legacy": False, "added_tokens_decoder": {"380": EXTRA}}),
    ],
)
def test_tokenizer_model_serves_without_tokenizer_json(tmp_path, model_type, settings):
    files = {"tokenizer.model": vocabularies.sentencepiece_model()}
    save(tmp_path, None, model_type, files, chat_template=TEMPLATE, **settings)
    assert_equals_auto_tokenizer(tmp_path)


@pytest.mark.thorough
@pytest.mark.parametrize("declared", [None, "GPT2Tokenizer"])
def test_each_family_gets_the_tokenizer_class_that_transformers_gives_it(tmp_path, declared):
    backend, settings = vocabularies.byte_level_json(), {"tokenizer_class": declared}
    for family in registry._DECODERS:
        for model_type in family.model_types:
            save(tmp_path, backend, model_type, **settings)
            rule, no_config = family.tokenizer_rule(model_type), Config({}, "config.json")
            ours = class_name(Config(settings, "settings"), no_config, rule, is_byte_level=False)
            theirs = type(transformers.AutoTokenizer.from_pretrained(tmp_path)).__name__
            assert (model_type, ours) == (model_type, theirs)


def test_fix_mistral_regex(tmp_path):
    backend, steps = vocabularies.byte_level_json(), tokenizers.pre_tokenizers
    backend.pre_tokenizer = steps.Sequence([steps.Split("\n", "isolated"), backend.pre_tokenizer])
    saved = json.loads(backend.to_str())  # transformers looks only at large vocabularies
    saved["model"]["vocab"] |= {token["content"]: token["id"] for token in saved["added_tokens"]}
    saved["model"]["vocab"] |= {f"unused{token}": token for token in range(403, 100001)}
    files = {"tokenizer.json": saved}
    save(tmp_path, None, "mistral", files, chat_template=CHATML, fix_mistral_regex=True)
    assert_equals_auto_tokenizer(tmp_path)


def test_the_older_files(tmp_path):
    vocabularies.byte_level_json().model.save(str(tmp_path))  # vocab.json and merges.txt
    names = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<extra>"]
    files = {
        "added_tokens.json": {name: 400 + place for place, name in enumerate(names)},
        "special_tokens_map.json": {
            "eos_token": {"content": "<|im_end|>"},
            "sep_token": "<sep>",
            "additional_special_tokens": ["<|im_start|>"],
        },
        "chat_template.jinja": (CHATML + "{{ sep_token }}").encode(),
    }
    assert_equals_auto_tokenizer(save(tmp_path, None, "qwen2", files, chat_template="outranked"))


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{% generation %} {{ m.content }}{% endgeneration %}{% endfor %}",
        "{% if tools is not none or documents is not none %}tools{% else %}none{% endif %}",
        "{{ messages | tojson(false, 2) }}{{ messages | tojson(true, sort_keys=true) }}",
        "{% for m in messages %}\n  {{ m }}\n  {% break %}{% endfor %}",
        "{{ strftime_now('%Y') }}",
        [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}],
    ],
)
def test_templates_give_transformers_text(tmp_path, template):
    save(tmp_path, vocabularies.byte_level_json(), chat_template=template)
    assert_equals_auto_tokenizer(tmp_path)


def test_it_ends_at_the_configs_token_the_tokenizers_and_those_known_by_name(tmp_path):
    backend = vocabularies.byte_level_json()
    backend.add_special_tokens(["<mine>"])
    backend.add_tokens(["</s>"])  # as in Gemma, where it is the HTML tag
    files = {"generation_config.json": {"eos_token_id": backend.token_to_id("!")}}
    tokenizer, _ = load(save(tmp_path, backend, files=files, eos_token="<mine>"))
    ends = pieces(tokenizer, sorted(tokenizer.end_tokens))
    assert ends == ["!", "<|endoftext|>", "<|im_end|>", "<mine>"]


@pytest.mark.parametrize(
    ("files", "error", "words"),
    [
        ({"tokenizer_config.json": {"tokenizer_class": "T5Tokenizer"}}, lp.UnsupportedError, "T5"),
        ({"tokenizer_config.json": {"eos_token": {"a": 1}}}, lp.FormatError, "expected a token"),
        ({"tokenizer.json": {"model": {}}}, lp.FormatError, "not a tokenizer"),
        ({"tokenizer.json": b"{"}, lp.FormatError, "not JSON"),
        ({"chat_template.jinja": b"\xff\xfe"}, lp.FormatError, "UTF-8"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, files, error, words):
    with pytest.raises(error, match=words):
        load(save(tmp_path, vocabularies.byte_level_json(), files=files))
