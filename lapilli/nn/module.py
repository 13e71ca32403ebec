"""`Module`: a tree of layers and their parameters, which are named by their paths."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from numpy.typing import ArrayLike, DTypeLike

from lapilli.base.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from lapilli.engine import dtypes
from lapilli.engine.dtypes import Array
from lapilli.engine.engine import Engine, default_engine
from lapilli.engine.matrix import Matrix
from lapilli.engine.quantized import QuantizedMatrix
from lapilli.graph.guards import Dependents, Guarded
from lapilli.graph.returned import call_model
from lapilli.graph.trees import elements_of
from lapilli.nn.parameters import Slot, Weight, check_range, floating, moved
from lapilli.nn.strays import CONTAINERS, find_in, pytorch_kinds

_STATE = "_module_state"
_NAMES_LISTED = 8


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


@dataclass
class _State:
    slots: dict[str, Slot] = field(default_factory=dict)
    children: dict[str, "Module"] = field(default_factory=dict)
    path: str = ""  # in the tree that it was last put into, or that was last called
    training: bool = True
    dependents: Dependents = field(default_factory=Dependents)


class Module(Guarded):
    """The base class of layers and models. A subclass sets its parts and defines `forward`.

    An attribute that is a module is a child, and one that is a matrix is a parameter, unless its
    name begins with an underscore.

    >>> class Block(lp.nn.Module):
    ...     def __init__(self, width):
    ...         super().__init__()
    ...         self.norm, self.proj = lp.nn.LayerNorm(width), lp.nn.Linear(width, width)
    ...     def forward(self, x):
    ...         return x + self.proj(self.norm(x))
    """

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        module = super().__new__(cls)
        vars(module)[_STATE] = _State()
        return module

    def __init__(self) -> None:
        pass

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        """Compute the module's result. Call the module itself, so that its scope is opened."""
        raise UnsupportedError(f"{type(self).__name__} defines no forward, so it cannot be called")

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        state = _read(self)
        path, engine = state.path, _engine_among([*arguments, *keywords.values()])
        if not path:
            _set_paths(_walk(self, ""))  # a child may have been put into another tree too
        forward = partial(self.forward, *arguments, **keywords)
        if not path or engine is None:
            return call_model(forward, state.children)
        core = engine.core
        work = partial(call_model, forward, state.children, core)
        return core.call_in_scope(path, work, within=_scope_around(path, core.scope))

    # The tree

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        return iter(list(_read(self).children.items()))

    def children(self) -> Iterator["Module"]:
        return (child for _, child in _distinct(self.named_children()))

    def add_module(self, name: str, module: "Module | None") -> None:
        """Set a child whose name is computed."""
        if not isinstance(name, str) or not name or "." in name:
            raise ArgumentError(f"a module's name must be text without dots, not {name!r:.60}")
        if not isinstance(module, Module | None):
            kind = f"{type(module).__module__}.{type(module).__name__}"
            raise DTypeError(f"{type(self).__name__}: expected a lapilli.nn.Module, got a {kind}")
        setattr(self, name, module)

    def apply(self, fn: Callable[["Module"], object]) -> Self:
        """Call `fn` on each module of the tree, on children before their parent."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def modules(self) -> Iterator["Module"]:
        return (module for _, module in self.named_modules())

    def named_modules(self) -> Iterator[tuple[str, "Module"]]:
        """Each module of the tree once, with its path. The first is this one, with the path ""."""
        return _distinct(_walk(self, ""))

    def get_submodule(self, target: str) -> "Module":
        module = self
        for name in target.split(".") if target else ():
            if name not in _read(module).children:
                raise ArgumentError(f"{type(self).__name__} has no module {target!r}")
            module = _read(module).children[name]
        return module

    def named_parameters(self) -> Iterator[tuple[str, Weight]]:
        """Each parameter with its path. One that is tied to an earlier one is left out."""
        return _distinct(
            (name, slot.read()) for name, slot in slots_of(self).items() if not slot.is_buffer
        )

    def parameters(self) -> Iterator[Weight]:
        return (parameter for _, parameter in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Weight]]:
        return _distinct(
            (name, slot.read()) for name, slot in slots_of(self).items() if slot.is_buffer
        )

    def buffers(self) -> Iterator[Weight]:
        return (buffer for _, buffer in self.named_buffers())

    def trainable_parameters(self) -> dict[str, Matrix]:
        """The floating parameters that are neither frozen nor quantised, by path.

        One that is another view of an earlier one, such as its transpose, is tied to that one.
        """
        slots = slots_of(self)
        frozen = (slot.read() for slot in slots.values() if slot.is_frozen)
        skipped = {elements_of(weight) for weight in frozen if isinstance(weight, Matrix)}
        trainable = {}
        for name, parameter in self.named_parameters():
            if not isinstance(parameter, Matrix) or parameter.dtype not in dtypes.FLOATS:
                continue
            if elements_of(parameter) not in skipped:
                trainable[name] = parameter
                skipped.add(elements_of(parameter))
        return trainable

    def register_buffer(self, name: str, tensor: Matrix | None, persistent: bool = True) -> None:
        """Keep a matrix that is no parameter. Unless `persistent`, state dicts leave it out."""
        if not isinstance(tensor, Matrix | None):
            kind = type(tensor).__name__
            raise DTypeError(f"register_buffer: {name} must be a Matrix or None, not a {kind}")
        setattr(self, name, tensor)
        if tensor is not None:
            slot = _state(self).slots[name]
            slot.is_buffer, slot.is_persistent = True, bool(persistent)

    # Modes

    @property
    def training(self) -> bool:
        """Whether dropout drops, and batch norms use the batch's statistics. It starts true."""
        return _read(self).training

    @training.setter
    def training(self, mode: bool) -> None:
        state = _read(self)
        if state.training != mode:
            state.training = mode
            state.dependents.note_change(is_of_mode=True)

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise DTypeError(f"train: mode must be True or False, not {mode!r:.60}")
        _check_containers(self)
        self.training = mode
        for _, child in self.named_children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def freeze(self, frozen: bool = True) -> Self:
        """Leave the tree's parameters out of `trainable_parameters`. `freeze(False)` undoes it."""
        for _, module in _walk(self, ""):
            for slot in _state(module).slots.values():
                if slot.is_frozen != bool(frozen):
                    slot.is_frozen = bool(frozen)
                    _state(module).dependents.note_change()
        return self

    def to(self, device: Engine | DTypeLike = None, dtype: DTypeLike = None) -> Self:
        """Move the tree to an engine, give its dense floating matrices another type, or both."""
        if not isinstance(device, Engine) and dtype is None and _is_dtype(device):
            device, dtype = None, device
        if not isinstance(device, Engine | None):
            raise DTypeError(
                f"to: expected an Engine or a type such as 'float16', not {device!r:.60}; a device "
                "is an Engine here, as in module.to(lp.Engine())"
            )
        target = None if dtype is None else floating(dtype, "to")
        converted: dict[int, Weight] = {}  # by the id of the old matrix, so that ties last
        for slot in slots_of(self).values():
            if slot.value is None or id(slot.value) in converted:
                continue
            new = slot.value if device is None else moved(slot.value, device)
            if isinstance(new, Matrix) and target is not None and target != new.dtype:
                new = new.astype(target) if new.dtype in dtypes.FLOATS else new
            converted[id(slot.value)] = new
        _replace(self, converted)
        for slot in slots_of(self).values():
            slot.engine = device or slot.engine
            if target is not None and slot.dtype in dtypes.FLOATS:
                slot.dtype = target
        return self

    # State dicts

    def state_dict(self) -> dict[str, Weight]:
        """The parameters and persistent buffers by path. They are the module's own, not copies."""
        return {name: slot.read() for name, slot in slots_of(self).items() if slot.is_persistent}

    def load_state_dict(
        self, state_dict: Mapping[str, Weight | ArrayLike], strict: bool = True
    ) -> IncompatibleKeys:
        """Copy matrices, arrays or PyTorch's tensors into the parameters and buffers.

        Each keeps its type, but a `QuantizedMatrix` takes a weight's place as it is. A wrong shape
        is an error, and if `strict` so is a missing or unexpected key. Nothing has changed then.
        """
        if not isinstance(state_dict, Mapping):
            kind = type(state_dict).__name__
            raise DTypeError(f"load_state_dict: expected a dict by name, got a {kind}")
        slots = {name: slot for name, slot in slots_of(self).items() if slot.is_persistent}
        keys = incompatible_keys(slots, state_dict)
        if strict and any(keys):
            missing, unexpected = keys
            faults = [f"lacks {listed(missing)}"] if missing else []
            if unexpected:
                faults.append(f"has the unexpected {listed(unexpected)}")
            raise ArgumentError(
                f"load_state_dict: the state dict for {type(self).__name__} {', and '.join(faults)}"
            )
        values = {
            name: _checked(name, state_dict[name], slot)
            for name, slot in slots.items()
            if name in state_dict
        }
        # A source that is one of the module's own matrices may be overwritten before its turn.
        own = {s.value.storage.id for s in slots.values() if isinstance(s.value, Matrix)}
        for name, value in values.items():
            is_in_place = value is slots[name].value
            if isinstance(value, Matrix) and value.storage.id in own and not is_in_place:
                values[name] = value.engine.matrix(value, value.dtype)
        replacements: dict[int, Weight] = {}
        for name, value in values.items():
            slot = slots[name]
            engine = slot.engine or (value.engine if isinstance(value, Weight) else None)
            new = _copy_on(engine or default_engine(), value, slot)
            if slot.value is None:
                slot.fill(new)
            elif isinstance(slot.value, Matrix) and isinstance(new, Matrix):
                slot.value.assign(new)
            else:
                replacements[id(slot.value)] = new
        _replace(self, replacements)
        return keys

    # Attributes

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(getattr(type(self), name, None), property):
            object.__setattr__(self, name, value)
            return
        state = _read(self)
        slot = state.slots.get(name)
        if slot is not None and slot.value is value is not None:
            return  # `self.count += 1` has written in place
        if isinstance(value, Module | Slot | Weight) and hasattr(type(self), name):
            raise ArgumentError(
                f"{type(self).__name__}.{name} is an attribute of the class, so it cannot name a "
                "parameter or a module"
            )
        if isinstance(value, Module):
            tree = list(_walk(value, _joined(state.path, name)))
            if any(module is self for _, module in tree):
                raise ArgumentError(f"{type(self).__name__}.{name}: a module cannot hold itself")
            _keep_in(self, state.children, name, value)
            _set_paths(tree)
        elif isinstance(value, Slot):
            _keep_in(self, state.slots, name, value)
        elif isinstance(value, Weight):
            new = Slot.holding(value) if slot is None else replace(slot)
            new.fill(value)
            if slot is None and name.startswith("_"):
                new.is_buffer, new.is_persistent = True, False
            _keep_in(self, state.slots, name, new)
        elif isinstance(value, pytorch_kinds()) and not name.startswith("_"):
            raise _stray_error(self, name, "is", value)
        elif slot is not None and value is not None:
            raise DTypeError(
                f"{type(self).__name__}.{name} must be a Matrix or None, not a "
                f"{type(value).__name__}; to copy values in, write module.{name}[...] = values"
            )
        else:
            _keep_in(self, vars(self), name, value)
        state.dependents.note_change()

    def __delattr__(self, name: str) -> None:
        state = _read(self)
        if state.slots.pop(name, None) is None and state.children.pop(name, None) is None:
            object.__delattr__(self, name)
        state.dependents.note_change()

    if not TYPE_CHECKING:  # a type checker would take any misspelt name for valid

        def __getattr__(self, name):
            state = _read(self)
            if name in state.children:
                return state.children[name]
            if name in state.slots:
                return state.slots[name].read()
            return object.__getattribute__(self, name)

    def __attribute_values__(self) -> dict[str, Any]:
        state = _state(self)
        # A slot stands for its initial values, so that drawing them is no change.
        weights = {n: s if s.is_initial else s.value for n, s in state.slots.items()}
        frozen = " ".join(name for name, slot in state.slots.items() if slot.is_frozen)
        modes = {"training": state.training, "frozen parameters": frozen}
        return vars(self) | state.children | weights | modes

    def __weights__(self) -> list[Weight | None]:
        return [slot.value for slot in _state(self).slots.values()]

    def __attribute_restorer__(self) -> Callable[[], None]:
        state, attributes = _state(self), dict(vars(self))
        slots, children, training = dict(state.slots), dict(state.children), state.training
        filled = {name: replace(slot) for name, slot in slots.items() if slot.value is not None}

        def restore() -> None:
            state.slots, state.children, state.training = slots | filled, children, training
            vars(self).clear()
            vars(self).update(attributes)

        return restore

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_state(self).slots, *_state(self).children]

    def __copy__(self) -> Self:
        """A module of its own that shares this one's matrices and children."""
        state, twin = _state(self), type(self).__new__(type(self))
        slots = {name: replace(slot, value=slot.read()) for name, slot in state.slots.items()}
        own = _State(slots, dict(state.children), state.path, state.training)
        vars(twin).update(vars(self) | {_STATE: own})
        return twin

    def __repr__(self) -> str:
        state = _state(self)
        shapes = ", ".join(f"{name}={list(slot.shape)}" for name, slot in state.slots.items())
        lines = [f"{name}: {child!r}" for name, child in state.children.items()]
        inside = "".join(f"\n{line}" for line in lines).replace("\n", "\n  ")
        return f"{type(self).__name__}({shapes}{inside}" + ("\n)" if lines else ")")


# The inner API, for code that fills a tree from files.


def slots_of(module: Module) -> dict[str, Slot]:
    """The tree's parameters and buffers by path. This gives none of them its initial values."""
    return {
        _joined(path, name): slot
        for path, each in _walk(module, "")
        for name, slot in _read(each).slots.items()
    }


def incompatible_keys(slots: Mapping[str, Slot], names: Mapping[str, Any]) -> IncompatibleKeys:
    missing = [name for name, slot in slots.items() if name not in names and not slot.is_optional]
    return IncompatibleKeys(missing, [name for name in names if name not in slots])


def listed(names: list[str]) -> str:
    """The first few names, for an error's message."""
    shown = ", ".join(f"{name!r:.120}" for name in names[:_NAMES_LISTED])
    hidden = len(names) - _NAMES_LISTED
    return f"{shown} and {hidden} more" if hidden > 0 else shown


def share_child(parent: Module, name: str, child: Module) -> None:
    """Add a child that keeps its path in the tree that it belongs to."""
    _state(parent).children[name] = child


def _state(module: Module) -> _State:
    state: _State = vars(module)[_STATE]
    return state


def _read(module: Module) -> _State:
    """The module's state, for a use that a function being captured will depend on."""
    state = _state(module)
    state.dependents.note_read(module)
    return state


def _keep_in(module: Module, place: dict[str, Any], name: str, value: Any) -> None:
    for other in (vars(module), _state(module).slots, _state(module).children):
        if other is not place:
            other.pop(name, None)
    place[name] = value


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _walk(module: Module, path: str) -> Iterator[tuple[str, Module]]:
    """The tree's modules with their paths, each before its children."""
    _check_containers(module)
    yield path, module
    for name, child in list(_state(module).children.items()):
        yield from _walk(child, _joined(path, name))


def _check_containers(module: Module) -> None:
    """Refuse layers and weights that lie in a plain container, and nowhere in the module's tree."""
    for name, value in vars(module).items():
        wrapped = inspect.unwrap(value) if callable(value) else None
        if isinstance(wrapped, Module) and not any(wrapped is m for m in _members(module)):
            raise DTypeError(
                f"{type(module).__name__}.{name} wraps a {type(wrapped).__name__}, which "
                "state_dict and gradients would overlook; make the module itself an attribute, "
                "and wrap it where it is called, as in lp.checkpoint(self.layer)(x)"
            )
        if isinstance(value, CONTAINERS) and value:
            weights = () if name.startswith("_") else (Matrix, QuantizedMatrix, *pytorch_kinds())
            items = list(find_in(value, (Module, *weights)))
            members = set(map(id, _members(module))) if items else set()
            for item in items:
                if id(item) not in members:
                    raise _stray_error(module, name, f"is a {type(value).__name__} with", item)


def _members(module: Module) -> Iterator[object]:
    """The modules of a tree, and the weights that they have so far."""
    yield module
    yield from (slot.value for slot in _state(module).slots.values())
    for child in _state(module).children.values():
        yield from _members(child)


def _stray_error(module: Module, name: str, verb: str, stray: object) -> DTypeError:
    kind, hidden = type(stray).__name__, f"or name it _{name} if it is to be left out"
    if isinstance(stray, Module):
        advice = "use nn.ModuleList or nn.ModuleDict"
    elif isinstance(stray, Weight):
        advice = f"make each matrix an attribute, {hidden}"
    else:
        kind = f"{kind} of PyTorch's"
        advice = f"use lapilli.nn's layers, and lp.matrix(values) for a Parameter, {hidden}"
    return DTypeError(
        f"{type(module).__name__}.{name} {verb} a {kind}, which state_dict, to and eval would "
        f"overlook; {advice}"
    )


def _scope_around(path: str, current: str) -> str:
    """The scope in which a module opens its path, when it is called in the scope `current`.

    A path already names the module's ancestors, so it takes the place of an ancestor's scope.
    Any other scope stays around it. For the path "blocks.0.mlp":

        current            this returns    the module's scope
        "step/blocks.0"    "step"          "step/blocks.0.mlp"
        "step"             "step"          "step/blocks.0.mlp"
        "step/head"        "step/head"     "step/head/blocks.0.mlp"
    """
    enclosing, _, last_part = current.rpartition("/")
    is_ancestors_scope = path.startswith(f"{last_part}.")
    return enclosing if is_ancestors_scope else current


def _is_dtype(value: Any) -> bool:
    try:
        dtypes.resolve(value, "to")
    except DTypeError:
        return False
    return True


def _set_paths(tree: Iterable[tuple[str, Module]]) -> None:
    for path, module in _distinct(tree):
        _state(module).path = path


def _distinct(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, item in named:
        if id(item) not in seen:
            seen.add(id(item))
            yield name, item


def _engine_among(arguments: Iterable[Any]) -> Engine | None:
    for argument in arguments:
        for item in argument if isinstance(argument, list | tuple) else (argument,):
            if isinstance(item, Matrix):
                engine: Engine = item.engine
                return engine
    return None


def _replace(root: Module, replacements: Mapping[int, Weight]) -> None:
    """Put new matrices in the place of those with these ids, wherever the tree holds them."""
    changes = [
        (module, slot, replacements[id(slot.value)])
        for _, module in _walk(root, "")
        for slot in _state(module).slots.values()
        if replacements.get(id(slot.value), slot.value) is not slot.value
    ]
    for module, slot, value in changes:
        slot.fill(value)
        _state(module).dependents.note_change()


def _checked(name: str, value: Weight | ArrayLike, slot: Slot) -> Weight | Array:
    if not isinstance(value, Weight):
        value = dtypes.as_array(value, f"load_state_dict: {name}")
        check_range(value, slot.dtype, f"load_state_dict: {name}")
    if value.shape != slot.shape:
        raise ShapeError(
            f"load_state_dict: {name} has the shape {list(value.shape)}, but the module needs "
            f"{list(slot.shape)}"
        )
    return value


def _copy_on(engine: Engine, value: Weight | Array, slot: Slot) -> Weight:
    """A quantised weight is never written, so it needs no copy."""
    if isinstance(value, QuantizedMatrix):
        return moved(value, engine)
    return engine.matrix(value, slot.dtype)
