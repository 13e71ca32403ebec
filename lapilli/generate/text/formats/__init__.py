"""The formats in which models write reasoning and tool calls. A model's template tells which."""

from collections.abc import Collection

from lapilli.generate.text.formats.base import Format
from lapilli.generate.text.formats.gemma4 import Gemma4
from lapilli.generate.text.formats.granite import Granite
from lapilli.generate.text.formats.harmony import Harmony
from lapilli.generate.text.formats.hermes import Hermes
from lapilli.generate.text.formats.lfm2 import Lfm2
from lapilli.generate.text.formats.llama3 import Llama3
from lapilli.generate.text.formats.mistral import Mistral
from lapilli.generate.text.formats.qwen_xml import QwenXml

__all__ = ["FORMATS", "Format", "detect"]

FORMATS = (QwenXml, Hermes, Gemma4, Harmony, Llama3, Mistral, Lfm2, Granite)


def detect(template: str, added_tokens: Collection[str]) -> Format:
    """Return a model's format. One that is not known has no name, and only separates reasoning."""
    candidates = (kind(template) for kind in FORMATS)
    return next((each for each in candidates if each.matches(added_tokens)), Format(template))
