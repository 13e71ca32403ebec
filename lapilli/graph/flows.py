"""What code does with its objects, besides reading the attributes that it names.

`vars(config)` reads attributes that no code names, and so may a library that is handed `config`. To
find the objects that this concerns, values are followed by name through assignments, calls and
returns. Variables, attributes and functions share one set of names, a container stands for its
items, and the order of statements is ignored. So the answers err on the side of more objects.
"""

import collections
import enum
from collections.abc import Iterable
from typing import NamedTuple

PASSED = "<passed>"  # the name of every argument, which any parameter may receive
COMPUTED = "<computed>"  # the name of every attribute that is read by a computed name
ANY_TEXT = ".*"


class Use(enum.Enum):
    """What code does with a value. The comments say what the detail of such a `Fact` is."""

    ASSIGNED = enum.auto()  # the name that it is also known by from then on
    MEMBER = enum.auto()  # the attribute that is read
    GETATTR = enum.auto()  # a regular expression for the names of the attributes that may be read
    VARS = enum.auto()
    HANDED = enum.auto()  # the name of the function that it is an argument of
    CONVERTED = enum.auto()  # the special method that compares or formats it
    CALLED = enum.auto()
    OPERAND = enum.auto()  # it is indexed, iterated over, or the like
    # For these two, the name is just the one in the code: a variable, an attribute or a text key.
    READ = enum.auto()  # its value matters, which it does not in `n += 1` or `history.append(n)`
    REPORTED = enum.auto()  # it would be read, but only for a message


class Fact(NamedTuple):
    name: str
    use: Use
    detail: str = ""


class Flows:
    """The facts of several functions together."""

    def __init__(self) -> None:
        self._facts: dict[str, set[Fact]] = collections.defaultdict(set)
        self._answers: dict[frozenset[str], dict[Use, set[str]]] = {}
        self.size = 0

    def add(self, facts: Iterable[Fact]) -> None:
        for fact in facts:
            if fact not in self._facts[fact.name]:
                self._facts[fact.name].add(fact)
                self._answers.clear()
                self.size += 1

    def uses(self, names: Iterable[str]) -> dict[Use, set[str]]:
        """Return the details of each use of a value, by these names or by any that it is given."""
        key = frozenset(names)
        if key not in self._answers:
            self._answers[key] = {use: set() for use in Use}
            for name in self.aliases(key):
                for _, use, detail in self._facts.get(name, ()):
                    self._answers[key][use].add(detail)
        return self._answers[key]

    def aliases(self, names: Iterable[str], *, through_calls: bool = True) -> set[str]:
        """Return these names, and all that a value with one of them may be given."""
        found = set(names)
        pending = list(found)
        for name in pending:
            new = self._targets(name)
            if name.endswith("()"):  # a function's result goes by each of the function's names
                new |= {result_of(target) for target in self._targets(name[:-2])}
            new -= found if through_calls else found | {PASSED}
            found |= new
            pending += new
        return found

    def _targets(self, name: str) -> set[str]:
        return {detail for _, use, detail in self._facts.get(name, ()) if use is Use.ASSIGNED}


def result_of(function_name: str) -> str:
    """Return the name of what a function returns."""
    return function_name.removesuffix("()") + "()"


def drawn_from(name: str) -> str:
    """Return the name that is read by `name["key"]` or by the result of `name.add(item)`.

    Neither depends on the whole of a dict or a set, but both may on the whole of a data frame.
    """
    return "<drawn from> " + name.removeprefix("<drawn from> ")


def self_of(class_name: str) -> str:
    """Return the name that `self` has in the methods of a class."""
    return f"self of {class_name}"
