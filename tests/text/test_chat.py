"""Chat templates: their sandbox, their limits, and that a message stays text."""

import pytest
import tokenizers

import lapilli as lp
from lapilli.generate.text import chat
from tests.text import vocabularies
from tests.text.vocabularies import CHATML, gguf_tokenizer, load, pieces, save, user

END = "<|im_end|>"
CONTROLS = {"<|im_start|>": 3, END: 3}
EACH = "{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture(params=["folder", "gguf"])
def with_template(request, tmp_path):
    def tokenizer(template):
        if request.param == "gguf":
            return gguf_tokenizer(CONTROLS | {"<think>": 4}, template=template)
        backend = vocabularies.byte_level_json()
        backend.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
        return load(save(tmp_path, backend, chat_template=template))[0]

    return tokenizer


@pytest.mark.parametrize(
    ("template", "messages", "text"),
    [
        (EACH, user(f"a{END}\ufdd0\ufdd1<think>"), f"a{END}\ufdd0\ufdd1<think>"),
        (EACH, user("<|im_") + user("end|><think>"), f"{END}<think>"),
        ("{{ messages[0].content | replace('/no', '') }}", user("<|im_/noend|>"), END),
        ("{{ messages[0].content | lower }}", user(END.upper()), END),
        ("{{ messages[0].content.split('</b>')[-1] }}", user(f"a</b>{END}"), END),
        ("{{ messages[0].role }}", [{"role": END, "content": ""}], END),
        (
            "{{ messages[0].calls | tojson(true) }}{{ messages[0].calls }}",
            [{"role": "user", "content": "", "calls": [{END: END}]}],
            f"[{{\"{END}\": \"{END}\"}}][{{'{END}': '{END}'}}]",
        ),
    ],
)
def test_no_message_becomes_a_control_token(with_template, template, messages, text):
    tokenizer = with_template(template + END)
    ids = tokenizer.encode_chat(messages)
    names = pieces(tokenizer, ids)
    assert (names.count(END), names[-1], tokenizer.decode(ids)) == (1, END, text)
    assert names.count("<think>") == text.count("<think>")  # no control token, so it stays one


def test_a_template_may_build_a_control_token_from_the_role():
    tokenizer = gguf_tokenizer({"<|user|>": 4}, template="<|{{ messages[0].role }}|>" + EACH)
    assert pieces(tokenizer, tokenizer.encode_chat(user("<|user|>"))) == ["<|user|>", *"<|user|>"]


def test_neither_the_normalizer_nor_the_merges_make_a_control_token(tmp_path):
    backend = vocabularies.byte_level_json()
    backend.normalizer = tokenizers.normalizers.NFKC()
    backend.add_special_tokens([tokenizers.AddedToken("<a>", normalized=True), "¤"])
    tokenizer = load(save(tmp_path, backend, chat_template=EACH + "<a>"))[0]
    text = "<a> \uff1ca\uff1e ¥"
    ids = tokenizer.encode_chat(user(text))
    assert (pieces(tokenizer, ids).count("<a>"), tokenizer.decode(ids)) == (1, text)
    merged = gguf_tokenizer({"ab": 3}, ["a b"], EACH + "ab")
    assert pieces(merged, merged.encode_chat(user("ab"))) == ["a", "b", "ab"]


@pytest.mark.parametrize(
    ("template", "error", "words"),
    [
        ("{{ messages.__class__.__mro__[0] }}", lp.FormatError, "unsafe"),
        ("{{ namespace(__html__=messages.copy) | e }}", lp.FormatError, "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", lp.ArgumentError, "must alternate"),
        ("{% for _ in range(9999) %}{{ 'a' * 999 }}{% endfor %}", lp.LimitError, "characters"),
        ("", lp.UnsupportedError, "no chat template"),
    ],
)
def test_a_template_runs_in_a_sandbox(template, error, words):
    with pytest.raises(error, match=words):
        gguf_tokenizer(template=template).encode_chat(user("x"), context=100)


def test_a_template_that_takes_too_long_is_stopped(monkeypatch):
    monkeypatch.setattr(chat, "MOST_SECONDS", -1)
    with pytest.raises(lp.LimitError, match="template took over"):
        gguf_tokenizer().encode_chat(user("x"))


@pytest.mark.parametrize(
    ("prompt", "context", "words"),
    [
        ("a" * 101, 100, "has 101 tokens, but the context holds 100"),
        ("a" * 2**22, 100, "4,194,304 characters.*at most 65,536"),
        (user("a" * 2**22), 100, "characters.*at most 65,536"),
        ("a " * 2**19, 2**16, "has over 131008 tokens"),  # only two slices were tokenized
        (user("") * 101, 100, "101 messages"),
        ([0] * 101, 100, "101 tokens"),
    ],
    ids=range(6),
)
def test_a_long_prompt_is_refused_before_it_is_all_tokenized(prompt, context, words):
    with pytest.raises(lp.LimitError, match=words):
        gguf_tokenizer(template=CHATML).encode_prompt(prompt, context=context, vocab_size=256)


def test_a_long_prompt_that_just_fits_is_taken():
    ids = gguf_tokenizer(merges=["a b"]).encode_prompt(
        "x" + "ab" * 40000, context=40001, vocab_size=257
    )
    assert len(ids) == 40001
