"""Small vocabularies in each form that a model's files have."""

import functools
import io
import json

import numpy as np
import sentencepiece
import tokenizers

from lapilli.generate.text import from_folder, from_gguf
from lapilli.io.config import Config, read_json
from lapilli.models.registry import decoder_for_transformers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
TEXTS = [
    "",
    " the lava's  hot, and it's 3.14159\t\tor\n\n 1,000,000?!  ",
    "Größe, naïve cafe\u0301; Привет, мир! 日本語 नमस्ते 🌋 \ufdd0\ufdd1\ufdd0\ufdd2",
    "<s>the</s> lava <unk><bos> <|endoftext|>the <|im_start|> <extra> the<extra>lava <sep> <tag>",
]
_CORPUS = [
    *TEXTS[1:3],
    "the lava is hot and the ash is not; it's 3.14159 or 1,000,000 degrees",
    "that volcano there throws the hottest lava that they have seen   this year",
] * 3


@functools.cache
def sentencepiece_model():
    saved = io.BytesIO()
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    options |= {"remove_extra_whitespaces": False, "vocab_size": 380, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS), model_writer=saved, user_defined_symbols="<tag>", **options
    )
    return saved.getvalue()


def sentencepiece_json():
    """As Llama 2's tokenizer.json, whose normalizer puts a space before each part of a text."""
    model = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
    vocab = {model.id_to_piece(token): token for token in range(len(model))}
    pairs = [(piece[:cut], piece[cut:]) for piece in vocab for cut in range(1, len(piece))]
    merges = [pair for pair in pairs if vocab.keys() >= set(pair)]
    bpe = tokenizers.models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True)
    backend, steps, decoders = (
        tokenizers.Tokenizer(bpe),
        tokenizers.normalizers,
        tokenizers.decoders,
    )
    backend.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.add_special_tokens(["<unk>", "<s>", "</s>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    return backend


def byte_level_json():
    """Its merges cross words, so that the pre-tokenizer shows in the ids."""
    backend, steps = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers
    backend.pre_tokenizer = steps.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=steps.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(_CORPUS, trainer)
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return backend


def save(folder, backend=None, model_type="llama", files=(), **settings):
    """`settings` are those of tokenizer_config.json, and `files` any others by their names."""
    if backend is not None:
        backend.save(str(folder / "tokenizer.json"))
    usual = {"config.json": {"model_type": model_type}, "tokenizer_config.json": settings}
    for name, contents in (usual | dict(files)).items():
        data = contents if isinstance(contents, bytes) else json.dumps(contents).encode()
        (folder / name).write_bytes(data)
    return folder


def load(folder):
    """The tokenizer and the generation settings."""
    config = Config(read_json(folder / "config.json"), "config.json")
    rule = decoder_for_transformers(config).tokenizer_rule(config.get("model_type", str))
    return from_folder("m", lambda name: folder / name if (folder / name).exists() else None, rule)


def gguf_metadata(extra=(), merges=(), template=CHATML, **keys):
    """A token for each byte, and then `extra`, which maps more tokens to their types."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    types = dict.fromkeys(alphabet, 1) | {merge.replace(" ", ""): 1 for merge in merges}
    types |= dict(extra)
    values = {"model": "gpt2", "pre": "qwen2", "tokens": list(types), "merges": list(merges)}
    values["token_type"] = np.array(list(types.values()))
    for key, value in keys.items():
        values[key] = list(types).index(value) if key.endswith("_token_id") else value
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    return metadata | {"tokenizer.chat_template": template}


def gguf_tokenizer(*arguments, **keys):
    return from_gguf("m", gguf_metadata(*arguments, **keys))[0]


def pieces(tokenizer, ids):
    return [tokenizer.token_bytes(token).decode(errors="replace") for token in ids]


def user(text):
    return [{"role": "user", "content": text}]
