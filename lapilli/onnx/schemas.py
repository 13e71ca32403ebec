"""What ONNX's own schemas say of an operator at an opset: its form, its types and its body."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from onnx import AttributeProto, FunctionProto, NodeProto, TensorProto, defs, helper

from lapilli.base.errors import FormatError
from lapilli.onnx.elements import element_named, type_name
from lapilli.onnx.graph import Tensor
from lapilli.onnx.operators.registry import Operator

OLDEST_OPSET = 7
NEWEST_OPSET = 29  # the operators are written against this one; later changes are not known
_SUPPLIED = {"outputs", "element", "input_elements", "call", "packed"}  # by the importer
_OPTION = defs.OpSchema.FormalParameterOption


class Schema:
    """One version of an operator. It copies what it needs, since each access builds a list anew."""

    def __init__(self, schema: Any) -> None:  # an OpSchema, whose published types are incomplete
        self._schema = schema
        self.version: int = schema.since_version
        self.is_function = schema.has_function or schema.has_context_dependent_function
        self._inputs, self._outputs = schema.inputs, schema.outputs
        self._allowed = {
            constraint.type_param_str: frozenset(constraint.allowed_type_strs)
            for constraint in schema.type_constraints
        }
        self._attributes = schema.attributes
        self.defaults: dict[str, AttributeProto] = {
            name: attribute.default_value
            for name, attribute in self._attributes.items()
            if attribute.default_value.type != AttributeProto.UNDEFINED
        }

    def verify(
        self, inputs: Sequence[Tensor | None], outputs: int, given: Mapping[str, AttributeProto]
    ) -> None:
        schema = self._schema
        for what, count, least, most in (
            ("inputs", len(inputs), schema.min_input, schema.max_input),
            ("outputs", outputs, schema.min_output, schema.max_output),
        ):
            if not least <= count <= most:
                limit = f"at least {least}" if count < least else f"at most {most}"
                raise FormatError(f"it has {count} {what}, and must have {limit}")
        for formal, tensor in zip(_padded(self._inputs, len(inputs)), inputs, strict=True):
            if tensor is None and formal.option != _OPTION.Optional:
                raise FormatError(f"its input {formal.name} is missing")
        for name, attribute in given.items():
            if name not in self._attributes:
                raise FormatError(f"version {self.version} of it has no attribute {name!r}")
            if attribute.type != int(self._attributes[name].type):
                raise FormatError(
                    f"its attribute {name} must be {self._attributes[name].type.name}"
                )
        for name, formal_attribute in self._attributes.items():
            if formal_attribute.required and name not in given:
                raise FormatError(f"its attribute {name} is missing")

    def output_types(self, inputs: Sequence[Tensor | None], outputs: int) -> list[int]:
        """Check the inputs' types, and give the outputs': UNDEFINED where they do not follow."""
        bound: dict[str, int] = {}
        for formal, tensor in zip(_padded(self._inputs, len(inputs)), inputs, strict=True):
            if tensor is None or not tensor.element or not formal.is_homogeneous:
                continue
            name = type_name(tensor.element)
            if name not in self._allowed.get(formal.type_str, (formal.type_str,)):
                raise FormatError(f"its input {formal.name} cannot be a {name}")
            if bound.setdefault(formal.type_str, tensor.element) != tensor.element:
                other = type_name(bound[formal.type_str])
                raise FormatError(f"its input {formal.name} is a {name}, and must be a {other}")
        formals = _padded(self._outputs, outputs)
        return [bound.get(formal.type_str) or self._only(formal.type_str) for formal in formals]

    def body(
        self, node: NodeProto, inputs: Sequence[Tensor | None], opset: int
    ) -> FunctionProto | None:
        """The function that ONNX defines this node as, or None if it cannot build one."""
        schema = self._schema
        if schema.has_function:
            version = _nearest(schema.function_opset_versions, opset)
            data = schema.get_function_with_opset_version(version)
        else:
            version = _nearest(schema.context_dependent_function_opset_versions, opset)
            try:
                data = schema.get_context_dependent_function_with_opset_version(
                    version, node.SerializeToString(), [_serialized_type(t) for t in inputs]
                )
            except Exception:  # onnx raises several unrelated kinds for a node that it dislikes
                return None
        function: FunctionProto = FunctionProto.FromString(data)
        return function if function.node else None

    def _only(self, parameter: str) -> int:
        names = self._allowed.get(parameter, (parameter,))
        return element_named(*names) if len(names) == 1 else TensorProto.UNDEFINED


class Inferred:
    """Stands for the schema of an operator that is not ONNX's own, by its function's signature."""

    version, is_function = 1, False

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self.defaults: dict[str, AttributeProto] = {}

    def verify(
        self, inputs: Sequence[Tensor | None], outputs: int, given: Mapping[str, AttributeProto]
    ) -> None:
        named = {name.lower() for name in given} | _SUPPLIED
        for slot, each in enumerate(self._operator.parameters.values()):
            is_input = each.kind == each.POSITIONAL_OR_KEYWORD
            present = [*inputs, None][min(slot, len(inputs))] if is_input else each.name in named
            if (
                not present
                and each.default is each.empty
                and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            ):
                raise FormatError(
                    f"its {'input' if is_input else 'attribute'} {each.name} is missing"
                )

    def output_types(self, inputs: Sequence[Tensor | None], outputs: int) -> list[int]:
        return [TensorProto.UNDEFINED] * outputs


def find_or_later(domain: str, name: str, opset: int) -> Schema | None:
    """ONNX Runtime's optimiser writes some operators before the opset that has them."""
    found = (find(domain, name, later) for later in range(opset, max(opset, NEWEST_OPSET) + 1))
    return next(filter(None, found), None)


@functools.lru_cache(maxsize=1024)
def find(domain: str, name: str, opset: int) -> Schema | None:
    try:
        return Schema(defs.get_schema(name, opset, domain))
    except (defs.SchemaError, TypeError):
        return None


def _padded(
    formals: Sequence[defs.OpSchema.FormalParameter], count: int
) -> list[defs.OpSchema.FormalParameter]:
    """One for each actual parameter: the last stands for all of a variadic list."""
    return [formals[min(index, len(formals) - 1)] for index in range(count)]


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _serialized_type(tensor: Tensor | None) -> bytes:
    if tensor is None:
        return b""
    shape = tensor.declared_shape if tensor.constant is None else tensor.constant.shape
    data: bytes = helper.make_tensor_type_proto(tensor.element, shape).SerializeToString()
    return data
