"""`lapilli embed --ray`: rows go out from this process and come back to it, in order.

So the nodes need no shared file system, and the output has one writer, whatever Ray retries.
"""

import json
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from itertools import chain
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

import lapilli as lp
from lapilli.base.extras import needs
from lapilli.io.rows import Row, chunks
from lapilli.models.jobs import Embedded
from lapilli.ray.actors import Batch, EmbedTexts

with needs("ray"):
    import pyarrow
    import ray
    import ray.data

BLOCK_ROWS = 256
Pairs = Sequence[tuple[Any, str]]  # each row's id, which JSON can hold, and its text


class ClusterError(lp.LapilliError, RuntimeError):
    """The cluster cannot be reached, is too small, or failed."""


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Join the cluster at `address` or RAY_ADDRESS, or else start a private one for the block."""
    address = address or os.environ.get("RAY_ADDRESS", "")
    if address.startswith("ray://"):
        raise ClusterError(f"Ray Data does not work through {address}; give the head's HOST:PORT")
    with ExitStack() as stack:
        if address and address != "local":
            _init(address=address)
            stack.callback(ray.shutdown)
        else:
            stack.enter_context(private_cluster())
        yield


@contextmanager
def private_cluster(**resources: Any) -> Iterator[None]:
    """A cluster of this machine alone, on loopback, that reports nothing to anyone."""
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    # macOS's own temporary folder has too long a path for Ray's sockets.
    parent = os.environ.get("RAY_TMPDIR") or ("/tmp" if sys.platform == "darwin" else None)
    with (
        # Texts may spill to Ray's folder, which Ray opens to all users, so it goes inside this.
        tempfile.TemporaryDirectory(prefix="ray", dir=parent, ignore_cleanup_errors=True) as folder,
        patch.dict(os.environ, quiet),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # read at Ray's import
        # Even with the dashboard and usage statistics off, Ray starts the dashboard's process,
        # which asks three clouds' metadata services where it runs. No option prevents that.
        patch("ray._private.node.Node.start_api_server"),
    ):
        try:
            _init(address="local", include_dashboard=False, _temp_dir=f"{folder}/r", **resources)
            yield
        finally:
            ray.shutdown()


def _init(**options: Any) -> None:
    try:
        with redirect_stdout(sys.stderr):
            ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise ClusterError(f"could not use Ray at {options['address']}: {error}") from error


def embed_blocks(
    blocks: Iterable[Pairs], workers: int | None, **options: Any
) -> Iterator[tuple[Pairs, NDArray[np.float32]]]:
    """Each block with its vectors. `options` are those of `EmbedTexts`."""
    workers, share = _placement(workers)
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    stored: list[Any] = [ray.put(_as_table(block)) for block in blocks]
    dataset = ray.data.from_arrow_refs(stored).map_batches(
        _Worker,
        fn_constructor_kwargs=options,
        compute=ray.data.ActorPoolStrategy(size=min(workers, len(stored))),
        batch_size=None,
        **share,
    )
    try:
        for batch in dataset.iter_batches(batch_size=None):
            if "error" in batch:
                raise ClusterError(batch["error"][0])
            pairs = list(zip(map(json.loads, batch["id"]), batch["text"], strict=True))
            yield pairs, batch["embedding"]
    except ray.exceptions.RayError as error:
        last = str(error).strip().rpartition("\n")[2]
        raise ClusterError(f"the job failed on the Ray cluster: {last}") from error


def _placement(workers: int | None) -> tuple[int, dict[str, Any]]:
    """How many actors, and what each reserves. Ray would wait for ever for more than it has."""
    resources = ray.cluster_resources()
    kind = "GPU" if resources.get("GPU") else "CPU"
    most = int(resources.get(kind, 0))
    nodes = ray.nodes()  # type: ignore[no-untyped-call,unused-ignore]
    # One software driver already uses every core of its node.
    machines = len([node for node in nodes if node["Alive"] and node["Resources"].get("CPU")])
    workers = workers or (most if kind == "GPU" else max(machines, 1))
    if workers > most:
        raise ClusterError(f"{workers} workers need a {kind} each, but the cluster has {most}")
    return workers, {"num_gpus": 1} if kind == "GPU" else {"num_cpus": 1}


def _as_table(block: Pairs) -> Any:
    ids = [json.dumps(identifier) for identifier, _ in block]  # Arrow wants one type in a column
    return pyarrow.table({"id": ids, "text": [text for _, text in block]})


class _Worker:
    """Hands a user's mistake back as data, since Ray would bury it in tracebacks."""

    def __init__(self, **options: Any) -> None:
        self._embed: EmbedTexts | str
        try:
            self._embed = EmbedTexts(**options)
        except (lp.LapilliError, OSError) as error:
            self._embed = str(error)

    def __call__(self, batch: Batch) -> Batch:
        if isinstance(self._embed, str):
            return {"error": np.array([self._embed])}
        return self._embed(batch)


def embed_rows_on(
    address: str,
    workers: int | None,
    rows: Iterator[Row],
    advance: Callable[[int], object],
    *,
    model: str,
    **options: Any,
) -> Embedded:
    """As `models.jobs.embed_rows`, on the cluster at `address`, or a new one if that is empty."""
    pieces = chunks(rows, BLOCK_ROWS)
    first = next(pieces)
    model = os.path.abspath(model) if os.path.isdir(model) else model
    with connected(address):
        for pairs, vectors in embed_blocks(chain([first], pieces), workers, model=model, **options):
            advance(len(pairs))
            yield [Row(*pair) for pair in pairs], vectors
