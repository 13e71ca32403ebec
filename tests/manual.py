import re
from pathlib import Path


def example(page, replacements):
    """A page's `py` block, with the test's own names in it."""
    text = (Path(__file__).parent.parent / "docs" / page).read_text()
    (code,) = re.findall(r"^```py\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    for old, new in replacements.items():
        assert old in code
        code = code.replace(old, str(new))
    return code
