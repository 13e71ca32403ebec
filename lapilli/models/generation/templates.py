"""Chat templates. They come with a model's files, so they run in Jinja's sandbox."""

import functools
import json
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import lapilli as lp
from lapilli.base.extras import needs


def render(
    template: str, messages: Sequence[Mapping[str, Any]], specials: Mapping[str, str], origin: str
) -> str:
    try:
        compiled = _compiled(template)
        return str(compiled.render(messages=messages, add_generation_prompt=True, **specials))
    except lp.LapilliError:
        raise
    except Exception as error:  # a template is a program, and may fail in any way
        raise lp.FormatError(f"{origin}: its chat template failed: {error}") from None


def _refuse(message: str) -> NoReturn:
    raise lp.ArgumentError(f"the model's chat template refuses this conversation: {message}")


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> Any:
    """With the options, and the additions, that transformers gives templates."""
    with needs("models"):
        from jinja2.sandbox import ImmutableSandboxedEnvironment
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    additions = {"raise_exception": _refuse, "strftime_now": lambda form: time.strftime(form)}
    return environment.from_string(template, additions)
