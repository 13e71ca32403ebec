"""`InferenceSession`: ONNX Runtime's interface to a model, on a Lapilli engine."""

import os
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import DTypeLike
from onnx import ModelProto, ValueInfoProto, shape_inference

from lapilli.base.errors import ArgumentError, DTypeError, UnsupportedError
from lapilli.base.lru import Lru
from lapilli.engine import dtypes
from lapilli.engine.dtypes import Array
from lapilli.engine.engine import Engine, check_engine, default_engine
from lapilli.frontend.graph import Refusals, needed_for
from lapilli.frontend.values import Data
from lapilli.onnx import options, weight_folding
from lapilli.onnx.binding import IOBinding, OrtValue
from lapilli.onnx.elements import type_name
from lapilli.onnx.feeds import NodeArg, checked, listing
from lapilli.onnx.graph import Graph, place
from lapilli.onnx.importer import Importer, declared_shape
from lapilli.onnx.model import Model
from lapilli.onnx.options import RunOptions, SessionOptions
from lapilli.onnx.reader import ModelFile

_KEPT_OVERRIDES = 2  # each set of initializers that is fed has its own copy of the weights


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """An ONNX model, from a path or from its bytes, with its weights on `engine`.

    A model that cannot be run is refused here, with every cause in one message. `dtype` is the
    type that float32 weights are stored in.

    >>> session = InferenceSession("model.onnx")
    >>> (logits,) = session.run(None, {"pixels": pixels})
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | ModelProto,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        engine: Engine | None = None,
        dtype: DTypeLike = "float32",
    ) -> None:
        check_engine(engine, "InferenceSession")
        options.check_session_options(sess_options)
        device = options.chosen_device(providers, provider_options)
        self._dtype = dtypes.resolve(dtype, "InferenceSession")
        if self._dtype not in dtypes.FLOATS:
            raise DTypeError(f"InferenceSession: dtype is {self._dtype}; expected a floating type")
        file = ModelFile(path_or_bytes)
        graph, allowance = load(file)
        self._options = sess_options or SessionOptions()
        self._describe(file.model, graph)
        self._file = file if self._defaults else None
        if self._file is not None and isinstance(path_or_bytes, ModelProto):
            self._file.detach()
        engine = engine or (default_engine() if device is None else Engine(device))
        self._model = Model(graph, engine, allowance, self._dtype)
        self._overriding: Lru[frozenset[str], Model] = Lru(_KEPT_OVERRIDES)
        self._lock = threading.RLock()

    @property
    def engine(self) -> Engine:
        return self._model.engine

    def get_inputs(self) -> list[NodeArg]:
        return _copies(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _copies(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Return the inputs that have a default."""
        return _copies(self._defaults)

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_providers(self) -> list[str]:
        return [options.PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {options.PROVIDER: {"device_id": str(self.engine.device.index)}}

    def get_session_options(self) -> SessionOptions:
        return self._options

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Array]:
        """Return the named outputs, or all for None, as fresh arrays of their declared types."""
        model, results = self._run(output_names, input_feed, run_options)
        return [model.as_array(name, value) for name, value in results]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Run as `run` does, but leave the results on the device."""
        model, results = self._run(output_names, input_dict_ort_values, run_options)
        return [_on_device(model, name, value) for name, value in results]

    def io_binding(self) -> IOBinding:
        return IOBinding(self.engine)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if not iobinding.outputs:
            raise ArgumentError(
                f"run: no output is bound; the model gives {listing(self._outputs)}"
            )
        model, results = self._run(list(iobinding.outputs), iobinding.inputs, run_options)
        bound, writes = [], []
        for name, value in results:
            target = iobinding.outputs[name]
            if target == "cpu" or (isinstance(target, OrtValue) and target.device_name() == "cpu"):
                result = OrtValue(model.as_array(name, value))
            else:
                result = _on_device(model, name, value)
            if isinstance(target, OrtValue):
                target.check_fits(result, f"run: the output {name!r}")
                writes.append((target, result))
            bound.append(target if isinstance(target, OrtValue) else result)
        for target, result in writes:  # only once all fit, so that a failed run changes none
            target.update_inplace(result)
        iobinding.results = bound

    def _run(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], run_options: RunOptions | None
    ) -> tuple[Model, list[tuple[str, Data]]]:
        options.check_run_options(run_options)
        wanted = self._wanted(names)
        self._check_names(feed)
        with self._lock:
            model = self._model_for({each.name for each in self._defaults} & feed.keys())
            inputs = model.graph.inputs
            given = {
                name: checked(tensor, feed[name], self.engine) for name, tensor in inputs.items()
            }
            results = model.run(wanted, given)
            return model, list(zip(wanted, results, strict=True))

    def _model_for(self, fed: set[str]) -> Model:
        """Defaults are folded as constants, so feeding them takes another `Model`."""
        if not fed or self._file is None:
            return self._model
        if (model := self._overriding.get(frozenset(fed))) is None:
            graph, allowance = load(self._file, fed)
            model = Model(graph, self.engine, allowance, self._dtype)
        return self._overriding.put(frozenset(fed), model)

    def _describe(self, model: ModelProto, graph: Graph) -> None:
        def described(info: ValueInfoProto, element: int) -> NodeArg:
            return NodeArg(info.name, type_name(element), list(declared_shape(info) or ()))

        listed = [described(info, info.type.tensor_type.elem_type) for info in model.graph.input]
        self._inputs = [each for each in listed if each.name in graph.inputs]
        # Before that version, a model had to list every weight among its inputs.
        self._defaults = [e for e in listed if e.name not in graph.inputs and model.ir_version >= 4]
        self._outputs = [described(i, graph.outputs[i.name].element) for i in _outputs(model)]
        self._metadata = ModelMetadata(
            *(model.producer_name, model.graph.name, model.graph.doc_string, model.domain),
            model.doc_string,
            model.model_version if model.HasField("model_version") else 2**63 - 1,
            {entry.key: entry.value for entry in model.metadata_props},
        )

    def _wanted(self, names: Sequence[str] | None) -> list[str]:
        if isinstance(names, str | Mapping) or not isinstance(names, Iterable | None):
            raise DTypeError(
                f"run: output_names must be a list of names or None, not {type(names).__name__}"
            )
        known = [output.name for output in self._outputs]
        wanted = [] if names is None else list(names)
        for name in wanted:
            if name not in known:
                raise ArgumentError(
                    f"run: the model has no output {name!r}; it gives {listing(self._outputs)}"
                )
        return [str(name) for name in wanted or known]

    def _check_names(self, feed: Mapping[str, Any]) -> None:
        inputs = self._model.graph.inputs
        if not isinstance(feed, Mapping):
            raise DTypeError(
                f"run: input_feed must be a dict of arrays by name, not {type(feed).__name__}; "
                f"the model takes {listing(self._inputs)}"
            )
        faults = [f"the input {name!r} is missing" for name in inputs if name not in feed]
        known = {*inputs, *(each.name for each in self._defaults)}
        faults += [f"there is no input {name!r}" for name in feed if name not in known]
        if faults:
            raise ArgumentError(
                f"run: {', and '.join(faults)}; the model takes {listing(self._inputs)}"
            )


def load(file: ModelFile, fed: Collection[str] = ()) -> tuple[Graph, int]:
    """Return the graph as it will run, and the bytes that a walk may fold. It needs no device."""
    refusals = Refusals(file.name)
    importer = Importer(file, refusals, fed)
    graph = importer.graph()
    if not refusals:  # else the graph has gaps, across which nothing can be traced back
        graph.nodes = needed_for(graph.outputs.values(), graph.nodes)
    place(graph, refusals)
    if refusals:
        raise UnsupportedError(str(refusals))
    weight_folding.fold_weights(graph)
    return graph, importer.constant_folder.allowance


def _on_device(model: Model, name: str, value: Data) -> OrtValue:
    return OrtValue(model.as_matrix(name, value), model.graph.outputs[name].dtype)


def _outputs(model: ModelProto) -> Sequence[ValueInfoProto]:
    """Return the model's outputs, with the shapes that ONNX infers if the model omits any."""
    outputs = list(model.graph.output)
    if all(declared_shape(info) is not None for info in outputs):
        return outputs
    try:
        outputs = list(shape_inference.infer_shapes(model).graph.output)
    except (shape_inference.InferenceError, ValueError):  # they are only ever shown
        return outputs
    for axis in (axis for info in outputs for axis in info.type.tensor_type.shape.dim):
        if axis.dim_param.startswith("unk__"):
            axis.ClearField("dim_param")
    return outputs


def _copies(described: Sequence[NodeArg]) -> list[NodeArg]:
    return [NodeArg(each.name, each.type, list(each.shape)) for each in described]
