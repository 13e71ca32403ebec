"""From a stored model to a flat graph: checked, typed, expanded, and with its constants folded."""

import re
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    OperatorSetIdProto,
    TensorProto,
    ValueInfoProto,
    defs,
    helper,
)

from lapilli.base.errors import FormatError, LapilliError, ShapeError
from lapilli.frontend.graph import Conditions, Refusals
from lapilli.frontend.interpreter import ConstantFolder
from lapilli.onnx import schemas, structure
from lapilli.onnx.elements import NUMPY_TYPES, QUANTIZED_ONLY, type_name
from lapilli.onnx.graph import Graph, Node, Tensor
from lapilli.onnx.operators import OPERATORS
from lapilli.onnx.operators.registry import Operator, Signature
from lapilli.onnx.reader import ModelFile

Tensors = Sequence[Tensor | None]
Attributes = Mapping[str, AttributeProto]
_ROOM_PER_WEIGHT = 6  # Folding may widen, scale and transpose a weight.
_READING_QUANTIZED = ("DequantizeLinear", "GatherBlockQuantized")
_NAME_SCOPES = "pkg.torch.onnx.name_scopes"
_CONSTANT_FORMS = {
    "value_float": TensorProto.FLOAT,
    "value_floats": TensorProto.FLOAT,
    "value_int": TensorProto.INT64,
    "value_ints": TensorProto.INT64,
}


@dataclass(frozen=True)
class _Frame:
    """The context of a list of nodes: the model's graph, a branch, or a function's body."""

    opsets: Mapping[str, int]
    tensors: ChainMap[str, Tensor | None] = field(default_factory=ChainMap)
    attributes: Attributes = field(default_factory=dict)  # of the call, in a function
    prefix: str = ""
    conditions: Conditions = ()
    depth: int = 0
    standard: "_StoredNode | None" = None  # the node that ONNX's own function stands for
    module: str = ""  # of the call, in a function


@dataclass(frozen=True)
class _StoredNode:
    """A stored node with its names resolved."""

    name: str
    proto: NodeProto
    inputs: Tensors
    attributes: Attributes
    frame: _Frame

    @property
    def module(self) -> str:
        """The module that PyTorch's exporter names. It lists the nested modules, then the call."""
        notes = (p.value for p in self.proto.metadata_props if p.key == _NAME_SCOPES)
        names = re.findall(r"'([^']*)'", next(notes, ""))
        return self.frame.module or (names[-2] if len(names) > 1 else "")

    @property
    def domain(self) -> str:
        return _domain(self.proto.domain)

    @property
    def opset(self) -> int:
        return self.frame.opsets[self.domain]

    @property
    def kind(self) -> str:
        return f"{self.domain}.{self.proto.op_type}" if self.domain else self.proto.op_type

    @property
    def is_typed(self) -> bool:
        return all(tensor.element in NUMPY_TYPES for tensor in filter(None, self.inputs))


class Importer:
    """Reads a model once. What cannot be run goes into `refusals`, and the walk goes on."""

    def __init__(self, file: ModelFile, refusals: Refusals, fed: Collection[str] = ()) -> None:
        """`fed` names the initializers that are to be inputs instead."""
        self._file, self._fed = file, fed
        self._refusals = refusals
        self._functions = {(f.domain, f.name, f.overload): f for f in file.model.functions}
        self._nodes: list[Node] = []
        self._visited = 0
        self.constant_folder = ConstantFolder()

    def graph(self) -> Graph:
        graph, model = self._file.model.graph, self._file.name
        structure.check_size(graph, self._functions, model)
        frame = _Frame(_opsets(self._file.model.opset_import))
        stored = {tensor.name for tensor in graph.initializer} - set(self._fed)
        inputs = {info.name: self._input(info) for info in graph.input if info.name not in stored}
        frame.tensors.update(inputs)
        results = self._body(graph, frame)
        _fill_in_scopes(self._nodes)
        for info, tensor in zip(graph.output, results, strict=True):
            declared = info.type.tensor_type.elem_type
            if declared and declared != tensor.element and not self._refusals:
                raise FormatError(
                    f"{model}: the output {info.name!r} is declared a {type_name(declared)}, "
                    f"but is a {type_name(tensor.element)}"
                )
        names = [info.name for info in graph.output]
        return Graph(inputs, dict(zip(names, results, strict=True)), self._nodes)

    def _input(self, info: ValueInfoProto) -> Tensor:
        kind = info.type.WhichOneof("value")
        if kind != "tensor_type":
            self._refusals.add(f"inputs of {kind or 'no type'}".replace("_", " "), info.name)
            return Tensor(info.name)
        element = info.type.tensor_type.elem_type
        self._check_type(element, info.name)
        return Tensor(info.name, element, declared_shape=declared_shape(info))

    def _check_type(self, element: int, user: str) -> bool:
        if element not in NUMPY_TYPES:
            self._refusals.add(f"the type {type_name(element)}", user)
        return element in NUMPY_TYPES

    def _stored(self, name: str, proto: TensorProto) -> Tensor:
        if not self._check_type(proto.data_type, name):
            return Tensor(name, proto.data_type)
        array = self._file.array(proto)
        self.constant_folder.allowance += _ROOM_PER_WEIGHT * array.nbytes
        return Tensor(name, proto.data_type, constant=array, on_host=True)

    def _body(self, graph: GraphProto, frame: _Frame) -> list[Tensor]:
        for proto in graph.initializer:
            if frame.depth or proto.name not in self._fed:
                frame.tensors[proto.name] = self._stored(proto.name, proto)
        for sparse in graph.sparse_initializer:
            self._refusals.add("sparse tensors", sparse.values.name)
            frame.tensors[sparse.values.name] = Tensor(sparse.values.name)
        self._add_all(graph.node, frame)
        return [self._named(info.name, frame) for info in graph.output]

    def _named(self, name: str, frame: _Frame) -> Tensor:
        tensor = frame.tensors.get(name)
        if tensor is None:
            raise FormatError(f"{self._file.name}: nothing gives the output {name!r}")
        return tensor

    def _add_all(self, nodes: Sequence[NodeProto], frame: _Frame) -> None:
        model = self._file.name
        structure.check_depth(frame.depth, model)
        self._visited += len(nodes)
        structure.check_count(self._visited, model)
        for index, proto in structure.in_order(nodes, frame.tensors.__contains__, model):
            name = f"{frame.prefix}{proto.name or f'{proto.op_type}_{index}'}"
            inputs = [frame.tensors[each] if each else None for each in proto.input]
            while inputs and inputs[-1] is None:
                inputs.pop()
            use = _StoredNode(
                name, proto, inputs, _resolved(proto.attribute, frame.attributes), frame
            )
            for output, tensor in zip(proto.output, self._add(use), strict=False):
                if output and output in frame.tensors.maps[0]:
                    raise self._invalid(use, f"its output {output!r} is already defined")
                if output:
                    frame.tensors[output] = tensor

    def _add(self, use: _StoredNode) -> Tensors:
        if function := self._functions.get(structure.callee(use.proto)):
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            return self._call(use, function, defaults, use.frame.standard)
        if use.domain not in use.frame.opsets:
            return self._refuse(use, use.kind)
        operator = OPERATORS.get(use.kind)
        find = schemas.find_or_later if operator else schemas.find
        published = find(use.domain, use.proto.op_type, use.opset)
        if cause := _wrong_opset(use, published):
            return self._refuse(use, cause)
        schema = published or (None if operator is None else schemas.Inferred(operator))
        if schema is None or not (operator or schema.is_function):
            return self._refuse(use, use.kind)
        try:
            schema.verify(use.inputs, len(use.proto.output), use.attributes)
            types = schema.output_types(use.inputs, len(use.proto.output))
        except FormatError as error:
            raise self._invalid(use, str(error)) from None
        if use.kind == "If":
            return self._branch(use)
        if not use.is_typed:  # the cause has been refused where it arose
            return [Tensor(name) for name in use.proto.output]
        if use.kind == "Constant":
            return [self._constant(use)]
        if operator is not None:
            return self._operator(use, operator, schema, types)
        assert published is not None
        return self._expand(use, published)

    def _invalid(self, use: _StoredNode, cause: str) -> FormatError:
        return FormatError(f"{self._file.name}: node {use.name!r} ({use.kind}) is invalid: {cause}")

    def _refuse(self, use: _StoredNode, cause: str) -> list[Tensor]:
        if outer := use.frame.standard:
            self._refusals.add(f"{outer.kind}, which needs {cause}", outer.name)
        else:
            self._refusals.add(cause, use.name)
            for graph in structure.subgraphs(use.proto):  # for what else they would need
                frame = _inner(use, f"{use.name}/")
                frame.tensors.update({info.name: Tensor(info.name) for info in graph.input})
                self._body(graph, frame)
        return [Tensor(name) for name in use.proto.output]

    def _expand(self, use: _StoredNode, schema: schemas.Schema) -> Tensors:
        node = NodeProto(op_type=use.proto.op_type, domain=use.domain, output=use.proto.output)
        node.input.extend(f"x{slot}" if tensor else "" for slot, tensor in enumerate(use.inputs))
        for name, attribute in use.attributes.items():
            node.attribute.add().CopyFrom(attribute)
            node.attribute[-1].name = name
        function = schema.body(node, use.inputs, use.opset)
        if function is None:
            return self._refuse(use, f"{use.kind} with these types, ranks and attributes")
        return self._call(use, function, schema.defaults, use.frame.standard or use)

    def _call(
        self,
        use: _StoredNode,
        function: FunctionProto,
        defaults: Attributes,
        standard: _StoredNode | None,
    ) -> Tensors:
        wanted = list(use.proto.output)
        if len(use.inputs) > len(function.input) or any(wanted[len(function.output) :]):
            raise self._invalid(use, "it has more inputs or outputs than its function")
        arguments = dict.fromkeys(function.input) | dict(
            zip(function.input, use.inputs, strict=False)
        )
        frame = replace(
            _inner(use, f"{use.name}/"),
            opsets={**use.frame.opsets, **_opsets(function.opset_import)},
            tensors=ChainMap(arguments),
            attributes={**defaults, **use.attributes},
            standard=standard,
            module=use.module,
        )
        self._add_all(function.node, frame)
        pairs = zip(function.output, wanted, strict=False)
        return [self._named(name, frame) if used else None for name, used in pairs]

    def _branch(self, use: _StoredNode) -> Tensors:
        """A constant condition picks its branch now. Any other picks one in each walk."""
        condition = use.inputs[0]
        assert condition is not None

        def results(taken: bool, conditions: Conditions) -> list[Tensor]:
            graph = use.attributes["then_branch" if taken else "else_branch"].g
            if len(graph.output) != len(use.proto.output):
                raise self._invalid(use, "it and its branches differ in their number of outputs")
            prefix = f"{use.name}/{'then' if taken else 'else'}/"
            return self._body(
                graph, replace(_inner(use, prefix), conditions=use.frame.conditions + conditions)
            )

        if condition.constant is not None:
            if condition.constant.size != 1:
                raise self._invalid(use, "its condition must have one element")
            return results(bool(condition.constant), ())
        branches = [results(taken, ((condition, taken),)) for taken in (True, False)]
        outputs = []
        for name, first, second in zip(use.proto.output, *branches, strict=True):
            if first.element != second.element and not self._refusals:
                raise self._invalid(use, f"its branches give {name!r} different types")
            outputs.append(Tensor(name, first.element))
            inputs = (condition, first, second)
            node = Node(use.name, OPERATORS["If"], inputs, (outputs[-1],), {}, use.frame.conditions)
            self._nodes.append(node)
        return outputs

    def _constant(self, use: _StoredNode) -> Tensor:
        if len(use.attributes) != 1:
            raise self._invalid(use, "it must have exactly one value")
        ((form, attribute),) = use.attributes.items()
        if form == "value":
            return self._stored(use.name, attribute.t)
        if form not in _CONSTANT_FORMS:
            return self._refuse(use, f"Constant with {form}")[0]
        element = _CONSTANT_FORMS[form]
        array = np.array(helper.get_attribute_value(attribute), NUMPY_TYPES[element])
        return Tensor(use.name, element, constant=array, on_host=True)

    def _operator(
        self,
        use: _StoredNode,
        operator: Operator,
        schema: schemas.Schema | schemas.Inferred,
        types: list[int],
    ) -> Tensors:
        stored = {**schema.defaults, **use.attributes}
        attributes = {_snake_case(name): self._value(use, a) for name, a in stored.items()}
        elements = [tensor.element if tensor else 0 for tensor in use.inputs]
        if operator.result_type is not None:
            chosen = operator.result_type(Signature(attributes, elements, ()))
            each = chosen if isinstance(chosen, tuple) else (chosen,) * len(types)
            if len(each) < len(types):
                raise self._invalid(use, f"it has {len(types)} outputs, and may have {len(each)}")
            types = [element or inferred for element, inferred in zip(types, each, strict=False)]
        pairs = zip(use.proto.output, types, strict=True)
        outputs = tuple(Tensor(name, element) if name else None for name, element in pairs)
        if not all(self._check_type(tensor.element, use.name) for tensor in filter(None, outputs)):
            return outputs
        inputs = tuple(use.inputs[: operator.operands])
        first = inputs[0] if inputs else None
        if operator.converts and first and first.element == types[0]:
            return [first]
        if cause := _misused_type(use, elements, types):
            return self._refuse(use, cause)
        attributes = {
            name: value.constant if isinstance(value, Tensor) else value
            for name, value in attributes.items()
            if name not in operator.ignores
        }
        supplied = {
            "version": schema.version,
            "element": types[0],
            "input_elements": elements,
            "outputs": tuple(tensor is not None for tensor in outputs),
        }
        attributes |= {name: supplied[name] for name in supplied if name in operator.parameters}
        constants = [tensor.constant if tensor else None for tensor in inputs]
        if cause := operator.refusal(Signature(attributes, elements, constants)):
            return self._refuse(use, f"{use.kind} {cause}")
        if operator.packs:
            if any(t and t.constant is None for t in inputs[1:]):
                return self._refuse(use, f"{use.kind} with a weight that is not constant")
            try:
                attributes = {"packed": operator.packs(*constants[1:], **attributes)}
            except (TypeError, ValueError) as error:
                raise self._invalid(
                    use, f"its weight does not fit its attributes: {error}"
                ) from None
            inputs = inputs[:1]
        node = Node(
            use.name, operator, inputs, outputs, attributes, use.frame.conditions, use.module
        )
        node.has_dynamic_size = operator.has_dynamic_size
        self._fold_or_append(node)
        return outputs

    def _value(self, use: _StoredNode, attribute: AttributeProto) -> Any:
        if attribute.type == AttributeProto.TENSOR:
            return self._stored(use.name, attribute.t)
        value = helper.get_attribute_value(attribute)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _fold_or_append(self, node: Node) -> None:
        if node.operator.folds and all(t.constant is not None for t in filter(None, node.inputs)):
            try:
                results = self.constant_folder.fold(
                    node, [t.constant if t else None for t in node.inputs]
                )
            except LapilliError as error:
                if not node.conditions or not isinstance(error, ShapeError | IndexError):
                    raise  # in a branch, it matters only if the branch is taken
            else:
                for tensor, result in zip(node.outputs, results, strict=True):
                    if tensor is not None:
                        tensor.constant, tensor.on_host = result, True
                return
        self._nodes.append(node)


def _fill_in_scopes(nodes: Sequence[Node]) -> None:
    """Give a node with no module that of its result's first reader, or else its own name."""
    readers: dict[Tensor | None, str] = {}
    for node in reversed(nodes):
        module = node.scope or next(filter(None, map(readers.get, node.outputs)), "")
        readers |= dict.fromkeys(node.reads, module)
        node.scope = module or node.name


def declared_shape(info: ValueInfoProto) -> tuple[int | str | None, ...] | None:
    """Return each axis's size, its name or None. Some exporters write -1 for an unknown size."""
    if not info.type.tensor_type.HasField("shape"):
        return None
    return tuple(
        axis.dim_value
        if axis.HasField("dim_value") and axis.dim_value >= 0
        else axis.dim_param or None
        for axis in info.type.tensor_type.shape.dim
    )


def _inner(use: _StoredNode, prefix: str) -> _Frame:
    frame = use.frame
    return replace(frame, tensors=frame.tensors.new_child(), prefix=prefix, depth=frame.depth + 1)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _wrong_opset(use: _StoredNode, schema: schemas.Schema | None) -> str | None:
    """Say why a node's opset is refused. One below our oldest will do for an unchanged operator."""
    if use.domain:
        return None
    span = f"the opsets are {schemas.OLDEST_OPSET} to {schemas.NEWEST_OPSET}"
    if use.opset > defs.onnx_opset_version():
        return f"opset {use.opset} ({span})"
    if schema and schema.version > schemas.NEWEST_OPSET and use.kind in OPERATORS:
        return f"{use.kind} as opset {schema.version} changed it ({span})"
    if use.opset < schemas.OLDEST_OPSET:
        oldest = schemas.find("", use.kind, schemas.OLDEST_OPSET)
        if oldest and (schema is None or schema.version != oldest.version):
            return f"{use.kind} of opset {use.opset} ({span}; onnx.version_converter upgrades it)"
    return None


def _misused_type(use: _StoredNode, inputs: Sequence[int], outputs: Sequence[int]) -> str | None:
    """Say why a node may not use int4 or float8, which can only be made, moved and widened."""
    name = use.proto.op_type
    taken = () if name in _READING_QUANTIZED or OPERATORS[use.kind].folds else inputs
    produced = outputs if OPERATORS[use.kind].converts else ()
    misused = QUANTIZED_ONLY.intersection((*taken, *produced))
    return f"{use.kind} with the type {type_name(min(misused))}" if misused else None


def _resolved(attributes: Iterable[AttributeProto], of_call: Attributes) -> Attributes:
    """Replace the attributes that refer to those of a function's call, or drop them if unset."""
    by_name = {a.name: of_call.get(a.ref_attr_name) if a.ref_attr_name else a for a in attributes}
    return {name: attribute for name, attribute in by_name.items() if attribute is not None}


def _snake_case(name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
