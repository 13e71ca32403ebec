"""`TextGenerator`: prompts to text, with a model from safetensors or GGUF files."""

import functools
import math
import numbers
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import DTypeLike, NDArray

import lapilli as lp
from lapilli.base.integers import aligned
from lapilli.models.files import ModelFiles
from lapilli.models.generation import from_gguf, from_transformers
from lapilli.models.generation.answer import Answer, Generation
from lapilli.models.generation.batch import Batch
from lapilli.models.generation.checkpoint import QUANTIZED_BITS, Checkpoint, Loader
from lapilli.models.generation.decoder import Decoder
from lapilli.models.generation.memory import choose_context
from lapilli.models.generation.sampling import Sampling, check_number
from lapilli.models.generation.schemas import Guide
from lapilli.models.generation.session import Session
from lapilli.models.progress import progress_bar
from lapilli.models.weights import check_engine, storage_type

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
_BATCH_CAPACITY_STEP = 256  # so that batches of similar lengths share a cache and its programs


class Options(TypedDict, total=False):
    """`generate`'s keywords."""

    max_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str]
    schema: Mapping[str, Any] | str | None


class Stream(Iterator[str]):
    """Pieces of the answer to the ids in `prompt`. `finish_reason` is None until it ends."""

    def __init__(self, answer: Answer, steps: Iterator[list[str]]) -> None:
        self._answer = answer
        self._pieces = (piece for (piece,) in steps if piece)

    def __next__(self) -> str:
        return next(self._pieces)

    @property
    def prompt(self) -> list[int]:
        return self._answer.prompt

    @property
    def tokens(self) -> list[int]:
        return self._answer.tokens

    @property
    def finish_reason(self) -> str | None:
        return self._answer.finish_reason

    def close(self) -> None:
        self._pieces.close()


class TextGenerator:
    """Llama, Mistral, Qwen2, Qwen3, Gemma 3 or Phi-3, with its tokenizer and chat template.

    model = TextGenerator.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    print(model.generate([{"role": "user", "content": "Name three volcanoes."}]).text)
    """

    engine: lp.Engine
    context: int  # the most tokens of a prompt and its answer together

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: str | os.PathLike[str],
        engine: lp.Engine | None = None,
        dtype: DTypeLike | None = None,
        *,
        quantize: str | None = None,
        filename: str | None = None,
        context: int | None = None,
        revision: str | None = None,
    ) -> "TextGenerator":
        """Load a model from the Hugging Face Hub, a folder or a GGUF file.

        The weights keep their types, unless `dtype` or `quantize` ("q4_0" or "q8_0") gives another.
        `filename` picks a GGUF file on the hub or in the folder.
        """
        return cls(*opened(name_or_path, engine, dtype, quantize, filename, context, revision))

    def __init__(
        self, checkpoint: Checkpoint, loader: Loader, context: int | None, rows: int = 0
    ) -> None:
        a, stored = checkpoint.architecture, checkpoint.tensors.values()
        if context is not None and context > a.context:
            raise lp.LimitError(
                f"context is {context}, but {checkpoint.origin} was trained for {a.context} tokens"
            )
        wide = all(loader.type_of(tensor) == "float32" for tensor in stored)
        self.engine, self._cache_type = loader.engine, "float32" if wide else "float16"
        self.context = choose_context(checkpoint.origin, a, loader, self._cache_type, context, rows)
        self._vocabulary = checkpoint.vocabulary()
        with progress_bar("tensors", len(stored), None) as bar:
            loader.on_load = bar.update
            self._decoder = Decoder(loader, a, self.context)
        self._lock = threading.RLock()
        self._alone = Session(self._decoder, 1, self.context, self._cache_type)
        self._batched: Session | None = None

    def tokenize(self, text: str) -> list[int]:
        """A text's ids, after the model's start token if it has one."""
        if not isinstance(text, str):
            raise lp.DTypeError(f"tokenize: expected text, got {type(text).__name__}")
        return self._vocabulary.encode(text)

    def logits(self, tokens: Prompt) -> NDArray[np.float32]:
        """`[len(tokens), vocabulary]`: after each token, the scores of the next."""
        ids = self._ids(tokens)
        with self._lock:
            return self._alone.logits(ids)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Generation:
        """Continue a text, token ids, or a conversation of `{"role", "content"}` messages.

        It makes up to `max_tokens=256`, each the likeliest unless `temperature` is above 0; then
        `top_k`, `top_p` and `min_p` narrow the choice, and a `seed` repeats it. It ends before
        any of the texts in `stop`. With `schema`, the answer is JSON that fits it.
        """
        return self.generate_batch([prompt], **options)[0]

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """`generate`, as pieces of text that come as soon as they are certain."""
        (answer,), sampling = self._answers([prompt], **options)
        return Stream(answer, self._steps([answer], sampling))

    def generate_batch(
        self, prompts: Sequence[Prompt], **options: Unpack[Options]
    ) -> list[Generation]:
        """`generate` for each prompt. All take their steps together, in a cache of their own."""
        if not isinstance(prompts, list | tuple):
            raise lp.DTypeError(f"generate_batch: expected a list, got {type(prompts).__name__}")
        answers, sampling = self._answers(prompts, **options)
        for _ in self._steps(answers, sampling):
            pass
        return [answer.result() for answer in answers]

    @functools.cached_property
    def _guide(self) -> Guide:
        return Guide(self._vocabulary, self._decoder.architecture.vocabulary)

    def _answers(
        self,
        prompts: Sequence[Prompt],
        max_tokens: int = 256,
        stop: str | Sequence[str] = (),
        schema: Any = None,
        **sampling: Any,
    ) -> tuple[list[Answer], Sampling]:
        if unknown := sampling.keys() - Options.__annotations__:
            known = ", ".join(Options.__annotations__)
            raise lp.DTypeError(f"generate: has no argument {min(unknown)}; it takes {known}")
        check_number(max_tokens, "max_tokens", 0, math.inf, whole=True)
        stops = [stop] if isinstance(stop, str) else stop or []
        if not isinstance(stops, list | tuple) or not all(isinstance(s, str) and s for s in stops):
            raise lp.ArgumentError(f"stop must be texts, none of them empty, not {stop!r:.80}")
        answers = []
        for ids in map(self._ids, prompts):
            constraint = None if schema is None else self._guide.constraint(schema)
            most = min(max_tokens, self.context - len(ids))
            answers.append(Answer(self._vocabulary, ids, most, stops, constraint))
        return answers, Sampling(**sampling)

    def _ids(self, prompt: Any) -> list[int]:
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        listed = isinstance(prompt, list | tuple)
        if isinstance(prompt, str):
            ids = self._vocabulary.encode(prompt)
        elif listed and all(isinstance(item, numbers.Integral) for item in prompt):
            ids = list(map(int, prompt))
        elif listed and all(map(_is_message, prompt)):
            ids = self._vocabulary.encode_chat(prompt)
        else:
            raise lp.DTypeError(
                'a prompt is a text, a list of ids, or a list of {"role": text, "content": text}, '
                f"not {prompt!r:.80}"
            )
        size = self._decoder.architecture.vocabulary
        if not ids:
            raise lp.ArgumentError("the prompt has no tokens, and this model has no start token")
        if len(ids) > self.context:
            raise lp.LimitError(
                f"the prompt has {len(ids)} tokens, but the context holds {self.context}"
            )
        if (bad := next((token for token in ids if not 0 <= token < size), None)) is not None:
            raise lp.OutOfRangeError(
                f"the prompt has the token {bad}, but the vocabulary has {size}"
            )
        return ids

    def _steps(self, answers: Sequence[Answer], sampling: Sampling) -> Iterator[list[str]]:
        """For each step, every answer's new text. Another call may use the cache between steps."""
        if all(answer.finish_reason for answer in answers):
            return
        session = self._session(answers)
        constrained = answers[0].constraint is not None
        method = sampling.method(self._decoder.architecture.vocabulary, masks=constrained)
        chances = sampling.chances([answer.prompt for answer in answers], session.capacity)
        while not all(answer.finish_reason for answer in answers):
            with self._lock:
                if session.owner is not answers:
                    sequences = [answer.prompt + answer.tokens for answer in answers]
                    session.start(sequences)
                    session.sampler.start(sampling, method, sequences, chances)
                    session.owner = answers
                if constrained:
                    session.sampler.allowed[...] = [_allowed(answer, session) for answer in answers]
                tokens = session.step(method)
            pairs = zip(answers, tokens, strict=True)
            yield ["" if answer.finish_reason else answer.take(token) for answer, token in pairs]

    def _session(self, answers: Sequence[Answer]) -> Session:
        if len(answers) == 1:
            return self._alone
        longest = max(len(answer.prompt) + answer.most for answer in answers)
        capacity = min(aligned(longest, _BATCH_CAPACITY_STEP), self.context)
        with self._lock:
            kept = self._batched
            if kept is None or len(kept.held) != len(answers) or kept.capacity < capacity:
                kept = self._batched = None  # its memory goes first
                kept = self._batched = Session(
                    self._decoder, len(answers), capacity, self._cache_type
                )
            return kept


# The inner API. These are functions so that the class has no public name besides the documented.


def opened(
    name_or_path: str | os.PathLike[str],
    engine: lp.Engine | None,
    dtype: DTypeLike | None,
    quantize: str | None,
    filename: str | None,
    context: int | None,
    revision: str | None,
) -> tuple[Checkpoint, Loader, int | None]:
    """The arguments of a `TextGenerator`, from those of `from_pretrained`."""
    check_engine(engine)
    kind = None if dtype is None else storage_type(dtype).name
    if quantize is not None and (quantize := str(quantize).lower()) not in QUANTIZED_BITS:
        raise lp.ArgumentError(f"quantize is {quantize!r}; expected 'q4_0', 'q8_0' or None")
    if context is not None:
        check_number(context, "context", 2, 2**24, whole=True)
    checkpoint = _checkpoint(name_or_path, filename, revision)
    return checkpoint, Loader(checkpoint, engine or lp.default_engine(), kind, quantize), context


def answer_to(model: TextGenerator, prompt: Prompt, options: Options) -> tuple[Answer, Sampling]:
    """An answer with no token yet. It holds nothing of the device."""
    (answer,), sampling = model._answers([prompt], **options)  # noqa: SLF001
    return answer, sampling


def batch_of(model: TextGenerator, rows: int) -> Batch:
    """It takes over the model's own cache, so the model must not generate beside it."""
    return Batch(model._decoder, model._alone, rows, model._cache_type)  # noqa: SLF001


def bytes_of(model: TextGenerator, token: int) -> bytes:
    return model._guide.bytes_of(token)  # noqa: SLF001


def text_of(model: TextGenerator, tokens: Sequence[int]) -> str:
    return model._vocabulary.decode(tokens)  # noqa: SLF001


def vocabulary_size(model: TextGenerator) -> int:
    return model._decoder.architecture.vocabulary  # noqa: SLF001


def _allowed(answer: Answer, session: Session) -> NDArray[np.int32]:
    if answer.finish_reason or answer.constraint is None:
        return np.full(session.sampler.allowed.shape[1], -1, np.int32)
    return answer.constraint.allowed()


def _is_message(item: Any) -> bool:
    return isinstance(item, Mapping) and all(
        isinstance(item.get(k), str) for k in ("role", "content")
    )


def _checkpoint(name_or_path: Any, filename: str | None, revision: str | None) -> Checkpoint:
    named = isinstance(name_or_path, str | os.PathLike)
    path = Path(os.path.expanduser(name_or_path)) if named else None
    if path is None or not (
        path.is_file() or (path.suffix == ".gguf" and not path.is_dir() and not filename)
    ):
        files = ModelFiles(name_or_path, revision, guesses=True)
        return (
            from_gguf.read(str(filename), files.locate)
            if filename
            else from_transformers.read(files)
        )
    if filename or revision:
        raise lp.ArgumentError(f"{path} is a file, so it takes no filename and no revision")
    return from_gguf.read(str(path), lambda name: Path(name) if os.path.isfile(name) else None)
