"""Telling the user's code from a library's and from Lapilli's, which a guard treats differently."""

import functools
import sys
import types
from typing import Any

from lapilli.engine.core import is_own_file
from lapilli.graph.readers import ABSENT, attribute, variables
from lapilli.graph.states import LIBRARIES

_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType)
# These packages' objects change all the time, so watching them would record at every call.
SERVICES = frozenset(
    {"logging", "tqdm", "rich", "threading", "queue", "warnings", "tempfile", "random"}
)
# The functions of these packages use their arguments only as numbers or as containers.
_PLAIN_CALLERS = frozenset({"builtins", "collections", "itertools", "math", "numpy", "typing"})


class Authors:
    """The user's code is all that is not installed, and the package of the captured function."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._library_classes: dict[int, bool] = {}  # by the id of a class

    def may_read_arguments(self, function: Any) -> bool:
        """Whether this is a library's function, class or object that may read any attribute."""
        kind = type(function)
        if not callable(function):
            return False
        if kind is types.MethodType:
            return self.may_read_arguments(function.__func__)
        if function is functools.partial or kind is functools.partial:
            return kind is functools.partial and self.may_read_arguments(function.func)
        if kind is types.BuiltinFunctionType:
            is_plain = package_of(function) in _PLAIN_CALLERS or function.__module__ is None
            return not is_plain or function in (getattr, vars)
        if kind is types.FunctionType:
            is_library = not self.is_users(function)
        else:
            function = function if issubclass(kind, type) else kind
            is_library = self.is_librarys(function)
        return is_library and package_of(function) not in {"lapilli", *_PLAIN_CALLERS, *SERVICES}

    def is_users_method(self, value: Any) -> bool:
        """Whether a class's member is the program's own method, or wraps one."""
        return attribute(value, "__wrapped__") is not ABSENT or self.is_users(value)

    def is_librarys(self, kind: type) -> bool:
        """Whether a class is from a library other than Lapilli."""
        if id(kind) not in self._library_classes:
            module = sys.modules.get(str(kind.__module__))
            is_other = module is None or package_of(kind) in ("lapilli", "builtins", "__main__")
            self._library_classes[id(kind)] = not (is_other or self.is_users(module))
        return self._library_classes[id(kind)]

    def is_users(self, item: Any) -> bool:
        """Whether a function or module is the program's own, and not of a library that it calls."""
        item = code_in(item)
        if issubclass(type(item), types.ModuleType):
            own = variables(item)  # any other way to read them would load a lazy module
            package, file = str(own.get("__name__")).partition(".")[0], own.get("__file__")
        elif type(item) is types.FunctionType:
            package, file = package_of(item), item.__code__.co_filename
        else:
            return False
        if file is None or is_own_file(file):
            return False
        return package == self._package or not file.startswith((*LIBRARIES, "<frozen "))


def is_setting_or_helper(name: str, value: Any, module: str) -> bool:
    """Whether to follow a global that the code of a library's module reads.

    Other libraries are left out, and so are this one's private modules, such as a compiler.
    """
    if name.startswith("__"):
        return False
    if issubclass(type(value), types.ModuleType):
        home = value.__name__
    elif type(value) is types.FunctionType:
        home = str(value.__globals__.get("__name__"))
    else:
        return not callable(value)
    is_sibling = home.partition(".")[0] == module.partition(".")[0] and "._" not in home
    return home == module or is_sibling


def code_in(member: Any) -> Any:
    """Return the function of a property, a static method or a class method, or else the member."""
    if type(member) is property:
        return member.fget
    if type(member) is functools.cached_property:
        return member.func
    return member.__func__ if type(member) in (staticmethod, classmethod) else member


def package_of(function: Any) -> str:
    while issubclass(type(function), functools.partial):
        function = function.func
    if not issubclass(type(function), _CODE):
        return str(attribute(function, "__module__")).partition(".")[0]
    return str(getattr(function, "__module__", "")).partition(".")[0]
