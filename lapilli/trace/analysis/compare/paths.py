"""Which modules of the reference each scope of a trace lies in."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from lapilli.trace.analysis.scopes import module_path

_LONGEST_PREFIX = 3  # names


class Prefixes(NamedTuple):
    """What one side puts before all its paths, as transformers does with "model."."""

    ours: str = ""
    theirs: str = ""

    def spelled(self, path: str) -> str | None:
        """Spell a path of the reference as the trace does, if it is one that the prefix covers."""
        return self.ours + path.removeprefix(self.theirs) if path.startswith(self.theirs) else None


class Paths:
    def __init__(
        self, scopes: Collection[str], paths: Collection[str], aliases: Mapping[str, str]
    ) -> None:
        known = {path: path for each in paths for path in lineage(each) if path} | dict(aliases)
        self._prefixes = _best_prefixes(scopes, known)
        respelled = {self._prefixes.spelled(name): path for name, path in known.items()}
        self._by_our_name = known | {name: path for name, path in respelled.items() if name}
        self._modules = {scope: self._around(scope) for scope in scopes}

    def is_wrapped(self, scope: str) -> bool:
        """Whether a scope lies in the child, such as "model", that is the reference's root."""
        spellings = (module_path(each) + "." for each in _endings(*_split(scope)))
        prefix = self._prefixes.ours
        return bool(prefix) and any(spelling.startswith(prefix) for spelling in spellings)

    def is_wrapped_root(self, scope: str) -> bool:
        """Whether this is the very scope of that child."""
        spellings = (module_path(each) + "." for each in _endings(*_split(scope)))
        return self._prefixes.ours in spellings

    def module_at(self, scope: str) -> str | None:
        """Return the module whose own scope this is, if the reference has it."""
        spellings = (module_path(each) for each in _endings(*_split(scope)))
        paths = (self._by_our_name.get(spelling) for spelling in spellings)
        return next((path for path in paths if path in self._modules[scope]), None)

    def modules_around(self, scope: str) -> Collection[str]:
        """The paths of all the modules that were running in this scope. The root's is ""."""
        return self._modules[scope]

    def scope_of(self, path: str) -> str:
        return (path and self._prefixes.spelled(path)) or path

    def _around(self, scope: str) -> set[str]:
        """A module that another tree's module calls has that one's scope around its own."""
        names, node = _split(scope)
        enclosing = [names[:count] for count in range(1, len(names) + 1)]
        spellings = [list(_endings(each, "")) for each in enclosing] + [list(_endings(names, node))]
        return {path for each in spellings for path in lineage(self._innermost(each))}

    def _innermost(self, spellings: list[str]) -> str:
        """The module that leaves the fewest names of a spelling unexplained."""
        matches: list[tuple[int, str]] = []
        for spelling in spellings:
            ancestors = lineage(module_path(spelling, self._by_our_name))
            known = (pair for pair in enumerate(ancestors) if pair[1] in self._by_our_name)
            matches += itertools.islice(known, 1)
        return self._by_our_name[min(matches, key=lambda match: match[0])[1]] if matches else ""


def lineage(path: str) -> list[str]:
    """A path, its parent's, and so on up to the root's."""
    names = path.split(".") if path else []
    return [".".join(names[:count]) for count in range(len(names), -1, -1)]


def _split(scope: str) -> tuple[list[str], str]:
    """The nested scopes, and the name of an ONNX node if that follows them."""
    outer, is_onnx, node = f"/{scope}".partition("//")
    return list(filter(None, outer.split("/"))), f"/{node}" if is_onnx else ""


def _endings(names: list[str], node: str) -> Iterator[str]:
    """The scope, and then the scope without more and more of those around it, such as "step"."""
    for start in range(len(names) + bool(node)):
        yield "/".join(filter(None, [*names[start:], node]))


def _best_prefixes(scopes: Collection[str], known: Collection[str]) -> Prefixes:
    """The prefix, on either side, under which the most modules have ops. None wins a tie."""
    spellings = {module_path(each) for scope in scopes for each in _endings(*_split(scope))}
    ours = {path for spelling in spellings for path in lineage(spelling) if path}

    def prefixes(paths: Collection[str]) -> list[str]:
        outer = (path.split(".") for path in paths if path.count(".") < _LONGEST_PREFIX)
        return sorted(".".join([*names, ""]) for names in outer if not any(map(str.isdigit, names)))

    def matches(choice: Prefixes) -> int:
        return sum(path in ours or choice.spelled(path) in ours for path in known)

    choices = [Prefixes(ours=prefix) for prefix in prefixes(ours)]
    choices += [Prefixes(theirs=prefix) for prefix in prefixes(known)]
    return max([Prefixes(), *choices], key=matches)
