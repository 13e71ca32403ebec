"""The `map_batches` classes. Each loads its model once, and adds columns to NumPy batches."""

import inspect
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

import lapilli as lp
from lapilli.base import settings
from lapilli.base.extras import needs
from lapilli.generate.request import Generation, Request
from lapilli.generate.stream import generate_each
from lapilli.models import TextEncoder, TextGenerator
from lapilli.models.text_generator import Options
from lapilli.ray.gpus import device_of

Batch = Mapping[str, NDArray[Any]]
_ANSWER_COLUMNS = (
    "generated_text",
    "generated_reasoning",
    "generated_tool_calls",
    "finish_reason",
    "error",
)
_FOR_MESSAGES = ("tools", "tool_choice", "template_kwargs", "reasoning_effort")


class EmbedTexts:
    """Adds the column "embedding": a `TextEncoder`'s vector for each text in `column`.

    dataset.map_batches(EmbedTexts, fn_constructor_args=[model], batch_size=256, num_gpus=1)
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        column: str = "text",
        dtype: DTypeLike = "float32",
        device: int | str | None = None,
        binding: str | None = None,
    ) -> None:
        self.engine = _open_engine(device, binding)
        self._encoder = TextEncoder.from_pretrained(model, self.engine, dtype)
        self._column = column

    def __call__(self, batch: Batch) -> dict[str, NDArray[Any]]:
        texts = _column(batch, self._column, "EmbedTexts")
        return _joined(
            batch, {"embedding": self._encoder.encode(texts, progress=False)}, "EmbedTexts"
        )


class GenerateTexts:
    """Answers each prompt in `column`, and adds the answer's parts as columns of text.

    A prompt is a text, token ids or a list of messages. With `chat`, a text is a user's message.
    The other keywords are those of `TextGenerator.from_pretrained` and of `generate`. A row that
    cannot be answered gets the reason in the column "error", which is empty for all others.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        column: str = "prompt",
        chat: bool = False,
        device: int | str | None = None,
        binding: str | None = None,
        **options: Any,
    ) -> None:
        loading = inspect.signature(TextGenerator.from_pretrained).parameters
        known = [*Options.__annotations__, *(loading.keys() - {"name_or_path", "engine"})]
        if unknown := options.keys() - set(known):
            raise lp.DTypeError(
                f"GenerateTexts: has no argument {min(unknown)}; its options are "
                f"{', '.join(sorted(known))}"
            )
        self._options = {key: options.pop(key) for key in Options.__annotations__ if key in options}
        self.engine = _open_engine(device, binding or settings.text("BINDING") or "direct")
        self._model = TextGenerator.from_pretrained(model, self.engine, **options)
        self._column, self._is_chat = column, chat
        # A wrong option would fail every row, so it fails the job now.
        needs_messages = chat or not self._options.keys().isdisjoint(_FOR_MESSAGES)
        self._model.request([_from_user("")] if needs_messages else [0], **self._options)

    def __call__(self, batch: Batch) -> dict[str, NDArray[Any]]:
        prompts = _column(batch, self._column, "GenerateTexts")
        _joined(batch, dict.fromkeys(_ANSWER_COLUMNS, prompts), "GenerateTexts")  # before the work
        requests = [self._request(prompt) for prompt in prompts]
        valid = [request for request in requests if isinstance(request, Request)]
        answers = iter(generate_each(self._model.scheduler, valid))
        rows = [_cells(next(answers) if isinstance(each, Request) else each) for each in requests]
        columns = {
            name: np.array([row.get(name, "") for row in rows], object) for name in _ANSWER_COLUMNS
        }
        return {**batch, **columns}

    def _request(self, value: Any) -> Request | Exception:
        prompt = _plain(value)
        if self._is_chat and isinstance(prompt, str):
            prompt = [_from_user(prompt)]
        try:
            return self._model.request(prompt, **self._options)
        except lp.LapilliError as error:
            if isinstance(prompt, str) and str(error).endswith("must be a list of messages"):
                return lp.ArgumentError(f"{error}; chat=True makes a text a user's message")
            return error


class RunOnnx:
    """Feeds an ONNX model the columns named as its inputs, and adds its outputs as columns.

    `model` is a path that every node has, or the file's bytes. `outputs` defaults to all.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes,
        *,
        outputs: Sequence[str] | None = None,
        device: int | str | None = None,
        binding: str | None = None,
    ) -> None:
        from lapilli.onnx import InferenceSession

        self.engine = _open_engine(device, binding)
        self._session = InferenceSession(model, engine=self.engine)
        self._outputs = list(outputs or (output.name for output in self._session.get_outputs()))

    def __call__(self, batch: Batch) -> dict[str, NDArray[Any]]:
        names = [each.name for each in self._session.get_inputs()]
        feed = {name: _stacked(_column(batch, name, "RunOnnx"), name) for name in names}
        results = dict(zip(self._outputs, self._session.run(self._outputs, feed), strict=True))
        rows = len(next(iter(batch.values())))
        for name, result in results.items():
            if result.shape[:1] != (rows,):
                raise lp.ShapeError(
                    f"RunOnnx: the output {name!r} is {list(result.shape)} for {rows} rows; "
                    "name in outputs= those whose first axis is the batch"
                )
        return _joined(batch, results, "RunOnnx")


def _from_user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def _plain(value: Any) -> Any:
    """Undo what Arrow did to a row: lists became arrays, and each dict got all the others' keys."""
    if isinstance(value, np.ndarray | list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    return value.item() if isinstance(value, np.generic) else value


def _cells(answer: Generation | Exception) -> dict[str, str]:
    if isinstance(answer, Exception):
        return {"error": str(answer)}
    calls = [{"name": call.name, "arguments": call.arguments} for call in answer.tool_calls]
    return {
        "generated_text": answer.text,
        "generated_reasoning": answer.reasoning,
        "generated_tool_calls": json.dumps(calls, ensure_ascii=False) if calls else "",
        "finish_reason": answer.finish_reason,
    }


def _open_engine(device: int | str | None, binding: str | None) -> lp.Engine:
    with needs("ray"):
        import ray
    chosen = device is not None or settings.text("DEVICE") is not None
    gpus = ray.get_gpu_ids() if ray.is_initialized() and not chosen else []
    return lp.Engine(device_of(str(gpus[0]), lp.devices()) if gpus else device, binding)


def _column(batch: Batch, name: str, who: str) -> NDArray[Any]:
    if not isinstance(batch, Mapping):
        raise lp.DTypeError(f'{who}: got a {type(batch).__name__}; use batch_format="numpy"')
    if name not in batch:
        raise lp.ArgumentError(f"{who}: no column is named {name!r}; there are {', '.join(batch)}")
    return batch[name]


def _joined(batch: Batch, added: Batch, who: str) -> dict[str, NDArray[Any]]:
    if taken := batch.keys() & added.keys():
        raise lp.ArgumentError(
            f"{who}: there is a column {min(taken)!r} already, which the result would replace; "
            "drop or rename it first"
        )
    return {**batch, **added}


def _stacked(column: NDArray[Any], name: str) -> NDArray[Any]:
    """Ray gives a column of lists as an array of arrays."""
    if column.dtype != object:
        return column
    try:
        return np.array([_stacked(np.asarray(row), name) for row in column])
    except (ValueError, TypeError):
        raise lp.ShapeError(
            f"RunOnnx: the rows of {name!r} are not arrays of one shape; pad them to one"
        ) from None
