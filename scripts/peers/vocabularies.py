"""Holds our tokenizers to llama.cpp's, and our chat templates to transformers'.

    python -m scripts.peers.vocabularies LLAMA_CPP/models [--llama PREFIX]

The folder is in llama.cpp's source. It has real vocabularies with the ids that they must give, and
real chat templates. PREFIX is where llama.cpp is installed, with include/ and lib/; with it, random
texts and the end tokens are compared with the library's too, for every pre-tokenizer.
"""

import argparse
import ctypes
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import gguf
from tokenizers.pre_tokenizers import ByteLevel
from transformers.utils.chat_template_utils import render_jinja_template

import lapilli as lp
from lapilli.generate.text import Tokenizer, from_gguf
from lapilli.generate.text.chat import ChatTemplate
from lapilli.generate.text.conversation import Conversation
from lapilli.generate.text.gguf_models import PRE_TOKENIZERS
from lapilli.generate.text.guard import ControlGuard
from lapilli.generate.text.vocabulary import any_of
from lapilli.io.gguf import read_header

# The layout of the parameters changes between releases, so C fills them in.
OPENER = """
#include <llama.h>
static void quiet(enum ggml_log_level level, const char *text, void *data) {}
struct llama_model *open_vocabulary(const char *path) {
    struct llama_model_params parameters = llama_model_default_params();
    parameters.vocab_only = true;
    llama_log_set(quiet, 0);
    return llama_model_load_from_file(path, parameters);
}
"""
WORDS = r"""
the The HTTPServer camelCase I'LL don't we've 'S x_y 7 42 2024 3.14159 1,000,000
naïve ÉCOLE éÉ Größe Привет Ελλάδα աբԱ ქართ 日本語 テキスト 한국어 ٣٤٥ مرحبا नमस्ते ไทย
! ?! ... ( ) [] {} <b> / // \ ` ~ $ + = | # @ - — … 。 ， “ ² ½ € 🌋 👩‍👧
"""  # noqa: RUF001
FRAGMENTS = [
    *WORDS.split(),
    *[" "] * 24,
    *["  ", "   ", " " * 17, " " * 35, "\t", "\n", "\n\n", "\r\n", " \n ", "\n" * 33, "\x0b"],
    *["\xa0", "\u3000", "\u2009", "\x85", "e\u0301", "\u2581", "\u200b", "\ufdd0", "\x1c"],
]
TEXTS_PER_VOCABULARY = 300
USER = {"role": "user", "content": ' Is <b>lava</b> "hot"? [é]\n'}
ANSWERS = [{"role": "assistant", "content": text} for text in ("Yes.", "<think>Hm.</think>Yes.")]
CONVERSATIONS = [
    [USER],
    [{"role": "system", "content": "Be brief."}, USER],
    *([USER, answer, USER] for answer in ANSWERS),
]


class LlamaCpp:
    def __init__(self, prefix: Path, scratch: Path) -> None:
        (scratch / "opener.c").write_text(OPENER)
        places = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
        command = ["cc", "-shared", "-fPIC", "opener.c", *places, "-lllama", "-o", "opener.so"]
        subprocess.run(command, cwd=scratch, check=True)
        self._library = ctypes.CDLL(str(scratch / "opener.so"))
        self._library.open_vocabulary.restype = ctypes.c_void_p
        self._library.llama_model_get_vocab.restype = ctypes.c_void_p
        self._library.llama_vocab_is_eog.restype = ctypes.c_bool
        self._model = self._vocabulary = ctypes.c_void_p()

    def open(self, path: Path) -> bool:
        if self._model:
            self._library.llama_model_free(self._model)
        self._model = ctypes.c_void_p(self._library.open_vocabulary(bytes(path)))
        if self._model:
            self._vocabulary = ctypes.c_void_p(self._library.llama_model_get_vocab(self._model))
        return bool(self._model)

    def encode(self, text: str) -> list[int]:
        data = text.encode()
        ids = (ctypes.c_int32 * (3 * len(data) + 8))()
        count = self._library.llama_tokenize(self._vocabulary, data, len(data), ids, len(ids), 1, 1)
        return ids[:count]

    def end_tokens(self) -> set[int]:
        size = self._library.llama_vocab_n_tokens(self._vocabulary)
        return {i for i in range(size) if self._library.llama_vocab_is_eog(self._vocabulary, i)}


def load(path: Path) -> Tokenizer:
    with path.open("rb") as file:
        return from_gguf(path.name, read_header(path, file).metadata)[0]


def recorded_cases(path: Path) -> Iterator[tuple[str, list[int]]]:
    if Path(f"{path}.inp").exists():
        texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
        for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=False):
            yield text, list(map(int, line.split()))


def all_pairs(path: Path, pre_tokenizer: str) -> Path:
    """Write a vocabulary that merges any two bytes, so that each cut between words shows."""
    alphabet = sorted(ByteLevel.alphabet())
    pairs = [(left, right) for left in alphabet for right in alphabet]
    random.Random(0).shuffle(pairs)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    tokens = ["<s>", "</s>", *alphabet, *map("".join, pairs), "the"]
    writer.add_token_list(tokens)
    writer.add_token_types([3, 3] + [1] * (len(tokens) - 2))
    writer.add_token_merges(list(map(" ".join, pairs)))
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def tally(counts: Counter, kind: str, same: bool, detail: str) -> None:
    counts[kind, same] += 1
    if not same:
        print(f"{kind}: {detail:.200}")


def compare(ours: Tokenizer, theirs: LlamaCpp, name: str, counts: Counter) -> None:
    draw = random.Random(0)
    specials = [ours.token_bytes(token).decode() for token in sorted(ours.special_tokens)[:6]]
    for _ in range(TEXTS_PER_VOCABULARY):
        text = "".join(draw.choices(FRAGMENTS + specials, k=draw.randint(1, 12)))
        tally(counts, "random texts", ours.encode(text) == theirs.encode(text), f"{name} {text!a}")
    differing = [ours.token_bytes(token) for token in ours.end_tokens ^ theirs.end_tokens()]
    tally(counts, "sets of end tokens", not differing, f"{name} {differing}")


def compare_vocabularies(models: Path, theirs: LlamaCpp | None, counts: Counter) -> None:
    for path in sorted(models.glob("ggml-vocab-*.gguf")):
        try:
            ours = load(path)
        except lp.UnsupportedError as error:
            print(error)
            continue
        start = ours.encode("")  # the recorded ids have no start token
        for text, ids in recorded_cases(path):
            tally(
                counts, "recorded texts", ours.encode(text) == start + ids, f"{path.name} {text!a}"
            )
        if theirs and theirs.open(path):
            compare(ours, theirs, path.name, counts)


def compare_templates(models: Path, counts: Counter) -> None:
    named = {"bos_token": "<s>", "eos_token": "</s>"}
    for path in sorted(models.glob("templates/*.jinja")):
        source = path.read_text("utf-8")
        for messages in CONVERSATIONS:
            try:
                (expected,), _ = render_jinja_template(
                    [messages], chat_template=source, add_generation_prompt=True, **named
                )
            except Exception:  # a template may refuse a conversation, and then ours must too
                expected = None
            try:
                text = ChatTemplate(path.name, source, named).render(messages, sys.maxsize)
            except lp.LapilliError:
                text = None
            kind = "refused conversations" if expected is None else "rendered conversations"
            tally(counts, kind, text == expected, path.name)
            if expected is not None:
                compare_guarded(ChatTemplate(path.name, source, named), messages, path.name, counts)


def compare_guarded(template: ChatTemplate, messages: list, name: str, counts: Counter) -> None:
    """Take each of a template's tags in bars for a control token, and put them all in a message."""
    controls = {"<s>", "</s>", *re.findall(r"<[|\uff5c][^<>\s'\"]+[|\uff5c]>", template.source)}
    guard, plain = ControlGuard(controls), template.render(messages, sys.maxsize)

    def guarded(messages: list) -> str:
        conversation = Conversation(messages, [], {})
        return guard.render(lambda each: template.render(each.messages, sys.maxsize), conversation)

    tally(counts, "guarded conversations", guarded(messages) == plain, name)
    forged = [*messages[:-1], {"role": "user", "content": " ".join(sorted(controls))}]
    written, expected = (re.findall(any_of(controls), text) for text in (guarded(forged), plain))
    tally(counts, "conversations with control tokens in a message", written == expected, name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", type=Path, help="the folder `models` in llama.cpp's source")
    parser.add_argument("--llama", type=Path, metavar="PREFIX", help="where it is installed")
    arguments, counts = parser.parse_args(), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        theirs = arguments.llama and LlamaCpp(arguments.llama.resolve(), Path(scratch))
        compare_vocabularies(arguments.models, theirs, counts)
        for name in PRE_TOKENIZERS if theirs else ():
            path = all_pairs(Path(scratch, "pairs.gguf"), name)
            if theirs.open(path):
                compare(load(path), theirs, name, counts)
            else:
                print(f"this llama.cpp lacks the pre-tokenizer {name}")
    compare_templates(arguments.models, counts)
    for kind in dict.fromkeys(kind for kind, _ in counts):
        print(f"{counts[kind, True]} of {counts[kind, True] + counts[kind, False]} {kind} agree")


if __name__ == "__main__":
    main()
