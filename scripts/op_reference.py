"""Write docs/op-reference.md from the ops' docstrings: `python scripts/op_reference.py`."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from lapilli import ops

PAGE = Path(__file__).parent.parent / "docs" / "op-reference.md"
FAMILIES = {
    "make": "Making",
    "random": "Random numbers",
    "shape": "Shapes",
    "index": "Indexing",
    "elementwise": "Elementwise",
    "reduce": "Along an axis",
    "sort": "Sorting",
    "linear": "Products",
    "experts": "Experts",
    "conv": "Convolutions",
    "pool": "Pools",
    "image": "Images",
    "norm": "Norms, softmax and losses",
    "attention": "Attention",
}
_HEAD = """# Op reference

This page lists every op in `lapilli.ops`. [Ops](ops.md) has the rules that they share, and their
error bounds. `scripts/op_reference.py` writes this page from the docstrings.

```python
from lapilli import ops

assert ops.cumsum(ops.arange(4)).tolist() == [0, 1, 3, 6]
```
"""


def entry(name: str, function: Callable[..., object]) -> str:
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    call = signature.replace(parameters=bare, return_annotation=signature.empty)
    text, _, example = inspect.cleandoc(function.__doc__ or "").partition("\n\n>>> ")
    example = re.sub(r"(?m)^(>>>|\.\.\.) ", "", example)
    return f"**`{name}{call}`**  \n{text}\n" + (f"\n```py\n{example}\n```\n" if example else "")


def page() -> str:
    named = {name: getattr(ops, name) for name in ops.__all__ if name != "random"}
    named |= {f"random.{name}": getattr(ops.random, name) for name in ops.random.__all__}
    entries = defaultdict(list)
    for name, function in named.items():
        entries[inspect.unwrap(function).__module__.split(".")[2]].append(entry(name, function))
    sections = ["\n".join([f"## {title}\n", *entries.pop(key)]) for key, title in FAMILIES.items()]
    assert not entries, f"these families have no title: {list(entries)}"
    return "\n".join([_HEAD, *sections])


if __name__ == "__main__":
    PAGE.write_text(page())
