"""The `map_batches` classes. Each loads its model once, and adds columns to NumPy batches."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

import lapilli as lp
from lapilli.base import settings
from lapilli.base.extras import needs
from lapilli.models import TextEncoder
from lapilli.ray.gpus import device_of

Batch = Mapping[str, NDArray[Any]]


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
