import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def example(page, replacements):
    """A page's `py` block, with the test's own names in it."""
    (code,) = blocks(ROOT / "docs" / page, "py")
    for old, new in replacements.items():
        assert old in code
        code = code.replace(old, str(new))
    return code
