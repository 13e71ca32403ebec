"""Reading the facts of `flows.py` from bytecode, by interpreting it with names for values."""

import collections
import dis
import functools
import inspect
import itertools
import re
import types
from collections.abc import Iterable
from typing import NamedTuple

from lapilli.graph.bytecode import texts_in
from lapilli.graph.flows import (
    ANY_TEXT,
    COMPUTED,
    PASSED,
    Fact,
    Use,
    drawn_from,
    result_of,
    self_of,
)

# These builtins read no attributes of their arguments, and call no function with them.
_INERT = frozenset({"len", "range", "isinstance", "id", "int", "float", "bool", "print"})
_APPLIERS = frozenset({"map", "filter", "sorted", "min", "max", "partial"})
_FORMATTERS = frozenset({"str", "repr", "ascii", "format", "format_map"})
_ITEM_GETTERS = frozenset({"get", "values", "items", "keys", "pop", "copy", "setdefault"})
_ITEM_WRITERS = frozenset({"append", "appendleft", "extend", "add", "update", "insert", "clear"})
_ITEM_SETTERS = _ITEM_WRITERS | {"setdefault"}
_ITEM_FINDERS = frozenset({"count", "index", "remove"})
# A message may be put together with these. Any other call in it may have effects of its own.
_HARMLESS = _INERT | _FORMATTERS | {"vars", "getattr", "asdict", "type", "round", "join", "time"}
# As a statement, such a call shows its arguments to a person, and no op depends on them.
REPORTERS = frozenset(
    {"print", "pprint", "log", "debug", "info", "warning", "warn", "error"}
    | {"set_description", "set_postfix", "add_scalar", "add_text"}
)
_COMPREHENSIONS = frozenset({"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"})
_WITHOUT_RESULT = ("POP_", "STORE_", "DELETE_", "JUMP", "END_", "RERAISE", "RETURN_")
_ENDS_OF_BLOCKS = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS")
_LOCAL = "<local> "  # and the name of a local variable, as the source of an operand
_COLLECTORS = ("LIST_APPEND", "LIST_EXTEND", "SET_ADD", "SET_UPDATE", "MAP_ADD", "DICT_")


@functools.lru_cache(maxsize=4096)
def facts_of(code: types.CodeType, reporters: frozenset[str] = frozenset()) -> frozenset[Fact]:
    """Return what some code does with its values, with the functions that it defines.

    What goes only into a call of one of the `reporters` is left out.
    """
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    reporters -= {*code.co_varnames, *code.co_cellvars}  # a variable may hold any function
    facts = frozenset(_Interpreter(code, reporters).run())
    return facts.union(*(facts_of(each, reporters) for each in inner))


class _Operand(NamedTuple):
    """A value on the stack."""

    names: frozenset[str] = frozenset()
    start: int = 0  # the offset of the first instruction that computes it
    pattern: str = ANY_TEXT  # a regular expression that it matches if it is a text
    is_constant: bool = False
    owner: frozenset[str] = frozenset()  # for an attribute, the names of its object
    sources: frozenset[str] = frozenset()  # the names that are `Use.READ` if this value is used
    # For the result of a call, the facts from this offset on are void if it only shows a message.
    void_from: int = 0
    is_report: bool = False  # it is the result of a call such as `print`
    is_of_texts: bool = False  # it is the result of a call whose arguments are all texts


_NULL = _Operand()  # the padding that the interpreter puts beside a function


class _Interpreter:
    """One pass over a function's instructions, with names in the place of values."""

    def __init__(self, code: types.CodeType, reporters: frozenset[str]) -> None:
        self._code, self._reporters = code, reporters
        self._stack: list[_Operand] = []
        self._facts: list[tuple[int, Fact]] = []
        self._offset = 0
        self._last_effect = 0  # the offset of the latest assignment, or call that is not harmless
        self._locals: dict[str, set[str]] = collections.defaultdict(set)  # each one's sources
        classes = re.findall(r"(\w+)\.(?!<locals>)", code.co_qualname)
        self._self = self_of(classes[-1]) if classes else "self"

    def run(self) -> Iterable[Fact]:
        arguments = inspect.getargs(self._code)
        for name in filter(None, [*arguments.args, arguments.varargs, arguments.varkw]):
            if name != ".0" and self._variable(name) == name:  # .0 is a comprehension's iterator
                self._note([PASSED], Use.ASSIGNED, name)
        branches: dict[int, list[list[_Operand]]] = collections.defaultdict(list)
        for instruction in dis.get_instructions(self._code):
            self._offset = instruction.offset
            for other in branches.pop(instruction.offset, ()):
                pairs = itertools.zip_longest(self._stack[::-1], other[::-1], fillvalue=_NULL)
                self._stack = [a if a == b else self._merged([a, b]) for a, b in pairs][::-1]
            if instruction.opcode in dis.hasjrel:
                effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=True)
                depth = max(len(self._stack) + effect, 0)
                branches[instruction.argval].append([*self._stack, _NULL][:depth])
            self._step(instruction)
            if instruction.opname.startswith(_ENDS_OF_BLOCKS):
                self._stack = []
        read = [fact.name for _, fact in self._facts if fact.use is Use.READ]
        for name in read:  # to read a local variable is to read all that was assigned to it
            read += self._locals.pop(name, ())
        facts = [fact for _, fact in self._facts] + [Fact(name, Use.READ) for name in read]
        return (fact for fact in facts if not fact.name.startswith(_LOCAL))

    def _step(self, instruction: dis.Instruction) -> None:
        op, argument = instruction.opname, instruction.argval
        effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if op in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            self._load_attribute(op, argument, effect)
        elif op.endswith(("_GLOBAL", "_DEREF", "_NAME")) or "_FAST" in op:
            self._access_variables(op, argument, effect)
        elif op in ("LOAD_CONST", "LOAD_SMALL_INT"):
            self._stack.append(self._constant(argument))
        elif op in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"):
            count = argument + 2 if op == "CALL" else 1 - effect
            operands = [each for each in self._take(count) if each is not _NULL]
            callee, *arguments = operands or [_NULL]
            self._stack.append(self._call(callee, arguments))
        elif op in ("COPY", "SWAP"):
            self._stack += self._take(argument)  # this fills a stack that is too short
            if op == "COPY":
                self._stack.append(self._stack[-argument])
            else:
                self._stack[-1], self._stack[-argument] = self._stack[-argument], self._stack[-1]
        elif op == "PUSH_NULL":
            self._stack.append(_NULL)
        elif op == "PRECALL":
            pass  # the CALL that follows takes all the operands
        elif not self._consume(op, argument, effect):
            self._operate(op, instruction.argrepr, effect)

    def _load_attribute(self, op: str, name: str, effect: int) -> None:
        count = 3 if op == "LOAD_SUPER_ATTR" else 1  # `super`, the class and `self`, or the object
        owner = (self._take if name in _ITEM_WRITERS else self._pop)(count)[-1]
        if op == "IMPORT_FROM":  # the module stays, for the next name
            self._stack += [owner, self._attribute(owner, name)]
            return
        self._stack.append(self._attribute(owner, name))
        if count + effect == 2:  # a method that is about to be called takes two places
            self._stack.append(_NULL)

    def _access_variables(self, op: str, argument: str | tuple[str, ...], effect: int) -> None:
        """Load or store a variable. Since Python 3.13, one instruction may do so for two."""
        names = argument if isinstance(argument, tuple) else (argument,)
        for verb, name in zip(re.findall("LOAD|STORE|IMPORT", op), names, strict=False):
            source = _LOCAL + name if "_FAST" in op else name
            if verb == "STORE":
                (value,) = self._take(1) if "_FAST" in op else self._pop(1)
                self._note(value.names, Use.ASSIGNED, self._variable(name))
                self._locals[_LOCAL + name] |= value.sources
                self._last_effect = self._offset
                continue
            if verb == "IMPORT":
                self._pop(2)
            known_as = frozenset({self._variable(name)})
            self._stack.append(_Operand(known_as, self._offset, sources=frozenset({source})))
        if op == "LOAD_GLOBAL" and effect == 2:
            self._stack.insert(-1, _NULL)

    def _consume(self, op: str, argument: object, effect: int) -> bool:
        """Carry out an instruction that leaves no result. Return False if it is not one."""
        if op == "POP_TOP":
            if (result := self._take(1)[0]).is_report:
                self._void(result.void_from)
        elif op == "RAISE_VARARGS":
            if (errors := self._pop(-effect)) and errors[0].is_of_texts:
                self._void(errors[0].void_from)
        elif op in ("RETURN_VALUE", "YIELD_VALUE"):
            self._note(self._pop(1)[0].names, Use.ASSIGNED, result_of(self._code.co_name))
            self._stack.append(_NULL)
        elif op == "STORE_ATTR":
            self._take(1)
            self._note(self._pop(1)[0].names, Use.ASSIGNED, str(argument))
        elif op == "STORE_SUBSCR":
            container, _ = self._take_item()
            (value,) = self._pop(1)
            self._note(value.names, Use.ASSIGNED, *container.names)
        elif op.startswith(_COLLECTORS) and isinstance(argument, int):
            items = self._merged(self._pop(-effect))
            self._note(items.names, Use.OPERAND)
            container, *above = self._pop(argument)
            self._stack += [self._merged([container, items]), *above]
        elif op.startswith(_WITHOUT_RESULT):
            operands = self._merged(self._pop(-effect))
            if op.endswith(("_TRUE", "_FALSE", "_OR_POP")):
                self._note(operands.names, Use.OPERAND)
        else:
            return False
        return True

    def _operate(self, op: str, symbol: str, effect: int) -> None:
        """Carry out any other instruction, whose results are taken to hold all its operands."""
        if op.startswith(("LOAD_", "BUILD_")) and effect > 0:
            self._stack += [_Operand(start=self._offset)] * effect
            return
        is_format = op.startswith(("FORMAT_", "CONVERT_VALUE"))
        if effect == 0 and not (is_format or op.startswith(("UNARY_", "GET_", "BUILD_"))):
            return
        if op == "BINARY_SUBSCR" or symbol == "[]":
            container, key = self._take_item()
            item = self._merged([container, key])
            self._note(item.names, Use.OPERAND)
            is_named = key.is_constant and key.pattern != ANY_TEXT
            sources = key.sources | _drawn_from(container) if is_named else container.sources
            self._stack.append(item._replace(sources=sources))
            return
        if op == "BINARY_OP" and symbol.endswith("="):  # the result goes back into the target
            (added,), (target,) = self._pop(1), self._take(1)
            operands = [target._replace(sources=frozenset()), added]
        else:
            operands = self._pop(max(1 - effect, 1))
        result, first = self._merged(operands), operands[0]
        is_equality = op == "CONTAINS_OP" or "==" in symbol or "!=" in symbol
        if op == "IS_OP":
            result = _Operand(start=result.start)
        elif is_format or (symbol == "%" and first.pattern != ANY_TEXT):
            self._note(result.names, Use.CONVERTED, "__format__", "__str__", "__repr__")
            result = _Operand(start=result.start, pattern=_template_pattern(first, "%"))
        elif op == "BUILD_STRING" or symbol == "+":
            result = result._replace(pattern="".join(each.pattern for each in operands))
        elif is_equality and not any(each.is_constant for each in operands):
            self._note(result.names, Use.CONVERTED, "__eq__")
        self._note(result.names, Use.OPERAND)
        self._stack += [result] * max(1 + effect, 1)

    def _attribute(self, owner: _Operand, name: str) -> _Operand:
        self._note(owner.names, Use.MEMBER, name)
        if name == "__dict__":
            self._note(owner.names, Use.VARS)
            return _Operand(frozenset({COMPUTED}), owner.start)
        names = owner.names if name == "__class__" else frozenset({name})
        pattern = _template_pattern(owner, "{") if name == "format" else ANY_TEXT
        sources = frozenset({name, *(_drawn_from(owner) if name in _ITEM_WRITERS else ())})
        return _Operand(names, owner.start, pattern, owner=owner.names, sources=sources)

    def _call(self, callee: _Operand, arguments: list[_Operand]) -> _Operand:
        functions, given = callee.names, self._merged(arguments).names
        result = _Operand(
            given.union(map(result_of, functions)),
            callee.start,
            callee.pattern,
            sources=callee.sources - functions,
            void_from=max(self._merged(arguments).start, self._last_effect + 1),
            is_report=bool(functions) and functions <= self._reporters,
            is_of_texts=all(each.pattern != ANY_TEXT for each in arguments),
        )
        if not (functions and functions <= _HARMLESS):
            self._last_effect = self._offset
        self._note(self._merged(arguments).sources, Use.READ)
        # A method's name is only `Use.CALLED`, so `optimizer.step()` does not read `trainer.step`.
        self._note(() if callee.owner else callee.sources, Use.READ)
        self._note(functions, Use.CALLED)
        self._note(given, Use.OPERAND)
        if functions & {"locals", "eval"} or (functions == {"vars"} and not arguments):
            self._note((_LOCAL + name for name in self._code.co_varnames), Use.READ)
        if functions & {"getattr", "hasattr"} and len(arguments) > 1:
            self._note(arguments[0].names, Use.GETATTR, arguments[1].pattern)
            return result._replace(names=self._merged(arguments[2:]).names | {COMPUTED})
        if functions & {"__getattribute__", "__getattr__"}:
            self._note(callee.owner | given, Use.GETATTR, ANY_TEXT)
            return result._replace(names=frozenset({COMPUTED}))
        if functions & {"vars", "dir", "globals"}:
            self._note(given, Use.VARS)
            return result._replace(names=frozenset({COMPUTED}))
        if functions == {"super"}:
            return result._replace(names=frozenset({self._self}))
        if functions & _ITEM_FINDERS:
            self._note(given | callee.owner, Use.CONVERTED, "__eq__")
        if functions & _FORMATTERS or (functions & _APPLIERS and given & _FORMATTERS):
            self._note(given, Use.CONVERTED, "__format__", "__str__", "__repr__")
            if callee.owner or "format" in functions:  # a template may name attributes
                self._note(given, Use.HANDED, "format")
        if functions and functions <= _INERT | _FORMATTERS:
            return result._replace(names=frozenset())
        if functions & _APPLIERS:
            self._note(given, Use.CALLED)
            self._note(given, Use.HANDED, *given)
        self._note(given, Use.HANDED, *functions)
        if not functions & (_ITEM_GETTERS | _ITEM_SETTERS):  # the method of a library's object
            self._note(given, Use.HANDED, *callee.owner)
        targets = [".0" if functions & _COMPREHENSIONS else PASSED]
        targets += callee.owner if functions & _ITEM_SETTERS else ()
        self._note(given, Use.ASSIGNED, *targets)
        if functions & _ITEM_GETTERS:
            return result._replace(names=result.names | callee.owner)
        return result

    def _constant(self, value: object) -> _Operand:
        if isinstance(value, types.CodeType):
            return _Operand(frozenset({value.co_name}), self._offset)
        pattern = re.escape(value) if isinstance(value, str) else ANY_TEXT
        sources = frozenset(texts_in(value))
        return _Operand(start=self._offset, pattern=pattern, is_constant=True, sources=sources)

    def _variable(self, name: str) -> str:
        return self._self if name in ("self", "cls") else name

    def _merged(self, operands: list[_Operand]) -> _Operand:
        names = frozenset[str]().union(*(each.names for each in operands))
        starts = (each.start for each in operands if each is not _NULL)
        sources = frozenset[str]().union(*(each.sources for each in operands))
        return _Operand(names, min(starts, default=self._offset), sources=sources)

    def _pop(self, count: int) -> list[_Operand]:
        """Take operands whose values the instruction uses."""
        operands = self._take(count)
        self._note((name for each in operands for name in each.sources), Use.READ)
        return operands

    def _take_item(self) -> tuple[_Operand, _Operand]:
        """Take a container and a key. A constant key only says which item is meant."""
        container, key = self._take(2)
        self._note(() if key.is_constant else key.sources, Use.READ)
        return container, key

    def _take(self, count: int) -> list[_Operand]:
        """Remove operands, deepest first. An exception's handler starts with an unknown stack."""
        return [self._stack.pop() if self._stack else _NULL for _ in range(count)][::-1]

    def _note(self, names: Iterable[str], use: Use, *details: str) -> None:
        has_details = use not in (Use.VARS, Use.CALLED, Use.OPERAND, Use.READ)
        pairs = itertools.product(names, details if has_details else [""])
        self._facts += [(self._offset, Fact(name, use, detail)) for name, detail in pairs]

    def _void(self, start: int) -> None:
        """Forget the uses from an offset on, since what they computed only goes into a message."""
        facts, self._facts = self._facts, []
        for offset, fact in facts:
            if offset < start or fact.use in (Use.ASSIGNED, Use.REPORTED):
                self._facts.append((offset, fact))
            elif fact.use is Use.READ:
                self._facts.append((offset, Fact(fact.name, Use.REPORTED)))


def _drawn_from(owner: _Operand) -> set[str]:
    return {name if name.startswith(_LOCAL) else drawn_from(name) for name in owner.sources}


def _template_pattern(template: _Operand, marker: str) -> str:
    """Return a pattern for what a constant such as "layer%d" or "layer{}" is formatted into."""
    if not template.is_constant or template.pattern == ANY_TEXT:
        return ANY_TEXT
    return template.pattern.partition(re.escape(marker))[0] + ANY_TEXT
