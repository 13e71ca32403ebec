"""Errors speak of Python's keywords. This puts them in the words of the command line."""

import re
from collections.abc import Collection


def flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def with_flags(message: str, keywords: Collection[str]) -> str:
    """Rewrite these keywords as options, where a message gives advice or faults their value.

    So `cache_dtype='q8_0'` becomes `--cache-dtype q8_0`, and "top_k must be" "--top-k must be".
    A switch such as `overwrite=True` loses its value.
    """
    names = "|".join(keywords)

    def advice(match: re.Match[str]) -> str:
        value = match[2] or match[3] or ""
        return flag(match[1]) if value in ("", "True") else f"{flag(match[1])} {value}"

    message = re.sub(rf"""(?<![^\s(])({names})=(?:'([\w./-]+)'|(\w+|'[^']*'))?""", advice, message)
    return re.sub(rf"^({names})(?= (?:must|is|has) |:)", lambda match: flag(match[1]), message)
